"""Adaptive likelihood tempering: prior * likelihood^beta, as beta goes from 0 to 1.

Several chains run side by side. Each reweights and resamples only its own particles; they share the
schedule of beta and the tuning of the moves. A prior with no sampler has a reference in its place.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from probgen.bayes import inits
from probgen.bayes.budget import Budget
from probgen.bayes.draws import thinning_indices
from probgen.bayes.kernels.state import State
from probgen.bayes.recentring import recentre
from probgen.bayes.smc.moves import Tempered
from probgen.bayes.smc.mutation import Mutator
from probgen.bayes.target import Target
from probgen.maths.weights import effective_size, resample

TARGET_RELATIVE_ESS = 0.6  # Each increment of beta is chosen to leave this ESS / particles.
MAX_STAGES = 2000
MAX_STARTS = 64
# The correlation that a mutation step may leave: during tempering, and between final draws.
STAGE_CORRELATION, DRAW_CORRELATION = 0.75, 0.5


class Effort(NamedTuple):
    particles: int  # In each chain; an even number.
    n_moves: int


def temper(
    target: Target, chains: int, draws: int, effort: Effort, budget: Budget
) -> tuple[State, bool, bool]:
    """Return draws, chain after chain; whether the tempering finished; and whether they drift.

    Draws with a common ancestor are adjacent, so that their dependence shows as autocorrelation.
    """
    n, mutator, start_work = effort.particles, Mutator(target, effort.n_moves), target.work
    target.joint.summaries = {name: 0 * v for name, v in target.joint.summaries.items()}
    particles, beta, lowest = _initial_particles(target, chains, n), 0.0, 1.0
    budget.begin(f"tempering {chains} x {n} particles", 100)
    for stage in range(1, MAX_STAGES + 1):
        finished = stage < MAX_STAGES and not budget.expired
        log_likelihood = particles.term_sums[:, 1].view(chains, n)
        next_beta = _next_beta(log_likelihood, beta) if finished else 1.0
        increment, beta = next_beta - beta, next_beta
        lowest = min(lowest, beta / 2)
        size = n if beta < 1 else min(n, max(draws + draws % 2, 32))
        density = Tempered(target, beta)
        particles = density.retemper(_resampled(particles, increment * log_likelihood, size))
        budget.advance_to(100 - int(100 * math.log(beta) / math.log(lowest)))
        if finished:
            mutator.refit()
            particles = mutator(density, _recentred(density, particles), STAGE_CORRELATION, budget)
        if beta == 1:
            break

    drifting = False
    if finished:
        particles, drifting = mutator.run_until_converged(
            density, particles, target.work - start_work, budget
        )
    states, sweeps = list[State](), math.ceil(draws * chains / len(particles.u))
    budget.begin("sampling", sweeps)
    while len(states) < sweeps and not (states and budget.expired):
        if len(states) in (0, 2, 8):
            mutator.refit()
        particles = mutator(density, particles, DRAW_CORRELATION, budget)
        states.append(particles.for_storage())
        budget.advance()
    fields = (torch.stack(v, 1).flatten(0, 1) for v in zip(*(s[:4] for s in states), strict=True))
    indices = thinning_indices(chains, len(states) * size, draws)
    return State(*fields).take(indices), finished, drifting


def _initial_particles(target: Target, chains: int, n: int) -> State:
    """Return draws of the reference at which the likelihood is not zero."""
    density, batches, n_finite = Tempered(target, 1), list[State](), torch.zeros(())
    while len(batches) < MAX_STARTS and n_finite.min() < n / 4:
        batches.append(density.state(*target.draw(chains * n)))
        n_finite = batches[-1].term_sums.isfinite().all(1).view(chains, n).sum(1).cpu() + n_finite
        if len(batches) == MAX_STARTS // 8 and n_finite.sum() == 0:
            break
    if n_finite.min() == 0:
        raise inits.no_density_error(target, batches[0].u, batches[0].codes)
    fields = zip(*(batch[:4] for batch in batches), strict=True)
    pool = State(*(torch.stack(v, 1).flatten(0, 1) for v in fields))
    return _resampled(pool, pool.term_sums.isfinite().all(1).view(chains, -1).double().log(), n)


def _recentred(density: Tempered, particles: State) -> State:
    target, (u, codes, *_) = density.target, particles
    if not target.joint.summaries or not target.differentiable:
        return particles
    fitted = torch.arange(0, len(u), math.ceil(len(u) / 256))
    return density.state(recentre(target, u, codes, fitted, float(density.beta)), codes)


def _next_beta(log_likelihood: Tensor, beta: float) -> float:
    """Find by bisection the next beta, at which the relative ESS falls to its target."""

    def too_far(increment: float) -> bool:
        ess = effective_size(increment * log_likelihood).mean()
        return bool(ess < TARGET_RELATIVE_ESS * log_likelihood.shape[1])

    if not too_far(1 - beta):
        return 1.0
    low, high = math.log(max(1e-300, 1e-9 * beta)), math.log(1 - beta)
    while high - low > 0.02:
        middle = (low + high) / 2
        low, high = (low, middle) if too_far(math.exp(middle)) else (middle, high)
    return beta + math.exp(low)


def _resampled(particles: State, log_weights: Tensor, n: int) -> State:
    chains, size = log_weights.shape
    first = size * torch.arange(chains, device=log_weights.device)[:, None]
    return particles.take((first + resample(log_weights, n)).flatten())
