"""Drawing missing cells given the rest of their row, by importance resampling."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
lazy import pandas as pd

from probgen.chains.chain import Chain
from probgen.chains.diffusion import DiffusionChain
from probgen.chains.learned import LearnedChain
from probgen.checks import check_int, warn
from probgen.data import novelty
from probgen.data.arrays import as_frame, select
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.seeding import seeded
from probgen.tasks.importance import Candidates, Precision, Round, importance
from probgen.tasks.inpainting import inpaint
from probgen.tasks.proposals.latent import LatentProposal
from probgen.tasks.proposals.mixture import MixtureProposal
from probgen.tasks.proposals.reweighting import Reweighting
from probgen.tasks.sampling import MAX_CELLS
lazy from probgen.data.merging import merged

# A row gets these multiples of the first round's candidates, until their effective sample size
# reaches MIN_ESS and half of the draws.
GROWTH, MIN_ESS = (1, 3, 9), 8
# Weights that would move no mean by a tenth of a standard deviation are left out (Cauchy-Schwarz).
NEGLIGIBLE_CHI_SQUARE = 0.01
# Log weights of a larger variance would leave one effective draw among a thousand candidates.
MAX_LOG_VARIANCE = 8

# Given rows, their contexts and a number of draws, returns (N, draws, *shape), in the data's units.
# Only the missing cells mean anything.
Completer = Callable[[Tensor, Tensor | None, int], Tensor]


def impute(
    chain: Chain, complete: Completer, data: Any, context: Any, draws: int, seed: int | None
) -> Any:
    """Return completions of the data: shape (draws, *data.shape), or a list of DataFrames."""
    novelties = novelty.find(chain.codec, data, off_grid=False)
    if novelties is not None:
        novelty.warn(chain.codec, novelties, "are filled as if it were the nearest, or missing")
    x = data if novelties is None else novelty.nearest(chain.codec, novelties)
    x, context = chain.read(x, context)
    draws = check_int("draws", draws, most=max(1, MAX_CELLS // x.numel()))
    completed = x.detach().expand(draws, *x.shape).clone()
    rows = x.isnan().flatten(1).any(1).nonzero()[:, 0]
    if len(rows):
        given, device = x[rows].detach(), chain.like.device
        with seeded(seed, device), torch.inference_mode(False), chain.mode(training=False):
            drawn = complete(given.to(device), take(context, rows.cpu()), draws).to(x)
        completed[:, rows] = torch.where(given.isnan(), drawn.transpose(0, 1), given)
    if not completed.isfinite().all():
        raise ValueError(
            "Some draws are NaN, because the networks' output is. Check that the observed cells "
            "are in the units that the model was built for."
        )
    frame = as_frame(data, chain.schema.columns)
    if frame is None:
        if novelties is not None:
            completed = torch.where(novelties.novel, novelties.x, completed)
        return completed.squeeze(-1) if getattr(data, "ndim", None) == 1 else completed
    return [_filled(chain, frame, one) for one in completed]


def from_latents(chain: LearnedChain, x: Tensor, context: Tensor | None, draws: int) -> Tensor:
    """Draw a VAE's latents given the observed cells, and the other cells from its decoder."""

    def complete(x: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        cells = chain.cells(x)
        proposal = LatentProposal(chain, cells, context)

        def propose(rows: Tensor, n: int) -> Candidates:
            noise, log_weights = proposal.of(rows).draw(n)
            return Candidates(log_weights.T, noise.transpose(0, 1))

        noise, ess = _resampled(propose, x, max(256, 2 * draws), draws)
        decoded = [
            chain.p_data(chain.lowest(cells, context, chunk.to(chain.like)), context).sample()
            for chunk in noise.transpose(0, 1).split(proposal.chunk)
        ]
        return torch.cat(decoded).transpose(0, 1), ess

    return _in_blocks(chain, complete, chunk_rows(chain) // 32, x, context, draws)


def from_mixture(chain: Chain, x: Tensor, context: Tensor | None, draws: int) -> Tensor:
    proposal = MixtureProposal(chain, context)

    def complete(x: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        return chain.codec.decode(proposal.sample(x, context, draws)), _exact(x)

    return _in_blocks(chain, complete, _block(chain, draws), x, context, draws)


def from_diffusion(chain: DiffusionChain, x: Tensor, context: Tensor | None, draws: int) -> Tensor:
    """Reweight a mixture's exact conditional draws, or inpaint where weights would collapse."""
    if not chain.schema.is_table:
        known = chain.cells(x).middle.nan_to_num(0)[:, None].expand(-1, draws, *chain.shape)
        return inpaint(chain, known, x.isnan(), chain.contexts.encode(context, chain.like))
    proposal = MixtureProposal(chain, context)
    weights = Reweighting(chain, proposal)
    chi_square, log_variance = weights.pilot(context)
    # With contexts, the pilot is of some of the user's rows, and must not speak for the others.
    negligible = chi_square < NEGLIGIBLE_CHI_SQUARE and context is None

    def reweighted(x: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        if negligible:
            return chain.codec.decode(proposal.sample(x, context, draws)), _exact(x)

        def propose(rows: Tensor, n: int) -> Candidates:
            return weights.candidates(x[rows], take(context, rows), n)

        points, ess = _resampled(propose, x, max(3 * MIN_ESS // 2, draws), draws)
        return chain.codec.decode(points), ess

    def inpainted(x: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        return inpaint(chain, proposal.sample(x, context, draws), x.isnan(), context), _exact(x)

    collapses = log_variance * x.isnan().double().mean(1) > MAX_LOG_VARIANCE
    completed = x.new_empty(len(x), draws, *chain.shape)
    for rows, complete in ((~collapses, reweighted), (collapses, inpainted)):
        if rows.any():
            given, block = take(context, rows.cpu()), _block(chain, draws)
            completed[rows] = _in_blocks(chain, complete, block, x[rows], given, draws).to(x)
    return completed


def _block(chain: Chain, draws: int) -> int:
    return 8 * chunk_rows(chain) // max(draws, 16)


def _exact(x: Tensor) -> Tensor:
    """Return the effective sample size of draws that took no weights."""
    return x.new_full((len(x),), math.inf)


def _resampled(
    propose: Callable[[Tensor, int], Candidates], x: Tensor, n: int, draws: int
) -> tuple[Tensor, Tensor]:
    rounds, rows = [Round(propose, v * n) for v in GROWTH], torch.arange(len(x), device=x.device)
    result = importance(rounds, rows, Precision(ess=max(MIN_ESS, draws / 2)), draws)
    return result.draws, result.ess


def _in_blocks(
    chain: Chain,
    complete: Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]],
    block: int,
    x: Tensor,
    context: Tensor | None,
    draws: int,
) -> Tensor:
    """Run a function that returns draws, and the effective sample size behind each row's."""
    encoded = chain.contexts.encode(context, chain.like)
    blocks = [complete(x[rows], take(encoded, rows)) for rows in pieces(len(x), max(1, block))]
    completed, ess = map(torch.cat, zip(*blocks, strict=True))
    if poor := int((ess < min(4, 1 + draws / 2)).sum()):
        warn(
            f"The draws for {poor} of {len(x)} rows rest on very few candidates, and vary too "
            "little. Those rows are probably unlike any that the model was trained on."
        )
    return completed


def _filled(chain: Chain, frame: Any, x: Tensor) -> Any:
    """Return a copy of a user's frame with its gaps filled, and every other cell as it was."""
    names = chain.schema.columns or frame.columns.tolist()
    drawn, result = pd.DataFrame(chain.schema.write(x)), frame.copy()
    types = chain.schema.table.columns if chain.schema.table else [None] * len(names)
    for i, values in enumerate(select(frame, names, "x")):
        if (column := merged(values, drawn.iloc[:, i], types[i])) is not values:
            result[values.name] = column
    return result
