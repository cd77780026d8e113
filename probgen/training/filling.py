"""Completing the rows that a diffusion is to be trained on, since its network needs whole rows.

A Gaussian mixture is fitted to the incomplete rows, and each gap is drawn from it given the rest of
its row. That is right if cells are missing at random.
"""

import torch
from torch import Tensor

from probgen.chains.chain import Chain
from probgen.maths import ghk
from probgen.maths.region import Region
from probgen.runtime.chunks import take
from probgen.seeding import seeded
from probgen.tabular import censored, setup
from probgen.tabular.sample import Sample, shuffle

MAX_ROWS = 5000


class MixtureImputer:
    """Works on the CPU from its own seed, and never looks at the model's units or weights."""

    def __init__(
        self, chain: Chain, sample: Sample, context: Tensor | None, *, single: bool
    ) -> None:
        setup.check_fillable(chain, "be trained on")
        self.chain, some = chain, shuffle(len(sample.x))[:MAX_ROWS]
        sample = sample.take(some)
        with seeded(0):
            rows = self._coded(sample.x, take(context, some))
        self.centre = rows.nanmedian(0).values.nan_to_num(0)
        self.scale = (rows - self.centre).square().nanmean(0).sqrt().nan_to_num(0)
        self.free = self.scale > 0
        self.dim = int(self.free[: sample.x.shape[1]].sum())
        x, given = self._standard(rows)
        self.ensemble = censored.fit(sample.having(x), given, single=single)

    def __call__(self, x: Tensor, context: Tensor | None, copies: int) -> Tensor:
        """Return completions of rows in the data's units, shape (N, copies, D)."""
        codes, dim = self.chain.space.codes, x.shape[1]
        with seeded(0):
            rows, given = self._standard(self._coded(x, context))
            law = censored.law(self.ensemble, given)
            drawn = ghk.draw(law, Region.between(rows, rows, rows), copies).points
        found, free = self.centre[:dim].repeat(len(x), copies, 1), self.free[:dim]
        found[..., free] += drawn * self.scale[:dim][free]
        if codes is not None:
            found = codes.values(found.to(self.chain.like.device), rounded=True)
        return torch.where(x.isnan()[:, None], found.to(x), x[:, None])

    def _coded(self, x: Tensor, context: Tensor | None) -> Tensor:
        u = torch.rand(x.shape, dtype=torch.float64, device="cpu").to(self.chain.like.device)
        rows = self.chain.space.coded(x.to(u.device), u).double().cpu()
        return rows if context is None else torch.cat([rows, context.double().cpu()], 1)

    def _standard(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Return the free cells, and those of the context."""
        return ((rows - self.centre) / self.scale)[:, self.free].tensor_split([self.dim], 1)
