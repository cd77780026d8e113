"""A batch of points with their log densities, and the Metropolis choice between two such."""

import math
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor


class State(NamedTuple):
    """All have the walkers first, and are float64."""

    u: Tensor  # The continuous latents, unconstrained: the shared ones, then a group at a time.
    codes: Tensor  # The discrete latents that are not summed out.
    log_p: Tensor  # NaN where the model is undefined.
    parts: Tensor  # Sums of terms that the density keeps apart, such as each group's.
    gradient: Tensor | None = None

    def take(self, index: Tensor | slice) -> Self:
        return type(self)(*(None if v is None else v[index] for v in self))  # type: ignore[arg-type]

    @classmethod
    def join(cls, states: list[Self]) -> Self:
        fields = zip(*states, strict=True)
        return cls(*(None if any(v is None for v in vs) else torch.cat(vs) for vs in fields))  # type: ignore[arg-type]


class Density(Protocol):
    def state(self, u: Tensor, codes: Tensor, *, gradient: bool = False) -> State: ...

    def gradient(self, u: Tensor, codes: Tensor) -> Tensor: ...


def gain(old: State, new: State, grouped: bool) -> Tensor:
    """Return the change of the log density: a column for each group, or else a single one."""
    return new.parts - old.parts if grouped else (new.log_p - old.log_p)[:, None]


def metropolis(
    old: State, new: State, log_ratio: Tensor, start: int | None
) -> tuple[State, Tensor]:
    """Accept or reject, and return the chances of accepting too.

    Args:
        log_ratio: Shape (walkers, groups), or (walkers, 1) to choose whole points.
        start: Where the groups begin in u, or None.
    """
    chance = log_ratio.nan_to_num(-math.inf, -math.inf).clamp(max=0).exp()
    accept = torch.rand_like(chance) < chance
    parts = torch.where(accept, new.parts, old.parts)
    if start is None:
        gradient = None
        if new.gradient is not None and old.gradient is not None:
            gradient = torch.where(accept, new.gradient, old.gradient)
        u, log_p = torch.where(accept, new.u, old.u), new.log_p.where(accept[:, 0], old.log_p)
        return State(u, old.codes, log_p, parts, gradient), chance
    u = torch.where(by_cell(accept, start, old.u.shape[1]), new.u, old.u)
    return State(u, old.codes, old.log_p + (parts - old.parts).sum(1), parts), chance


def by_cell(of_groups: Tensor, start: int, dim: int) -> Tensor:
    """Repeat each group's value for its places in u. The shared places get zero."""
    walkers, groups = of_groups.shape
    cells = of_groups[..., None].expand(-1, -1, (dim - start) // groups).flatten(1)
    return torch.cat([cells.new_zeros(walkers, start), cells], 1)
