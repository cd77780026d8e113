"""Which steps a DDPM's bound spends its calls of the network on. Every plan is unbiased."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from probgen.chains.diffusion import DiffusionChain
from probgen.maths.step_table import StepTable

# By default a small row gets one draw of every step, and about this many more for the heavy ones.
EXTRA_SAMPLES = 256
# In a larger row one draw says more about a step, so its draws cover about this many cells in all.
CELLS, MIN_SAMPLES = 102_400, 200


class Plan(NamedTuple):
    """Draw i picks a step from first[i] to last[i] by its chance, as one of copies[i] such draws.

    Draws 2j and 2j + 1 are a pair: they share a run of steps, or are neighbours of nearly equal
    weight, for which the stated error is slightly on the high side.
    """

    first: Tensor
    last: Tensor
    copies: Tensor

    def draw(self, table: StepTable, rows: int) -> tuple[Tensor, Tensor]:
        """Return each row's steps and their weights, shape (rows, draws)."""
        edges = torch.nn.functional.pad(table.chances.cumsum(0), (1, 0))
        low, share = edges[self.first - 1], edges[self.last] - edges[self.first - 1]
        u = low + share * torch.rand(rows, len(low), dtype=low.dtype, device=low.device)
        t = table.draw(u).clamp(self.first, self.last)
        alone = self.first == self.last
        return t, torch.where(alone, 1, share / table.chance(t)) / self.copies


def plan(chain: DiffusionChain, samples: int | None) -> Plan:
    """Return the plan for about this many calls a row."""
    if samples is None:
        samples = min(
            chain.depth + EXTRA_SAMPLES, max(MIN_SAMPLES, CELLS // math.prod(chain.shape))
        )
    lay_out = _every_step if samples >= chain.depth else _runs
    first, last, copies = lay_out(chain.coefficients, samples)
    run = torch.repeat_interleave(copies)
    return Plan(first[run], last[run], copies[run])


def _every_step(table: StepTable, samples: int) -> tuple[Tensor, Tensor, Tensor]:
    """Give each step one draw, if it has a like neighbour, or else an even number."""
    chance, T = table.chances, len(table.chances)
    counts = 2 * ((1 + (samples - T) * chance) / 2).round().clamp(min=1)
    # Steps (2, 3), (4, 5), ... may share a pair. Step 1, the decoder, is like no other.
    left, right, weight = slice(1, T - 1, 2), slice(2, T, 2), table.everywhere().output_weight
    light = (samples - T) * (chance[left] + chance[right]) < 1
    alike = (weight[left] / weight[right]).log().abs() < 0.05
    for side in (left, right):
        counts[side] = torch.where(light & alike, 1, counts[side])
    steps = torch.arange(1, T + 1, device=chance.device)
    return steps, steps, counts.long()


def _runs(table: StepTable, samples: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cut the steps into runs of about equal chance, each with a pair, or more if it is heavy."""
    pairs = samples // 2
    # Each step ends on a whole number of pairs, and a run ends wherever that number rises.
    reached = (table.chances.cumsum(0) * pairs).round().long()
    if pairs > 1:
        reached = reached.clamp(min=1)  # The decoder has a run of its own.
    gained = reached.diff(prepend=reached.new_zeros(1))
    last = gained.nonzero()[:, 0] + 1
    copies = 2 * gained[last - 1]
    last[-1] = len(reached)
    return torch.nn.functional.pad(last[:-1], (1, 0)) + 1, last, copies
