"""Taking the moves of `maths.solvers`, for samplers and for the flow's density alike."""

from collections import deque
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probgen.chains.diffusion import DiffusionChain
from probgen.maths.precision import mixed_precision
from probgen.maths.prediction import Blend, reverse_step
from probgen.maths.solvers import ORDER, Move
from probgen.maths.tensors import per_row
from probgen.runtime.devices import sent
from probgen.runtime.graphs import captured

# bfloat16 rounds a state by up to 0.004, so it serves only where the noise is far above that.
COARSE_NOISE = 0.05
# A capture costs about ten calls, so a sampler with fewer than this many goes without.
CAPTURED_CALLS = 40


class ReverseProcess:
    """Takes any of some moves. Its call of the network has fixed shapes, and waits for no device.

    Args:
        guidance: How far to push the output away from that for no context (Ho and Salimans).
        bfloat16: Whether to run the network in it, where the noise is coarse.
    """

    def __init__(
        self, chain: DiffusionChain, moves: list[Move], guidance: float = 1, bfloat16: bool = False
    ) -> None:
        self.chain, self.device, self.bfloat16 = chain, chain.like.device, bfloat16
        self._plain = plain = partial(_denoised, chain, guidance)
        self._moves, self._numbers = moves, dict[float, Tensor]()

        def step(x: Tensor, context: Tensor | None, coarse: bool, numbers: Tensor) -> Any:
            t, *at = numbers
            return plain(x, context, coarse, t, Blend(*at))

        warmup = 1 if len(moves) >= CAPTURED_CALLS else CAPTURED_CALLS
        self._step = captured(step, self.device, networks=chain, warmup=warmup)

    def step(self, state: Multistep, move: Move, context: Tensor | None) -> Any:
        """Move a state to the mean of the next, and return the scale of the noise to be added."""
        output: Any
        x = state.x
        coarse = self.bfloat16 and move.at.noise > COARSE_NOISE
        # A graph is invisible to autograd and to vmap, under which a prior's rows are drawn.
        if x.is_cpu or torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            output, share = self._plain(x, context, coarse, move.t, move.at)
        else:
            output, share = self._step(x, context, coarse, self._on_device(move))
        return state.advance(move, estimate(self.chain, move, x, output), share)

    def _on_device(self, move: Move) -> Tensor:
        if not self._numbers:
            rows = {move.t: [move.t, *move.at] for move in self._moves}
            table = torch.tensor(list(rows.values()), dtype=torch.float64, device="cpu")
            self._numbers = dict(zip(rows, sent(table, self.device), strict=True))
        return self._numbers[move.t]


def _denoised(
    chain: DiffusionChain,
    guidance: float,
    x: Tensor,
    context: Tensor | None,
    coarse: bool,
    t: float | Tensor,
    at: Blend,
) -> tuple[Tensor, Tensor | None]:
    # A graph would outlive the cache.
    with mixed_precision(x.device, cached=x.is_cpu) if coarse else nullcontext():
        output, share = chain.outputs(x, t, context, at)
        if guidance != 1 and context is not None:
            unguided, _ = chain.outputs(x, t, torch.zeros_like(context), at)
            output = torch.lerp(unguided, output, guidance)
    return chain.clipped(output, x, at), share


class Multistep:
    """A state, and the latest few estimates that moved it."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.estimates: deque[Tensor] = deque(maxlen=ORDER)

    def advance(self, move: Move, estimate: Tensor, share: Tensor | None = None) -> Any:
        """Move to the mean of the next state, and return its scale."""
        x, scale = reverse_step(move, self.x, estimate, share)
        for gain, earlier in zip(move.gains[1:], self.estimates, strict=False):
            x = torch.add(x, earlier, alpha=gain)
        self.x = x
        self.estimates.appendleft(estimate)
        return scale


def estimate(chain: DiffusionChain, move: Move, x: Tensor, output: Tensor) -> Tensor:
    """Return what a move makes of the network's output: the output itself, or a velocity."""
    if (move.of_state, move.of_output) == (0, 1):
        return output
    velocity, codec = torch.add(move.of_state * x, output, alpha=move.of_output), chain.codec
    if chain.prediction != "noise" or not codec.fitted or move.at.signal > move.at.noise:
        return velocity

    # Near pure noise, a predicted noise's error is divided by the signal, and with no fresh noise
    # to pull it back, a state can run away. But for standardised data the true velocity is about
    # signal * (covariance - I) x there, and a correlation matrix has no eigenvalue above D.
    def size(v: Tensor) -> Tensor:
        return (1e-12 + codec.sum_cells(v.square())).sqrt()

    most = codec.dim * move.at.signal / move.at.noise**4 * (1 + size(x))
    return velocity * per_row((most / size(velocity)).clamp(max=1), x, len(chain.shape))
