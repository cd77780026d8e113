"""Fitting Gaussian mixtures to rows (N, D), in float64 on the CPU, with no hidden randomness."""

import functools
import math

import torch
from torch import Tensor
lazy from scipy.optimize import isotonic_regression

from probgen.data.persons import MIN_PERSONS
from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.maths.mixture import MIN_VARIANCE, Components
from probgen.tabular.sample import Sample

# A component is dropped if it has too few persons, or one has this share of it: its mean would put
# someone's row into the model's file.
MAX_SHARE = 0.7


def whitening(sample: Sample) -> Tensor:
    """Return the symmetric matrix that gives new rows a covariance of about I.

    A sample's smallest variances are too small, the more so the fewer rows it has for its columns.
    So each axis gets the variance that held-out rows show along it (Bartz, 2016).
    """

    x, folds = sample.x - sample.mean(sample.x), sample.folds(10)
    y = torch.nn.functional.pad(x, (0, 1), value=1)
    sums = [y[held].T * sample.weights[held] @ y[held] for held in folds]

    def moments(kept: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the mean and the principal axes of some folds."""
        total = functools.reduce(torch.add, kept)
        mean = total[-1, :-1] / total[-1, -1]
        scatter = total[:-1, :-1] - total[-1, -1] * mean.outer(mean)
        return mean, torch.linalg.eigh(scatter).eigenvectors

    squares = torch.zeros_like(x)
    for i, held in enumerate(folds):
        mean, axes = moments(sums[:i] + sums[i + 1 :])
        squares[held] = ((x[held] - mean) @ axes).square()
    variances = torch.from_numpy(isotonic_regression(sample.mean(squares).numpy()).x)
    axes = moments(sums)[1]
    return axes * variances.clamp(min=MIN_VARIANCE).rsqrt() @ axes.T


def kmeans(x: Tensor, k: int, seed: int) -> Tensor:
    """Return each row's component, one-hot, from a few rounds of k-means."""
    generator = torch.Generator().manual_seed(seed)
    centres = x[torch.randint(len(x), (1,), generator=generator, device=x.device)]
    distance = torch.cdist(x, centres)[:, 0]
    for _ in range(k - 1):  # Each next centre tends to be far from the others.
        centres = torch.cat(
            [centres, x[torch.multinomial(distance + 1e-9, 1, generator=generator)]]
        )
        distance = distance.minimum((x - centres[-1]).norm(dim=1))
    for _ in range(5):
        responsibilities = torch.nn.functional.one_hot(torch.cdist(x, centres).argmin(1), k).to(x)
        centres = responsibilities.T @ x / responsibilities.sum(0)[:, None].clamp(min=1)
    return responsibilities


class _Quadratic:
    """Sums and quadratic forms of the rows y = (x, 1), for K components.

    Both are linear in the products y_i y_j. With many components it pays to keep those, so that
    each is one matrix product. With few it does not, since they are slow to read.
    """

    def __init__(self, x: Tensor, k: int) -> None:
        self.y = torch.nn.functional.pad(x, (0, 1), value=1)
        self.i, self.j = torch.triu_indices(*[x.shape[1] + 1] * 2, device=x.device)
        self.products = self.y.T[self.i].mul_(self.y.T[self.j]).T if 6 * k > x.shape[1] else None

    def sums(self, weights: Tensor) -> Tensor:
        """Return the sums of y y^T, for weights (K, N)."""
        if self.products is None:
            return torch.stack([self.y.T * w @ self.y for w in weights])
        sums = weights.new_empty(len(weights), *[self.y.shape[1]] * 2)
        sums[:, self.i, self.j] = sums[:, self.j, self.i] = weights @ self.products
        return sums

    def squares(self, matrices: Tensor) -> Tensor:
        """Return |A y|^2, shape (N, K), for matrices (K, D, D + 1)."""
        if self.products is None:
            return torch.stack([(self.y @ a.T).square_().sum(1) for a in matrices], 1)
        form = (matrices.mT @ matrices)[:, self.i, self.j] * (1 + (self.i != self.j))
        return self.products @ form.T


def em(sample: Sample, responsibilities: Tensor, passes: int) -> tuple[Components, Tensor]:
    """Run EM on whitened rows from responsibilities (N, K). Return the fit and log p(x, k)."""
    x, counts, before = sample.x, sample.counts, -math.inf
    n, dim = counts.sum(), x.shape[1]
    eye, rows = torch.eye(dim).to(x), _Quadratic(x, responsibilities.shape[1])
    for _ in range(passes):
        sums = rows.sums(responsibilities.T * counts)
        sizes = sums[:, dim:, dim:] + 1e-9
        means = sums[:, :dim, dim:] / sizes
        scatter = sums[:, :dim, :dim] - sizes * means * means.mT
        # Each covariance is shrunk, by D rows' worth, towards their harmonic mean, which a few
        # wide components do not blur.
        pooled = (scatter.sum(0) + dim * eye) / (n + dim)
        precisions = ((scatter + dim * pooled) / (sizes + dim)).inverse()
        covariances = (scatter + dim * (sizes / n * precisions).sum(0).inverse()) / (sizes + dim)

        root, weights = torch.linalg.cholesky(covariances), sizes.flatten() / n
        centring = torch.cat([eye.expand_as(root), -means], -1)
        standard = torch.linalg.solve_triangular(root, centring, upper=False)
        constants = weights.log() - root.diagonal(dim1=1, dim2=2).log().sum(1) - dim * LOG_ROOT_2PI
        log_joint = rows.squares(standard).mul_(-0.5).add_(constants)
        responsibilities = log_joint.softmax(1)
        now = float(sample.mean(log_joint.amax(1) - responsibilities.amax(1).log()))
        if abs(now - before) < 1e-3:
            break
        before = now
    return Components(weights, means[..., 0], covariances), log_joint


class Fitter:
    """Fits mixtures of any size to one set of rows."""

    def __init__(self, sample: Sample) -> None:
        self.x, self.centre, matrix = sample.x, sample.mean(sample.x), whitening(sample)
        self.white = sample.having((sample.x - self.centre) @ matrix)
        self.colouring = matrix.inverse()

    def gaussian(self) -> Components:
        covariance = self.colouring @ self.colouring
        return Components(self.x.new_ones(1), self.centre[None], covariance[None])

    def mixture(self, k: int, seed: int) -> Components:
        if k == 1:
            return self.gaussian()
        # Clusters may show in either metric, so fits differ in which they start from.
        return self._from(kmeans(self.white.x if seed % 2 else self.x, k, seed), 30)

    def grouped(self, labels: Tensor, *, tied: bool) -> Components:
        """Return a component for each combination of labels (N, L), which then holds no other.

        Args:
            tied: Whether they share one covariance, as in linear discriminant analysis.
        """
        groups = labels.unique(dim=0, return_inverse=True)[1]
        responsibilities = torch.nn.functional.one_hot(groups).to(self.x)
        return self._tied(responsibilities) if tied else self._from(responsibilities, 1)

    def continued(self, fit: Components, passes: int) -> Components:
        """Run EM from the responsibilities that an earlier fit gives these rows."""
        if len(fit.weights) == 1:
            return self.gaussian()
        log_joint = fit.log_joint(self.x)
        if torch.equal(fit.covariances[0], fit.covariances[-1]):
            return self.grouped(log_joint.argmax(1, keepdim=True), tied=True)
        return self._from(log_joint.softmax(1), passes)

    def _tied(self, members: Tensor) -> Components:
        weights = members.T * self.white.weights
        means = weights @ self.x / weights.sum(1, keepdim=True)
        within = Fitter(self.white.having(self.x - members @ means)).gaussian().covariances
        fit = Components(self.white.mean(members), means, within.expand(len(means), -1, -1))
        return self._supported(fit, members) or self.gaussian()

    def _from(self, responsibilities: Tensor, passes: int) -> Components:
        fit, log_joint = em(self.white, responsibilities, passes)
        kept = self._supported(fit, log_joint.softmax(1))
        return kept.mapped(self.colouring, self.centre) if kept else self.gaussian()

    def _supported(self, fit: Components, responsibilities: Tensor) -> Components | None:
        """Return the components that have enough persons, if any has."""
        # A heavy row, or a group of many, is still one person's.
        persons, counts = self.white.persons, self.white.counts
        shares = responsibilities.new_zeros(int(persons.max()) + 1, len(fit.weights))
        number = shares.index_add(0, persons, responsibilities).clamp(max=1).sum(0)
        masses = shares.index_add(0, persons, responsibilities * counts[:, None])
        kept = (number > MIN_PERSONS - 0.5) & (masses.amax(0) < MAX_SHARE * masses.sum(0))
        return Components(*(v[kept] for v in fit)) if kept.any() else None
