"""Drawing rows: down the levels of any chain, or by a diffusion's quicker samplers."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from probgen.chains.chain import Chain
from probgen.chains.diffusion import DiffusionChain
from probgen.chains.learned import LearnedChain
from probgen.chains.mixture import Marginal, MixtureChain
from probgen.chains.observation import Observation
from probgen.checks import check_int, one_of, positive
from probgen.data.codec import Codec
from probgen.maths import solvers
from probgen.maths.schedule import MAX_TIMESTEPS
from probgen.maths.solvers import Move
from probgen.networks.diffusers_unet import DiffusersUNet
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.runtime.devices import has_bfloat16
from probgen.seeding import seeded
from probgen.tasks.multistep import Multistep, ReverseProcess

# A diffusion's samplers, with how often each calls the network by default. None is T times.
SAMPLERS = {"ancestral": None, "ddim": 50, "ode": 24}

MAX_CELLS = 1 << 31  # In what one call returns.

# Returns the next standard normal numbers for every row, shape (*batch, *the shape asked for).
Noise = Callable[[tuple[int, ...]], Tensor]
# A row ends on a draw of the decoder, on its mean, or on a draw that is continuous in the noise.
# "internal" is a draw too, left in internal coordinates.
Ending = Literal["draw", "mean", "smooth", "internal"]


class Sampler(NamedTuple):
    """A map from noise and encoded contexts to rows in the data's units."""

    run: Callable[[Noise, Tensor | None], Tensor]
    size: int  # How many numbers it takes from the noise for each row.
    # Returns the law of those numbers given encoded contexts, if they are not standard normal.
    latent: Callable[[Tensor | None, torch.dtype], Any] | None = None


