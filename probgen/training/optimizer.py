"""Adam with gradient clipping and weight averaging, on one flat vector of all the weights.

A small network's step is mostly overhead per tensor, so each of these costs one operation
however many tensors there are. So does averaging the gradient over processes. `receive` and
`update` change tensors in place and never ask the device for a number, so each can be a CUDA graph.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from probgen.runtime.distributed import ProcessGroup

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

    def __init__(self, parameters: Sequence[nn.Parameter], processes: ProcessGroup) -> None:
        self.parameters, self.processes = parameters, processes
        self.weights = torch.cat([p.detach().reshape(-1) for p in parameters])
        self.average = self.weights.clone()
        self.mean, self.square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        # The loss and the number of rows travel between processes with the gradient.
        self.message = self.weights.new_zeros(len(self.weights) + 2)
        self.gradient = self.message[:-2]
        self.count = self.weights.new_zeros((), dtype=torch.float32)  # Adam's own count.
        self.updates, self.limit = 0, self.count.new_full((), 1e30)  # The longest gradient.
        self.rate, self.forgetting = torch.zeros_like(self.count), torch.zeros_like(self.count)
        self._settings, self._received = (0.0, 0.0), [*self._views(self.gradient), self.message[-2]]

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

    def receive(self, loss: Tensor, gradients: Sequence[Tensor]) -> None:
        """Take this process's loss and gradient."""
        torch._foreach_copy_(self._received, [*gradients, loss])

    def prepare(self, rows: int, rate: float) -> None:
        """Average what the processes have received, and set the coming update's numbers."""
        if self.processes.size > 1:
            self.message[-1].fill_(1)
            self.processes.all_reduce(self.message.mul_(rows))
            self.message.div_(self.message[-1].clone())
        self.updates += 1
        settings = rate * min(1, self.updates / WARMUP_STEPS), max(0.05, 1 / self.updates)
        if settings != self._settings:
            self.rate.fill_(settings[0])
            self.forgetting.fill_(settings[1])
            self._settings = settings

    def update(self) -> tuple[Tensor]:
        """Take one step and return the loss, or NaN and no step if anything is not finite."""
        loss = self._received[-1]
        # Zero times a number is NaN unless the number is finite. Each operation here counts.
        norm = self.gradient.dot(self.gradient).add_(loss, alpha=0).sqrt_().float().add_(1e-20)
        excess = (norm / self.limit).clamp_(min=1)
        fault = excess * 0
        following = self.limit.lerp(norm.div_(excess).mul_(CLIP), self.forgetting)
        torch.where(fault == 0, following, self.limit, out=self.limit)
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
            lr=self.rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
        return (loss + fault,)

    def accumulate(self) -> None:
        """Bring the average up to date, if that is due."""
        if self.updates % AVERAGE_EVERY == 0:
            self.average.lerp_(self.weights, self._share(AVERAGE_EVERY))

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
