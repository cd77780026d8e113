"""What a conditional model is given with each row: a label, or covariates."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
lazy import pandas as pd

from probgen.checks import check_int
from probgen.data.arrays import as_frame, as_tensor, check_finite, column_names
from probgen.data.codec import Codec
from probgen.data.schema import Schema
from probgen.data.table import Table
from probgen.maths.likelihoods import Gaussian

MAX_WIDTH = 1 << 20


class ContextCodec(nn.Module):
    """Reads users' contexts, and encodes them for networks: one-hot, or standardised.

    Like a `Codec`, it is immutable.

    Attributes:
        width: The length of an encoded context, or 0 if the model is unconditional.
        flagged: Whether covariates end on a 1, so that all zeros can mean that none were given.
        table: The types of given columns that are not all plain numbers.
        codec: That of the covariates, once a table's columns have been turned into them.
    """

    def __init__(
        self,
        classes: int | None = None,
        context_dim: int | None = None,
        *,
        optional: bool = False,
        columns: list[str | int] | None = None,
        table: Table | None = None,
        codec: Codec | None = None,
    ) -> None:
        super().__init__()
        if classes is not None and context_dim is not None:
            raise ValueError(
                "Give classes= for labels or context_dim= for covariates, not both. To use both, "
                "append the one-hot labels to the covariates."
            )
        self.classes = None if classes is None else check_int("classes", classes, most=MAX_WIDTH)
        self.context_dim = (
            None if context_dim is None else check_int("context_dim", context_dim, most=MAX_WIDTH)
        )
        self.flagged = optional and self.context_dim is not None
        self.width = (self.classes or self.context_dim or 0) + self.flagged
        if codec is None and self.context_dim:
            codec = Codec(Schema((self.context_dim,), Gaussian()))
        self.codec, self.table, self.columns = codec, table, table.names if table else columns

    def replace(self, **changes: Any) -> ContextCodec:
        """Return one with other `columns`, another `table` or another `codec`."""
        fields: dict[str, Any] = {"columns": self.columns, "table": self.table, "codec": self.codec}
        return ContextCodec(
            self.classes, self.context_dim, optional=self.flagged, **fields | changes
        )

    def read(self, context: Any, rows: int | None, *, check: bool = True) -> Tensor | None:
        """Return labels as (*batch, 1) or covariates as (*batch, width), in their own units.

        The last batch dim is `rows` long: a single context is repeated. Any dims before it are
        Pyro's, as when the context is itself a latent variable.
        """
        if not self.width:
            if context is None:
                return None
            raise ValueError(
                "Got a context, but this model is unconditional. Build it with classes= or "
                "context_dim=, or with from_data(data, context=context)."
            )
        wanted = self._wanted
        if context is None:
            raise ValueError(
                f"This model is conditional. Pass context=: {wanted} for each row, or for all."
            )
        given = self._tensor(context)
        cells = self.context_dim or 1
        # One number per row needs no dim of its own.
        has_cell_dim = (
            cells > 1
            or (given.ndim == 2 and given.shape[1] == 1)
            or (given.ndim > 2 and not self.classes)
        )
        c = torch.atleast_2d(given if has_cell_dim else given[..., None])
        rows = c.shape[-2] if rows is None else rows
        if c.shape[-1] != cells or c.shape[-2] not in (1, rows):
            raise ValueError(
                f"context has shape {tuple(given.shape)}, but the model needs {wanted} for each of "
                f"the {rows} rows, or once for all of them."
            )
        if check:
            check_finite(c, "context", None if self.table else self.columns)
            if self.classes and (bad := (c < 0) | (c >= self.classes) | (c != c.round())).any():
                raise ValueError(
                    f"context holds {float(c[bad][0]):g}, but the model needs {wanted}. Number the "
                    "labels from 0, or build the model with more classes=."
                )
        return c.expand(*c.shape[:-2], rows, cells)

    def read_batch(self, context: Any, *, check: bool) -> Tensor | None:
        """Like `read`, but with the context's own batch dims, which may be none."""
        if context is None or not self.width:
            return self.read(context, None)
        given = self._tensor(context)
        if self.classes or (self.context_dim == 1 and given.shape[-1:] != (1,)):
            given = given[..., None]
        if given.shape[-1:] != (self.context_dim or 1,):
            raise ValueError(
                f"context has shape {tuple(given.shape)}, but the model needs {self._wanted} in "
                "its last dim."
            )
        self.read(given.reshape(-1, given.shape[-1]), None, check=check)
        return given

    def _tensor(self, context: Any) -> Tensor:
        if self.table is not None and not isinstance(context, Tensor):
            covariates = _features(self.table, _frame(context, self.table.names))
        elif self.columns and isinstance(context, Mapping):
            covariates = as_tensor(_frame(context, self.columns), "context", self.columns)
        else:
            return as_tensor(context, "context", self.columns)
        return covariates[0] if len(covariates) == 1 else covariates

    @property
    def _wanted(self) -> str:
        if self.table:
            return f"the columns {self.table.names}"
        if self.classes:
            return f"a label from 0 to {self.width - 1}"
        return f"{self.context_dim} covariates"

    def read_rows(self, context: Any, rows: int) -> Tensor | None:
        """Like `read`, but with no dims before the rows."""
        c = self.read(context, rows)
        if c is not None and c.ndim > 2:
            raise ValueError(
                f"context has too many dims. Pass one {'label' if self.classes else 'vector'} for "
                f"each of the {rows} rows, or one for all; labels are numbers, not one-hot."
            )
        return c

    def encode(self, c: Tensor | None, like: Tensor) -> Tensor | None:
        """Return what networks get, shape (*batch, width), with like's device and dtype."""
        if c is None:
            return None
        c = c.to(like.device)
        if self.codec is not None:
            c = self.codec.warped(c).to(like.dtype)
            return nn.functional.pad(c, (0, 1), value=1) if self.flagged else c
        return (c == torch.arange(self.width, device=like.device)).to(like.dtype)


