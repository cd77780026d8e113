"""Drawing missing cells given the rest of their row, by weighing candidates and resampling them."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
lazy import pandas as pd

from probgen.chains.chain import Chain
from probgen.chains.diffusion import DiffusionChain
from probgen.chains.learned import LearnedChain
from probgen.chains.observation import log_likelihood
from probgen.checks import check_int
from probgen.data import novelty
from probgen.data.arrays import as_frame, select
from probgen.maths.weights import effective_size, resample
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.seeding import seeded
from probgen.tabular.setup import is_table
from probgen.tasks.inpainting import inpaint
from probgen.tasks.proposals.latent import Proposal
from probgen.tasks.proposals.mixture import MixtureProposal, flattened
from probgen.tasks.sampling import MAX_CELLS
from probgen.tasks.scoring.flow import Flow
lazy from probgen.data.merging import merged

# Candidates are added until they are worth this many, and half of the draws asked for.
MIN_EFFECTIVE = 8
MAX_ROUNDS = 12
# A pilot of this many rows and candidates finds out whether a mixture's draws need weights at all.
PILOT = 24
# It does not if they would move no mean by a tenth of a standard deviation (Cauchy-Schwarz).
NEGLIGIBLE = 0.01
WEIGHING_CALLS = 16

# Given the places of some rows and a number, returns about that many candidates for each,
# (N, n, L), with their log weights, (N, n).
Candidates = Callable[[Tensor, int], tuple[Tensor, Tensor]]
# Given rows, their contexts and a number of draws, returns (N, draws, *shape), in the data's units.
# Only the missing cells mean anything.
Completer = Callable[[Tensor, Tensor | None, int], Tensor]


def impute(
    chain: Chain, complete: Completer, data: Any, context: Any, draws: int, seed: int | None
) -> Any:
    """Return completions of the data: shape (draws, *data.shape), or a list of DataFrames."""
    novelties = novelty.find(chain.space, data, off_grid=False)
    if novelties is not None:
        novelty.warn(chain.space, novelties, "are filled as if it were the nearest, or missing")
    x = data if novelties is None else novelty.nearest(chain.space, novelties)
    x, context = chain.read(x, context)
    draws = check_int("draws", draws, most=max(1, MAX_CELLS // x.numel()))
    found = x.detach().expand(draws, *x.shape).clone()
    rows = x.isnan().flatten(1).any(1).nonzero()[:, 0]
    if len(rows):
        given, device = x[rows].detach(), chain.like.device
        with seeded(seed, device), torch.inference_mode(False), chain.mode(training=False):
            drawn = complete(given.to(device), take(context, rows.cpu()), draws).to(x)
        found[:, rows] = torch.where(given.isnan(), drawn.transpose(0, 1), given)
    if not found.isfinite().all():
        raise ValueError(
            "Some draws are NaN, because the networks' output is. Check that the observed cells "
            "are in the units that the model was built for."
        )
    frame = as_frame(data, chain.space.columns)
    if frame is None:
        if novelties is not None:
            found = torch.where(novelties.novel, novelties.x, found)
        return found.squeeze(-1) if getattr(data, "ndim", None) == 1 else found
    return [_filled(chain, frame, one) for one in found]


def from_latents(chain: LearnedChain, x: Tensor, context: Tensor | None, draws: int) -> Tensor:
    return _in_blocks(chain, _Latents(chain), chunk_rows(chain) // 32, x, context, draws)


def from_diffusion(chain: DiffusionChain, x: Tensor, context: Tensor | None, draws: int) -> Tensor:
    if not is_table(chain.space):
        return inpaint(chain, x, chain.contexts.encode(context, chain.like), draws)
    block = 8 * chunk_rows(chain) // max(draws, 16)
    return _in_blocks(chain, _Points(chain, x, context), block, x, context, draws)


def from_mixture(chain: Chain, x: Tensor, context: Tensor | None, draws: int) -> Tensor:
    proposal = MixtureProposal(chain, context)

    def method(x: Tensor, context: Tensor | None, draws: int) -> tuple[Tensor, Tensor]:
        points = proposal.sample(x, context, draws)
        order = torch.rand(points.shape[:2], device=x.device).argsort(1)  # Resampling sorts them.
        points = points.take_along_dim(order[..., None], 1)
        return chain.space.to_data(points), x.new_full((len(x),), math.inf)

    return _in_blocks(chain, method, 8 * chunk_rows(chain) // max(draws, 16), x, context, draws)


def _in_blocks(
    chain: Chain, method: Any, block: int, x: Tensor, context: Tensor | None, draws: int
) -> Tensor:
    """Run a method that returns draws, and the effective sample size behind each row's."""
    encoded = chain.contexts.encode(context, chain.like)
    parts = [method(x[some], take(encoded, some), draws) for some in pieces(len(x), max(1, block))]
    found, effective = map(torch.cat, zip(*parts, strict=True))
    if poor := int((effective < min(4, 1 + draws / 2)).sum()):
        warnings.warn(
            f"The draws for {poor} of {len(x)} rows rest on very few candidates, and vary too "
            "little. Those rows are probably unlike any that the model was trained on.",
            stacklevel=6,
        )
    return found


