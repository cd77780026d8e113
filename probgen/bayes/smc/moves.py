"""Metropolis moves of a whole population, which leave prior * likelihood^beta as it is.

Each half of the population is moved by a kernel fitted to the other half. Fitted to itself, a
small population would shrink. Every particle draws its own step size, so that some steps suit the
narrow places and some the wide ones.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from probgen.bayes.smc import geometry
from probgen.bayes.smc.geometry import Factor
from probgen.bayes.smc.particles import Particles, Target


class Move(ABC):
    """A kernel that tunes its own step size.

    Attributes:
        cost: That of the latest call, in evaluations of the density with its gradient.
    """

    acceptance: float  # What the step size is tuned for.
    factors: list[Factor]

    def __init__(self, target: Target) -> None:
        self.target, self.step, self.cost = target, target.dim**-0.25, 1.0

    @abstractmethod
    def fit(self, particles: Particles, beta: float) -> Particles:
        """Take on the population's shape. Returns it, with any gradient that this needed."""

    @abstractmethod
    def __call__(self, particles: Particles, beta: float) -> Particles: ...

    def _accept(self, old: Particles, new: Particles, log_ratio: Tensor) -> Particles:
        chance = log_ratio.nan_to_num(-math.inf).clamp(max=0).exp()
        self.step = min(1.5, self.step * math.exp(1.5 * (float(chance.mean()) - self.acceptance)))
        return old.replaced(torch.rand_like(chance) < chance, new)

    def _by_half(self, method: Callable[[Factor, Tensor], Tensor], rows: Tensor) -> Tensor:
        halves = zip(self.factors, rows.tensor_split(2), strict=True)
        return torch.cat([method(factor, half) for factor, half in halves])


class CrankNicolson(Move):
    """Steps that preserve a Student t fitted to the population (Kamatani, 2018).

    They need no gradient. The longest are independent draws, which can cross between modes.
    """

    acceptance = 0.3
    FREEDOM = 6
    REPEATS = 4

    def fit(self, particles: Particles, beta: float) -> Particles:
        halves = particles.u.tensor_split(2)
        centres, factors = zip(*map(geometry.spread, halves[::-1]), strict=True)
        self.centre = torch.cat([c.expand_as(h) for c, h in zip(centres, halves, strict=True)])
        self.factors = list(factors)
        return particles

    def __call__(self, particles: Particles, beta: float) -> Particles:
        power = (self.target.dim + self.FREEDOM) / 2
        for _ in range(self.REPEATS):
            z = self._by_half(Factor.inverse, particles.u - self.centre)
            radius = self.FREEDOM + z.square().sum(1, keepdim=True)
            width = torch.distributions.Gamma(power, radius / 2, False).sample().rsqrt()
            step = (self.step * (0.7 * torch.randn_like(width)).exp()).clamp(max=1)
            z = (1 - step**2).sqrt() * z + step * width * torch.randn_like(z)
            new = self.target.evaluate(self.centre + self._by_half(Factor.times, z))
            back = power * ((self.FREEDOM + z.square().sum(1)) / radius[:, 0]).log()
            particles = self._accept(
                particles, new, new.density(beta) - particles.density(beta) + back
            )
        self.cost = 0.4 * self.REPEATS
        return particles


class Hamiltonian(Move):
    """A quarter of an orbit, were the target the Gaussian that the metric describes."""

    acceptance = 0.7

    def __init__(self, target: Target, most_steps: int) -> None:
        super().__init__(target)
        self.most_steps = most_steps

    def fit(self, particles: Particles, beta: float) -> Particles:
        particles = self._with_gradient(particles, beta)
        assert particles.gradient is not None
        halves = (v.tensor_split(2)[::-1] for v in (particles.u, particles.gradient))
        self.factors = list(map(geometry.metric, *halves))
        z = self._by_half(Factor.inverse, particles.u - particles.u.median(0).values)
        self.length = math.pi / 2 * float((z.abs().median(0).values / 0.6745).quantile(0.9))
        return particles

    def __call__(self, particles: Particles, beta: float) -> Particles:
        new = particles = self._with_gradient(particles, beta)
        steps = max(1, min(self.most_steps, round(self.length / self.step)))
        step = self.step * (0.3 * torch.randn_like(particles.u[:, :1])).exp()
        first = momentum = torch.randn_like(particles.u)
        for i in range(steps):
            momentum = momentum + (step if i else step / 2) * self._force(new)
            new = self.target.evaluate(new.u + step * self._by_half(Factor.times, momentum), beta)
        momentum = momentum + step / 2 * self._force(new)
        kinetic = (first.square() - momentum.square()).sum(1) / 2
        self.cost = steps
        return self._accept(particles, new, new.density(beta) - particles.density(beta) + kinetic)

    def _force(self, particles: Particles) -> Tensor:
        """Return the gradient, capped so that a cliff cannot throw a particle far away."""
        assert particles.gradient is not None
        force = self._by_half(Factor.transposed, particles.gradient)
        most = 10 * math.sqrt(self.target.dim) / min(self.step, 1)
        return force * (most / force.norm(dim=1, keepdim=True)).clamp(max=1)

    def _with_gradient(self, particles: Particles, beta: float) -> Particles:
        missing = particles.gradient is None
        return self.target.evaluate(particles.u, beta) if missing else particles
