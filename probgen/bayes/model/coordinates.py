"""Unconstrained coordinates x for a continuous latent, and its prior's density in them.

A transformed distribution is parameterised through its base, so that its support is exact.
"""

import math
from typing import Any

import torch
from pyro.distributions import ImproperUniform
from torch import Tensor
from torch.distributions import (
    Distribution,
    MixtureSameFamily,
    VonMises,
    biject_to,
    constraints,
)
from torch.distributions.transforms import Transform

from probgen.bayes.model import log_gamma
from probgen.bayes.model.densities import log_prob, sum_last, untransformed
from probgen.bayes.model.sites import Site

# A prior that cannot be drawn from is replaced by a Cauchy of this scale, to start from.
REFERENCE_SCALE = 1.0


def shape(site: Site) -> torch.Size:
    base = untransformed(site.base)[0]
    return torch.Size(_bijection(site).inverse_shape(base.batch_shape + base.event_shape))


def constrain(site: Site, x: Tensor) -> Tensor:
    """Return the site's value."""
    value = _bijection(site)(x)
    for transform in untransformed(site.base)[1]:
        value = transform(value)
    return value


def log_prior(site: Site, x: Tensor) -> Tensor:
    """Return terms that sum to the log density of x. The site must have its value."""
    base, transforms = untransformed(site.base)
    if not site.flat and (dist := log_gamma.unconstrained(base)) is not None:
        return dist.log_prob(x)
    bijection = _bijection(site)
    value = bijection(x)
    log_jacobian = bijection.log_abs_det_jacobian(x, value)
    if not site.flat:
        with site.naming_errors():
            return _add_terms(log_prob(base, value), log_jacobian)
    for transform in transforms:  # A masked prior is flat in the value, not in its base.
        before, value = value, transform(value)
        log_jacobian = _add_terms(log_jacobian, transform.log_abs_det_jacobian(before, value))
    return _add_terms(site.cell_log_probs(), log_jacobian)


def has_sampler(site: Site) -> bool:
    """Whether the prior can be drawn from, by a sampler that is known to match its density."""
    base = untransformed(site.base)[0]
    base = getattr(base, "component_distribution", base)
    known = type(base).__module__.startswith(("torch.", "pyro.", "probgen."))
    return known and not site.flat


def draw(site: Site) -> Tensor:
    """Draw x from the prior. If that cannot be done, from some place in its support."""
    base = untransformed(site.base)[0]
    if (dist := log_gamma.unconstrained(base)) is not None:
        return dist.sample().to(base.mean.dtype)
    if not isinstance(base, ImproperUniform):
        try:
            with site.naming_errors():
                return _bijection(site).inv(base.sample())
        except NotImplementedError:
            pass
    return 4 * torch.rand(shape(site)) - 2


def draw_reference(centre: Tensor) -> Tensor:
    return centre + REFERENCE_SCALE * (math.pi * (torch.rand_like(centre) - 0.5)).tan()


def log_reference(x: Tensor, centre: Tensor, shape: torch.Size) -> Tensor:
    """Return its log density, up to a constant, as terms of the shape of the prior's."""
    return sum_last(-((x - centre) / REFERENCE_SCALE).square().log1p(), x.ndim - len(shape))


def _add_terms(a: Tensor, b: Tensor) -> Tensor:
    """Add two sets of terms, of which one may be finer than the other in its last dims."""
    while a.ndim != b.ndim:
        a, b = (a.sum(-1), b) if a.ndim > b.ndim else (a, b.sum(-1))
    return a + b


def _bijection(site: Site) -> Transform:
    try:
        return biject_to(_support(untransformed(site.base)[0]))
    except NotImplementedError:
        raise ValueError(
            f"No smooth map takes the real numbers onto the support of the site {site.name!r}. "
            "Reparameterise it, as with poutine.reparam."
        ) from None


def _support(dist: Distribution) -> Any:
    if isinstance(dist, VonMises):  # Its declared support is the whole line.
        return constraints.interval(-math.pi, math.pi)
    if not isinstance(dist, MixtureSameFamily):
        return dist.support
    # Where the components' bounds differ, the density is simply zero beyond them.
    support = _support(dist.component_distribution)
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    bounds = (getattr(support, f"{end}_bound", 0.0) for end in ("lower", "upper"))
    return constraints.real if any(isinstance(v, Tensor) for v in bounds) else support