def sample(chain: Chain, n: int, context: Any, seed: int | None, sampler: Sampler) -> Tensor:
    """Draw n rows with a sampler, a chunk at a time."""
    n = check_int("The number of samples", n, most=MAX_CELLS // math.prod(chain.shape))
    context = chain.contexts.read_rows(context, n)

    def draw(rows: slice) -> Tensor:
        encoded = chain.contexts.encode(take(context, rows), chain.like)
        return sampler.run(fresh_noise(chain, rows.stop - rows.start), encoded)

    with seeded(seed, chain.like.device), chain.mode(training=False):
        chunks = [draw(rows) for rows in pieces(n, chunk_rows(chain))]
    x = torch.cat(chunks, -len(chain.shape) - 1)
    if not x.isfinite().all():
        raise ValueError(
            "Some samples are NaN or infinite, because the networks' output is. Check your "
            "networks for overflow, or train the model again with a smaller learning rate."
        )
    return x


def fresh_noise(chain: Chain, n: int) -> Noise:
    return lambda shape: chain.like.new_empty(n, *shape).normal_()


def components(chain: MixtureChain, ending: Ending) -> Sampler:
    """Return a mixture's sampler. As a prior its latent is the row itself, which stays smooth."""

    def run(noise: Noise, context: Tensor | None) -> Tensor:
        law = chain.law(context)
        k = law.pick(torch.special.ndtr(noise((1,))[..., 0]))
        cells = noise(chain.shape) * (ending != "mean")
        return chain.codec.decode(law.point(k, cells), draws=ending == "draw")

    def smooth(noise: Noise, context: Tensor | None) -> Tensor:
        return chain.codec.decode(noise(chain.shape), draws=False)

    if ending != "smooth":
        return Sampler(run, 1 + chain.shape[0])
    return Sampler(smooth, chain.shape[0], lambda given, dtype: Marginal(chain.law(given), dtype))


def levels(chain: LearnedChain, ending: Ending) -> Sampler:
    def run(noise: Noise, context: Tensor | None) -> Tensor:
        z = noise(chain.latent_dims[-1:])
        for level in range(chain.depth - 1, 0, -1):
            p = chain.p_level(level, z, context)
            z = torch.addcmul(p.mean, p.stddev, noise(p.event_shape))
        return _finish(chain.p_data(z, context), noise, ending)

    return Sampler(run, sum(chain.latent_dims) + _decoder_noise(chain.codec, ending))


def diffusion(
    chain: DiffusionChain,
    name: str | None,
    steps: int | None,
    ending: Ending,
    *,
    guidance: float = 1.0,
    trajectory: bool = False,
    bfloat16: bool = False,
) -> Sampler:
    """Return one of a diffusion's samplers, which may skip steps and keep its states."""
    name = one_of("sampler", name or ("ode" if chain.flows else "ancestral"), SAMPLERS)
    _check_guidance(chain, guidance)
    # The flow has no decoder. It needs the chain's for a mean, or to round to whole numbers.
    decodes = ending == "mean" or bool(chain.codec.likelihood.levels)
    key = (name, None if steps is None else check_int("steps", steps), decodes)
    if key not in chain.coefficients.moves:
        chain.coefficients.moves[key] = _moves(chain, *key)
    moves, like = chain.coefficients.moves[key], chain.like
    # Only a checkpoint's U-Net is large enough to gain, and has been shown to stand it.
    large = isinstance(chain.network, DiffusersUNet) and like.dtype == torch.float32
    process = ReverseProcess(
        chain, moves, guidance, bfloat16 and large and has_bfloat16(like.device)
    )

    def run(noise: Noise, context: Tensor | None) -> Tensor:
        state, states = Multistep(noise(chain.shape)), []
        for move in moves:
            if trajectory:
                states.append(chain.codec.decode(state.x, draws=False))
            scale = process.step(state, move, context)
            if move.scale and move is not moves[-1]:
                state.x = state.x + scale * noise(chain.shape)
        x_0 = state.x
        if move.scale:
            decoder = Observation(chain.codec, x_0, (scale * x_0.new_ones(())).log())
            x_0 = _finish(decoder, noise, ending)
        elif ending != "internal":
            x_0 = chain.codec.decode(x_0, draws=ending == "draw")
        return torch.stack([*states, x_0]) if trajectory else x_0

    noisy = 1 + sum(move.scale > 0 for move in moves[:-1])
    last = _decoder_noise(chain.codec, ending) if moves[-1].scale else 0
    # Within an outer autocast, the weights are cast once and not in every call.
    keeping = torch.autocast("cpu", enabled=False)(run) if process.bfloat16 else run
    return Sampler(keeping, noisy * math.prod(chain.shape) + last)


def _moves(chain: DiffusionChain, name: str, steps: int | None, decodes: bool) -> list[Move]:
    schedule, reverse, T = chain.schedule, chain.coefficients.reverse, chain.depth
    most = MAX_TIMESTEPS if name == "ode" and T > 1 else T  # Only the flow has steps in between.
    steps = min(SAMPLERS[name] or T, T) if steps is None else check_int("steps", steps, most=most)
    if name != "ode" or steps == 1:
        make = solvers.ddim if name == "ddim" else solvers.ancestral
        return make(schedule, reverse, solvers.even_steps(T, steps))
    moves = solvers.flow(schedule, reverse, steps, to_data=True, whole_steps=chain.whole_steps)
    return [*moves[:-1], *solvers.ancestral(schedule, reverse, [1, 0])] if decodes else moves


def _check_guidance(chain: DiffusionChain, guidance: float) -> None:
    if positive("guidance", guidance, or_zero=True) != 1 and not chain.saw_no_context:
        raise ValueError(
            "guidance needs a conditional model that has also learned to do without its context. "
            "Train one with probgen.fit; with your own network, build it with guidable=True."
        )


def _decoder_noise(codec: Codec, ending: Ending) -> int:
    return math.prod(codec.shape) if ending == "smooth" and codec.likelihood.takes_noise else 0


def _finish(decoder: Observation, noise: Noise, ending: Ending) -> Tensor:
    if ending == "internal":
        return decoder.codec.likelihood.sample(*decoder.internal)
    if _decoder_noise(decoder.codec, ending):
        return decoder.smooth(noise(decoder.event_shape))
    return decoder.sample() if ending == "draw" else decoder.mean
