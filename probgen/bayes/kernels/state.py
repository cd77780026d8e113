"""A batch of points with their log densities, and the Metropolis accept/reject step."""

import math
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor


class State(NamedTuple):
    """All have the walkers first, and are float64."""

    u: Tensor  # The continuous latents, unconstrained: the shared ones, then a group at a time.
    codes: Tensor  # The discrete latents that are not summed out.
    log_p: Tensor  # NaN where the model is undefined.
    term_sums: Tensor  # Partial sums of log_p: by group, or in SMC, reference and likelihood.
    gradient: Tensor | None = None

    def take(self, index: Tensor | slice) -> Self:
        return type(self)(*(None if v is None else v[index] for v in self))  # type: ignore[arg-type]

    def for_storage(self) -> Self:
        """Drop the term sums and the gradient, which a kept draw does not need."""
        return self._replace(term_sums=self.term_sums[:, :0].clone(), gradient=None)


class Density(Protocol):
    def state(self, u: Tensor, codes: Tensor, *, gradient: bool = False) -> State: ...

    def gradient(self, u: Tensor, codes: Tensor) -> Tensor: ...


def log_density_ratio(old: State, new: State, grouped: bool) -> Tensor:
    """Return log p(new) - log p(old): a column for each group, or else a single one."""
    return new.term_sums - old.term_sums if grouped else (new.log_p - old.log_p)[:, None]


def metropolis(
    old: State, new: State, log_ratio: Tensor, group_start: int | None
) -> tuple[State, Tensor]:
    """Accept or reject, and return the acceptance probabilities too.

    Args:
        log_ratio: Shape (walkers, groups), or (walkers, 1) for a joint step.
        group_start: Where the groups begin in u, or None.
    """
    acceptance = log_ratio.nan_to_num(-math.inf, -math.inf).clamp(max=0).exp()
    accept = torch.rand_like(acceptance) < acceptance
    term_sums = torch.where(accept, new.term_sums, old.term_sums)
    if group_start is None:
        gradient = None
        if new.gradient is not None and old.gradient is not None:
            gradient = torch.where(accept, new.gradient, old.gradient)
        u, log_p = torch.where(accept, new.u, old.u), new.log_p.where(accept[:, 0], old.log_p)
        return State(u, old.codes, log_p, term_sums, gradient), acceptance
    u = torch.where(by_cell(accept, group_start, old.u.shape[1]), new.u, old.u)
    return State(
        u, old.codes, old.log_p + (term_sums - old.term_sums).sum(1), term_sums
    ), acceptance


def by_cell(by_group: Tensor, group_start: int, dim: int) -> Tensor:
    """Repeat each group's value for its coordinates of u. The shared coordinates get zero."""
    walkers, groups = by_group.shape
    cells = by_group[..., None].expand(-1, -1, (dim - group_start) // groups).flatten(1)
    return torch.cat([cells.new_zeros(walkers, group_start), cells], 1)
