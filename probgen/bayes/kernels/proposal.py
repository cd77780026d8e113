"""Gaussian mixtures fitted to draws, one for each group, as proposals for jumps and weights."""

import math
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.runtime.chunks import pieces

MAX_ROWS = 3000
MAX_CELLS = 1 << 19  # In the work on one chunk of groups.
ITERATIONS = 10
MIN_WEIGHT = 0.02  # Of the wide components, which keep importance weights bounded.
SOBOL_BITS = 30


class Proposal:
    """Mixtures of K components in d dimensions. Points have shape (n, groups, d).

    Args:
        log_weights: Shape (groups, K).
        means, roots: Shapes (groups, K, d) and (groups, K, d, d); a root is a Cholesky factor.
    """

    def __init__(self, log_weights: Tensor, means: Tensor, roots: Tensor) -> None:
        self.log_weights, self.means, self.roots = log_weights, means[..., None], roots
        identity = torch.eye(means.shape[-1]).to(means)
        inverse = torch.linalg.solve_triangular(roots, identity.expand_as(roots), upper=False)
        self._inverse, self._shift = inverse.flatten(1, 2), -(inverse @ self.means).flatten(1, 2)
        volume = (roots.diagonal(0, -2, -1).log() + LOG_ROOT_2PI).sum(-1)
        self._heights = (log_weights - volume)[..., None]

    def log_prob(self, z: Tensor) -> Tensor:
        found = []
        for some in self._chunks(len(z)):
            joint = self.log_joint(z[:, some].permute(1, 2, 0), some)
            top = joint.amax(1, keepdim=True)
            found.append(joint.sub_(top).clamp_(min=-50).exp_().sum(1).log_() + top[:, 0])
        return torch.cat(found).T

    def log_joint(self, columns: Tensor, groups: slice = slice(None)) -> Tensor:
        """Map points as columns, (groups, d, n), to each component's weighted log density."""
        white = torch.baddbmm(self._shift[groups], self._inverse[groups], columns)
        squares = white.unflatten(1, self.means.shape[1:3]).square_().sum(2)
        return squares.mul_(-0.5).add_(self._heights[groups])

    def sample(self, n: int, *, stratified: bool = False) -> Tensor:
        """Draw n points. Stratified, they are randomly shifted Sobol points, each with this law."""
        (groups, _, dim, _), device = self.means.shape, self.means.device
        if stratified and dim < torch.quasirandom.SobolEngine.MAXDIM:
            shift = torch.randint(1 << SOBOL_BITS, (groups, dim + 1, 1), device=device)
            cube = (_sobol(n, dim + 1).to(device) ^ shift).double().add_(0.5).div_(1 << SOBOL_BITS)
        else:
            cube = torch.rand(groups, dim + 1, n, dtype=torch.float64, device=device)
        edges, found = self.log_weights.exp().cumsum(1)[:, :-1, None], []
        for some in self._chunks(n):
            component = (cube[some, -1:] > edges[some]).sum(1)[:, None, None]
            noise = torch.special.ndtri(cube[some, :-1].clamp(min=1e-300))
            means, roots = (v[some].flatten(1, 2) for v in (self.means, self.roots))
            each = torch.baddbmm(means, roots, noise).unflatten(1, (-1, dim))
            found.append(each.gather(1, component.expand(-1, 1, dim, n))[:, 0])
        return torch.cat(found).permute(2, 0, 1)

    def _chunks(self, n: int) -> Iterator[slice]:
        return pieces(len(self.means), max(1, MAX_CELLS // (n * self.means[0].numel())))


def fit(draws: Tensor, components: int, widen: float = 1.0) -> Proposal:
    """Fit a proposal to draws of shape (n, groups, d), of which neighbours may be alike.

    It blends one Gaussian, a mixture fitted by EM, and two wide Gaussians: the group's own, and
    that of all groups together, which finds modes that a group has not visited. The last third of
    the draws, which the mixture has not seen, set the shares.
    """
    draws = draws[:: math.ceil(len(draws) / MAX_ROWS)]
    n, groups, dim = draws.shape
    components = min(components, n // (10 * (dim + 1)))
    centres = draws.mean(0)
    sds = draws.std(0).maximum(1e-14 * centres.abs()).clamp(min=1e-100)
    size = max(1, MAX_CELLS // (n * dim * max(1, components)))
    within, between = sds.square().mean(0), centres.var(0, correction=0)
    pooled = centres.mean(0), 1.3 * (within * (1 if groups > 1 else 9) + between).sqrt()
    found = []
    for some in pieces(groups, size):
        centre, sd = centres[some, None], sds[some, None]
        columns = ((draws[:, some] - centres[some]) / sds[some]).permute(1, 2, 0).contiguous()
        common = (pooled[0] - centre) / sd, torch.diag_embed(pooled[1] / sd)
        log_weights, means, roots = _blend(columns, components, common, widen)
        found.append((log_weights, centre + sd * means, sd[..., None] * roots))
    return Proposal(*map(torch.cat, zip(*found, strict=True)))


def _blend(columns: Tensor, components: int, common: tuple, widen: float) -> tuple[Tensor, ...]:
    seen, unseen = columns.tensor_split([2 * columns.shape[2] // 3], 2)
    _, mean, root = _maximise(columns, torch.ones_like(columns[:, :1]))
    parts = [(mean, 2 * root), common, (mean, widen * root)]
    if components > 1:
        _, means, roots = _em(seen.contiguous(), components)
        parts.append((means, 1.05 * widen * roots))
    means, roots = map(torch.cat, zip(*parts, strict=True), (1, 1), strict=True)
    log_weights = torch.zeros_like(means[..., 0])
    densities = Proposal(log_weights, means, roots).log_joint(unseen).softmax(1)
    weights = log_weights.softmax(1)
    for _ in range(2 * ITERATIONS):
        total = weights[:, None] @ densities
        weights = weights * (densities @ total.reciprocal().mT)[..., 0] / unseen.shape[2]
    weights[:, :2] += MIN_WEIGHT
    weights[:, 2:] += MIN_WEIGHT / 4
    return weights.log().log_softmax(1), means, roots


def _em(columns: Tensor, components: int) -> tuple[Tensor, ...]:
    # As in k-means++, each seed is drawn far from those before.
    distances = [torch.full_like(columns[:, 0], 1e300)]
    for _ in range(components):
        nearest = torch.stack(distances).amin(0)
        seed = (nearest * torch.rand_like(nearest)).argmax(1)[:, None, None]
        distances.append((columns - columns.take_along_dim(seed, 2)).square().sum(1))
    responsibilities = (-10 * torch.stack(distances[1:], 1)).softmax(1)
    for _ in range(ITERATIONS):
        joint = Proposal(*_maximise(columns, responsibilities)).log_joint(columns)
        responsibilities = joint.softmax(1)
    return _maximise(columns, responsibilities)


def _maximise(columns: Tensor, responsibilities: Tensor) -> tuple[Tensor, ...]:
    """Return weights, means and roots. Covariances are shrunk to the one within components."""
    dim, n = columns.shape[1:]
    counts = responsibilities.sum(2, keepdim=True) + 1e-6
    means = responsibilities @ columns.mT / counts
    weighted = (responsibilities[:, :, None] * columns[:, None]).flatten(1, 2)
    scatter = (weighted @ columns.mT).unflatten(1, (-1, dim))
    scatter = scatter - counts[..., None] * means[..., None] * means[..., None, :]
    within = scatter.sum(1, keepdim=True) / n
    ridge = 1e-10 + (0.1 if n < 3 * dim else 0)
    within = within + ridge * torch.eye(dim).to(within)
    covariances = (scatter + (dim + 2) * within) / (counts[..., None] + dim + 2)
    return (counts[..., 0] / n).log(), means, torch.linalg.cholesky(covariances)


@lru_cache(maxsize=4)
def _sobol(n: int, dim: int) -> Tensor:
    points = torch.quasirandom.SobolEngine(dim).draw(n, dtype=torch.float64)
    return (points.T * (1 << SOBOL_BITS)).long()
