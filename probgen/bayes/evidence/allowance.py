"""An estimate of the log evidence, and how much work a better one is worth."""

from typing import NamedTuple

from torch import Tensor

from probgen.bayes.budget import Budget
from probgen.bayes.target import Target

TARGET_STDERR, ACCEPTABLE_STDERR = 0.01, 0.03  # In nats.


class LogEvidence(NamedTuple):
    value: float
    stderr: float
    by_chain: Tensor
    note: str  # How it was estimated, or why it is NaN.


class Allowance:
    """The evidence's budget in nominal seconds, in proportion to what sampling took."""

    def __init__(self, target: Target, budget: Budget) -> None:
        self.target, self.budget, self.sampling_work = target, budget, target.work

    @property
    def expired(self) -> bool:
        return self.budget.expired

    def left(self, stderr: float) -> float:
        """Return the work left to reduce this standard error: little, if it is acceptable."""
        total = (
            max(0.1, self.sampling_work / 20)
            if stderr <= ACCEPTABLE_STDERR
            else max(3.0, self.sampling_work / 3)
        )
        return min(self.budget.left / 2, total - (self.target.work - self.sampling_work))

    def covers(self, work: float, stderr: float) -> bool:
        return work <= self.left(stderr)
