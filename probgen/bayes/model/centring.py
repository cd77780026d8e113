"""Automatic partial non-centring of latents whose prior scale is itself a latent.

Such a latent x ~ N(loc, scale^2) makes a funnel where the data say little about it. Writing
x = loc + scale * u removes that funnel, and makes another where the data say much. So the rest of
the model is summarised, for each cell, by a Gaussian pseudo-likelihood, whose log is

    slope * (x - centre) - precision * (x - centre)^2 / 2,

and u standardises x under the prior times that. With no precision this is the non-centred form, and
with a large one the centred form. Any summary leaves the posterior as it is. A gamma, beta or
Dirichlet prior has its Laplace approximation in place of loc and scale.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Cauchy, Laplace, MultivariateNormal, Normal, StudentT
from torch.linalg import solve_triangular

from probgen.bayes.model import log_gamma
from probgen.bayes.model.densities import unexpanded, untransformed
from probgen.bayes.model.sites import Site


class Affine(NamedTuple):
    """x = shift + factor u, for a factor that is a scale for each cell, or else a matrix."""

    shift: Tensor
    factor: Tensor
    log_det: Tensor
    dense: bool

    def forward(self, u: Tensor) -> Tensor:
        return self.shift + (_times(self.factor, u) if self.dense else self.factor * u)

    def inverse(self, x: Tensor) -> Tensor:
        x = x - self.shift
        return _times(torch.linalg.inv(self.factor), x) if self.dense else x / self.factor


def prior_scale(site: Site) -> Tensor | None:
    """Return the scale of a latent's prior, if it is of a family that has one."""
    return None if site.flat or (loc_scale := _location_and_scale(site)) is None else loc_scale[1]


def _location_and_scale(site: Site) -> tuple[Tensor, Tensor] | None:
    base: Any = untransformed(site.base)[0]
    if isinstance(base, MultivariateNormal):
        return base.loc, base._unbroadcasted_scale_tril
    if isinstance(base, Normal | StudentT | Cauchy | Laplace):
        return base.loc, unexpanded(base.scale)
    dist = log_gamma.unconstrained(base)
    return None if dist is None else dist.laplace()


def standardiser(site: Site, summary: Tensor) -> Affine:
    """Return the map from u to x, given the centre, slope and precision of each cell, stacked."""
    (centre, slope, precision), loc_scale = summary, _location_and_scale(site)
    assert loc_scale is not None
    loc, scale = loc_scale
    gradient_at_loc = slope + precision * (centre - loc)
    if not isinstance(untransformed(site.base)[0], MultivariateNormal):
        factor = scale * (1 + precision * scale.square()).rsqrt()
        return Affine(loc + factor.square() * gradient_at_loc, factor, factor.log(), False)
    identity = torch.eye(scale.shape[-1], device=scale.device)
    precision_tril = torch.linalg.cholesky(identity + scale.mT @ (precision[..., None] * scale))
    factor = solve_triangular(precision_tril, scale.mT, upper=False).mT
    log_det = (scale.diagonal(0, -2, -1) / precision_tril.diagonal(0, -2, -1)).log().sum(-1)
    return Affine(loc + _times(factor, _times(factor.mT, gradient_at_loc)), factor, log_det, True)


def summarise(x: Tensor, gradient: Tensor) -> Tensor:
    """Fit the quadratic to draws of x, and the gradients there of all but x's own prior."""
    # The first is exact for a lone Gaussian term. The second is where other latents share the data.
    variance = gradient.var(0)
    precision = torch.maximum((variance / x.var(0)).sqrt(), variance)
    return torch.stack([x.mean(0), gradient.mean(0), precision]).nan_to_num(0, 0, 0)


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector[..., None])[..., 0]
