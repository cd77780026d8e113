"""Tempering again, with more particles and more moves, until the chains meet the standard."""

import math
import time

from probgen.bayes.budget import MAX_WORK, Budget
from probgen.bayes.draws import Draws, assess
from probgen.bayes.smc.tempering import Effort, temper
from probgen.bayes.target import FORWARD, Target

# In nominal seconds. The first round is sized for FIRST_WORK, at EVALUATIONS of each particle.
FIRST_WORK, EVALUATIONS = 30.0, 100
# Chains that pass go on until this share of the draws is effective, if the work stays this small.
EFFECTIVE_SHARE, POLISH_WORK = 0.6, 60.0
MIN_PARTICLES = 32
MAX_NUMBERS = 1 << 25  # In the whole population.
MAX_ROUNDS = 5  # Unless there is a deadline.


def run(target: Target, chains: int, draws: int, budget: Budget) -> Draws:
    """Return the draws of the last whole round, which may not have converged."""
    per_particle = EVALUATIONS * chains * target.seconds_per_row / FORWARD
    affordable = min(FIRST_WORK, budget.left / 6) / per_particle
    # Once there are enough particles, more moves are worth more than more of them.
    n_moves = 1 + (affordable > 1000)
    effort = _effort(min(affordable / n_moves, 2 * max(draws, 128)), n_moves)
    found, rounds = None, 0
    while True:
        work, started, summaries = target.work, time.monotonic(), target.joint.summaries
        state, finished, drifting = temper(target, chains, draws, effort, budget)
        if found is not None and (budget.expired or not finished):
            target.joint.summaries = summaries
            return found
        found = assess(target, state, chains, {})
        found = found._replace(
            finished=finished, drifting=drifting, note=f"{effort.particles} particles in each chain"
        )
        work, rounds = target.work - work, rounds + 1
        needed, polish = found.shortfall(chains * draws, EFFECTIVE_SHARE)
        if needed > 1:
            room = math.inf if budget.timed else MAX_WORK / work * (rounds < MAX_ROUNDS)
        else:
            room = (POLISH_WORK - target.work) / work * (polish > 1 and rounds < MAX_ROUNDS)
        room = min(room, 0.8 * budget.left / (time.monotonic() - started))
        n_moves = effort.n_moves + (room >= 3)
        growth = min(max(2, 1.3 * max(needed, polish)), 8, room * effort.n_moves / n_moves)
        if growth < 1.5:
            return found
        most = MAX_NUMBERS / (chains * target.dim)
        effort = _effort(min(growth * effort.particles, most), n_moves)


def _effort(particles: float, n_moves: int) -> Effort:
    return Effort(max(MIN_PARTICLES, 2 * int(particles / 2)), n_moves)