def _resampled(candidates: Candidates, rows: Tensor, n: int, draws: int) -> tuple[Tensor, Tensor]:
    """Return draws for each row, and what its candidates were worth."""
    points, log_weights = candidates(rows, n)
    blank = torch.zeros_like(points), torch.full_like(log_weights, -math.inf)
    for _ in range(MAX_ROUNDS):
        short = rows[~(effective_size(log_weights) >= max(MIN_EFFECTIVE, draws / 2))]
        if len(short) == 0:
            break
        more, weights = (v.clone() for v in blank)
        more[short], weights[short] = candidates(short, n)
        points, log_weights = torch.cat([points, more], 1), torch.cat([log_weights, weights], 1)
    picked = resample(log_weights.nan_to_num(-math.inf), draws)
    # In any order, so that neighbouring draws are not more alike than others.
    picked = picked.gather(1, torch.rand(picked.shape, device=picked.device).argsort(1))
    return points.take_along_dim(picked[..., None], 1), effective_size(log_weights).nan_to_num(0)


class _Latents:
    """A VAE's latents given the observed cells, from which its decoder draws the others."""

    def __init__(self, chain: LearnedChain) -> None:
        self.chain = chain

    def __call__(self, x: Tensor, context: Tensor | None, draws: int) -> tuple[Tensor, Tensor]:
        chain, region = self.chain, self.chain.internal(x)
        proposal = Proposal(chain, region, context)

        def candidates(rows: Tensor, n: int) -> tuple[Tensor, Tensor]:
            noise, log_weights = proposal.of(rows).draw(n)
            return noise.transpose(0, 1), log_weights.T

        n = max(256, 2 * draws)
        noise, effective = _resampled(candidates, torch.arange(len(x), device=x.device), n, draws)
        found = [
            chain.p_data(chain.lowest(region, context, some.to(chain.like)), context).sample()
            for some in noise.transpose(0, 1).split(proposal.chunk)
        ]
        return torch.cat(found).transpose(0, 1), effective


class _Points:
    """A mixture's exact conditional draws, weighted by the diffusion's density over its own."""

    def __init__(self, chain: DiffusionChain, x: Tensor, context: Tensor | None) -> None:
        self.chain, self.proposal = chain, MixtureProposal(chain, context)
        self.flow, self.base_flow = (
            Flow(chain, max(2, chain.space.units.dim), alone=v) for v in (False, True)
        )
        # Rows with nothing given, so that what is decided depends on no row of the user's.
        blank = x.new_full((PILOT, x.shape[1]), math.nan)
        some = torch.arange(PILOT, device="cpu") * len(x) // PILOT
        log_weights = self._weighed(
            blank, chain.contexts.encode(take(context, some), chain.like), PILOT
        )[1]
        self.mismatch = float((log_weights.shape[1] / effective_size(log_weights)).mean()) - 1

    def __call__(self, x: Tensor, context: Tensor | None, draws: int) -> tuple[Tensor, Tensor]:
        if self.mismatch < NEGLIGIBLE:
            points, effective = (
                self.proposal.sample(x, context, draws),
                x.new_full((len(x),), math.inf),
            )
        else:
            points, effective = _resampled(
                lambda rows, n: self._weighed(x[rows], take(context, rows), n),
                torch.arange(len(x), device=x.device),
                max(3 * MIN_EFFECTIVE // 2, draws),
                draws,
            )
        return self.chain.space.to_data(points), effective

    def _weighed(self, x: Tensor, context: Tensor | None, n: int) -> tuple[Tensor, Tensor]:
        points, offset, _ = self.proposal(x, context, n)
        flat, given = flattened(self.chain, points, context)
        parts = pieces(len(flat), chunk_rows(self.chain) // 2)
        found = torch.cat([self._log_density(flat[some], take(given, some)) for some in parts])
        return points, found.view(offset.shape) + offset

    def _log_density(self, x: Tensor, context: Tensor | None) -> Tensor:
        """Return the flow's log density, or the log of an unbiased estimate of the chain's."""
        chain = self.chain
        if chain.flows:
            found = self.flow.quickly(x, context, WEIGHING_CALLS)
            if not chain.base.fitted:
                return found
            # So few calls miss a sharp mixture by nats, and by as much without the network.
            exact = chain.base.law(context).log_prob(x.double())
            return found + exact - self.base_flow.quickly(x, context, WEIGHING_CALLS)
        z, total = None, x.new_zeros(len(x), dtype=torch.float64)
        for level in range(chain.depth, 0, -1):
            p = chain.p_top() if z is None else chain.p_level(level, z, context)
            q = chain.q_level(level, z, x, context)
            z = q.sample()
            total += p.log_prob(z) - q.log_prob(z)
        assert z is not None
        return total + log_likelihood(chain.space, x, *chain.p_data(z, context).internal)


def _filled(chain: Chain, frame: Any, x: Tensor) -> Any:
    """Return a copy of a user's frame with its gaps filled, and every other cell as it was."""
    names = chain.space.columns or frame.columns.tolist()
    drawn, result = pd.DataFrame(chain.space.write(x)), frame.copy()
    types = chain.space.table.columns if chain.space.table else [None] * len(names)
    for i, values in enumerate(select(frame, names, "x")):
        if (column := merged(values, drawn.iloc[:, i], types[i])) is not values:
            result[values.name] = column
    return result
