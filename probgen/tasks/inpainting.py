"""Missing cells of rows too large to weigh, such as images, by annealed Gibbs sampling.

At each level of noise, the observed cells are noised to match, and the state goes one step down and
back up several times (Lugmayr et al., 2022). That tends to the right conditional as the repeats
grow. With few, draws follow the observed cells less closely than they should.
"""

import math
from functools import partial

import torch
from torch import Tensor

from probgen.chains.diffusion import DiffusionChain
from probgen.chains.observation import Observation
from probgen.maths import solvers
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.tasks.multistep import Denoiser

# Levels and repeats, for rows of fewer than LARGE cells and for the others.
SMALL_PLAN, LARGE_PLAN = (100, 16), (50, 5)
LARGE = 512


def inpaint(chain: DiffusionChain, x: Tensor, context: Tensor | None, draws: int) -> Tensor:
    """Return (N, draws, *shape) in the data's units."""
    large = math.prod(chain.shape) >= LARGE
    levels, repeats = LARGE_PLAN if large else SMALL_PLAN
    moves = _moves(chain, levels, large)
    repeats = repeats * levels // len(moves)
    row = torch.arange(len(x), device=x.device).repeat_interleave(draws)
    walk = partial(_walk, chain, Denoiser(chain, moves), moves, repeats)
    found = [
        walk(chain.internal(x[row[some]]), take(context, row[some]))
        for some in pieces(len(row), chunk_rows(chain))
    ]
    return torch.cat(found).unflatten(0, (len(x), draws))


def _moves(chain: DiffusionChain, levels: int, large: bool) -> list[solvers.Move]:
    """Return reverse moves whose strides shorten towards the data."""
    T, reverse = chain.depth, chain.coefficients.reverse
    steps = (
        range(1, T + 1)
        if levels >= T
        else (1 + (T - 1) * (i / (levels - 1)) ** 2 for i in range(levels))
    )
    path = [*sorted({round(t) for t in steps}, reverse=True), 0]
    moves = solvers.ancestral(chain.schedule, reverse, path)
    if not large or levels >= T or reverse.variance != "beta":
        return moves
    # A large row varies little in most directions, where beta across a stride leaves noise behind.
    quiet = solvers.ancestral(chain.schedule, reverse._replace(variance="posterior"), path)
    return [*quiet[:-1], moves[-1]]


def _walk(
    chain: DiffusionChain,
    denoiser: Denoiser,
    moves: list[solvers.Move],
    repeats: int,
    x: Tensor,
    context: Tensor | None,
) -> Tensor:
    missing, state = x.isnan(), torch.randn_like(x)
    for move, below in zip(moves, [*moves[1:], None], strict=True):
        for turn in range(repeats if below else 1):
            if turn and below:
                kept = move.at.signal / below.at.signal
                state = kept * state + math.sqrt(1 - kept**2) * torch.randn_like(x)
            state = torch.where(
                missing, state, move.at.signal * x + move.at.noise * torch.randn_like(x)
            )
            output, widening = denoiser(move, state, context)
            mean = move.keep * state + move.gains[0] * output
            scale = move.scale * (x.new_ones(()) if widening is None else widening)
            state = mean + scale * torch.randn_like(x)
    return Observation(chain.space, mean, scale.log()).sample()
