"""The evidence lower bound of each row, with its Monte Carlo error."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probgen.algorithms.chunks import chunk_rows, pieces, take
from probgen.chains.chain import Chain
from probgen.chains.diffusion import DiffusionChain
from probgen.chains.learned import LearnedChain
from probgen.checks import whole
from probgen.seeding import seeded
from probgen.space.arrays import cell_name

VAE_SAMPLES = 64
# A DDPM's default is one draw of every step, and about this many more for the heavy ones.
EXTRA_STEP_SAMPLES = 256


@dataclass(frozen=True)
class Estimate:
    """A Monte Carlo estimate for each row, in nats and in the data's units.

    Attributes:
        value: Shape (N,).
        stderr: The standard error of each value, shape (N,). Rows' errors are independent.
        terms: The parts of value = reconstruction - prior - levels.sum(-1). "levels" has shape
            (N, L - 1): a DDPM's steps 2..T, or a hierarchy's levels 1..L-1.
        dim: The number of cells in a row, not counting constant ones.
        method: What kind of number the value is. "bound" is a lower bound on log p(x).
    """

    value: Tensor
    stderr: Tensor
    terms: dict[str, Tensor]
    dim: int
    method: str = "bound"

    @property
    def bits_per_dim(self) -> Tensor:
        """Minus the value, in bits per cell. Lower is better."""
        return -self.value / (self.dim * math.log(2))

    def __repr__(self) -> str:
        n = len(self.value)
        mean, error = self.value.double().mean(), self.stderr.double().norm() / n
        summary = f"mean {mean:.4f} nats, Monte Carlo error {error:.2g}"
        return f"Estimate({self.method}, {n} rows, {summary})"


class _Part(NamedTuple):
    """The bound of some rows in internal coordinates, in float64."""

    reconstruction: Tensor
    prior: Tensor
    levels: Tensor
    variance: Tensor


def elbo(chain: Chain, x: Any, context: Any, samples: int | None, seed: int | None) -> Estimate:
    """Estimate each row's bound, in bounded working memory."""
    x, context = chain.read(x, context)
    if samples is not None:
        samples = whole("samples", samples, 2)
    estimator = (
        _Steps(chain, samples) if isinstance(chain, DiffusionChain) else _Draws(chain, samples)
    )
    n, device = len(x), chain.like.device
    dtype = torch.promote_types(x.dtype, chain.like.dtype)
    value, stderr, reconstruction, prior = torch.empty(4, n, dtype=dtype, device=device)
    levels = torch.empty(n, chain.depth - 1, dtype=dtype, device=device)

    with seeded(seed, device), chain.mode(training=False):
        for rows in pieces(n, max(1, estimator.block // estimator.samples)):
            given = x[rows].to(device)
            encoded = chain.contexts.encode(take(context, rows), chain.like)
            part = estimator(chain.internal(given), encoded)
            reconstruction[rows] = in_units = chain.space.to_data_density(
                part.reconstruction, given
            )
            value[rows] = in_units - part.prior - part.levels.sum(-1)
            stderr[rows], prior[rows], levels[rows] = part.variance.sqrt(), part.prior, part.levels

    _explain_failures(chain, x, value)
    terms = {"reconstruction": reconstruction, "prior": prior, "levels": levels}
    return Estimate(value, stderr, terms, chain.space.units.dim)


class _Draws:
    """A VAE's bound: the mean of independent draws from the guide."""

    def __init__(self, chain: Chain, samples: int | None) -> None:
        assert isinstance(chain, LearnedChain)
        self.chain, self.samples, self.block = chain, samples or VAE_SAMPLES, chunk_rows(chain)

    def __call__(self, x: Tensor, context: Tensor | None) -> _Part:
        stacks = []
        for some in pieces(self.samples, self.block):
            terms = self.chain.terms(x, context, some.stop - some.start)
            stacks.append(torch.stack([terms.reconstruction, terms.prior, *terms.levels], -1))
        draws = torch.cat(stacks).double()
        mean, totals = draws.mean(0), draws[..., 0] - draws[..., 1:].sum(-1)
        return _Part(mean[:, 0], mean[:, 1], mean[:, 2:], totals.var(0) / self.samples)


class _Steps:
    """A DDPM's bound: a weighted sum of single steps' costs, laid out in pairs.

    The two draws of a pair are independent and have the same mean, so their squared difference
    estimates the variance of their sum. Where one draw per step is enough, a pair is two
    neighbouring steps of nearly equal weight, which errs slightly on the high side.
    """

    def __init__(self, chain: DiffusionChain, samples: int | None) -> None:
        self.chain, self.chunk = chain, chunk_rows(chain)
        self.block = 16 * self.chunk
        self.counts = None
        if samples is None or samples >= chain.depth:
            self.counts = self._allocate(samples or chain.depth + EXTRA_STEP_SAMPLES)
            samples = int(self.counts.sum())
        self.samples = samples + samples % 2

    def _allocate(self, samples: int) -> Tensor:
        """Return how many draws each step gets: one, with a like neighbour, or an even number."""
        chance, T = self.chain.table.chances, self.chain.depth
        counts = 2 * ((1 + (samples - T) * chance) / 2).round().clamp(min=1)
        # Steps (2, 3), (4, 5), ... may share a pair. Step 1, the decoder, is like no other.
        left, right = slice(1, T - 1, 2), slice(2, T, 2)
        light = (samples - T) * (chance[left] + chance[right]) < 1
        weight = self.chain.table.at(torch.arange(1, T + 1, device=chance.device), chance.dtype)
        alike = (weight.output_weight[left] / weight.output_weight[right]).log().abs() < 0.05
        counts[left] = counts[right] = torch.where(
            light & alike, 1, counts[left].max(counts[right])
        )
        return counts.long()

    def _plan(self, n: int) -> tuple[Tensor, Tensor]:
        """Return each row's steps and their weights, shape (n, samples)."""
        table, device = self.chain.table, self.chain.like.device
        if self.counts is not None:
            index = torch.repeat_interleave(self.counts)
            return (index + 1).expand(n, -1), (1 / self.counts[index].double()).expand(n, -1)
        # Too few draws to visit every step: two from each of equally likely runs of steps.
        stratum = torch.arange(self.samples, device=device) // 2
        u = torch.rand(n, self.samples, dtype=torch.float64, device=device)
        t = table.draw((stratum + u) / (self.samples // 2))
        return t, 1 / (self.samples * table.chance(t))

    def __call__(self, x: Tensor, context: Tensor | None) -> _Part:
        t, weight = self._plan(len(x))
        steps, costs = t.flatten(), []
        for some in pieces(len(steps), self.chunk):
            row = torch.arange(some.start, some.stop, device=x.device) // self.samples
            x_0 = x[row]
            eps = torch.randn_like(x_0)
            costs.append(self.chain.step_cost(x_0, steps[some], eps, take(context, row)))
        shares = weight * torch.cat(costs).view(t.shape)
        by_step = shares.new_zeros(len(x), self.chain.depth).scatter_add(1, t - 1, shares)
        variance = (shares[:, 0::2] - shares[:, 1::2]).square().sum(-1)
        return _Part(-by_step[:, 0], self.chain.prior_kl(x).double(), by_step[:, 1:], variance)


def _explain_failures(chain: Chain, x: Tensor, value: Tensor) -> None:
    """Say why any row's bound is not a finite number."""
    if not (failed := ~value.isfinite()).any():
        return
    row = int(failed.nonzero()[0])
    where = f"{int(failed.sum())} of {len(x)} rows, first at row {row}"
    broken = chain.space.units.off_constants(x[row].to(value.device))
    if not broken.any():
        raise ValueError(
            f"The bound overflows or is undefined for {where}. Either those rows lie very far "
            "outside the data that the model was built for (check their units), or its networks "
            "put out NaN (train it again, with a smaller learning rate)."
        )
    cell = cell_name(broken.nonzero()[0].tolist(), chain.space.columns)
    warnings.warn(
        f"The bound is -inf for {where}: {cell} was constant in the training data and has "
        "another value here, which the model can never draw. Drop that column, or build the model "
        "from data in which it varies.",
        stacklevel=4,
    )
