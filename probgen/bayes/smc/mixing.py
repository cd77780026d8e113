"""Choosing which move to make, and how often."""

import math

import torch
from torch import Tensor

from probgen.bayes.smc.moves import CrankNicolson, Hamiltonian, Move
from probgen.bayes.smc.particles import Particles, Target

MOST_CALLS = 4
MOST_LEAPFROGS = 24


class Mixer:
    """Moves a population until it has forgotten where it was, or has stopped forgetting.

    Attributes:
        patience: How many times over to forget.
        gains: How far each move took the particles for its cost, when it was last made.
    """

    def __init__(self, target: Target, patience: int) -> None:
        self.patience, self.calls = patience, 0
        self.moves: list[Move] = [CrankNicolson(target)]
        if target.differentiable:
            self.moves.append(Hamiltonian(target, MOST_LEAPFROGS * patience))
        self.gains = dict.fromkeys(self.moves, math.inf)
        self.fitted: set[Move] = set()

    def refit(self) -> None:
        """Have the moves look at the population again before they are next made."""
        self.fitted.clear()

    def __call__(self, particles: Particles, beta: float, memory: float) -> Particles:
        """Move until no coordinate's correlation with its start is above `memory`."""
        start, left = _features(particles), [1.0]
        now = start
        for turn in range(1, MOST_CALLS * self.patience + 1):
            move = self._next()
            if move not in self.fitted:
                particles = move.fit(particles, beta)
                self.fitted.add(move)
            particles, before = move(particles, beta), now
            now = _features(particles)
            self.gains[move] = (1 - _correlation(before, now)) / move.cost
            if self.gains[move] < max(self.gains.values()) / 2:
                continue  # Only a trial, which says nothing about what is left to forget.
            left.append(_correlation(start, now))
            stalled = len(left) > 2 and left[-1] > 0.9 * left[-2]
            if left[-1] < memory**self.patience or (stalled and turn > self.patience):
                break
        return particles

    def _next(self) -> Move:
        """Return the move that pays best, but now and then the other, whose time may have come."""
        self.calls += 1
        best, *others = sorted(self.moves, key=lambda move: -self.gains[move])
        due = others and self.calls % (3 if others[0].cost < best.cost else 8) == 0
        return others[0] if due else best


def _features(particles: Particles) -> Tensor:
    """Return the coordinates and the likelihood, with their tails drawn in, and standardised."""
    rows = torch.cat([particles.u, particles.likelihood[:, None]], 1)
    rows = rows[:: math.ceil(len(rows) / 2048)]
    rows = rows - rows.median(0).values
    rows = (rows / (3 * rows.abs().median(0).values + 1e-300)).tanh()
    return ((rows - rows.mean(0)) / rows.std(0)).nan_to_num(0)


def _correlation(a: Tensor, b: Tensor) -> float:
    """Return about the largest correlation of a column of a with the same column of b."""
    found = (a * b).mean(0)
    chance = math.sqrt(2 * math.log(len(found)) / len(a)) * (1 - found.clamp(0, 1) ** 2)
    return max(0.0, float(found[-1]), float((found - chance).max()))
