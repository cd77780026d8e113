"""Driving a run to its end."""

import math
import time
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

from probgen.checks import warn
from probgen.training.checkpoint import Checkpoint
from probgen.training.history import History
from probgen.training.run import Run
from probgen.training.step import Step


def drive(
    run: Run,
    step: Step,
    steps: int | None,
    deadline: float,
    stop: Callable[[History], bool] | None,
    saver: Checkpoint | None,
    progress: bool,
) -> None:
    history = run.history
    options: dict[str, Any] = {"desc": "fit", "unit": " steps", "mininterval": 0.5}
    with tqdm(total=steps, initial=history.steps, disable=not progress, **options) as bar:
        history.stopped = "converged" if steps is None else "steps"
        while not run.converged if steps is None else history.steps < steps:
            run.take(step)
            bar.update()
            if history.steps == run.next_check:
                run.check()
                bar.set_postfix_str(f"best validation loss {history.best_loss:.4f}", refresh=False)
                if stop is not None and stop(history):
                    history.stopped = "stop"
                    break
            now = time.monotonic()
            if _late(run, now, deadline):
                history.stopped = "max_seconds"
                break
            if saver is not None and now >= saver.due:
                saver.save(run)
    if saver is not None:
        saver.save(run)


def _late(run: Run, now: float, deadline: float) -> bool:
    """Processes have their own clocks, so now and then they go by whichever is latest."""
    if run.processes.size == 1 or deadline == math.inf:
        return now >= deadline
    return run.history.steps % 8 == 0 and any(run.processes.gather(now >= deadline))


def report(history: History) -> None:
    if not any(map(math.isfinite, history.validation_loss)):
        raise FloatingPointError(
            "The validation loss was never finite. Check that the validation rows are in the "
            "data's units and that your networks cannot overflow, or try a smaller lr=."
        )
    if history.skipped:
        warn(
            f"fit skipped {len(history.skipped)} of {history.steps} steps, first at step "
            f"{history.skipped[0]}, because the loss or its gradient was not finite. The weights "
            "are unharmed. If it happens often, try a smaller lr=.",
        )
