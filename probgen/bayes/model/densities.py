"""Log densities that are right over all values: -inf wherever a distribution has no mass.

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


def log_density(law: Distribution, x: Tensor) -> Tensor:
    """Return `law.log_prob(x)`, or -inf where x is outside the support."""
    if isinstance(law, Independent):
        return sum_last(log_density(law.base_dist, x), law.reinterpreted_batch_ndims)
    if _inherits(law, MixtureSameFamily):
        components = log_density(law.component_distribution, law._pad(x))  # type: ignore[attr-defined]
        logits = law.mixture_distribution.logits  # type: ignore[attr-defined]
        # Reductions over a short last dim are slow, so the components go first.
        shape = components.shape
        terms = components.movedim(-1, 0).contiguous() + logits.expand(shape).movedim(-1, 0)
        return log_sum_exp(terms)
    cells, inside = log_prob(law, x), _in_support(law, x)
    return cells if inside is None else torch.where(inside, cells, -math.inf)


def log_prob(law: Distribution, x: Tensor) -> Tensor:
    """Return `law.log_prob(x)`, for an x that lies in the support."""
    if _inherits(law, MixtureSameFamily):
        return log_density(law, x)
    if not _inherits(law, Normal):
        return law.log_prob(x)
    scale = unexpanded(law.scale)  # type: ignore[attr-defined]
    z = (x - law.loc) * scale.reciprocal()  # type: ignore[attr-defined]
    return torch.addcmul(-LOG_ROOT_2PI - scale.log(), z, z, value=-0.5)


def log_sum_exp(terms: Tensor) -> Tensor:
    """Reduce the first dim, with one pass of exp for the value and the gradient together."""
    top = terms.detach().amax(0).clamp(min=-1e300)
    return (terms - top).exp().sum(0).log() + top


def untransformed(law: Distribution) -> tuple[Distribution, list[Transform]]:
    """Return the innermost distribution, and the bijections that lead from it to this one."""
    if isinstance(law, Independent):
        return untransformed(law.base_dist)
    if _inherits(law, TransformedDistribution):
        transforms = law.transforms  # type: ignore[attr-defined]
        if all(transform.bijective for transform in transforms):
            base, inner = untransformed(law.base_dist)  # type: ignore[attr-defined]
            return base, [*inner, *transforms]
    return law, []


def invalid_parameters(law: Distribution) -> dict[str, Tensor]:
    """Return, for each parameter that was given, whether any cell of it is out of range."""
    law = untransformed(law)[0]
    return {
        name: ~constraint.check(value).all()
        for name, constraint in _constraints(law).items()
        if isinstance(value := vars(law).get(name), Tensor)
        and not constraints.is_dependent(constraint)
        and constraint.event_dim == 0
        and value is vars(law).get("_param", value)  # Not what was derived from it.
    }


def sum_last(x: Tensor, dims: int) -> Tensor:
    return x.sum(tuple(range(-dims, 0))) if dims else x


def unexpanded(x: Tensor) -> Tensor:
    """Undo broadcasting, so that what follows is worked out once and not for every cell."""
    for dim, (size, stride) in enumerate(zip(x.shape, x.stride(), strict=True)):
        if size > 1 and stride == 0:
            x = x.narrow(dim, 0, 1)
    return x


def _inherits(law: Distribution, family: type[Distribution]) -> bool:
    return type(law).log_prob is family.log_prob


def _constraints(law: Distribution) -> dict[str, Any]:
    try:
        return law.arg_constraints
    except NotImplementedError:
        return {}


def _in_support(law: Distribution, x: Tensor) -> Tensor | None:
    """Mark the events that lie in the support. None if all do."""
    base, transforms = untransformed(law)
    events, checks = len(law.event_shape), []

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
