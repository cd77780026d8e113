"""Choosing which move to make, and how often."""

import math
from itertools import product

import torch
from torch import Tensor

from probgen.bayes.budget import Budget
from probgen.bayes.kernels.state import State
from probgen.bayes.smc.moves import CrankNicolson, Hamiltonian, Jump, Move, Tempered
from probgen.bayes.target import Target

MAX_CALLS = 4
MAX_LEAPFROGS = 24
BLOCKS = (2, 4, 8, 16, 32, 64)  # The rounds in each.
CHEAP_ROUNDS, CHEAP_WORK = 8, 1.0  # Blocks up to this length are made anyway, within this work.
FORGOTTEN = 0.03
USELESS = 50  # How much less than the best a move may gain for its cost.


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

    def run_until_converged(
        self, density: Tempered, particles: State, work: float, budget: Budget
    ) -> tuple[State, bool]:
        """Move the final population until it has forgotten the tempering, and no longer drifts.

        All chains lag behind a changing target in the same way, so R-hat cannot show that lag. And
        the move that pays best may renew only the bulk, and leave the tails too thin. So every move
        that does any good is made in turn, in ever longer blocks.

        Args:
            work: After this much, no further block begins.

        Returns:
            The population, and whether it still drifted in the last block.
        """
        target, start, left, drifting = density.target, particles, 1.0, False
        begun, best = target.work, max(self.gains.values())
        moves = [move for move in self.moves if self.gains[move] >= best / USELESS]
        budget.begin("settling", sum(BLOCKS) * len(moves))
        for rounds in BLOCKS:
            before = particles
            for turn, move in product(range(rounds), moves):
                if budget.expired:
                    return particles, drifting
                particles = move.fit(density, particles) if turn % 4 == 0 else particles
                particles = move(density, particles)
                budget.advance()
            drifting = _drifts(before, particles)
            last, left = left, _correlation(_features(start), _features(particles))
            forgotten = left < FORGOTTEN or left > 0.9 * last
            brief = rounds < CHEAP_ROUNDS and target.work - begun < CHEAP_WORK
            if not brief and ((forgotten and not drifting) or target.work - begun > work):
                break
        return particles, drifting

    def _next(self) -> Move:
        """Return the move that pays best, but now and then another, whose time may have come."""
        self.calls += 1
        best, *others = sorted(self.moves, key=lambda move: -self.gains[move])
        waits = {m: 4 if m.cost < best.cost else max(8, 2 * m.cost / best.cost) for m in others}
        due = (move for move in others if self.calls - self.last[move] >= waits[move])
        move = best if self.gains[best] == math.inf else next(due, best)
        self.last[move] = self.calls
        return move


def _features(particles: State) -> Tensor:
    """Return the coordinates and the likelihood, with their tails drawn in, and standardised."""
    rows = torch.cat([particles.u, particles.parts[:, 1:]], 1)
    rows = _squashed(rows[:: math.ceil(len(rows) / 2048)])
    return ((rows - rows.mean(0)) / rows.std(0)).nan_to_num(0)


def _squashed(rows: Tensor) -> Tensor:
    rows = rows - rows.median(0).values
    return (rows / (3 * rows.abs().median(0).values + 1e-300)).tanh()


def _correlation(a: Tensor, b: Tensor) -> float:
    """Return about the largest correlation of a column of a with the same column of b."""
    found = (a * b).mean(0)
    chance = math.sqrt(2 * math.log(len(found)) / len(a)) * (1 - found.clamp(0, 1) ** 2)
    return max(0.0, float(found[-1]), float((found - chance).max()))


def _drifts(before: State, after: State) -> bool:
    """Whether some feature's mean or spread has changed by more than the moves' noise."""
    old, new = (torch.cat([s.u, s.parts[:, 1:]], 1) for s in (before, after))
    both = _squashed(torch.cat([old, new]))
    old, new = torch.cat([both, both.square()], 1).chunk(2)
    scores = ((new - old).sum(0) / (new - old).norm(dim=0)).nan_to_num(0)
    return float(scores.abs().max()) > 2 + math.sqrt(2 * math.log(len(scores)))
