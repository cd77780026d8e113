"""Values outside a support that was only inferred, such as an age of 101 or a new label.

Such a column's cell is novel with a small chance, whatever the rest of its row. A novel number is
then Cauchy about the column's centre. So scores stay finite, and draws keep to what was seen. Where
rare values were pooled, the chance is their share.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probgen import checks
from probgen.data.codec import Codec

CHANCE = 1e-6


class Novelties(NamedTuple):
    x: Tensor  # The rows as they were read.
    novel: Tensor  # Marks cells.
    inferred: Tensor  # Marks columns.

    def hidden(self) -> Tensor:
        return self.x.masked_fill(self.novel, math.nan)


def find(codec: Codec, data: Any, *, off_grid: bool) -> Novelties | None:
    """Read rows, or return None if no column's type was inferred.

    Args:
        off_grid: Whether a fraction in a column of whole numbers, or the like, is novel too.
    """
    columns = codec.schema.table.columns if codec.schema.table else []
    if not any(column.inferred for column in columns):
        return None
    x = codec.schema.read(data, new_labels=True).detach()
    there = x.to(codec.device).nan_to_num(math.nan, math.nan, math.nan)
    novel, outside = codec.off_constants(there), codec.outside(there)
    novel = (novel if outside is None else novel | outside).to(x.device)
    for i, column in enumerate(columns):
        if off_grid and column.step and (column.kind == "count" or column.is_whole):
            novel[:, i] |= x[:, i].remainder(column.step) > 0
    inferred = torch.tensor([column.inferred for column in columns], device=x.device)
    return Novelties(x, novel & inferred, inferred)


def log_chance(codec: Codec, novelties: Novelties) -> Tensor:
    """Return what each row's log-likelihood gains over that of its `hidden` form."""
    assert codec.schema.table is not None
    x, columns = novelties.x.double(), codec.schema.table.columns
    ends = torch.tensor([[-1.0], [1.0]], device=codec.device).expand(2, len(columns))
    low, high = codec.decode(ends, draws=False).to(x)
    centre, steps = (low + high) / 2, x.new_tensor([column.step for column in columns])
    scale = torch.where(high == low, centre.abs() + 1, (high - low).abs() / 2).maximum(steps)
    cauchy = (
        -math.log(math.pi) - scale.log() - 2 * ((x - centre) / scale).hypot(x.new_ones(())).log()
    )
    number = cauchy + torch.where(steps > 0, steps, 1).log()
    labelled = torch.tensor([bool(column.labels) for column in columns], device=x.device)
    chance = x.new_tensor([max(CHANCE, column.pooled) for column in columns])
    usual = (-chance).log1p() * (novelties.inferred & ~x.isnan())
    return torch.where(novelties.novel, chance.log() + number * ~labelled, usual).sum(1)


def nearest(codec: Codec, novelties: Novelties) -> Tensor:
    """Return the rows with novel numbers at the end of their support, and the rest hidden."""
    assert codec.schema.table is not None
    x = novelties.hidden()
    for i, column in enumerate(codec.schema.table.columns):
        if codec.codes is not None and column.low is not None and not column.levels:
            moved = novelties.x[:, i].clamp(codec.codes.least[i].item(), codec.codes.most[i].item())
            x[:, i] = torch.where(novelties.novel[:, i], moved, x[:, i])
    outside = codec.outside(x)  # An end that has no mass.
    return x if outside is None else x.masked_fill(outside & novelties.novel, math.nan)


def warn(codec: Codec, novelties: Novelties, consequence: str) -> None:
    assert codec.schema.table is not None
    unpooled = novelties.novel.new_tensor([not c.pooled for c in codec.schema.table.columns])
    if (novel := novelties.novel & unpooled).any():
        row, cell = novel.nonzero()[0].tolist()
        column = codec.schema.table.columns[cell]
        value = "a new label" if column.labels else f"{float(novelties.x[row, cell]):g}"
        kind = column if column.labels or codec.free[cell] else "constant"
        checks.warn(
            f"{int(novel.any(1).sum())} of {len(novelties.x)} rows hold a value unlike "
            f"any in training, and {consequence}. Row {row} has {value} in the column "
            f"{column.name!r}, which is {kind}.",
        )
