"""Univariate Gaussians, elementwise and by mean and log-variance, and a linear Gaussian model."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


def variance_kl(log_ratio: Tensor) -> Tensor:
    """Return KL(N(0, r) || N(0, 1)) = (r - 1 - log r) / 2, from log r."""
    # Near r = 1 the plain form cancels to rounding noise.
    return (log_ratio.expm1() - log_ratio) / 2


def standard_kl(mean: Tensor, logvar: Tensor) -> Tensor:
    """Return KL(N(mean, exp(logvar)) || N(0, 1))."""
    return torch.addcmul(variance_kl(logvar), mean, mean, value=0.5)


def kl(mean_q: Tensor, logvar_q: Tensor, mean_p: Tensor, logvar_p: Tensor) -> Tensor:
    """Return KL(q || p), which is unchanged by the map that makes p standard."""
    return standard_kl((mean_q - mean_p) * (-logvar_p / 2).exp(), logvar_q - logvar_p)


def product(
    mean_a: Tensor, logvar_a: Tensor, mean_b: Tensor, logvar_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the mean and log-variance of the normalised product of two densities.

    Precisions add, and each mean counts by its share of the precision.
    """
    share_b = (logvar_a - logvar_b).sigmoid()
    return mean_a + share_b * (mean_b - mean_a), -torch.logaddexp(-logvar_a, -logvar_b)


class LinearGaussian(NamedTuple):
    """x ~ N(intercept + context @ slopes, covariance)."""

    intercept: Tensor  # (D,)
    slopes: Tensor  # (C, D)
    covariance: Tensor  # (D, D)

    @classmethod
    def of_joint(cls, mean: Tensor, covariance: Tensor, dim: int) -> Self:
        """Condition a Gaussian's first `dim` columns on the others, of which there may be none."""
        x, c = slice(dim), slice(dim, None)
        slopes = torch.linalg.solve(covariance[c, c], covariance[c, x])
        return cls(mean[x] - mean[c] @ slopes, slopes, covariance[x, x] - covariance[x, c] @ slopes)

    def factors(self, latents: int) -> tuple[Tensor, Tensor]:
        """Return loadings (latents, D) and noise variances (D,) with about this covariance.

        It is probabilistic PCA (Tipping and Bishop, 1999), with each column in units of its spread
        given the others. The factors' posterior is diagonal, and D - 1 of them make it exact.
        """
        unit = self.covariance.inverse().diagonal().rsqrt()
        variances, axes = torch.linalg.eigh(self.covariance / unit.outer(unit))
        left_out = max(1, len(unit) - latents)
        noise = variances[:left_out].mean()
        loadings = (axes * (variances - noise).clamp(min=0).sqrt()).T[left_out:].flip(0) * unit
        spare = loadings.new_zeros(latents - len(loadings), len(unit))
        return torch.cat([loadings, spare]), noise * unit**2

    def factor_kl(self, latents: int) -> float:
        """Return the KL divergence to the factor model that `factors` gives."""
        loadings, noise = self.factors(latents)
        ratio = torch.linalg.solve(loadings.T @ loadings + noise.diag(), self.covariance)
        return float(ratio.trace() - len(ratio) - ratio.logdet()) / 2
