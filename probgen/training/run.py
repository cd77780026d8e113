"""One training run: its steps, its checks on held-out rows, and its best weights.

Nothing here depends on the clock or on how many steps were asked for, so a run that is
stopped and resumed takes the same path as one that is not.
"""

import math

import torch
from torch import Tensor

from probgen.maths.gaussian import LinearGaussian
from probgen.runtime.chunks import take
from probgen.runtime.distributed import ProcessGroup
from probgen.seeding import seeded
from probgen.training import initial
from probgen.training.history import PLATEAUS, SLOWDOWN, History, plateaus
from probgen.training.objectives import Objective
from probgen.training.optimizer import Optimizer
from probgen.training.sources import Rows
from probgen.training.step import Step

# This many bad steps in a row are no accident.
MAX_SKIPPED = 50
# Losses are fetched from the device once in this many steps.
TALLY_EVERY = 16
# Among many checks on few rows, an overfitted one wins by luck. So training e times as long has to
# gain a nat, times the root of the number of cells, over all the held-out rows together. That
# fades out beyond this many rows, among which some will show the overfitting.
FEW_ROWS = 20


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
        rows: tuple[float, float],
        rate: float,
        seed: int,
        processes: ProcessGroup,
    ) -> None:
        """`rows` counts those that are trained on, and those that are held out."""
        self.chain, self.objective = objective.chain, objective
        self.batch_size, self.rate, self.seed = batch_size, rate, seed
        self.optimizer = Optimizer(objective.parameters, processes)
        self.processes, self.pending = processes, list[Tensor]()
        self.history, self.offsets = History(), offsets
        self.best: dict[str, Tensor] = {}
        self.recent = [0.0, 0]
        # Few rows get several draws each, to quieten the comparison of one check with the next.
        # They take turns, since neighbours get neighbouring steps of a diffusion.
        x, context = self.distinct_held_out = held_out
        self.checked = len(x) * math.ceil(16 * batch_size / len(x))
        own = torch.arange(self.checked, device=self.chain.like.device)[
            processes.share(self.checked)
        ] % len(x)
        self.held_out = x[own], take(context, own)
        # A check costs about a third of a step per batch of rows, so this keeps checks to 2 to 4%.
        self.interval = max(128, 16 * len(held_out[0]) // batch_size)
        self.epoch = rows[0] / batch_size
        nats = objective.in_nats * math.sqrt(self.chain.codec.dim)
        self.penalty = nats / rows[1] / (1 + rows[1] / FEW_ROWS)
        objective.adapt(batch_size // processes.size)
        self.plan()

    def plan(self) -> None:
        """Work out from the history when to check next, and how to train until then."""
        last = self.history.checked_at[-1] if self.history.checked_at else 0
        # A few rows are learned by heart within a few steps, so their first checks come sooner.
        gap = min(max(self.interval, last // 25), max(2, self.epoch, last // 4))
        self.next_check = self.objective.next_check(last, last + int(gap))
        self.plateaus = plateaus(self.history, self.chain.codec.dim)

    @property
    def converged(self) -> bool:
        return self.plateaus >= PLATEAUS

    def take(self, step: Step) -> None:
        """Train on the next batch."""
        # Seeding each step gives every process its own noise, with no state for a checkpoint.
        seed = (
            None
            if self.processes.size == 1
            else self.processes.seed(self.seed, self.history.steps + 1)
        )
        with seeded(seed, self.chain.like.device, exact=False):
            self.pending.append(step(self.rate * SLOWDOWN ** min(self.plateaus, PLATEAUS - 1)))
        self.history.steps += 1
        if len(self.pending) == TALLY_EVERY:
            self.tally()

    def tally(self) -> None:
        """Enter the latest steps' losses in the record."""
        losses, self.pending = torch.stack(self.pending).tolist() if self.pending else [], []
        for step, loss in enumerate(losses, self.history.steps - len(losses) + 1):
            if math.isfinite(loss):
                self.recent[0] += loss + self.offsets[0]
                self.recent[1] += 1
            else:
                self._skip(step)

    def _skip(self, step: int) -> None:
        history = self.history
        history.skipped.append(step)
        latest = range(step - MAX_SKIPPED + 1, step + 1)
        if history.skipped[-MAX_SKIPPED:] == list(latest):
            raise FloatingPointError(
                f"The loss or its gradient was NaN or infinite for {MAX_SKIPPED} steps in a row, "
                f"up to step {step}. The model keeps its best weights so far. Try a "
                "smaller lr=, and check your networks for overflow and the data's units."
            )

    def check(self) -> None:
        """Score the averaged weights on the held-out rows, and keep them if they are the best."""
        self.tally()
        chain, processes, (total, count) = self.chain, self.processes, self.recent
        # Batch statistics, and whatever else each process has learned from its own rows.
        processes.broadcast([*chain.buffers(), *self.objective.tensors().values()])
        with self.optimizer.averaged():
            train_loss = total / count if count else math.nan
            if self.history.record(train_loss, self._validate(), self.penalty):
                self.best = self._state()
        self.recent = [0.0, 0]
        self.objective.adapt(self.batch_size // processes.size)
        self.plan()

    def offer(self, gaussian: LinearGaussian) -> None:
        """Enter a Gaussian as step 0, to stand until the network beats it. Training is unmoved."""
        chain, before, (x, context) = self.chain, self._state(), self.held_out
        law = chain.become_gaussian(gaussian)
        if not x.all_points:  # A linear encoder cannot see gaps, so its bound would be loose.
            with seeded(self.seed):
                total = initial.score_gaussian(chain, law, x, context).sum().to(chain.like.device)
            loss = self.offsets[1] - self.processes.all_reduce(total).item() / self.checked
        else:
            loss = self._validate()
        if math.isfinite(loss):
            self.history.gaussian_loss, self.best = loss, self._state()
        chain.load_state_dict(before)

    def _state(self) -> dict[str, Tensor]:
        return {name: v.clone() for name, v in self.chain.state_dict().items()}

    def _validate(self) -> float:
        chain, processes = self.chain, self.processes
        # The same noise at every check, so that differences come from the weights.
        with chain.mode(training=False), seeded(processes.seed(self.seed), chain.like.device):
            loss = (
                processes.all_reduce(self.objective.evaluate(self.held_out)).item() / self.checked
            )
        return loss + self.offsets[1]

    def finish(self, *, together: bool) -> None:
        """Leave the best weights in the model, counting the steps since the last check.

        A check needs every process, so one that has failed by itself leaves it out.
        """
        history = self.history
        try:
            if together and history.steps > max(history.checked_at, default=0):
                self.check()
        finally:
            if self.best:
                self.chain.load_state_dict(self.best)
