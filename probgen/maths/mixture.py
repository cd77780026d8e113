"""A Gaussian mixture, whose density and best denoiser are exact at every level of noise.

Part k is N(mean_k, axes_k diag(variances_k) axes_k^T). The noisy state
x_t = signal * x_0 + noise * eps is again a mixture, with the same axes and the variances
signal^2 * variances_k + noise^2, so no matrix is factorised after the start.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.maths.prediction import Blend

LEAST_VARIANCE = 1e-12


class Mixture(NamedTuple):
    """K parts in D dimensions."""

    log_weights: Tensor  # (K,)
    means: Tensor  # (K, D)
    axes: Tensor  # (K, D, D), with unit vectors as columns.
    variances: Tensor  # (K, D), along the axes.

    @classmethod
    def of(cls, weights: Tensor, means: Tensor, covariances: Tensor) -> Self:
        variances, axes = torch.linalg.eigh(covariances)
        return cls((weights / weights.sum()).log(), means, axes, variances.clamp(min=0))

    def parts(self) -> Parts:
        covariances = self.axes * self.variances[:, None] @ self.axes.mT
        return Parts(self.log_weights.exp(), self.means, covariances)

    def log_prob(self, x: Tensor) -> Tensor:
        return self._weigh(self._along_axes(x, 1), self.variances).logsumexp(-1)

    def sample(self, n: int) -> Tensor:
        k = torch.multinomial(self.log_weights.exp(), n, replacement=True)
        along = self.variances[k].sqrt() * torch.randn_like(self.means[k])
        return self.means[k] + (self.axes[k] @ along[..., None])[..., 0]

    def denoise(self, x_t: Tensor, at: Blend) -> Tensor:
        """Return E[p * x_0 + q * eps | x_t] for rows (..., D), with `at` broadcast against them."""
        numbers = (v.to(x_t) if isinstance(v, Tensor) else x_t.new_full((), v) for v in at[:4])
        signal, noise, p, q = (v[..., None] for v in numbers)
        offset = self._along_axes(x_t, signal)
        spread = signal**2 * self.variances + noise**2
        share = self._weigh(offset, spread).softmax(-1)
        # Within a part, the target's regression on x_t: covariance over variance.
        slope = (p * signal * self.variances + q * noise) / spread
        within = torch.einsum("...kj,kij->...i", share[..., None] * slope * offset, self.axes)
        return within + p[..., 0] * (share @ self.means)

    def _along_axes(self, x: Tensor, signal: Tensor | float) -> Tensor:
        """Return x - signal * mean_k in each part's own axes, shape (..., K, D)."""
        centres = torch.einsum("ki,kij->kj", self.means, self.axes)
        return torch.einsum("...i,kij->...kj", x, self.axes) - signal * centres

    def _weigh(self, offset: Tensor, spread: Tensor) -> Tensor:
        cells = offset.square() / spread + spread.log()
        return self.log_weights - cells.sum(-1) / 2 - offset.shape[-1] * LOG_ROOT_2PI


class Parts(NamedTuple):
    """A mixture by its covariances, as it is fitted and conditioned."""

    weights: Tensor
    means: Tensor
    covariances: Tensor

    def log_prob(self, x: Tensor) -> Tensor:
        mixture = Mixture.of(*self)
        mixture.variances.clamp_(min=LEAST_VARIANCE)
        return torch.cat([mixture.log_prob(some) for some in x.split(512)])

    def mapped(self, matrix: Tensor, shift: Tensor) -> Parts:
        """Return the law of x @ matrix + shift."""
        return Parts(
            self.weights, self.means @ matrix + shift, matrix.T @ self.covariances @ matrix
        )

    def within(self, kept: Tensor) -> Parts:
        """Return the law of the columns that a mask keeps."""
        return Parts(self.weights, self.means[:, kept], self.covariances[:, kept][:, :, kept])
