"""How the built-in denoisers see the step."""

import math

import torch
from torch import Tensor, nn


class StepFeatures(nn.Module):
    """Slow cosines of t and of log t, so the few early steps are told apart as well as the rest."""

    width = 16
    frequencies: Tensor

    def __init__(self, timesteps: int) -> None:
        super().__init__()
        self.timesteps = timesteps
        self.register_buffer("frequencies", math.pi * torch.arange(1, self.width // 2 + 1))

    def forward(self, t: Tensor) -> Tensor:
        """Map steps, shape (N,), to features, shape (N, width)."""
        t = t.to(self.frequencies.dtype)
        clocks = torch.stack([t / self.timesteps, t.log() / math.log(self.timesteps + 1)], -1)
        return (clocks[..., None] * self.frequencies).cos().flatten(1)
