"""`fit`: checking its options, and taking a model through the stages of its recipe."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any

import torch
from tqdm.auto import tqdm

from probgen.api.base import Family
from probgen.api.blueprint import regroup
from probgen.checks import check_int, positive
from probgen.data.arrays import column_names
from probgen.maths.precision import own_precision
from probgen.runtime.devices import choose_device, moved
from probgen.runtime.distributed import ProcessGroup, join
from probgen.runtime.signals import interruptible
from probgen.seeding import check_seed, seeded
from probgen.storage.files import PathLike
from probgen.training import by_em, codecs, loop
from probgen.training.checkpoint import Checkpoint
from probgen.training.history import History
from probgen.training.holdout import MAX_HELD_OUT
from probgen.training.optimizer import default_rate
from probgen.training.preparing import (
    agree,
    choose_batch_size,
    choose_objective,
    fill_gaps,
    hold_out,
    loss_offsets,
)
from probgen.training.refining import conclude
from probgen.training.run import Run
from probgen.training.sources import Source, Transform, integer_rows, open_source, to_internal
from probgen.training.step import Step

USUAL_STEPS = 5000  # To convergence, as far as the choice of a device goes.


@interruptible()
def fit(
    model: Family,
    data: Any,
    context: Any = None,
    *,
    weights: Any = None,
    groups: Any = None,
    validation: Any = None,
    steps: int | None = None,
    max_seconds: float | None = None,
    stop: Callable[[History], bool] | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    objective: str = "elbo",
    samples: int | None = None,
    loss: Any = None,
    transform: Transform | None = None,
    learn_units: bool = True,
    bfloat16: bool = True,
    device: Any = None,
    progress: bool = True,
    checkpoint: PathLike | None = None,
    distributed: bool = True,
    seed: int | None = None,
) -> History:
    """Train a model in place, and leave it with the averaged weights that validated best.

    A `Mixture` is fitted by EM, on all the rows, and refuses the options about gradient steps.

    Args:
        data: A tensor, array or DataFrame, rows first and with NaN in any gaps, or a DataLoader
            of x or (x, context).
        context: A label or covariates, one per row or one for all.
        weights: A sampling weight for each row. The model learns the population behind them.
        groups: A label for each row, such as its patient. A group is held out whole, or not at all.
        validation: Rows to validate on (with contexts, a pair), or the share of the data to hold
            out. By default a tenth, up to 4096 rows. With 0, the training rows serve.
        steps: Run exactly this many steps, rather than until the validation loss stops falling.
        max_seconds: Stop after about this long at the latest.
        stop: Is given the history after each check, and ends the run by returning True.
        batch_size: Rows per step. A DataLoader keeps its own.
        lr: Adam's learning rate before the first plateau. By default it suits the widest layer.
        objective: "elbo"; for a VAE also "iwae", the importance-weighted bound; for a DDPM also
            "noise", the simplified loss, or with learned variances "hybrid".
        samples: Draws of the latents (of the step and its noise, in a DDPM) per row and step.
            By default 1, 2 for a table's DDPM, and 8 for "iwae".
        loss: A Pyro ELBO to train on, through the Pyro pair, in place of the closed form.
        transform: Applied to each batch in the data's units, such as `torch.bernoulli`.
        learn_units: Whether an untrained model that has no units takes them from the data.
            Pass False if its networks were trained elsewhere, on the data as it is.
        bfloat16: Whether a large VAE's networks may train in bfloat16, where the device has it.
        device: Where to train, and to leave the model. By default it trains on CUDA if there
            is one and the work repays its start, and then goes back where it was.
        progress: Whether to show a progress line on standard error.
        checkpoint: A folder in which to save the run as it goes. The same call resumes it.
        distributed: Under `torchrun`, whether the processes train one model together. Each then
            makes the same call, and `batch_size` counts the rows of all.
    """
    started = time.monotonic()
    if not isinstance(model, Family):
        raise ValueError(f"fit takes a probgen model and then data, got {type(model).__name__}.")
    steps = None if steps is None else check_int("steps", steps)
    deadline = math.inf if max_seconds is None else started + positive("max_seconds", max_seconds)
    model.selection = None
    designed = weights is not None or groups is not None
    if not model.recipe.objectives:
        unused = {"validation": validation, "steps": steps, "batch_size": batch_size, "lr": lr}
        unused |= {"samples": samples, "loss": loss, "checkpoint": checkpoint, "stop": stop}
        by_em.refuse_options(unused | {"objective": None if objective == "elbo" else objective})
        source = _open(model, data, context, transform, weights, groups, True, progress)
        history = by_em.fit(model.recipe, source, deadline, designed=designed)
        history.seconds = time.monotonic() - started
        model.to(choose_device(model, device, 0)).history = history
        return history
    samples, build_objective = choose_objective(
        model, model.recipe, objective, samples, loss, bfloat16
    )
    processes = join() if distributed else ProcessGroup()
    batch_size = choose_batch_size(model, model.recipe, data, batch_size, processes.size)
    progress = progress and processes.is_rank_zero
    trained = [p for p in model.parameters() if p.requires_grad]
    lr = default_rate(trained) if lr is None else positive("lr", lr)
    seed = None if seed is None else check_seed(seed)
    # A gradient costs three passes.
    passes = 3 * (steps or USUAL_STEPS) * samples * batch_size / processes.size
    target = choose_device(model, device, passes)
    processes, exact = processes.on(target), seed is not None

    source = _open(model, data, context, transform, weights, groups, learn_units, progress)
    train, held = hold_out(source, validation, steps is not None or max_seconds is not None)
    with ExitStack() as stack:
        saver = None
        if checkpoint is not None:
            share = float(validation) if isinstance(validation, Real) else None
            settings = {"batch_size": batch_size, "lr": lr, "objective": objective, "seed": seed}
            settings |= {"samples": samples, "loss": type(loss).__name__, "validation": share}
            settings["learn_units"] = learn_units
            settings["transform"] = getattr(transform, "__qualname__", type(transform).__name__)
            saver = Checkpoint(checkpoint, model, [source, held], settings, processes, stack)
            seed = seed if saver.seed is None else saver.seed
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        seed = processes.gather(seed)[0]

        stack.enter_context(seeded(seed, target, exact=exact))
        stack.enter_context(own_precision())
        resumes = saver is not None and saver.saved is not None
        fresh, recipe = learn_units and not (model.trained or resumes), model.recipe
        fitted = model.codec, model.contexts
        if fresh:
            fitted = codecs.fitted(
                recipe.transforms, source, train, held, anew=designed, deadline=deadline
            )
        fill_gaps(train, held, (time.monotonic() + deadline) / 2)
        # Before the codecs are set, so that bad validation rows leave the model as it was.
        held_out = held.gather(MAX_HELD_OUT if held is train else math.inf)
        model.codec, model.contexts = fitted
        if saver is not None and resumes:
            saver.restore_model(model, steps)
        gaussian = recipe.initialize(train, deadline) if fresh else None
        model.mark_trained()
        held_out, gaussian = agree(processes, model, held_out), processes.gather(gaussian)[0]

        stack.enter_context(moved(model, target, stay=device is not None))
        stack.enter_context(model.mode(training=True))
        goal = build_objective()
        offsets = loss_offsets(goal, train, held_out)
        held_out = to_internal(model, held_out)
        rows = train.rows, math.inf if held is train else held.rows
        run = Run(goal, held_out, offsets, batch_size, rows, lr, seed, processes)
        stack.enter_context(run.optimizer.attached())
        stack.enter_context(goal.threads(batch_size // processes.size))
        if saver is not None:
            saver.restore(run)
        if gaussian is not None:
            run.offer(gaussian)
        batches = partial(train.batches, batch_size, seed, processes, internal=goal.internal)
        step, together = Step(goal, run.optimizer, batches(run.history.steps)), processes.size == 1
        try:
            loop.drive(run, step, steps, deadline, stop, saver, progress)
            together = True
        finally:
            model.history = run.history
            run.finish(together=together)
        time_left = (deadline - (now := time.monotonic())) / (now - started)
        if (time_left := min(processes.gather(time_left))) > 0:
            conclude(recipe, run, None if train is source else source, batches, time_left)

    model.eval()
    run.history.seconds = time.monotonic() - started
    loop.report(run.history)
    return run.history


def _open(
    model: Family,
    data: Any,
    context: Any,
    transform: Transform | None,
    weights: Any,
    groups: Any,
    learn_units: bool,
    progress: bool,
) -> Source:
    """Give a new model the data's columns, show their types, and return the rows."""
    if learn_units and not (model.trained or model.codec.fitted):
        plain = model.options.get("scale") is not None
        plain |= transform is not None and column_names(data) is None
        rows, more = (data, False) if plain else integer_rows(data)
        schema = model.schema.inferred(rows, groups, plain=plain, partial=more)
        model.codec = model.codec.replace(schema=schema)
    elif learn_units and groups is not None and not model.trained:
        regroup(model, data, context, groups)
    if progress and model.types is not None:
        tqdm.write(str(model.types), sys.stderr)
    return open_source(model, data, context, transform, "data", weights=weights, groups=groups)
