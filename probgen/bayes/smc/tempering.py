"""From the prior to the posterior through prior * likelihood^beta, as beta goes from 0 to 1.

Several runs go side by side. Each weighs and resamples only its own particles; they share the
values of beta and the tuning of the moves.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from probgen.bayes.smc.mixing import Mixer
from probgen.bayes.smc.particles import Particles, Target
from probgen.maths.weights import effective_size, log_mean, resample

# Each rise of beta leaves this share of the particles effective.
KEPT = 0.6
MOST_STAGES = 2000
MOST_STARTS = 64
# The correlation with its last place that a particle may keep: on the way, and between draws.
MEMORY, LAST_MEMORY = 0.75, 0.5


class Effort(NamedTuple):
    particles: int  # In each run.
    patience: int


class Runs(NamedTuple):
    """Draws and evidence, with the runs first.

    Draws of common descent lie side by side, so that their likeness shows as autocorrelation.
    """

    u: Tensor  # (runs, draws, D)
    likelihood: Tensor  # (runs, draws)
    log_evidence: Tensor  # (runs,)
    least_variance: float  # That of one log evidence, had the moves mixed perfectly.
    lag: float  # How much higher it is by a bridge, which also asks the particles after they move.
    stages: int
    finished: bool  # Or else it was cut short, and the last moves were left out.


def temper(
    target: Target,
    runs: int,
    draws: int,
    effort: Effort,
    deadline: float,
    report: Callable[[float], None],
) -> Runs:
    """Run SMC, and tell `report` of each new beta. Past the deadline, end as soon as can be."""
    n, mixer = effort.particles, Mixer(target, effort.patience)
    particles, log_evidence = _start(target, runs, n)
    beta, variance, lag, stages, finished = 0.0, 0.0, 0.0, 0, True
    while beta < 1:
        stages += 1
        finished = stages < MOST_STAGES and time.monotonic() < deadline
        likelihood = particles.likelihood.view(runs, n)
        following = _next_beta(likelihood, beta) if finished else 1.0
        rise, beta = following - beta, following
        log_weights = rise * likelihood
        log_evidence = log_evidence + log_mean(log_weights)
        variance += float((1 / effective_size(log_weights) - 1 / n).mean())
        particles = _resampled(particles, log_weights, n if beta < 1 else min(n, max(draws, 32)))
        report(beta)
        if finished:
            mixer.refit()
            particles = mixer(particles, beta, MEMORY)
        back = -rise * particles.likelihood.view(runs, -1)
        bridge = log_mean(log_weights / 2) - log_mean(back / 2)
        lag += float((bridge - log_mean(log_weights)).mean())

    states = []
    for turn in range(math.ceil(draws * runs / len(particles.u))):
        if finished := finished and time.monotonic() < deadline:
            if turn in (0, 2, 8):
                mixer.refit()
            particles = mixer(particles, 1.0, LAST_MEMORY)
        states.append(torch.cat([particles.u, particles.likelihood[:, None]], 1))
        report(1.0)
    found = torch.stack(states, 1).view(runs, -1, target.dim + 1)
    found = found[:, torch.arange(draws, device=found.device) * found.shape[1] // draws]
    return Runs(found[..., :-1], found[..., -1], log_evidence, variance, lag, stages, finished)


def _start(target: Target, runs: int, n: int) -> tuple[Particles, Tensor]:
    """Return draws of the prior at which the likelihood is not zero, and the log of their share."""
    batches, found = list[Particles](), torch.zeros(())
    while len(batches) < MOST_STARTS and found.min() < n / 4:
        batches.append(target.evaluate(target.draw(runs * n)))
        found = batches[-1].likelihood.view(runs, n).isfinite().sum(1).cpu() + found
        if len(batches) == MOST_STARTS // 8 and found.sum() == 0:
            break
    if found.min() == 0:
        raise ValueError(target.explain(batches[0].u[:256]))
    parts = zip(*(batch[:3] for batch in batches), strict=True)
    pool = Particles(*(torch.stack(v, 1).flatten(0, 1) for v in parts))
    log_weights = pool.likelihood.view(runs, -1).isfinite().double().log()
    return _resampled(pool, log_weights, n), log_mean(log_weights)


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


def _resampled(particles: Particles, log_weights: Tensor, n: int) -> Particles:
    runs, size = log_weights.shape
    first = size * torch.arange(runs, device=log_weights.device)[:, None]
    return particles.take((first + resample(log_weights, n)).flatten())
