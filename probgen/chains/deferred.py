"""Reverse steps that share calls of the network.

Pyro's ELBOs replay the guide's states into the model, and ask for densities only once it has
returned. So each step notes its state and waits, and the first to be asked has all worked out at
once. A step that has to be drawn from is worked out alone.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints, kl_divergence, register_kl

ROWS = 4096  # In one call.


class Steps:
    """The reverse steps of one run of a model.

    Args:
        moments: Maps states and their steps, which broadcast against the states' batch, to the
            means and scales of the states below.
        normal: Makes a distribution of a mean and a scale.
    """

    def __init__(
        self,
        moments: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        normal: Callable[[Tensor, Tensor], TorchDistribution],
        top: TorchDistribution,
        context: Tensor | None,
    ) -> None:
        self.moments, self.normal, self.event_shape = moments, normal, top.event_shape
        self.batch = () if context is None else context.shape[:-1]
        self.gradients = torch.is_grad_enabled()
        self.waiting: dict[int, Tensor] = {}
        self.ready: dict[int, TorchDistribution] = {}

    def below(self, t: int, x_t: Tensor) -> Deferred:
        """Return p(x_{t-1} | x_t)."""
        batch = x_t.shape[: x_t.ndim - len(self.event_shape)]
        if self.batch:
            batch = torch.broadcast_shapes(batch, self.batch)
            x_t = x_t.expand(batch + self.event_shape)
        self.waiting[t] = x_t
        return Deferred(self, t, batch)

    def get(self, t: int, *, alone: bool = False) -> TorchDistribution:
        if t not in self.ready:
            shape = self.waiting[t].shape
            batch = shape[: len(shape) - len(self.event_shape)]
            alike = (s for s, x in self.waiting.items() if s != t and x.shape == shape)
            steps = [t] if alone else [t, *alike][: max(1, ROWS // math.prod(batch))]
            with torch.set_grad_enabled(self.gradients):
                states = torch.stack([self.waiting.pop(s) for s in steps])
                at = torch.tensor(steps, device=states.device).view(-1, *[1] * len(batch))
                means, scales = self.moments(states, at)
                self.ready |= zip(
                    steps,
                    map(self.normal, means.unbind(), scales.unbind(), strict=True),
                    strict=True,
                )
        return self.ready[t]


class Deferred(TorchDistribution):
    """One of those steps, a diagonal Gaussian."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, steps: Steps, t: int, batch_shape: Any) -> None:
        self.steps, self.t = steps, t
        super().__init__(torch.Size(batch_shape), steps.event_shape, validate_args=False)

    def resolved(self, *, alone: bool = False) -> Any:
        step = self.steps.get(self.t, alone=alone)
        return step if step.batch_shape == self.batch_shape else step.expand(self.batch_shape)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    @property
    def mean(self) -> Tensor:
        return self.resolved().mean

    @property
    def variance(self) -> Tensor:
        return self.resolved().variance

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        return Deferred(self.steps, self.t, batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.resolved(alone=True).rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.resolved().log_prob(value)


@register_kl(Independent, Deferred)
def _kl(q: Distribution, p: Deferred) -> Tensor:
    return kl_divergence(q, p.resolved())
