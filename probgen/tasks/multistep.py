"""Taking the moves of `maths.solvers`, for samplers and for the flow's density alike."""

from collections import deque
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probgen.chains.diffusion import DiffusionChain
from probgen.maths.precision import mixed_precision
from probgen.maths.prediction import Blend
from probgen.maths.solvers import ORDER, Move
from probgen.maths.tensors import per_row
from probgen.runtime.devices import sent
from probgen.runtime.graphs import captured

# bfloat16 rounds a state by up to 0.004, so it serves only where the noise is far above that.
COARSE_NOISE = 0.05
# A capture costs about ten calls, so a walk with fewer than this many goes without.
CAPTURED_CALLS = 40


class Denoiser:
    """The network's part in each of some moves. It has fixed shapes, and never waits for a device.

    Args:
        guidance: How far to push the output away from that for no context (Ho and Salimans).
        bfloat16: Whether to run the network in it, where the noise is coarse.
    """

    def __init__(
        self, chain: DiffusionChain, moves: list[Move], guidance: float = 1, bfloat16: bool = False
    ) -> None:
        self.device, self.bfloat16 = chain.like.device, bfloat16
        self._plain = plain = partial(_denoised, chain, guidance)
        self._moves, self._numbers = moves, dict[float, Tensor]()

        def step(x: Tensor, context: Tensor | None, coarse: bool, numbers: Tensor) -> Any:
            t, *at = numbers
            return plain(x, context, coarse, t, Blend(*at))

        warmup = 1 if len(moves) >= CAPTURED_CALLS else CAPTURED_CALLS
        self._step = captured(step, self.device, networks=chain, warmup=warmup)

    def __call__(self, move: Move, x: Tensor, context: Tensor | None) -> tuple[Tensor, Any]:
        """Return the clipped output, and the factor by which a learned variance widens the move."""
        output: Any
        coarse = self.bfloat16 and move.at.noise > COARSE_NOISE
        # A graph is invisible to autograd and to vmap, under which a prior's rows are drawn.
        if x.is_cpu or torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            output, share = self._plain(x, context, coarse, move.t, move.at)
        else:
            output, share = self._step(x, context, coarse, self._on_device(move))
        return output, None if share is None else (share * move.widen / 2).exp()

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


class Walk:
    """A state, and the latest few estimates that moved it."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.estimates: deque[Tensor] = deque(maxlen=ORDER + 1)

    def advance(self, move: Move, estimate: Tensor) -> None:
        """Move to the mean of the next state."""
        self.estimates.appendleft(estimate)
        x = self.x if move.keep == 1 else move.keep * self.x
        for gain, earlier in zip(move.gains, self.estimates, strict=False):
            x = torch.add(x, earlier, alpha=gain)
        self.x = x


def estimate(chain: DiffusionChain, move: Move, x: Tensor, output: Tensor) -> Tensor:
    """Return what a move makes of the network's output: the output itself, or a velocity."""
    if (move.of_state, move.of_output) == (0, 1):
        return output
    velocity, units = torch.add(move.of_state * x, output, alpha=move.of_output), chain.space.units
    if chain.prediction != "noise" or not units.is_set or move.at.signal > move.at.noise:
        return velocity

    # Near pure noise, a predicted noise's error is divided by the signal, and with no fresh noise
    # to pull it back, a state can run away. But for standardised data the true velocity is about
    # signal * (covariance - I) x there, and a correlation matrix has no eigenvalue above D.
    def size(v: Tensor) -> Tensor:
        return (1e-12 + chain.sum_cells(v.square())).sqrt()

    most = units.dim * move.at.signal / move.at.noise**4 * (1 + size(x))
    return velocity * per_row((most / size(velocity)).clamp(max=1), x, len(chain.shape))
