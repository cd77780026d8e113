"""SMC's mutation step: choosing which MCMC move to make, and how often."""

import math
from itertools import product

import torch
from torch import Tensor

from probgen.bayes.budget import Budget
from probgen.bayes.kernels.state import State
from probgen.bayes.smc.moves import CrankNicolson, Hamiltonian, Independence, Move, Tempered
from probgen.bayes.target import Target

MAX_CALLS = 4
MAX_LEAPFROGS = 24
BLOCKS = (2, 4, 8, 16, 32, 64)  # The rounds in each.
CHEAP_ROUNDS, CHEAP_WORK = 8, 1.0  # Blocks up to this length are made anyway, within this work.
FINAL_CORRELATION = 0.03  # With the population that the tempering ended in.
MAX_INEFFICIENCY = 50  # A move this many times less efficient than the best is dropped.


class Mutator:
    """Moves the particles until they are decorrelated, or their correlation stops falling.

    Attributes:
        n_moves: Multiplies the effort: the correlation aimed at is raised to this power.
        efficiency: Each move's decorrelation per unit of cost, when it was last made.
    """

    def __init__(self, target: Target, n_moves: int) -> None:
        self.n_moves, self.calls = n_moves, 0
        self.moves: list[Move] = [CrankNicolson(target.dim)]
        if target.dim <= Independence.MAX_DIM:
            self.moves.append(Independence(target.dim))
        if target.differentiable:
            self.moves.append(Hamiltonian(target.dim, MAX_LEAPFROGS * n_moves))
        self.efficiency = dict.fromkeys(self.moves, math.inf)
        self.last = dict.fromkeys(self.moves, 0)
        self.fitted: set[Move] = set()

    def refit(self) -> None:
        """Have each move refitted to the particles before it is next made."""
        self.fitted.clear()

    def __call__(
        self, density: Tempered, particles: State, max_correlation: float, budget: Budget
    ) -> State:
        """Move until no coordinate's correlation with its start is above `max_correlation`."""
        start, correlations = _features(particles), [1.0]
        current = start
        for step in range(1, MAX_CALLS * self.n_moves + 1):
            if budget.expired:
                break
            move = self._next()
            if move not in self.fitted:
                particles = move.fit(density, particles)
                self.fitted.add(move)
            particles, before = move(density, particles), current
            current = _features(particles)
            self.efficiency[move] = (1 - _correlation(before, current)) / move.cost
            if self.efficiency[move] < max(self.efficiency.values()) / 2:
                continue  # An exploratory move, which says nothing about stalling.
            correlations.append(_correlation(start, current))
            stalled = len(correlations) > 2 and correlations[-1] > 0.9 * correlations[-2]
            if correlations[-1] < max_correlation**self.n_moves or (
                stalled and step > self.n_moves
            ):
                break
        return particles

    def run_until_converged(
        self, density: Tempered, particles: State, work: float, budget: Budget
    ) -> tuple[State, bool]:
        """Move the particles at beta = 1 until they are decorrelated and stationary.

        All chains lag behind a changing target in the same way, so R-hat cannot show that lag. And
        the most efficient move may mix only the bulk, and leave the tails too thin. So every useful
        move is made in turn, in blocks of doubling length.

        Args:
            work: After this much, no further block begins.

        Returns:
            The population, and whether it still drifted in the last block.
        """
        target, start, correlation, drifting = density.target, particles, 1.0, False
        start_work, best = target.work, max(self.efficiency.values())
        moves = [move for move in self.moves if self.efficiency[move] >= best / MAX_INEFFICIENCY]
        budget.begin("settling", sum(BLOCKS) * len(moves))
        for rounds in BLOCKS:
            before = particles
            for i, move in product(range(rounds), moves):
                if budget.expired:
                    return particles, drifting
                particles = move.fit(density, particles) if i % 4 == 0 else particles
                particles = move(density, particles)
                budget.advance()
            drifting = _drifts(before, particles)
            previous = correlation
            correlation = _correlation(_features(start), _features(particles))
            decorrelated = correlation < FINAL_CORRELATION or correlation > 0.9 * previous
            brief = rounds < CHEAP_ROUNDS and target.work - start_work < CHEAP_WORK
            if not brief and ((decorrelated and not drifting) or target.work - start_work > work):
                break
        return particles, drifting

    def _next(self) -> Move:
        """Return the most efficient move, or at intervals another, to update its efficiency."""
        self.calls += 1
        best, *others = sorted(self.moves, key=lambda move: -self.efficiency[move])
        waits = {m: 4 if m.cost < best.cost else max(8, 2 * m.cost / best.cost) for m in others}
        due = (move for move in others if self.calls - self.last[move] >= waits[move])
        move = best if self.efficiency[best] == math.inf else next(due, best)
        self.last[move] = self.calls
        return move


def _features(particles: State) -> Tensor:
    """Return the coordinates and the log-likelihood, soft-clipped and standardised."""
    rows = torch.cat([particles.u, particles.term_sums[:, 1:]], 1)
    rows = _soft_clip(rows[:: math.ceil(len(rows) / 2048)])
    return ((rows - rows.mean(0)) / rows.std(0)).nan_to_num(0)


def _soft_clip(rows: Tensor) -> Tensor:
    rows = rows - rows.median(0).values
    return (rows / (3 * rows.abs().median(0).values + 1e-300)).tanh()


def _correlation(a: Tensor, b: Tensor) -> float:
    """Return about the largest correlation of a column of a with the same column of b."""
    correlations = (a * b).mean(0)
    noise_level = math.sqrt(2 * math.log(len(correlations)) / len(a)) * (
        1 - correlations.clamp(0, 1) ** 2
    )
    return max(0.0, float(correlations[-1]), float((correlations - noise_level).max()))


def _drifts(before: State, after: State) -> bool:
    """Whether a paired z-test finds a change in any feature's first or second moment."""
    old, new = (torch.cat([s.u, s.term_sums[:, 1:]], 1) for s in (before, after))
    both = _soft_clip(torch.cat([old, new]))
    old, new = torch.cat([both, both.square()], 1).chunk(2)
    z_scores = ((new - old).sum(0) / (new - old).norm(dim=0)).nan_to_num(0)
    return float(z_scores.abs().max()) > 2 + math.sqrt(2 * math.log(len(z_scores)))
