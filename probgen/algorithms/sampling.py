"""Ancestral sampling: draw the top level, then each level given the one above."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from probgen.algorithms.chunks import chunk_rows, pieces, take
from probgen.chains.chain import Chain
from probgen.chains.diffusion import DiffusionChain
from probgen.chains.observation import Observation
from probgen.checks import whole
from probgen.maths.prediction import Blend, blend, stride
from probgen.seeding import seeded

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


def visited_steps(timesteps: int, steps: int | None) -> list[int]:
    """Return T, ..., 1, 0: the steps at which the network is called, evenly spaced, and the data.

    A sampler of one step goes from T straight to 0.
    """
    n = timesteps if steps is None else whole("steps", steps, most=timesteps)
    return [timesteps - round(i * (timesteps - 1) / max(n - 1, 1)) for i in range(n)] + [0]


def strided(chain: DiffusionChain, steps: int | None, *, mean: bool, trajectory: bool) -> Sampler:
    """Return a diffusion's ancestral sampler, which may skip steps and keep its states."""
    path = visited_steps(chain.depth, steps)
    visited = torch.tensor(path, device=chain.like.device)
    s, t = visited[1:], visited[:-1]
    keep, gain, variance = stride(chain.schedule, chain.prediction, chain.variance, s, t)
    moves = list(zip(path, keep.tolist(), gain.tolist(), variance.sqrt().tolist(), strict=False))
    mixes = torch.stack(blend(chain.schedule, chain.prediction, t), -1).to(chain.like)

    def draw(n: int, context: Tensor | None) -> Tensor:
        states = []
        x = chain.p_top().sample(torch.Size([n]))
        for i, (step, keep, gain, scale) in enumerate(moves):
            if trajectory:
                states.append(chain.space.to_data(x, draws=False))
            output = chain.output(x, step, context)
            if chain.clip:
                output = chain.clipped(output, x, Blend(*mixes[i]))
            x = (keep * x).add_(output, alpha=gain)
            if i < len(moves) - 1:
                x.add_(torch.randn_like(x), alpha=scale)
        x_0 = _finish(Observation(chain.space, x, x.new_full((), scale).log()), mean)
        return torch.stack([*states, x_0]) if trajectory else x_0

    return draw


def _finish(decoder: Observation, mean: bool) -> Tensor:
    return decoder.mean if mean else decoder.sample()
