"""Completing the rows that a diffusion is to be trained on, since its network needs whole rows.

A Gaussian is fitted to the incomplete rows by EM, and from there a mixture by stochastic EM. Each
gap is drawn from that, given the rest of its row, which is right if cells are missing at random.
"""

import torch
from torch import Tensor

from probgen.algorithms.tabular import em, mixtures, start
from probgen.algorithms.tabular.sample import Sample
from probgen.chains.chain import Chain
from probgen.maths import restricted
from probgen.maths.region import Region
from probgen.seeding import seeded

MIXTURE_ROUNDS = 3
MOST_ROWS = 5000
# One-hot contexts add up to 1, which no Gaussian fits without a little noise.
JITTER = 0.05


class Filler:
    """Works on the CPU from its own seed, and never looks at the model's units or weights."""

    def __init__(self, chain: Chain, sample: Sample, context: Tensor | None) -> None:
        check_fillable(chain, "be trained on")
        self.chain = chain
        self.jitter = 0 if context is None else JITTER * context.double().cpu().std(0, correction=0)
        with seeded(0):
            some = torch.randperm(len(sample.x), device="cpu")[:MOST_ROWS]
            sample = sample.take(some)
            rows = self._coded(sample.x, None if context is None else context[some])
            self.centre = rows.nanmedian(0).values.nan_to_num(0)
            self.scale = (rows - self.centre).square().nanmean(0).sqrt().nan_to_num(0)
            self.free = self.scale > 0
            rows = self._standard(rows)
            self.parts = em.gaussian(sample.having(rows))
            for _ in range(MIXTURE_ROUNDS if len(rows) >= start.LEAST_ROWS else 0):
                self.parts = mixtures.stacked(sample.having(self._drawn(rows, 1)[:, 0]))

    def __call__(self, x: Tensor, context: Tensor | None, copies: int) -> Tensor:
        """Return completions of rows in the data's units, shape (N, copies, D)."""
        codes, dim = self.chain.space.codes, x.shape[1]
        with seeded(0):
            found = self.centre.repeat(len(x), copies, 1)
            drawn = self._drawn(self._standard(self._coded(x, context)), copies)
        found[..., self.free] += drawn * self.scale[self.free]
        found = found[..., :dim]
        if codes is not None:
            found = codes.values(found.to(self.chain.like.device), rounded=True)
        return torch.where(x.isnan()[:, None], found.to(x), x[:, None])

    def _coded(self, x: Tensor, context: Tensor | None) -> Tensor:
        u = torch.rand(x.shape, dtype=torch.float64, device="cpu").to(self.chain.like.device)
        rows = self.chain.space.coded(x.to(u.device), u).double().cpu()
        if context is None:
            return rows
        given = context.double().cpu()
        return torch.cat([rows, given + self.jitter * torch.randn_like(given)], 1)

    def _standard(self, rows: Tensor) -> Tensor:
        return ((rows - self.centre) / self.scale)[:, self.free]

    def _drawn(self, rows: Tensor, copies: int) -> Tensor:
        found, some = rows[:, None].repeat(1, copies, 1), rows.isnan().any(1)
        if some.any():
            found[some] = restricted.draw(self.parts, Region.between(*[rows[some]] * 3), copies)[0]
        return found


def check_fillable(chain: Chain, verb: str) -> None:
    if not start.is_table(chain.space):
        raise ValueError(
            f"Some cells are NaN. A DDPM can {verb} rows with gaps only if they are tables of up "
            f"to {start.MOST_COLUMNS} columns. Use a VAE, which takes any, or drop those rows."
        )
