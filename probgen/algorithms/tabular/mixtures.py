"""Fitting Gaussian mixtures to rows (N, D), in float64 on the CPU, with no hidden randomness."""

import math

import torch
from torch import Tensor

from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.maths.mixture import LEAST_VARIANCE, Parts

PARTS = (1, 2, 3, 5, 8, 16, 32, 64)
# Copies of the single Gaussian with its variance multiplied, each with its least and most weight.
# They keep an outlier's cost within bounds, and are so light that samples keep the data's spread.
WIDENINGS = {2: (1e-3, 1.0), 9: (1e-5, 1e-3), 400: (1e-7, 1e-7)}
# These cap the cost of fitting, as N * D^2, and that of the denoiser, as K * D.
MOST_PRODUCTS = 24_000_000
MOST_CELLS = 1024
MOST_GROUPED = 16  # Columns of labels that are tried as groups.
# A part of fewer rows is dropped: its mean would put someone's row into the model's file.
LEAST_ROWS = 4.5


def whitening(x: Tensor) -> Tensor:
    """Return the symmetric matrix that gives new rows a covariance of about I.

    A sample's smallest variances are too small, the more so the fewer rows it has for its columns.
    So each axis gets the variance that held-out rows show along it (Bartz, 2016).
    """
    from scipy.optimize import isotonic_regression  # It is slow to import.

    def axes(rows: Tensor) -> Tensor:
        return torch.linalg.eigh(torch.atleast_2d(rows.T.cov())).eigenvectors

    squares = torch.zeros_like(x[0])
    for train, held in folds(x, 10):
        squares += ((held - train.mean(0)) @ axes(train)).square().sum(0)
    variances = torch.from_numpy(isotonic_regression(squares.numpy() / len(x)).x)
    own = axes(x)
    return own * variances.clamp(min=LEAST_VARIANCE).rsqrt() @ own.T


def folds(x: Tensor, n: int) -> list[tuple[Tensor, Tensor]]:
    fold = torch.arange(len(x), device=x.device) % n
    return [(x[fold != i], x[fold == i]) for i in range(n)]


def clusters(x: Tensor, parts: int, seed: int) -> Tensor:
    """Return each row's part, one-hot, from a few rounds of k-means."""
    generator = torch.Generator().manual_seed(seed)
    centres = x[torch.randint(len(x), (1,), generator=generator, device=x.device)]
    distance = torch.cdist(x, centres)[:, 0]
    for _ in range(parts - 1):  # Each next centre tends to be far from the others.
        centres = torch.cat(
            [centres, x[torch.multinomial(distance + 1e-9, 1, generator=generator)]]
        )
        distance = distance.minimum((x - centres[-1]).norm(dim=1))
    for _ in range(5):
        shares = torch.nn.functional.one_hot(torch.cdist(x, centres).argmin(1), parts).to(x)
        centres = shares.T @ x / shares.sum(0)[:, None].clamp(min=1)
    return shares


def improve(x: Tensor, shares: Tensor, passes: int) -> tuple[Parts, Tensor]:
    """Run EM on whitened rows from each row's shares (N, K). Return the parts and log p(x, k).

    With y = (x, 1), both a part's sums and its log density are linear in the products y_i y_j, so
    each half of a pass is one matrix product.
    """
    (n, dim), before = x.shape, -math.inf
    y, eye = torch.nn.functional.pad(x, (0, 1), value=1), torch.eye(dim).to(x)
    i, j = torch.triu_indices(dim + 1, dim + 1, device=x.device)
    products = y.T[i].mul_(y.T[j]).T
    sums = x.new_empty(shares.shape[1], dim + 1, dim + 1)
    for _ in range(passes):
        sums[:, i, j] = sums[:, j, i] = shares.T @ products
        sizes = sums[:, dim:, dim:] + 1e-9
        means = sums[:, :dim, dim:] / sizes
        scatter = sums[:, :dim, :dim] - sizes * means * means.mT
        # Each part is shrunk, by D rows' worth, towards a typical part. That is the harmonic mean,
        # so that a few wide parts do not blur the narrow ones.
        pooled = (scatter.sum(0) + dim * eye) / (n + dim)
        precisions = ((scatter + dim * pooled) / (sizes + dim)).inverse()
        covariances = (scatter + dim * (sizes / n * precisions).sum(0).inverse()) / (sizes + dim)

        root, weights = torch.linalg.cholesky(covariances), sizes.flatten() / n
        centring = torch.cat([eye.expand_as(root), -means], -1)
        standard = torch.linalg.solve_triangular(root, centring, upper=False)
        form = (standard.mT @ standard)[:, i, j] * torch.where(i == j, -0.5, -1)
        form[:, -1] += (
            weights.log() - root.diagonal(dim1=1, dim2=2).log().sum(1) - dim * LOG_ROOT_2PI
        )
        log_parts = products @ form.T
        shares = log_parts.softmax(1)
        now = float((log_parts.amax(1) - shares.amax(1).log()).mean())
        if abs(now - before) < 1e-3:
            break
        before = now
    return Parts(weights, means[..., 0], covariances), log_parts


