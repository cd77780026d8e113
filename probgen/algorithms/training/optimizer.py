"""Adam with gradient clipping and weight averaging, on one flat vector of all the weights.

A small network's step is mostly overhead per tensor, so each of these costs one operation
however many tensors there are. So does averaging the gradient over processes. A step never asks
the device for a number, so on a GPU nothing waits.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from probgen.algorithms.team import Team

WARMUP_STEPS = 32
AVERAGE_EVERY = 4
# Step k of n counts in the average in proportion to (k / n) ** (AVERAGE_POWER - 1), so the
# average always reaches back over about the last twentieth of the run.
AVERAGE_POWER = 20
# A gradient is cut back to this many times the recent ones' norm.
CLIP = 3.0


def default_rate(parameters: Sequence[nn.Parameter]) -> float:
    """Return a learning rate that falls, as the weights' own size does, with the widest layer."""
    fan_in = max((p[0].numel() for p in parameters if p.ndim > 1), default=1)
    return min(5e-3, 0.04 / math.sqrt(fan_in))


class Optimizer:
    """While `attached`, the parameters are views of `weights`."""

    def __init__(self, parameters: Sequence[nn.Parameter], team: Team) -> None:
        self.parameters, self.team = parameters, team
        self.weights = torch.cat([p.detach().reshape(-1) for p in parameters])
        self.average = self.weights.clone()
        self.mean, self.square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        # The loss and the number of rows travel between processes with the gradient.
        self.message = self.weights.new_zeros(len(self.weights) + 2)
        self.gradient = self.message[:-2]
        self.count = self.weights.new_zeros((), dtype=torch.float32)  # Adam's own count.
        self.updates, self.limit = 0, self.count.new_full((), 1e30)  # The longest gradient.
        self._gradients = self._views(self.gradient)

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Point the parameters at the flat vector. Afterwards each has its own memory back."""
        homes = [p.data for p in self.parameters]
        for p, view in zip(self.parameters, self._views(self.weights), strict=True):
            p.data = view
        try:
            yield
        finally:
            for p, home in zip(self.parameters, homes, strict=True):
                p.data, p.grad = home.copy_(p.data), None

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the averaged weights in the model for one block."""
        live = self.weights.clone()
        pending = self.updates % AVERAGE_EVERY
        torch.lerp(self.average, live, self._share(pending), out=self.weights)
        try:
            yield
        finally:
            self.weights.copy_(live)

    def step(self, loss: Tensor, gradients: Sequence[Tensor], rows: int, rate: float) -> Tensor:
        """Take one step and return the loss, or NaN and no step if anything is not finite."""
        torch._foreach_copy_(self._gradients, list(gradients))
        if self.team.size > 1:
            self.message[-2], self.message[-1] = loss, 1
            self.team.add(self.message.mul_(rows))
            loss = self.message.div_(self.message[-1].clone())[-2]
        # Zero times a number is NaN unless the number is finite. Each operation here counts.
        norm = self.gradient.dot(self.gradient).add_(loss, alpha=0).sqrt_().float().add_(1e-20)
        excess = (norm / self.limit).clamp_(min=1)
        fault = excess * 0
        self.updates += 1
        following = self.limit.lerp(norm.div_(excess).mul_(CLIP), max(0.05, 1 / self.updates))
        self.limit = torch.where(fault == 0, following, self.limit)
        adam(
            [self.weights],
            [self.gradient],
            [self.mean],
            [self.square],
            [],
            [self.count],
            fused=True,
            grad_scale=excess,
            found_inf=fault.nan_to_num(1),
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=rate * min(1, self.updates / WARMUP_STEPS),
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
        if self.updates % AVERAGE_EVERY == 0:
            self.average.lerp_(self.weights, self._share(AVERAGE_EVERY))
        return loss + fault

    def tensors(self) -> dict[str, Tensor]:
        """Return the live tensors that, with `updates`, are the whole state."""
        names = ("weights", "average", "mean", "square", "count", "limit")
        return {name: getattr(self, name) for name in names}

    def _share(self, steps: int) -> float:
        """Return the weight in the average of the latest few steps."""
        return 1 - (1 - steps / max(self.updates, 1)) ** AVERAGE_POWER

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([p.numel() for p in self.parameters])
        return [part.view(p.shape) for part, p in zip(parts, self.parameters, strict=True)]
