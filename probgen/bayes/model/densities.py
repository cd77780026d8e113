"""Log densities that are correct everywhere: -inf outside a distribution's support.

With validation off, torch evaluates its formulas outside the support too. And the support that it
declares for a transformed distribution is that of the last transform alone, so that
1 + Exponential(1) claims the whole line.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import (
    Distribution,
    Independent,
    MixtureSameFamily,
    Normal,
    TransformedDistribution,
    constraints,
)
from torch.distributions.transforms import Transform

from probgen.maths.likelihoods import LOG_ROOT_2PI


def log_density(dist: Distribution, x: Tensor) -> Tensor:
    """Return `dist.log_prob(x)`, or -inf where x is outside the support."""
    if isinstance(dist, Independent):
        return sum_last(log_density(dist.base_dist, x), dist.reinterpreted_batch_ndims)
    if _inherits(dist, MixtureSameFamily):
        components = log_density(dist.component_distribution, dist._pad(x))  # type: ignore[attr-defined]
        logits = dist.mixture_distribution.logits  # type: ignore[attr-defined]
        # Reductions over a short last dim are slow, so the components go first.
        shape = components.shape
        terms = components.movedim(-1, 0).contiguous() + logits.expand(shape).movedim(-1, 0)
        return log_sum_exp(terms)
    cells, inside = log_prob(dist, x), _in_support(dist, x)
    return cells if inside is None else torch.where(inside, cells, -math.inf)


def log_prob(dist: Distribution, x: Tensor) -> Tensor:
    """Return `dist.log_prob(x)`, for an x that lies in the support."""
    if _inherits(dist, MixtureSameFamily):
        return log_density(dist, x)
    if not _inherits(dist, Normal):
        return dist.log_prob(x)
    scale = unexpanded(dist.scale)  # type: ignore[attr-defined]
    z = (x - dist.loc) * scale.reciprocal()  # type: ignore[attr-defined]
    return torch.addcmul(-LOG_ROOT_2PI - scale.log(), z, z, value=-0.5)


def log_sum_exp(terms: Tensor) -> Tensor:
    """Reduce the first dim, with one pass of exp for the value and the gradient together."""
    top = terms.detach().amax(0).clamp(min=-1e300)
    return (terms - top).exp().sum(0).log() + top


def untransformed(dist: Distribution) -> tuple[Distribution, list[Transform]]:
    """Return the innermost distribution, and the bijections that lead from it to this one."""
    if isinstance(dist, Independent):
        return untransformed(dist.base_dist)
    if _inherits(dist, TransformedDistribution):
        transforms = dist.transforms  # type: ignore[attr-defined]
        if all(transform.bijective for transform in transforms):
            base, inner = untransformed(dist.base_dist)  # type: ignore[attr-defined]
            return base, [*inner, *transforms]
    return dist, []


def invalid_parameters(dist: Distribution) -> dict[str, Tensor]:
    """Return, for each parameter that was given, whether any cell of it is out of range."""
    dist = untransformed(dist)[0]
    return {
        name: ~constraint.check(value).all()
        for name, constraint in _constraints(dist).items()
        if isinstance(value := vars(dist).get(name), Tensor)
        and not constraints.is_dependent(constraint)
        and constraint.event_dim == 0
        and value is vars(dist).get("_param", value)  # Not what was derived from it.
    }


def sum_last(x: Tensor, dims: int) -> Tensor:
    return x.sum(tuple(range(-dims, 0))) if dims else x


def unexpanded(x: Tensor) -> Tensor:
    """Undo broadcasting, so that what follows is worked out once and not for every cell."""
    for dim, (size, stride) in enumerate(zip(x.shape, x.stride(), strict=True)):
        if size > 1 and stride == 0:
            x = x.narrow(dim, 0, 1)
    return x


def _inherits(dist: Distribution, family: type[Distribution]) -> bool:
    return type(dist).log_prob is family.log_prob


def _constraints(dist: Distribution) -> dict[str, Any]:
    try:
        return dist.arg_constraints
    except NotImplementedError:
        return {}


def _in_support(dist: Distribution, x: Tensor) -> Tensor | None:
    """Mark the events that lie in the support. None if all do."""
    base, transforms = untransformed(dist)
    events, checks = len(dist.event_shape), []

    def check(support: Any) -> None:
        if support is not None and support not in (constraints.real, constraints.real_vector):
            inside = support.check(x)
            checks.append(sum_last(~inside, dims - support.event_dim) == 0)

    dims = events
    for transform in reversed(transforms):
        check(transform.codomain)
        x = transform.inv(x)
        dims += transform.domain.event_dim - transform.codomain.event_dim
    try:
        check(base.support)
    except NotImplementedError:  # A user's distribution need not declare one.
        check(None)
    return torch.stack(torch.broadcast_tensors(*checks)).all(0) if checks else None
