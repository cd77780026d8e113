"""Gaussian mixtures fitted to draws, one per group, as Metropolis and importance proposals."""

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
MIN_WEIGHT = 0.02  # Of the defensive components, which keep importance weights bounded.
SOBOL_BITS = 30


class Proposal:
    """Mixtures of K components in d dimensions. Points have shape (n, groups, d).

    Args:
        log_weights: Shape (groups, K).
        means, scale_trils: Shapes (groups, K, d) and (groups, K, d, d), as Cholesky factors.
    """

    def __init__(self, log_weights: Tensor, means: Tensor, scale_trils: Tensor) -> None:
        self.log_weights, self.means, self.scale_trils = log_weights, means[..., None], scale_trils
        identity = torch.eye(means.shape[-1]).to(means)
        inverse = torch.linalg.solve_triangular(
            scale_trils, identity.expand_as(scale_trils), upper=False
        )
        self._inverse, self._shift = inverse.flatten(1, 2), -(inverse @ self.means).flatten(1, 2)
        log_normaliser = (scale_trils.diagonal(0, -2, -1).log() + LOG_ROOT_2PI).sum(-1)
        self._log_coefficients = (log_weights - log_normaliser)[..., None]

    def log_prob(self, z: Tensor) -> Tensor:
        log_probs = []
        for chunk in self._chunks(len(z)):
            joint = self.log_joint(z[:, chunk].permute(1, 2, 0), chunk)
            top = joint.amax(1, keepdim=True)
            log_probs.append(joint.sub_(top).clamp_(min=-50).exp_().sum(1).log_() + top[:, 0])
        return torch.cat(log_probs).T

    def log_joint(self, columns: Tensor, groups: slice = slice(None)) -> Tensor:
        """Map points as columns, (groups, d, n), to each component's weighted log density."""
        white = torch.baddbmm(self._shift[groups], self._inverse[groups], columns)
        squares = white.unflatten(1, self.means.shape[1:3]).square_().sum(2)
        return squares.mul_(-0.5).add_(self._log_coefficients[groups])

    def sample(self, n: int, *, stratified: bool = False) -> Tensor:
        """Draw n points. `stratified` is randomised quasi-Monte Carlo, by shifted Sobol points."""
        (groups, _, dim, _), device = self.means.shape, self.means.device
        if stratified and dim < torch.quasirandom.SobolEngine.MAXDIM:
            shift = torch.randint(1 << SOBOL_BITS, (groups, dim + 1, 1), device=device)
            uniforms = (
                (_sobol(n, dim + 1).to(device) ^ shift).double().add_(0.5).div_(1 << SOBOL_BITS)
            )
        else:
            uniforms = torch.rand(groups, dim + 1, n, dtype=torch.float64, device=device)
        edges, samples = self.log_weights.exp().cumsum(1)[:, :-1, None], []
        for chunk in self._chunks(n):
            component = (uniforms[chunk, -1:] > edges[chunk]).sum(1)[:, None, None]
            noise = torch.special.ndtri(uniforms[chunk, :-1].clamp(min=1e-300))
            means, scale_trils = (v[chunk].flatten(1, 2) for v in (self.means, self.scale_trils))
            by_component = torch.baddbmm(means, scale_trils, noise).unflatten(1, (-1, dim))
            samples.append(by_component.gather(1, component.expand(-1, 1, dim, n))[:, 0])
        return torch.cat(samples).permute(2, 0, 1)

    def _chunks(self, n: int) -> Iterator[slice]:
        return pieces(len(self.means), max(1, MAX_CELLS // (n * self.means[0].numel())))


def fit(draws: Tensor, components: int, inflation: float = 1.0) -> Proposal:
    """Fit a proposal to draws of shape (n, groups, d), which may be autocorrelated.

    It combines one Gaussian, a mixture fitted by EM, and two wide defensive Gaussians: the group's
    own, and one pooled over all groups, which covers modes that a group has not visited. The
    weights are fitted to the last third of the draws, which EM has not seen.
    """
    draws = draws[:: math.ceil(len(draws) / MAX_ROWS)]
    n, groups, dim = draws.shape
    components = min(components, n // (10 * (dim + 1)))
    centres = draws.mean(0)
    sds = draws.std(0).maximum(1e-14 * centres.abs()).clamp(min=1e-100)
    size = max(1, MAX_CELLS // (n * dim * max(1, components)))
    within, between = sds.square().mean(0), centres.var(0, correction=0)
    pooled = centres.mean(0), 1.3 * (within * (1 if groups > 1 else 9) + between).sqrt()
    parameters = []
    for chunk in pieces(groups, size):
        centre, sd = centres[chunk, None], sds[chunk, None]
        columns = ((draws[:, chunk] - centres[chunk]) / sds[chunk]).permute(1, 2, 0).contiguous()
        defensive = (pooled[0] - centre) / sd, torch.diag_embed(pooled[1] / sd)
        log_weights, means, scale_trils = _fit_standardised(
            columns, components, defensive, inflation
        )
        parameters.append((log_weights, centre + sd * means, sd[..., None] * scale_trils))
    return Proposal(*map(torch.cat, zip(*parameters, strict=True)))


def _fit_standardised(
    columns: Tensor, components: int, pooled: tuple, inflation: float
) -> tuple[Tensor, ...]:
    train, test = columns.tensor_split([2 * columns.shape[2] // 3], 2)
    _, mean, scale_tril = _m_step(columns, torch.ones_like(columns[:, :1]))
    gaussians = [(mean, 2 * scale_tril), pooled, (mean, inflation * scale_tril)]
    if components > 1:
        _, means, scale_trils = _em(train.contiguous(), components)
        gaussians.append((means, 1.05 * inflation * scale_trils))
    means, scale_trils = map(torch.cat, zip(*gaussians, strict=True), (1, 1), strict=True)
    log_weights = torch.zeros_like(means[..., 0])
    densities = Proposal(log_weights, means, scale_trils).log_joint(test).softmax(1)
    weights = log_weights.softmax(1)
    for _ in range(2 * ITERATIONS):
        total = weights[:, None] @ densities
        weights = weights * (densities @ total.reciprocal().mT)[..., 0] / test.shape[2]
    weights[:, :2] += MIN_WEIGHT
    weights[:, 2:] += MIN_WEIGHT / 4
    return weights.log().log_softmax(1), means, scale_trils


def _em(columns: Tensor, components: int) -> tuple[Tensor, ...]:
    # As in k-means++, each seed is drawn far from those before.
    distances = [torch.full_like(columns[:, 0], 1e300)]
    for _ in range(components):
        nearest = torch.stack(distances).amin(0)
        seed = (nearest * torch.rand_like(nearest)).argmax(1)[:, None, None]
        distances.append((columns - columns.take_along_dim(seed, 2)).square().sum(1))
    responsibilities = (-10 * torch.stack(distances[1:], 1)).softmax(1)
    for _ in range(ITERATIONS):
        joint = Proposal(*_m_step(columns, responsibilities)).log_joint(columns)
        responsibilities = joint.softmax(1)
    return _m_step(columns, responsibilities)


def _m_step(columns: Tensor, responsibilities: Tensor) -> tuple[Tensor, ...]:
    """EM's M-step: log weights, means and Cholesky factors, shrunk to the pooled covariance."""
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