class Fitter:
    """Fits mixtures of any size to one set of rows."""

    def __init__(self, x: Tensor) -> None:
        self.x, self.centre, matrix = x, x.mean(0), whitening(x)
        self.white, self.colouring = (x - self.centre) @ matrix, matrix.inverse()

    def gaussian(self, widening: float = 1) -> Parts:
        covariance = widening * self.colouring @ self.colouring
        return Parts(self.x.new_ones(1), self.centre[None], covariance[None])

    def mixture(self, parts: int, seed: int) -> Parts:
        if parts == 1:
            return self.gaussian()
        # Clusters may show in either metric, so fits differ in which they start from.
        return self._from(clusters(self.white if seed % 2 else self.x, parts, seed), 30)

    def grouped(self, labels: Tensor) -> Parts:
        """Return a part for each combination of labels (N, L), which then holds no other."""
        groups = labels.unique(dim=0, return_inverse=True)[1]
        return self._from(torch.nn.functional.one_hot(groups).to(self.x), 1)

    def _from(self, shares: Tensor, passes: int) -> Parts:
        found, _ = improve(self.white, shares, passes)
        kept = found.weights * len(self.x) >= LEAST_ROWS
        return Parts(*(v[kept] for v in found)).mapped(self.colouring, self.centre)


def stacked(x: Tensor, labels: Tensor | None = None) -> Parts:
    """Return a blend of mixtures of several sizes, weighted by cross-validation.

    Separate fits err in different places, so the blend does better than the best of them
    (Smyth and Wolpert, 1999). With the rows' labels, (N, L), some fits have a part for each group.
    """
    dim = x.shape[1]
    x = x[: min(MOST_PRODUCTS // dim**2, 40_000) if dim <= 100 else 40_000]
    splits = folds(x, 5)[: max(1, min(5, 8000 // len(x)))]
    fitters = [(Fitter(train), held) for train, held in splits]

    wide = [torch.cat([f.gaussian(w).log_prob(held) for f, held in fitters]) for w in WIDENINGS]
    scores: dict[int, Tensor] = {}
    values: list[float] = []
    for k in PARTS:
        affordable = len(x) * dim**2 <= MOST_PRODUCTS and k * dim <= MOST_CELLS / 2
        if k > 1 and not (affordable and 10 * k <= len(x)):
            break
        fits = [f.mixture(k, i).log_prob(held) for i, (f, held) in enumerate(fitters)]
        scores[k] = torch.cat(fits)
        values.append(float(torch.logaddexp(scores[k], wide[-1] - 5).mean()))
        if max(values[-2:]) < max(values):
            break
    groupings = {} if labels is None else _groupings(labels[: len(x)], fitters, wide[0])
    weights = _stack(torch.stack([*wide, *scores.values(), *groupings.values()], 1)).tolist()

    whole = Fitter(x)
    limits = zip(weights, WIDENINGS.items(), strict=False)
    chosen = [(min(max(w, least), most), whole.gaussian(v)) for w, (v, (least, most)) in limits]
    sizes = {k: w for k, w in zip(scores, weights[len(wide) :], strict=False) if k == 1 or w > 0.05}
    for columns, weight in zip(groupings, weights[len(wide) + len(scores) :], strict=True):
        if weight > 0.05 and labels is not None:
            chosen.append((weight, whole.grouped(labels[: len(x), columns])))
    room = MOST_CELLS // dim - sum(len(fit.weights) for _, fit in chosen[len(wide) :])
    repeats = max(1, min(3, room // sum(sizes)))
    for k, weight in sizes.items():
        n = 1 if k == 1 else repeats
        chosen += [(weight / n, whole.mixture(k, k + i)) for i in range(n)]
    weighted = (fit._replace(weights=weight * fit.weights) for weight, fit in chosen)
    return Parts(*map(torch.cat, zip(*weighted, strict=True)))


def _groupings(
    labels: Tensor, fitters: list[tuple[Fitter, Tensor]], fallback: Tensor
) -> dict[tuple[int, ...], Tensor]:
    """Group by one more column of labels while that helps. Returns each stage's held-out scores."""
    rows, dim = len(labels), fitters[0][1].shape[1]
    trained = [train for train, _ in folds(labels, 5)]
    found: dict[tuple[int, ...], Tensor] = {}
    chosen, best = tuple[int, ...](), -math.inf
    while rows * dim**2 <= MOST_PRODUCTS:
        trials = {}
        for column in set(range(min(labels.shape[1], MOST_GROUPED))) - set(chosen):
            columns = (*chosen, column)
            if 1 < len(labels[:, columns].unique(dim=0)) <= min(MOST_CELLS / 2 / dim, rows / 6):
                pairs = zip(fitters, trained, strict=False)
                fits = [f.grouped(own[:, columns]).log_prob(held) for (f, held), own in pairs]
                trials[columns] = torch.cat(fits)
        values = {c: float(torch.logaddexp(v, fallback - 3).mean()) for c, v in trials.items()}
        if not values or max(values.values()) <= best:
            break
        chosen = max(values, key=values.__getitem__)
        found[chosen], best = trials[chosen], values[chosen]
    return found


def _stack(scores: Tensor) -> Tensor:
    """Return the weights of the blend that best predicts rows with these log densities (N, M)."""
    weights = torch.ones_like(scores[0])
    # Half a row for each fit, so that none is ruled out by rows that happened not to need it.
    prior = 0.5 * (torch.arange(len(weights), device=weights.device) >= len(WIDENINGS))
    for _ in range(100):
        weights = (scores + weights.log()).softmax(1).sum(0) + prior
    return weights / weights.sum()
