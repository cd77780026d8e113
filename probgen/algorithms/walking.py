"""Taking the moves of `maths.solvers`, for samplers and for the flow's density alike."""

from collections import deque

import torch
from torch import Tensor

from probgen.chains.diffusion import DiffusionChain
from probgen.maths.solvers import ORDER, Move
from probgen.maths.tensors import per_row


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
