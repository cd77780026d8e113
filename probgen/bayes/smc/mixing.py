"""Choosing which move to make, and how often."""

import math

import torch
from torch import Tensor

from probgen.bayes.budget import Budget
from probgen.bayes.kernels.state import State
from probgen.bayes.smc.moves import CrankNicolson, Hamiltonian, Jump, Move, Tempered
from probgen.bayes.target import Target

MAX_CALLS = 4
MAX_LEAPFROGS = 24
MAX_ROUNDS = 16


class Mixer:
    """Moves a population until it has forgotten where it was, or has stopped forgetting.

    Attributes:
        n_moves: How many times over to forget.
        gains: How far each move took the particles for its cost, when it was last made.
    """

    def __init__(self, target: Target, n_moves: int) -> None:
        self.n_moves, self.calls = n_moves, 0
        self.moves: list[Move] = [CrankNicolson(target.dim)]
        if target.dim <= Jump.MAX_DIM:
            self.moves.append(Jump(target.dim))
        if target.differentiable:
            self.moves.append(Hamiltonian(target.dim, MAX_LEAPFROGS * n_moves))
        self.gains = dict.fromkeys(self.moves, math.inf)
        self.last = dict.fromkeys(self.moves, 0)
        self.fitted: set[Move] = set()

    def refit(self) -> None:
        """Have the moves look at the population again before they are next made."""
        self.fitted.clear()

    def __call__(self, density: Tempered, particles: State, memory: float, budget: Budget) -> State:
        """Move until no coordinate's correlation with its start is above `memory`."""
        start, left = _features(particles), [1.0]
        now = start
        for turn in range(1, MAX_CALLS * self.n_moves + 1):
            if budget.expired:
                break
            move = self._next()
            if move not in self.fitted:
                particles = move.fit(density, particles)
                self.fitted.add(move)
            particles, before = move(density, particles), now
            now = _features(particles)
            self.gains[move] = (1 - _correlation(before, now)) / move.cost
            if self.gains[move] < max(self.gains.values()) / 2:
                continue  # Only a trial, which says nothing about what is left to forget.
            left.append(_correlation(start, now))
            stalled = len(left) > 2 and left[-1] > 0.9 * left[-2]
            if left[-1] < memory**self.n_moves or (stalled and turn > self.n_moves):
                break
        return particles

    def spread(self, density: Tempered, particles: State, work: float, budget: Budget) -> State:
        """Make every move in turn, for about this much work.

        The move that pays best may renew only the bulk, and leave the tails too thin.
        """
        end = density.target.work + work
        for _ in range(MAX_ROUNDS):
            for move in self.moves:
                if density.target.work < end and not budget.expired:
                    particles = move(density, move.fit(density, particles))
        return particles

    def _next(self) -> Move:
        """Return the move that pays best, but now and then another, whose time may have come."""
        self.calls += 1
        best, *others = sorted(self.moves, key=lambda move: -self.gains[move])
        due = (m for m in others if self.calls - self.last[m] >= (4 if m.cost < best.cost else 8))
        move = best if self.gains[best] == math.inf else next(due, best)
        self.last[move] = self.calls
        return move


def _features(particles: State) -> Tensor:
    """Return the coordinates and the likelihood, with their tails drawn in, and standardised."""
    rows = torch.cat([particles.u, particles.parts[:, 1:]], 1)
    rows = rows[:: math.ceil(len(rows) / 2048)]
    rows = rows - rows.median(0).values
    rows = (rows / (3 * rows.abs().median(0).values + 1e-300)).tanh()
    return ((rows - rows.mean(0)) / rows.std(0)).nan_to_num(0)


def _correlation(a: Tensor, b: Tensor) -> float:
    """Return about the largest correlation of a column of a with the same column of b."""
    found = (a * b).mean(0)
    chance = math.sqrt(2 * math.log(len(found)) / len(a)) * (1 - found.clamp(0, 1) ** 2)
    return max(0.0, float(found[-1]), float((found - chance).max()))
