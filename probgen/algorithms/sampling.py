"""Drawing rows: down the levels of any chain, or by a diffusion's quicker samplers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from probgen.algorithms.chunks import chunk_rows, pieces, take
from probgen.algorithms.walking import Walk, estimate
from probgen.chains.chain import Chain
from probgen.chains.diffusion import DiffusionChain
from probgen.chains.observation import Observation
from probgen.checks import one_of, positive, whole
from probgen.maths import solvers
from probgen.maths.schedule import MAX_TIMESTEPS
from probgen.maths.solvers import Move
from probgen.seeding import seeded

# A diffusion's samplers, with how often each calls the network by default. None is T times.
SAMPLERS = {"ancestral": None, "ddim": 50, "ode": 24}

# Given a number of rows and their encoded contexts, returns them in the data's units.
Sampler = Callable[[int, Tensor | None], Tensor]


def sample(chain: Chain, n: int, context: Any, seed: int | None, sampler: Sampler) -> Tensor:
    """Draw n rows with a sampler, a chunk at a time."""
    n = whole("The number of samples", n)
    context = chain.contexts.read_rows(context, n)
    with seeded(seed, chain.like.device), chain.mode(training=False):
        chunks = [
            sampler(rows.stop - rows.start, chain.contexts.encode(take(context, rows), chain.like))
            for rows in pieces(n, chunk_rows(chain))
        ]
    x = torch.cat(chunks, -len(chain.shape) - 1)
    if not x.isfinite().all():
        raise ValueError(
            "Some samples are NaN or infinite, because the networks' output is. Check your "
            "networks for overflow, or train the model again with a smaller learning rate."
        )
    return x


def ancestral(chain: Chain, *, mean: bool) -> Sampler:
    """Return the sampler that visits every level of any chain."""

    def draw(n: int, context: Tensor | None) -> Tensor:
        z = chain.p_top().sample(torch.Size([n]))
        for level in range(chain.depth - 1, 0, -1):
            z = chain.p_level(level, z, context).sample()
        return _finish(chain.p_data(z, context), mean)

    return draw


def diffusion(
    chain: DiffusionChain,
    name: str | None,
    steps: int | None,
    guidance: float,
    *,
    mean: bool,
    trajectory: bool,
) -> Sampler:
    """Return one of a diffusion's samplers, which may skip steps and keep its states."""
    name = one_of("sampler", name or ("ode" if chain.flows else "ancestral"), SAMPLERS)
    _check_guidance(chain, guidance)
    # The flow has no decoder. It needs the chain's for a mean, or to round to whole numbers.
    moves = _moves(chain, name, steps, decodes=mean or bool(chain.space.likelihood.levels))

    def draw(n: int, context: Tensor | None) -> Tensor:
        walk, states = Walk(chain.p_top().sample(torch.Size([n]))), []
        for move in moves:
            x = walk.x
            if trajectory:
                states.append(chain.space.to_data(x, draws=False))
            output, share = _guided(chain, x, move, context, guidance)
            walk.advance(move, estimate(chain, move, x, chain.clipped(output, x, move.at)))
            widening = 1 if share is None else (share * move.widen / 2).exp()
            if move.scale and move is not moves[-1]:
                noise = torch.randn_like(x)
                walk.x.add_(noise if share is None else widening * noise, alpha=move.scale)
        if move.scale:
            log_scale = (widening * x.new_full((), move.scale)).log()
            x_0 = _finish(Observation(chain.space, walk.x, log_scale), mean)
        else:
            x_0 = chain.space.to_data(walk.x)
        return torch.stack([*states, x_0]) if trajectory else x_0

    return draw


def _moves(chain: DiffusionChain, name: str, steps: int | None, decodes: bool) -> list[Move]:
    schedule, reverse, T = chain.schedule, chain.table.reverse, chain.depth
    most = MAX_TIMESTEPS if name == "ode" and T > 1 else T  # Only the flow has steps in between.
    steps = min(SAMPLERS[name] or T, T) if steps is None else whole("steps", steps, most=most)
    if name != "ode" or steps == 1:
        make = solvers.ddim if name == "ddim" else solvers.ancestral
        return make(schedule, reverse, solvers.even_steps(T, steps))
    moves = solvers.flow(schedule, reverse, steps, to_data=True, whole_steps=chain.whole_steps)
    return [*moves[:-1], *solvers.ancestral(schedule, reverse, [1, 0])] if decodes else moves


def _guided(
    chain: DiffusionChain, x: Tensor, move: Move, context: Tensor | None, guidance: float
) -> tuple[Tensor, Tensor | None]:
    """Return the network's outputs, pushed away from those for no context (Ho and Salimans)."""
    output, share = chain.outputs(x, move.t, context, move.at)
    if guidance == 1 or context is None:
        return output, share
    unguided, _ = chain.outputs(x, move.t, torch.zeros_like(context), move.at)
    return torch.lerp(unguided, output, guidance), share


def _check_guidance(chain: DiffusionChain, guidance: float) -> None:
    if positive("guidance", guidance, or_zero=True) != 1 and not chain.saw_no_context:
        raise ValueError(
            "guidance needs a conditional model that has also learned to do without its context. "
            "Train one with probgen.fit; with your own network, build it with guidable=True."
        )


def _finish(decoder: Observation, mean: bool) -> Tensor:
    return decoder.mean if mean else decoder.sample()
