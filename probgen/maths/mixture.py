"""Gaussian mixtures, whose densities, conditionals and best denoisers have closed forms.

The weights and the means may have batch dims, as they do given a context. Covariances never do.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.maths.prediction import Blend

MIN_VARIANCE = 1e-12
ROUNDING = 1e-13  # Of the largest variance.
CHUNK = 512  # Points whose densities are worked out at once.


class EigenMixture(NamedTuple):
    """K components in D dimensions, each N(mean, axes diag(variances) axes^T).

    The noisy state x_t = signal * x_0 + noise * eps is again a mixture, with the same axes and the
    variances signal^2 * variances + noise^2, so no matrix is factorised after the start.
    """

    log_weights: Tensor  # (..., K)
    means: Tensor  # (..., K, D)
    axes: Tensor  # (K, D, D), with unit vectors as columns.
    variances: Tensor  # (K, D), along the axes.

    @classmethod
    def of(cls, weights: Tensor, means: Tensor, covariances: Tensor) -> Self:
        variances, axes = torch.linalg.eigh(covariances)
        log_weights = (weights / weights.sum(-1, keepdim=True)).log()
        return cls(log_weights, means, axes, variances.clamp(min=0))

    def components(self) -> Components:
        covariances = self.axes * self.variances[:, None] @ self.axes.mT
        return Components(self.log_weights.exp(), self.means, covariances)

    def log_joint(self, x: Tensor) -> Tensor:
        """Return log p(x, k), shape (..., K)."""
        return self._log_joint(self._along_axes(x, 1), self.variances)

    def log_prob(self, x: Tensor) -> Tensor:
        return self.log_joint(x).logsumexp(-1)

    def sample(self, n: int) -> Tensor:
        k = torch.multinomial(self.log_weights.exp(), n, replacement=True)
        return self.point(k, torch.randn_like(self.means[k]))

    def pick(self, u: Tensor) -> Tensor:
        """Turn uniform numbers into components, each with its weight."""
        return (self.log_weights.exp().cumsum(-1)[..., :-1] < u[..., None]).sum(-1)

    def point(self, k: Tensor, noise: Tensor) -> Tensor:
        """Return the draw of component k that standard normal noise (..., D) makes."""
        chosen = (k[..., None] == torch.arange(len(self.axes), device=k.device)).to(noise)
        along = chosen[..., None] * self.variances.sqrt() * noise[..., None, :]
        centre = (chosen[..., None, :] @ self.means)[..., 0, :]
        return centre + torch.einsum("...kj,kij->...i", along, self.axes)

    def denoise(self, x_t: Tensor, at: Blend) -> Tensor:
        """Return E[p * x_0 + q * eps | x_t] for rows (..., D), with `at` broadcast against them."""
        numbers = (v.to(x_t) if isinstance(v, Tensor) else x_t.new_full((), v) for v in at[:4])
        signal, noise, p, q = (v[..., None] for v in numbers)
        offset = self._along_axes(x_t, signal)
        variances = signal**2 * self.variances + noise**2
        responsibilities = self._log_joint(offset, variances).softmax(-1)
        # Within a component, the target's regression on x_t: covariance over variance.
        slope = (p * signal * self.variances + q * noise) / variances
        within = torch.einsum(
            "...kj,kij->...i", responsibilities[..., None] * slope * offset, self.axes
        )
        return within + p[..., 0] * (responsibilities[..., None, :] @ self.means)[..., 0, :]

    def _along_axes(self, x: Tensor, signal: Tensor | float) -> Tensor:
        """Return x - signal * mean_k in each component's own axes, shape (..., K, D)."""
        centres = torch.einsum("...ki,kij->...kj", self.means, self.axes)
        return torch.einsum("...i,kij->...kj", x, self.axes) - signal * centres

    def _log_joint(self, offset: Tensor, variances: Tensor) -> Tensor:
        cells = offset.square() / variances + variances.log()
        return self.log_weights - cells.sum(-1) / 2 - offset.shape[-1] * LOG_ROOT_2PI


