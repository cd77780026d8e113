"""An estimate of the log evidence, and how much work a better one is worth."""

from typing import NamedTuple

from torch import Tensor

from probgen.bayes.budget import Budget
from probgen.bayes.target import Target

AIM, GOOD = 0.01, 0.03  # Standard errors, in nats.


class LogEvidence(NamedTuple):
    value: float
    stderr: float
    by_chain: Tensor
    note: str  # How it was estimated, or why it is NaN.


class Allowance:
    """Nominal seconds, in proportion to what the sampler took."""

    def __init__(self, target: Target, budget: Budget) -> None:
        self.target, self.budget, self.sampling = target, budget, target.work

    @property
    def expired(self) -> bool:
        return self.budget.expired

    def left(self, stderr: float) -> float:
        """Return the work left to improve on this error. There is little for one that is good."""
        total = max(0.1, self.sampling / 20) if stderr <= GOOD else max(3.0, self.sampling / 3)
        return min(self.budget.left / 2, total - (self.target.work - self.sampling))

    def covers(self, work: float, stderr: float) -> bool:
        return work <= self.left(stderr)
