"""Values outside a support that was only inferred, such as an age of 101 or a new label.

Such a column's cell is novel with a small chance, whatever the rest of its row. A novel number is
then Cauchy about the column's centre. So scores stay finite, and draws keep to what was seen.
"""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probgen.data.rows import RowSpace

CHANCE = 1e-6


class Novelties(NamedTuple):
    x: Tensor  # The rows as they were read.
    novel: Tensor  # Marks cells.
    inferred: Tensor  # Marks columns.

    def hidden(self) -> Tensor:
        return self.x.masked_fill(self.novel, math.nan)


def find(space: RowSpace, data: Any, *, off_grid: bool) -> Novelties | None:
    """Read rows, or return None if no column's type was inferred.

    Args:
        off_grid: Whether a fraction in a column of whole numbers, or the like, is novel too.
    """
    columns = space.table.columns if space.table else []
    if not any(column.inferred for column in columns):
        return None
    x = space.read(data, new_labels=True).detach()
    there = x.to(space.units.shift.device).nan_to_num(math.nan, math.nan, math.nan)
    novel, outside = space.off_constants(there), space.outside(there)
    novel = (novel if outside is None else novel | outside).to(x.device)
    for i, column in enumerate(columns):
        if off_grid and column.step and (column.kind == "count" or column.is_whole):
            novel[:, i] |= x[:, i].remainder(column.step) > 0
    inferred = torch.tensor([column.inferred for column in columns], device=x.device)
    return Novelties(x, novel & inferred, inferred)


def log_chance(space: RowSpace, found: Novelties) -> Tensor:
    """Return what each row's log-likelihood gains over that of its `hidden` form."""
    assert space.table is not None
    x, columns = found.x.double(), space.table.columns
    ends = torch.tensor([[-1.0], [1.0]], device=space.units.shift.device).expand(2, len(columns))
    low, high = space.to_data(ends, draws=False).to(x)
    centre, steps = (low + high) / 2, x.new_tensor([column.step for column in columns])
    scale = torch.where(high == low, centre.abs() + 1, (high - low).abs() / 2).maximum(steps)
    cauchy = (
        -math.log(math.pi) - scale.log() - 2 * ((x - centre) / scale).hypot(x.new_ones(())).log()
    )
    number = cauchy + torch.where(steps > 0, steps, 1).log()
    labelled = torch.tensor([bool(column.labels) for column in columns], device=x.device)
    usual = math.log1p(-CHANCE) * (found.inferred & ~x.isnan()).double()
    return torch.where(found.novel, math.log(CHANCE) + number * ~labelled, usual).sum(1)


def nearest(space: RowSpace, found: Novelties) -> Tensor:
    """Return the rows with novel numbers at the end of their support, and the rest hidden."""
    assert space.table is not None
    x = found.hidden()
    for i, column in enumerate(space.table.columns):
        if space.codes is not None and column.low is not None and not column.levels:
            moved = found.x[:, i].clamp(space.codes.least[i].item(), space.codes.most[i].item())
            x[:, i] = torch.where(found.novel[:, i], moved, x[:, i])
    outside = space.outside(x)  # An end that has no mass.
    return x if outside is None else x.masked_fill(outside & found.novel, math.nan)


def warn(space: RowSpace, found: Novelties, consequence: str) -> None:
    if found.novel.any():
        assert space.table is not None
        row, cell = found.novel.nonzero()[0].tolist()
        column = space.table.columns[cell]
        value = "a new label" if column.labels else f"{float(found.x[row, cell]):g}"
        warnings.warn(
            f"{int(found.novel.any(1).sum())} of {len(found.x)} rows hold a value unlike any in "
            f"training, and {consequence}. Row {row} has {value} in the column {column.name!r}, "
            f"which is {column}.",
            stacklevel=4,
        )
