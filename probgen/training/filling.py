"""Completing the rows that a diffusion is to be trained on, since its network needs whole rows.

A Gaussian mixture is fitted to the incomplete rows, and each gap is drawn from it given the rest of
its row. That is right if cells are missing at random.
"""

import math

import torch
from torch import Tensor

from probgen.data.codec import Codec
from probgen.maths import ghk
from probgen.maths.cells import Cells
from probgen.runtime.chunks import take
from probgen.seeding import seeded
from probgen.tabular import censored
from probgen.tabular.sample import Sample, shuffle

MAX_ROWS = 5000


class MixtureImputer:
    """Works on the CPU from its own seed, and needs only the codec's codes."""

    def __init__(
        self,
        codec: Codec,
        sample: Sample,
        context: Tensor | None,
        *,
        single: bool,
        deadline: float = math.inf,
    ) -> None:
        self.codec, chosen = codec, shuffle(len(sample.x))[:MAX_ROWS]
        sample = sample.take(chosen)
        with seeded(0):
            rows = self._coded(sample.x, take(context, chosen))
        self.centre = rows.nanmedian(0).values.nan_to_num(0)
        self.scale = (rows - self.centre).square().nanmean(0).sqrt().nan_to_num(0)
        self.free = self.scale > 0
        self.dim = int(self.free[: sample.x.shape[1]].sum())
        x, given = self._standard(rows)
        self.ensemble = censored.fit(sample.having(x), given, single=single, deadline=deadline)

    def __call__(self, x: Tensor, context: Tensor | None, copies: int) -> Tensor:
        """Return completions of rows in the data's units, shape (N, copies, D)."""
        codes, dim = self.codec.codes, x.shape[1]
        with seeded(0):
            rows, given = self._standard(self._coded(x, context))
            law = censored.law(self.ensemble, given)
            drawn = ghk.draw(law, Cells.with_gaps(rows), copies).points
        completed, free = self.centre[:dim].repeat(len(x), copies, 1), self.free[:dim]
        completed[..., free] += drawn * self.scale[:dim][free]
        if codes is not None:
            completed = codes.values(completed.to(self.codec.device), rounded=True)
        return torch.where(x.isnan()[:, None], completed.to(x), x[:, None])

    def _coded(self, x: Tensor, context: Tensor | None) -> Tensor:
        u = torch.rand(x.shape, dtype=torch.float64, device="cpu").to(self.codec.device)
        rows = self.codec.coded(x.to(u.device), u).double().cpu()
        return rows if context is None else torch.cat([rows, context.double().cpu()], 1)

    def _standard(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Return the free cells, and those of the context."""
        return ((rows - self.centre) / self.scale)[:, self.free].tensor_split([self.dim], 1)
