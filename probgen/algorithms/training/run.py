"""One training run: its steps, its checks on held-out rows, and its best weights.

Nothing here depends on the clock or on how many steps were asked for, so a run that is
stopped and resumed takes the same path as one that is not.
"""

import math

from torch import Tensor

from probgen.algorithms.training.history import PLATEAUS, SLOWDOWN, History, plateaus
from probgen.algorithms.training.objectives import Objective, repeated
from probgen.algorithms.training.optimizer import Optimizer
from probgen.algorithms.training.sources import Rows
from probgen.chains.diffusion import DiffusionChain
from probgen.seeding import seeded

# This many bad steps in a row are no accident.
MOST_SKIPPED = 50


class Run:
    """The whole state of training.

    Attributes:
        best: The model's state dict at `history.best_step`.
        recent: The sum and the number of the training losses since the last check.
        offsets: What turns the training and the validation loss into the data's units.
    """

    def __init__(
        self,
        objective: Objective,
        held_out: Rows,
        offsets: tuple[float, float],
        batch_size: int,
        rate: float,
        seed: int,
    ) -> None:
        self.chain, self.objective = objective.chain, objective
        self.batch_size, self.rate, self.seed = batch_size, rate, seed
        self.optimizer = Optimizer(objective.parameters)
        self.history, self.offsets = History(), offsets
        self.best: dict[str, Tensor] = {}
        self.recent = [0.0, 0]
        # Few rows get several draws each, to quieten the comparison of one check with the next.
        self.held_out = repeated(held_out, math.ceil(16 * batch_size / len(held_out[0])))
        # A check costs about a third of a step per batch of rows, so this keeps checks to 2 to 4%.
        self.interval = max(128, 16 * len(held_out[0]) // batch_size)
        objective.adapt(batch_size)
        self.plan()

    def plan(self) -> None:
        """Work out from the history when to check next, and how to train until then."""
        last = self.history.checked_at[-1] if self.history.checked_at else 0
        self.next_check = last + max(self.interval, last // 25)
        if isinstance(self.chain, DiffusionChain) and self.chain.base.fitted:
            # The mixture alone may be best, and a small table is overfitted within a few steps.
            self.next_check = min(self.next_check, max(4, 2 * last))
        self.plateaus = plateaus(self.history, self.chain.space.units.dim)

    @property
    def converged(self) -> bool:
        return self.plateaus >= PLATEAUS

    def step(self, rows: Rows) -> None:
        """Train on one batch."""
        loss, gradients = self.objective.gradient(rows)
        history = self.history
        history.steps += 1
        rate = self.rate * SLOWDOWN ** min(self.plateaus, PLATEAUS - 1)
        if math.isfinite(loss) and self.optimizer.step(gradients, rate):
            self.recent[0] += loss + self.offsets[0]
            self.recent[1] += 1
            return
        history.skipped.append(history.steps)
        latest = range(history.steps - MOST_SKIPPED + 1, history.steps + 1)
        if history.skipped[-MOST_SKIPPED:] == list(latest):
            raise FloatingPointError(
                f"The loss or its gradient was NaN or infinite for {MOST_SKIPPED} steps in a row, "
                f"up to step {history.steps}. The model keeps its best weights so far. Try a "
                "smaller lr=, and check your networks for overflow and the data's units."
            )

    def check(self) -> None:
        """Score the averaged weights on the held-out rows, and keep them if they are the best."""
        chain, (total, count) = self.chain, self.recent
        # The same noise at every check, so that differences come from the weights.
        with (
            self.optimizer.averaged(),
            chain.mode(training=False),
            seeded(self.seed, chain.like.device),
        ):
            loss = self.objective.evaluate(self.held_out) + self.offsets[1]
            if self.history.record(total / count if count else math.nan, loss):
                self.best = {name: v.clone() for name, v in chain.state_dict().items()}
        self.recent = [0.0, 0]
        self.objective.adapt(self.batch_size)
        self.plan()

    def finish(self) -> None:
        """Leave the best weights in the model, counting the steps since the last check."""
        history = self.history
        try:
            if history.steps > max(history.checked_at, default=0):
                self.check()
        finally:
            if self.best:
                self.chain.load_state_dict(self.best)
