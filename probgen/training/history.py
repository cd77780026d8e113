"""The record of a run, and what it says about when to slow down and stop."""

import math
from dataclasses import dataclass, field

# The learning rate falls by this factor at each plateau, and the last plateau ends the run.
SLOWDOWN = 0.3
PLATEAUS = 3


@dataclass(repr=False)
class History:
    """What `fit` did. Losses are means per row of what was minimised.

    With the default objective and beta = 1, that is minus the bound, in nats and in the data's
    units. These are noisy, and the best was picked for being low: report `elbo` on fresh rows.

    Attributes:
        steps: The number of steps run.
        checked_at: The steps at which the losses below were taken.
        train_loss: The mean over the training batches since the previous check.
        validation_loss: The loss of the averaged weights on the held-out rows.
        best_step: The step whose averaged weights the model now has. It is 0 if the model was
            left as the Gaussian that its training did not beat.
        skipped: The steps left out because their loss or gradient was not finite.
        stopped: Why the run ended: "converged", "steps", "max_seconds" or "stop".
        seconds: How long this call took.
        gaussian_loss: The validation loss of the table's Gaussian, if the model had one to beat.
    """

    steps: int = 0
    checked_at: list[int] = field(default_factory=list)
    train_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    best_step: int = 0
    skipped: list[int] = field(default_factory=list)
    stopped: str = ""
    seconds: float = 0.0
    gaussian_loss: float | None = None

    @property
    def best_loss(self) -> float:
        """The validation loss at `best_step`."""
        if self.best_step == 0:
            return math.inf if self.gaussian_loss is None else self.gaussian_loss
        return self.validation_loss[self.checked_at.index(self.best_step)]

    def record(self, train_loss: float, validation_loss: float, penalty: float) -> bool:
        """Add a check, and return whether it is the best, with a penalty on the log of its step."""
        margin = penalty * math.log((self.steps + 1) / (self.best_step + 1))
        best = math.isfinite(validation_loss) and validation_loss <= self.best_loss - margin
        self.checked_at.append(self.steps)
        self.train_loss.append(train_loss)
        self.validation_loss.append(validation_loss)
        if best:
            self.best_step = self.steps
        return best

    def __repr__(self) -> str:
        if not self.steps:  # A mixture's.
            return f"History(EM in {self.seconds:.1f} s, stopped: {self.stopped})"
        return (
            f"History({self.steps} steps in {self.seconds:.1f} s, stopped: {self.stopped}, "
            f"best validation loss {self.best_loss:.4f} at step {self.best_step})"
        )


def plateaus(history: History, dim: int) -> int:
    """Count the times that the validation loss stopped falling.

    A plateau is three checks, 500 steps and a fifth of the run, with no gain worth having.
    What is worth having rises with the steps that it takes, or a run could creep on for ever.
    """
    count, level, since, checks = 0, math.inf, 0, 0
    for step, loss in zip(history.checked_at, history.validation_loss, strict=True):
        checks += 1
        if loss < level - 1e-3 * math.sqrt(dim) * (1 + step / 4000):
            level, since, checks = loss, step, 0
        elif checks >= 3 and step - since >= max(500, step / 5):
            count, since, checks = count + 1, step, 0
    return count
