"""Fitting Gaussian mixtures to rows (N, D), in float64 on the CPU, with no hidden randomness."""

import math

import torch
from torch import Tensor
lazy from scipy.optimize import isotonic_regression

from probgen.algorithms.tabular.sample import Sample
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


def whitening(sample: Sample) -> Tensor:
    """Return the symmetric matrix that gives new rows a covariance of about I.

    A sample's smallest variances are too small, the more so the fewer rows it has for its columns.
    So each axis gets the variance that held-out rows show along it (Bartz, 2016).
    """

    def axes(rows: Sample) -> Tensor:
        centred = rows.x - rows.mean(rows.x)
        return torch.linalg.eigh(centred.T * rows.weights @ centred).eigenvectors

    squares = torch.zeros_like(sample.x)
    for held in sample.folds(10):
        train = sample.take(~held)
        squares[held] = ((sample.x[held] - train.mean(train.x)) @ axes(train)).square()
    variances = torch.from_numpy(isotonic_regression(sample.mean(squares).numpy()).x)
    own = axes(sample)
    return own * variances.clamp(min=LEAST_VARIANCE).rsqrt() @ own.T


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


def improve(sample: Sample, shares: Tensor, passes: int) -> tuple[Parts, Tensor]:
    """Run EM on whitened rows from each row's shares (N, K). Return the parts and log p(x, k).

    With y = (x, 1), both a part's sums and its log density are linear in the products y_i y_j, so
    each half of a pass is one matrix product.
    """
    x, counts, before = sample.x, sample.counts, -math.inf
    n, dim = counts.sum(), x.shape[1]
    y, eye = torch.nn.functional.pad(x, (0, 1), value=1), torch.eye(dim).to(x)
    i, j = torch.triu_indices(dim + 1, dim + 1, device=x.device)
    products = y.T[i].mul_(y.T[j]).T
    sums = x.new_empty(shares.shape[1], dim + 1, dim + 1)
    for _ in range(passes):
        sums[:, i, j] = sums[:, j, i] = shares.T * counts @ products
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
        now = float(sample.mean(log_parts.amax(1) - shares.amax(1).log()))
        if abs(now - before) < 1e-3:
            break
        before = now
    return Parts(weights, means[..., 0], covariances), log_parts


class Fitter:
    """Fits mixtures of any size to one set of rows."""

    def __init__(self, sample: Sample) -> None:
        self.x, self.centre, matrix = sample.x, sample.mean(sample.x), whitening(sample)
        self.white = sample.having((sample.x - self.centre) @ matrix)
        self.colouring = matrix.inverse()

    def gaussian(self, widening: float = 1) -> Parts:
        covariance = widening * self.colouring @ self.colouring
        return Parts(self.x.new_ones(1), self.centre[None], covariance[None])

    def mixture(self, parts: int, seed: int) -> Parts:
        if parts == 1:
            return self.gaussian()
        # Clusters may show in either metric, so fits differ in which they start from.
        return self._from(clusters(self.white.x if seed % 2 else self.x, parts, seed), 30)

    def grouped(self, labels: Tensor) -> Parts:
        """Return a part for each combination of labels (N, L), which then holds no other."""
        groups = labels.unique(dim=0, return_inverse=True)[1]
        return self._from(torch.nn.functional.one_hot(groups).to(self.x), 1)

    def _from(self, shares: Tensor, passes: int) -> Parts:
        found, log_parts = improve(self.white, shares, passes)
        rows = found.weights * len(self.x)
        if (counts := self.white.counts).max() > 1:  # A heavy row is still one person's.
            rows = counts.clamp(max=1) @ log_parts.softmax(1)
        kept = rows >= LEAST_ROWS
        return Parts(*(v[kept] for v in found)).mapped(self.colouring, self.centre)


def stacked(sample: Sample, labels: Tensor | None = None) -> Parts:
    """Return a blend of mixtures of several sizes, weighted by cross-validation.

    Separate fits err in different places, so the blend does better than the best of them
    (Smyth and Wolpert, 1999). With the rows' labels, (N, L), some fits have a part for each group.
    """
    dim = sample.x.shape[1]
    sample = sample.take(slice(min(MOST_PRODUCTS // dim**2, 40_000) if dim <= 100 else 40_000))
    x = sample.x
    folds = sample.folds(5)[: max(1, min(5, 8000 // len(x)))]
    fitters = [(Fitter(sample.take(~held)), held) for held in folds]
    tested = sample.take(torch.cat([held.nonzero()[:, 0] for held in folds]))

    wide = [torch.cat([f.gaussian(w).log_prob(x[held]) for f, held in fitters]) for w in WIDENINGS]
    scores: dict[int, Tensor] = {}
    values: list[float] = []
    for k in PARTS:
        affordable = len(x) * dim**2 <= MOST_PRODUCTS and k * dim <= MOST_CELLS / 2
        if k > 1 and not (affordable and 10 * k <= sample.counts.sum()):
            break
        fits = [f.mixture(k, i).log_prob(x[held]) for i, (f, held) in enumerate(fitters)]
        scores[k] = torch.cat(fits)
        values.append(float(tested.mean(torch.logaddexp(scores[k], wide[-1] - 5))))
        if max(values[-2:]) < max(values):
            break
    groupings = (
        {} if labels is None else _groupings(x, labels[: len(x)], fitters, tested.having(wide[0]))
    )
    weights = _stack(
        tested.having(torch.stack([*wide, *scores.values(), *groupings.values()], 1))
    ).tolist()

    whole = Fitter(sample)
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
    x: Tensor, labels: Tensor, fitters: list[tuple[Fitter, Tensor]], fallback: Sample
) -> dict[tuple[int, ...], Tensor]:
    """Group by one more column of labels while that helps. Returns each stage's held-out scores."""
    rows, dim = x.shape
    found: dict[tuple[int, ...], Tensor] = {}
    chosen, best = tuple[int, ...](), -math.inf
    while rows * dim**2 <= MOST_PRODUCTS:
        trials = {}
        for column in set(range(min(labels.shape[1], MOST_GROUPED))) - set(chosen):
            columns = (*chosen, column)
            if 1 < len(labels[:, columns].unique(dim=0)) <= min(MOST_CELLS / 2 / dim, rows / 6):
                own = labels[:, columns]
                fits = [f.grouped(own[~held]).log_prob(x[held]) for f, held in fitters]
                trials[columns] = torch.cat(fits)
        values = {
            c: float(fallback.mean(torch.logaddexp(v, fallback.x - 3))) for c, v in trials.items()
        }
        if not values or max(values.values()) <= best:
            break
        chosen = max(values, key=values.__getitem__)
        found[chosen], best = trials[chosen], values[chosen]
    return found


def _stack(scores: Sample) -> Tensor:
    """Return the weights of the blend that best predicts rows with these log densities (N, M)."""
    weights = torch.ones_like(scores.x[0])
    # Half a row for each fit, so that none is ruled out by rows that happened not to need it.
    prior = 0.5 * (torch.arange(len(weights), device=weights.device) >= len(WIDENINGS))
    for _ in range(100):
        weights = scores.counts @ (scores.x + weights.log()).softmax(1) + prior
    return weights / weights.sum()
