"""From the prior to the posterior through prior * likelihood^beta, as beta goes from 0 to 1.

Several chains go side by side. Each weighs and resamples only its own particles; they share the
values of beta and the tuning of the moves. A prior with no sampler has a reference in its place.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from probgen.bayes import starts
from probgen.bayes.budget import Budget
from probgen.bayes.kernels.state import State
from probgen.bayes.recentring import recentre
from probgen.bayes.smc.mixing import Mixer
from probgen.bayes.smc.moves import Tempered
from probgen.bayes.target import Target
from probgen.maths.weights import effective_size, resample

KEPT = 0.6  # Each rise of beta leaves this share of the particles effective.
MAX_STAGES = 2000
MAX_STARTS = 64
# The correlation with its last place that a particle may keep: on the way, and between draws.
MEMORY, LAST_MEMORY = 0.75, 0.5


class Effort(NamedTuple):
    particles: int  # In each chain; an even number.
    n_moves: int


def temper(
    target: Target, chains: int, draws: int, effort: Effort, budget: Budget
) -> tuple[State, bool, bool]:
    """Return draws, chain after chain; whether the tempering finished; and whether they drift.

    Draws of common descent lie side by side, so that their likeness shows as autocorrelation.
    """
    n, mixer, begun = effort.particles, Mixer(target, effort.n_moves), target.work
    target.joint.summaries = {name: 0 * v for name, v in target.joint.summaries.items()}
    particles, beta, lowest = _start(target, chains, n), 0.0, 1.0
    budget.begin(f"tempering {chains} x {n} particles", 100)
    for stage in range(1, MAX_STAGES + 1):
        finished = stage < MAX_STAGES and not budget.expired
        likelihood = particles.parts[:, 1].view(chains, n)
        following = _next_beta(likelihood, beta) if finished else 1.0
        rise, beta = following - beta, following
        lowest = min(lowest, beta / 2)
        size = n if beta < 1 else min(n, max(draws + draws % 2, 32))
        density = Tempered(target, beta)
        particles = density.adopt(_resampled(particles, rise * likelihood, size))
        budget.reach(100 - int(100 * math.log(beta) / math.log(lowest)))
        if finished:
            mixer.refit()
            particles = mixer(density, _recentred(density, particles), MEMORY, budget)
        if beta == 1:
            break

    drifting = False
    if finished:
        particles, drifting = mixer.run_until_converged(
            density, particles, target.work - begun, budget
        )
    states, sweeps = list[State](), math.ceil(draws * chains / len(particles.u))
    budget.begin("sampling", sweeps)
    while len(states) < sweeps and not (states and budget.expired):
        if len(states) in (0, 2, 8):
            mixer.refit()
        particles = mixer(density, particles, LAST_MEMORY, budget)
        states.append(particles._replace(parts=particles.parts[:, :0].clone(), gradient=None))
        budget.advance()
    fields = (torch.stack(v, 1).flatten(0, 1) for v in zip(*(s[:4] for s in states), strict=True))
    found, per_chain = State(*fields), len(states) * size
    kept = min(draws, per_chain)
    places = torch.arange(kept) * per_chain // kept + per_chain * torch.arange(chains)[:, None]
    return found.take(places.flatten()), finished, drifting


def _start(target: Target, chains: int, n: int) -> State:
    """Return draws of the reference at which the likelihood is not zero."""
    density, batches, found = Tempered(target, 1), list[State](), torch.zeros(())
    while len(batches) < MAX_STARTS and found.min() < n / 4:
        batches.append(density.state(*target.draw(chains * n)))
        found = batches[-1].parts.isfinite().all(1).view(chains, n).sum(1).cpu() + found
        if len(batches) == MAX_STARTS // 8 and found.sum() == 0:
            break
    if found.min() == 0:
        raise starts.no_density(target, batches[0].u, batches[0].codes)
    fields = zip(*(batch[:4] for batch in batches), strict=True)
    pool = State(*(torch.stack(v, 1).flatten(0, 1) for v in fields))
    return _resampled(pool, pool.parts.isfinite().all(1).view(chains, -1).double().log(), n)


def _recentred(density: Tempered, particles: State) -> State:
    target, (u, codes, *_) = density.target, particles
    if not target.joint.summaries or not target.differentiable:
        return particles
    fitted = torch.arange(0, len(u), math.ceil(len(u) / 256))
    return density.state(recentre(target, u, codes, fitted, float(density.beta)), codes)


def _next_beta(likelihood: Tensor, beta: float) -> float:
    def too_far(rise: float) -> bool:
        return bool(effective_size(rise * likelihood).mean() < KEPT * likelihood.shape[1])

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
