"""A diffusion's missing cells where importance weights would collapse, by annealed Gibbs sampling.

At each level of noise, the observed cells are noised to match, and the state goes one step down and
back up several times (Lugmayr et al., 2022). That tends to the right conditional as the repeats
grow. With few, draws follow the observed cells less closely than they should, except in whitened
coordinates, where a Gaussian's conditional is right at once.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from probgen.chains.diffusion import DiffusionChain
from probgen.chains.observation import Observation
from probgen.maths import solvers
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.tasks.multistep import Multistep, ReverseProcess

# Cells in a row, levels and repeats. Between the two, the plan changes geometrically.
SMALL_PLAN, LARGE_PLAN = (128, 100, 16), (768, 50, 5)
MAX_NUMBERS = 1 << 22

# Takes from a state its part along the missing cells, and the rest from another.
Merge = Callable[[Tensor, Tensor], Tensor]


def inpaint(
    chain: DiffusionChain, known: Tensor, missing: Tensor, context: Tensor | None
) -> Tensor:
    """Draw the missing cells anew, and return the rows in the data's units.

    Args:
        known: Internal points, (N, draws, *shape), with any values in the missing cells.
        missing: Marks them, (N, *shape).
    """
    n, draws = known.shape[:2]
    large = math.log(math.prod(chain.shape) / SMALL_PLAN[0], LARGE_PLAN[0] / SMALL_PLAN[0])
    large = min(1, max(0, large))
    _, levels, repeats = (a * (b / a) ** large for a, b in zip(SMALL_PLAN, LARGE_PLAN, strict=True))
    whitened = not chain.codec.whitening.is_identity
    moves = _moves(chain, round(levels), 0 if whitened else large)
    process, sweeps = ReverseProcess(chain, moves), round(repeats * levels / len(moves))
    size = min(chunk_rows(chain) // draws, MAX_NUMBERS // chain.shape[0] ** 2 if whitened else n)
    completed = []
    for rows in pieces(n, max(1, size)):
        merge, given, chunks = _merge(chain, missing[rows]), take(context, rows), []
        for x in known[rows].to(chain.like).split(chunk_rows(chain), 1):
            repeated = None if given is None else given.repeat_interleave(x.shape[1], 0)
            drawn = _anneal(process, moves, sweeps, x.flatten(0, 1), merge, repeated)
            chunks.append(drawn.view(x.shape))
        completed.append(torch.cat(chunks, 1))
    return torch.cat(completed)


def _merge(chain: DiffusionChain, missing: Tensor) -> Merge:
    """Whitening turns the missing cells into a subspace, onto which states are projected."""
    n, whitening = len(missing), chain.codec.whitening
    if whitening.is_identity:
        return lambda state, rest: torch.where(
            missing[:, None], state.unflatten(0, (n, -1)), rest.unflatten(0, (n, -1))
        ).flatten(0, 1)
    columns = (~missing).byte().argsort(dim=1, stable=True)[:, : int(missing.sum(1).max())]
    basis = torch.linalg.qr(whitening.matrix[columns].mT).Q * missing.gather(1, columns)[:, None]
    basis = basis.to(chain.like)
    return lambda state, rest: (
        rest + ((state - rest).unflatten(0, (n, -1)) @ basis @ basis.mT).flatten(0, 1)
    )


def _moves(chain: DiffusionChain, levels: int, large: float) -> list[solvers.Move]:
    """Return reverse moves whose strides shorten towards the data."""
    T, reverse = chain.depth, chain.coefficients.reverse
    steps = (
        range(1, T + 1)
        if levels >= T
        else (1 + (T - 1) * (i / (levels - 1)) ** 2 for i in range(levels))
    )
    path = [*sorted({round(t) for t in steps}, reverse=True), 0]
    moves = solvers.ancestral(chain.schedule, reverse, path)
    if levels >= T or reverse.variance != "beta":
        return moves
    # A large row varies little in most directions, where beta across a stride leaves noise behind.
    quiet = solvers.ancestral(chain.schedule, reverse._replace(variance="posterior"), path)
    pairs = zip(moves[:-1], quiet, strict=False)
    return [a._replace(scale=a.scale + large * (b.scale - a.scale)) for a, b in pairs] + moves[-1:]


def _anneal(
    process: ReverseProcess,
    moves: list[solvers.Move],
    sweeps: int,
    x: Tensor,
    merge: Merge,
    context: Tensor | None,
) -> Tensor:
    state = Multistep(torch.randn_like(x))
    for move, below in zip(moves, [*moves[1:], None], strict=True):
        for sweep in range(sweeps if below else 1):
            if sweep and below:
                kept = move.at.signal / below.at.signal
                state.x = kept * state.x + math.sqrt(1 - kept**2) * torch.randn_like(x)
            state.x = merge(state.x, move.at.signal * x + move.at.noise * torch.randn_like(x))
            scale = process.step(state, move, context)
            if below:
                state.x = state.x + scale * torch.randn_like(x)
    return Observation(process.chain.codec, state.x, (scale * x.new_ones(())).log()).sample()
