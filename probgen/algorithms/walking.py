"""Taking the moves of `maths.solvers`, for samplers and for the flow's density alike."""

from collections import deque

import torch
from torch import Tensor

from probgen.maths.solvers import ORDER, Move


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