def infer_table(context: Any, types: Any, groups: Any) -> Table | None:
    """Return the types of a context that holds text, dates or gaps, and None for plain numbers."""
    if isinstance(context, Tensor):
        return None
    kinds = getattr(context, "dtypes", None)
    if kinds is None and np.asarray(context).dtype.kind not in "OUSM":
        return None
    frame = (
        context
        if column_names(context)
        else _frame(context, [getattr(context, "name", None) or "context"])
    )
    plain = all(kind.kind in "biuf" for kind in frame.dtypes) and frame.notna().all(axis=None)
    # Integers that float64 would round are counted from an origin, which a table keeps.
    integers = (values for _, values in frame.items() if values.dtype.kind in "iu")
    plain = plain and all((abs(values.to_numpy(float)) < 2**53).all() for values in integers)
    return (
        None
        if plain and not types
        else Table.infer(
            frame, types, context=True, groups=groups if np.shape(groups) == (len(frame),) else None
        )
    )


def width_of(table: Table) -> int:
    return sum(len(column.labels) or 1 + column.gaps for column in table.columns)


def _frame(context: Any, names: list[str | int]) -> Any:
    if isinstance(context, Mapping):
        context = pd.DataFrame(context, None if any(map(np.ndim, context.values())) else [0])
    frame = as_frame(context, names)
    return (
        pd.DataFrame(
            np.array(context, object).reshape(-1, len(names)), columns=names
        ).infer_objects()
        if frame is None
        else frame
    )


def _features(table: Table, frame: Any) -> Tensor:
    """Return labels one-hot, or zeros if missing or pooled, and numbers, with a flag for gaps."""
    parts = []
    for column, x in zip(
        table.columns, torch.from_numpy(table.numbers(frame, "context")).T, strict=True
    ):
        if not (column.gaps or column.pooled) and x.isnan().any():
            raise ValueError(
                f"The given column {column.name!r} has a missing cell, and had none in training. "
                "Fill it, or leave that row out."
            )
        if column.labels:
            parts.append(x[:, None] == torch.arange(len(column.labels), device=x.device))
        else:
            parts.append(
                torch.stack([x.nan_to_num(column.usual), x.isnan()], 1)[:, : 1 + column.gaps]
            )
    return torch.cat(parts, 1).double()


def infer_options(context: Any) -> dict[str, int]:
    """Return `classes` for one integer per row, and `context_dim` for anything else."""
    c = as_tensor(context, "context")
    if isinstance(context, Tensor):
        integers = not context.is_floating_point()
    else:
        integers = np.asarray(context).dtype.kind in "biu"
    if c.ndim > 1 or not integers:
        return {"context_dim": c.shape[-1] if c.ndim > 1 else 1}
    if c.numel() == 0:
        raise ValueError("context is empty. Pass one label for each row.")
    classes, seen = int(c.max()) + 1, len(c.unique())
    if c.min() not in (0, 1) or classes > 2 * seen:
        raise ValueError(
            f"context holds {seen} different integers from {int(c.min())} to {classes - 1}, which "
            "do not look like labels counted from 0. Pass context_dim=1 if they are a covariate, "
            "or number the labels from 0 and pass classes=."
        )
    return {"classes": classes}