class Components(NamedTuple):
    """A mixture by its covariances, as it is fitted and conditioned."""

    weights: Tensor  # (K,), or (N, K) for a law of each row's own.
    means: Tensor  # (K, D), or (N, K, D).
    covariances: Tensor  # (K, D, D)

    def of_rows(self, rows: Any) -> Components:
        if self.weights.ndim == 1:
            return self
        return self._replace(weights=self.weights[rows], means=self.means[rows])

    def definite(self) -> EigenMixture:
        """Return it with no variance below rounding, as dependent columns would have."""
        mixture = EigenMixture.of(*self)
        least = (ROUNDING * mixture.variances.amax(1, keepdim=True)).clamp(min=MIN_VARIANCE)
        return mixture._replace(variances=mixture.variances.maximum(least))

    def log_joint(self, x: Tensor) -> Tensor:
        """Return log p(x, k) for a point in each row, (N, D), or for several, (N, n, D)."""
        whole, chunks = self.definite(), []
        size = max(1, CHUNK // x[0, ..., 0].numel())
        for start in range(0, len(x), size):
            rows, mixture = (slice(start, start + size), *[None] * (x.ndim - 2)), whole
            if self.weights.ndim > 1:
                mixture = EigenMixture(whole.log_weights[rows], whole.means[rows], *whole[2:])
            chunks.append(mixture.log_joint(x[rows[0]]))
        return torch.cat(chunks)

    def log_prob(self, x: Tensor) -> Tensor:
        return self.log_joint(x).logsumexp(-1)

    def mapped(self, matrix: Tensor, shift: Tensor) -> Components:
        """Return the law of x @ matrix + shift."""
        covariances = matrix.T @ self.covariances @ matrix
        return Components(self.weights, self.means @ matrix + shift, covariances)

    def within(self, kept: Tensor | slice) -> Components:
        """Return the law of some columns."""
        covariances = self.covariances[:, kept][:, :, kept]
        return Components(self.weights, self.means[..., kept], covariances)


class Experts(NamedTuple):
    """The law of x given a context c, from joint mixtures of the two (Ghahramani and Jordan, 1993).

    Each component is a linear regression, weighted by how likely it finds c. The components belong
    to M separate mixtures, the members of an ensemble, whose total weights do not depend on c.
    """

    gate: EigenMixture  # Of c.
    sizes: list[int]  # Of the members, whose components lie together.
    slopes: Tensor  # (K, C, D)
    residual: EigenMixture  # Of x, at c = 0.

    @classmethod
    def of(cls, joint: Components, members: Tensor, given: int) -> Self:
        """The last `given` columns are the context. `members` numbers each component's mixture."""
        x, c = slice(-given), slice(-given, None)
        covariances = joint.covariances
        slopes = torch.linalg.solve(covariances[:, c, c], covariances[:, c, x])
        intercepts = joint.means[:, x] - (joint.means[:, None, c] @ slopes)[:, 0]
        left = covariances[:, x, x] - covariances[:, x, c] @ slopes
        gate, residual = (
            joint.within(c).definite(),
            Components(joint[0], intercepts, left).definite(),
        )
        return cls(gate, members.unique(return_counts=True)[1].tolist(), slopes, residual)

    def given(self, context: Tensor) -> EigenMixture:
        """Return the law of x for contexts (..., C)."""
        logits, priors = (
            v.split(self.sizes, -1) for v in (self.gate.log_joint(context), self.gate.log_weights)
        )
        log_weights = [
            v.log_softmax(-1) + p.logsumexp(0) for v, p in zip(logits, priors, strict=True)
        ]
        means = self.residual.means + torch.einsum("...c,kcd->...kd", context, self.slopes)
        return self.residual._replace(log_weights=torch.cat(log_weights, -1), means=means)
