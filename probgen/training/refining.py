"""Correcting a converged VAE for the bias of its bound.

A Gaussian guide pays dearly for any tail that crosses into another cluster's latents. So the ELBO
is best with rare clusters pushed far out, where the prior seldom draws them. A short run on the
importance-weighted bound, which lacks that penalty, gives them back their share. The encoder then
returns to the ELBO with the decoder fixed, so that `elbo` stays tight and `encode` faithful.
"""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from probgen.chains.learned import LearnedChain
from probgen.runtime.chunks import take
from probgen.runtime.devices import multiply_adds
from probgen.seeding import seeded
from probgen.training.objectives import Objective, WeightedObjective
from probgen.training.optimizer import Optimizer
from probgen.training.recipe import Recipe
from probgen.training.run import Run
from probgen.training.sources import Batches, Source
from probgen.training.step import Step

SAMPLES, JUDGING_SAMPLES, JUDGED_ROWS = 16, 128, 512
# It takes at most this many steps, this share of those that led to the best weights, and this many
# multiply-adds.
MAX_STEPS, STEP_SHARE, MAX_WORK = 1200, 0.4, 1e11
STEP_COST = 6  # About how many of the run's steps one of each kind here takes.


def conclude(
    recipe: Recipe,
    run: Run,
    source: Source | None,
    batches: Callable[[int], Batches],
    time_left: float,
) -> None:
    """Improve on a converged run's best model, where the recipe has a way to.

    Args:
        source: All the rows, if some were held out from them.
        time_left: As a multiple of the time taken so far.
    """
    history, objective = run.history, run.objective
    if history.stopped != "converged":
        return
    if history.best_step == 0 and history.gaussian_loss is not None:
        # The Gaussian has won, and has no more need of the held-out rows.
        if source is None or time_left < 1:
            return
        if gaussian := run.processes.gather(recipe.initialize(source, math.inf))[0]:
            run.chain.become_gaussian(gaussian)
    elif recipe.refines and type(objective) is Objective:
        refine(run, batches(history.steps), time_left * history.steps / STEP_COST)


def refine(run: Run, batches: Batches, most: float) -> None:
    """Refine a run's model, unless the held-out rows then score clearly lower."""
    chain = cast(LearnedChain, run.chain)
    affordable = MAX_WORK / (SAMPLES * run.batch_size * multiply_adds(chain))
    steps = int(min(MAX_STEPS, STEP_SHARE * run.history.best_step, affordable, most))
    if steps == 0:
        return
    before, kept = _held_out_costs(run, chain), False
    try:
        _train(run, WeightedObjective(chain, "iwae", SAMPLES, False), batches, steps)
        change = _held_out_costs(run, chain) - before
        stderr = change.std(correction=0) / math.sqrt(len(change))
        if run.processes.gather(bool(change.mean() < 3 * stderr))[0]:
            guide = Objective(chain, "elbo", 1, False)
            guide.parameters = list(chain.get_submodule("encoder").parameters())
            _train(run, guide, batches, steps)
            kept = True
    finally:
        if not kept:
            chain.load_state_dict(run.best)


def _train(run: Run, objective: Objective, batches: Batches, steps: int) -> None:
    optimizer = Optimizer(objective.parameters, run.processes)
    with optimizer.attached():
        step = Step(objective, optimizer, batches)
        for i in range(steps):
            step(2 * run.rate * (1 - i / steps))  # On average, the run's own.


def _held_out_costs(run: Run, chain: LearnedChain) -> Tensor:
    cells, context = run.distinct_held_out
    rows = torch.arange(min(len(cells), JUDGED_ROWS), device=chain.like.device).split(32)
    with chain.mode(training=False), seeded(run.seed, chain.like.device):
        costs = [chain.weighted_cost(cells[i], take(context, i), JUDGING_SAMPLES) for i in rows]
    return torch.cat(costs).double()
