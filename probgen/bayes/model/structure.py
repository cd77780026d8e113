"""Conditional independence: which terms of a log density depend on which latents, by probing.

Plates only suggest groups, since a model may index its latents anywhere, as in curve[who, at]. To
test G groups, write their numbers in binary. For each bit, change the groups that have it set, and
then those that do not. A term of one group changes under exactly one of each pair, which
spells its number. A term that changes under both belongs to several, and the groups are rejected.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from probgen.bayes.model.sites import Site

# Maps changed copies of some base points, shape (copies, points, size), to (copies, points, terms).
Terms = Callable[[Tensor], Tensor]


class StructureError(Exception):
    """The density has a dependence that the probes missed."""


class Groups(NamedTuple):
    """Conditionally independent sets of latents of one size: no term depends on two of them."""

    name: str  # Their plate's, if they have one.
    count: int  # type: ignore[assignment]
    members: Tensor  # For each latent cell its group, or -1.
    owners: Tensor  # The same for each term.

    @property
    def size(self) -> int:
        return int((self.members == 0).sum())

    def sum(self, terms: Tensor) -> Tensor:
        """Add up the terms of each group, after those of none: (..., terms) to (..., 1 + count)."""
        return segment_sum(terms, 1 + self.owners[: terms.shape[-1]], 1 + self.count)


def segment_sum(values: Tensor, segments: Tensor, n: int) -> Tensor:
    """Sum the last dim by segment: (..., m) to (..., n), given each entry's segment, shape (m,)."""
    zeros = values.new_zeros(*values.shape[:-1], n)
    return zeros.scatter_add(-1, segments.expand(values.shape), values)


def find_groups(
    terms: Terms, base: Tensor, other: Tensor, sites: list[Site], shapes: dict, min_count: int
) -> Groups | None:
    """Return the groups that cover the most latent cells, if there are any.

    Args:
        base, other: Points, shape (points, cells), and other values for each of their cells.
    """
    families: dict[int, Groups] = {}
    for name, count, members in _candidates(sites, shapes, base.device):
        if count < min_count or (owners := _owners(terms, base, other, members, count)) is None:
            continue
        if (known := families.get(count)) is None:
            families[count] = Groups(name, count, members, owners)
            continue
        clash = (owners >= 0) & (known.owners >= 0) & (owners != known.owners)
        if not clash.any() and not ((members >= 0) & (known.members >= 0)).any():
            merged = members.maximum(known.members), owners.maximum(known.owners)
            families[count] = Groups(known.name or name, count, *merged)
    return max(families.values(), key=lambda g: (g.count * g.size, g.count), default=None)


def verify(terms: Terms, base: Tensor, other: Tensor, groups: Groups) -> None:
    """Change a random half of the groups, and raise if any other term changes."""
    chosen = torch.rand(len(base), groups.count + 1, device=base.device) < 0.5
    chosen[:, -1] = False
    moved = torch.where(chosen[:, groups.members], other, base)
    if (changed(*terms(torch.stack([base, moved]))) & ~chosen[:, groups.owners]).any():
        raise StructureError


def colour(terms: Terms, base: Tensor, other: Tensor, cells: list[int]) -> list[Groups]:
    """Colour the cells' dependency graph greedily, so no term depends on two of one colour."""
    sets, before = list[tuple[list[int], Tensor]](), terms(base[None])
    for cell in cells:
        moved = base.clone()
        moved[:, cell] = other[:, cell]
        touched = changed(before, terms(moved[None]))[0].any(0)
        free = (pair for pair in sets if not (touched & (pair[1] >= 0)).any())
        if (pair := next(free, None)) is None:
            sets.append(pair := ([], torch.full_like(touched, -1, dtype=torch.long)))
        pair[1][touched] = len(pair[0])
        pair[0].append(cell)
    return [of_cells(chosen, base.shape[1], owners) for chosen, owners in sets]


def of_cells(cells: list[int], size: int, owners: Tensor) -> Groups:
    members = owners.new_full((size,), -1)
    members[cells] = torch.arange(len(cells), device=owners.device)
    return Groups("", len(cells), members, owners)


def changed(a: Tensor, b: Tensor) -> Tensor:
    """Mark the terms that differ by more than a float32 network's rounding."""
    return ~torch.isclose(a, b, 1e-5, 1e-5, equal_nan=True)


def _owners(terms: Terms, base: Tensor, other: Tensor, members: Tensor, n: int) -> Tensor | None:
    bits = torch.arange((n - 1).bit_length(), device=base.device)[:, None]
    patterns = torch.cat([members >> bits & 1 == 1, members >> bits & 1 == 0]) & (members >= 0)
    probed = terms(torch.cat([base[None], torch.where(patterns[:, None], other, base)]))
    ones, zeros = changed(probed[:1], probed[1:]).any(1).chunk(2)
    if (ones & zeros).any():
        return None
    owners = (ones.long() << bits).sum(0)
    return None if owners.max() >= n else torch.where((ones | zeros).any(0), owners, -1)


def _candidates(sites: list[Site], shapes: dict, device: torch.device) -> Iterator[tuple]:
    """Yield the name, number and members of possible groups: by an axis, or by a plate's loop."""
    sizes = [shapes[site.name].numel() for site in sites]
    cells = torch.arange(sum(sizes), device=device).split(sizes)
    loops = defaultdict[str, dict[int, list[Tensor]]](lambda: defaultdict(list))

    def numbered(groups: Tensor) -> Tensor:
        members = groups.new_full((sum(sizes),), -1)
        members[groups] = torch.arange(len(groups), device=device)[:, None]
        return members

    for site, site_cells in zip(sites, cells, strict=True):
        shape = shapes[site.name]
        for plate, index in site.loop_indices.items():
            loops[plate][index].append(site_cells)
        for axis, count in enumerate(shape):
            if not site.loop_indices and count > 1:
                name = site.plates.get(axis - len(site.fn.batch_shape), "")
                yield (
                    name,
                    count,
                    numbered(site_cells.view(shape).movedim(axis, 0).reshape(count, -1)),
                )
    for plate, iterations in loops.items():
        groups = [torch.cat(iteration_cells) for iteration_cells in iterations.values()]
        if len({len(group) for group in groups}) == 1:
            yield plate, len(groups), numbered(torch.stack(groups))
