"""Rerunning SMC with more particles and moves, until the chains pass the R-hat and ESS checks."""

import math
import time

from probgen.bayes.budget import MAX_WORK, Budget
from probgen.bayes.draws import Draws, assess
from probgen.bayes.smc.tempering import Effort, temper
from probgen.bayes.target import FORWARD_COST, Target

# In nominal seconds. The first round is sized for FIRST_WORK, at EVALUATIONS of each particle.
FIRST_WORK, EVALUATIONS = 30.0, 100
# Converged chains go on until ESS / draws reaches this, if the total work stays below that.
TARGET_RELATIVE_ESS, MAX_ESS_WORK = 0.6, 60.0
MIN_PARTICLES = 32
MAX_NUMBERS = 1 << 25  # In the whole population.
MAX_ROUNDS = 5  # Unless there is a deadline.


def run(target: Target, chains: int, draws: int, budget: Budget) -> Draws:
    """Return the draws of the last whole round, which may not have converged."""
    per_particle = EVALUATIONS * chains * target.seconds_per_row / FORWARD_COST
    affordable = min(FIRST_WORK, budget.left / 6) / per_particle
    # Once there are enough particles, more moves are worth more than more of them.
    n_moves = 1 + (affordable > 1000)
    effort = _effort(min(affordable / n_moves, 2 * max(draws, 128)), n_moves)
    result, rounds = None, 0
    while True:
        work, started, summaries = target.work, time.monotonic(), target.joint.summaries
        state, finished, drifting = temper(target, chains, draws, effort, budget)
        if result is not None and (budget.expired or not finished):
            target.joint.summaries = summaries
            return result
        result = assess(target, state, chains, {})
        result = result._replace(
            finished=finished, drifting=drifting, note=f"{effort.particles} particles in each chain"
        )
        work, rounds = target.work - work, rounds + 1
        convergence_factor, ess_factor = result.shortfall(chains * draws, TARGET_RELATIVE_ESS)
        if convergence_factor > 1:
            max_growth = math.inf if budget.timed else MAX_WORK / work * (rounds < MAX_ROUNDS)
        else:
            max_growth = (
                (MAX_ESS_WORK - target.work) / work * (ess_factor > 1 and rounds < MAX_ROUNDS)
            )
        max_growth = min(max_growth, 0.8 * budget.left / (time.monotonic() - started))
        n_moves = effort.n_moves + (max_growth >= 3)
        growth = min(
            max(2, 1.3 * max(convergence_factor, ess_factor)),
            8,
            max_growth * effort.n_moves / n_moves,
        )
        if growth < 1.5:
            return result
        max_particles = MAX_NUMBERS / (chains * target.dim)
        effort = _effort(min(growth * effort.particles, max_particles), n_moves)


def _effort(particles: float, n_moves: int) -> Effort:
    return Effort(max(MIN_PARTICLES, 2 * int(particles / 2)), n_moves)
