"""Metropolis-within-Gibbs for the discrete latents that are too dependent to enumerate."""

from collections.abc import Callable

import torch
from torch import Tensor

from probgen.bayes.model.structure import Groups, StructureError, changed

IMPOSSIBLE = -1e9  # In place of a term of -inf, so that a walker can leave an impossible start.


def sweep(
    terms: Callable[[Tensor], Tensor],
    codes: Tensor,
    colours: list[Groups],
    levels: Tensor,
    scales: Tensor,
) -> Tensor:
    """Update each code once. Those of one colour are conditionally independent, so go together.

    Args:
        terms: Maps codes, shape (walkers, cells), to the terms of the log density.
        levels: How many values each cell can take, or 0 for any count.
        scales: The scale of each cell's random-walk proposal.
    """

    def finite(codes: Tensor) -> Tensor:
        return terms(codes).nan_to_num(IMPOSSIBLE, IMPOSSIBLE, IMPOSSIBLE)

    proposed, current = _propose(codes, levels, scales), finite(codes)
    for colour in colours:
        new = finite(torch.where(colour.members >= 0, proposed, codes))
        log_ratio = (colour.sum(new) - colour.sum(current))[:, 1:]
        accept = torch.rand_like(log_ratio).log() < log_ratio
        accept = torch.cat([accept, accept.new_zeros(len(accept), 1)], 1)  # For the index -1.
        codes = torch.where(accept[:, colour.members], proposed, codes)
        current = torch.where(accept[:, colour.owners], new, current)
    if changed(current, finite(codes)).any():
        raise StructureError
    return codes


def _propose(codes: Tensor, levels: Tensor, scales: Tensor) -> Tensor:
    """Return a symmetric proposal: a random-walk step, a uniform other value, or rarely no move."""
    kind, noise = torch.rand_like(codes), torch.randn_like(codes)
    steps = noise.sign() * (1 + (scales * noise.abs()).floor())
    anywhere = 1 + (torch.rand_like(codes) * (levels - 1)).floor()
    steps = torch.where((levels > 0) & (kind > 0.55), anywhere, steps * (kind > 0.1))
    steps = torch.where(levels == 2, kind > 0.1, steps)
    moved = codes + steps
    return torch.where(levels > 0, moved % levels, moved.where(moved >= 0, codes))
