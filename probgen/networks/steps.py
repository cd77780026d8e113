"""The timestep embedding of the built-in denoisers."""

import math

import torch
from torch import Tensor, nn


class StepFeatures(nn.Module):
    """Low-frequency cosines of t and of log t. The latter resolve the first few steps."""

    width = 16
    frequencies: Tensor

    def __init__(self, timesteps: int) -> None:
        super().__init__()
        self.timesteps = timesteps
        self.register_buffer("frequencies", math.pi * torch.arange(1, self.width // 2 + 1))

    def forward(self, t: Tensor) -> Tensor:
        """Map steps, shape (N,), to features, shape (N, width)."""
        t = t.to(self.frequencies.dtype)
        times = torch.stack([t / self.timesteps, t.log() / math.log(self.timesteps + 1)], -1)
        return (times[..., None] * self.frequencies).cos().flatten(1)
