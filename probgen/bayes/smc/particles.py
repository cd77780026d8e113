"""A population of points, and the density that it is to follow."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Particles(NamedTuple):
    """Points u, shape (n, D), with their log densities. All are float64."""

    u: Tensor
    prior: Tensor
    likelihood: Tensor
    gradient: Tensor | None = None  # Of prior + beta * likelihood, at the current beta.

    def density(self, beta: float) -> Tensor:
        return self.prior + beta * self.likelihood

    def take(self, index: Tensor) -> Self:
        """Return some of the points, for use at another beta."""
        return type(self)(self.u[index], self.prior[index], self.likelihood[index])

    def replaced(self, where: Tensor, others: Self) -> Self:
        pairs = [
            (a, b) for a, b in zip(others, self, strict=True) if a is not None and b is not None
        ]
        return type(self)(
            *(torch.where(where.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs)
        )


class Target(ABC):
    """A prior that can be drawn from, and a likelihood."""

    dim: int
    differentiable: bool

    @abstractmethod
    def draw(self, n: int) -> Tensor:
        """Return n draws of the prior."""

    @abstractmethod
    def evaluate(self, u: Tensor, beta: float | None = None) -> Particles:
        """Score points, with the gradient at beta if that is given. No density is NaN."""

    @abstractmethod
    def explain(self, u: Tensor) -> str:
        """Say why these points have no density."""
