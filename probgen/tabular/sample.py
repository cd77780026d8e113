"""Rows with their sampling weights and groups, and their folds for cross-validation."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from probgen.data.persons import MIN_PERSONS

MIN_THINNED = 20


class Sample(NamedTuple):
    x: Tensor  # (N, D)
    weights: Tensor  # (N,), in float64 on the CPU, and on any scale.
    groups: Tensor  # (N,), on the CPU. The rows of one are not independent.

    @classmethod
    def of(cls, x: Tensor) -> Self:
        """Return independent rows of equal weight."""
        places = torch.arange(len(x), device="cpu")
        return cls(x, torch.ones_like(places, dtype=torch.float64), places)

    @property
    def counts(self) -> Tensor:
        """The weights, scaled to add up to the effective sample size (Kish, 1965)."""
        return self.weights * (self.weights.sum() / self.weights.square().sum())

    @property
    def persons(self) -> Tensor:
        """Number the groups from 0, or if there are too few to hide among, the rows."""
        groups, which = self.groups.unique(return_inverse=True)
        return which if len(groups) >= MIN_PERSONS else torch.arange(len(which), device="cpu")

    def mean(self, values: Tensor) -> Tensor:
        """Return the weighted mean of values that have the rows first."""
        return self.weights @ values / self.weights.sum()

    def take(self, rows: Tensor | slice) -> Sample:
        return Sample(self.x[rows], self.weights[rows], self.groups[rows])

    def having(self, x: Tensor) -> Sample:
        """Return other values for the same rows."""
        return self._replace(x=x)

    def thinned(self) -> Sample:
        """Keep as many rows as the groups are worth, so that near copies do not pass for heaps.

        That goes by the design effect (Kish, 1965) of the column that varies least within groups.
        """
        _, which, sizes = self.groups.unique(return_inverse=True, return_counts=True)
        n, count = len(which), len(sizes)
        if count in (1, n):
            return self
        means = (
            self.x.new_zeros(count, self.x.shape[1]).index_add(0, which, self.x) / sizes[:, None]
        )
        within = (self.x - means[which]).square().sum(0) / (n - count)
        correlation = float((1 - within / self.x.var(0)).nan_to_num(0).max().clamp(min=0))
        order = which.argsort(stable=True)
        turn = torch.arange(n, device="cpu") - (sizes.cumsum(0) - sizes)[which[order]]
        kept = (sizes / (1 + (sizes - 1) * correlation)).round().clamp(min=MIN_THINNED / count)
        return self.take(order[turn < kept[which[order]]].sort().values)

    def folds(self, n: int) -> list[Tensor]:
        """Mark the rows that each fold holds out: whole groups, unless one has most of the rows."""
        places = torch.arange(len(self.x), device="cpu")
        _, which, sizes = self.groups.unique(return_inverse=True, return_counts=True)
        firsts = places.new_zeros(len(sizes)).scatter_reduce(
            0, which, places, "amin", include_self=False
        )
        fold = firsts.argsort().argsort()[which] % n
        if 3 * fold.bincount().max() > 2 * len(places):
            fold = places % n
        return [fold == i for i in range(int(fold.max()) + 1)]


def shuffle(n: int) -> Tensor:
    """Return a random order of n rows that is always the same."""
    return torch.randperm(n, generator=torch.Generator().manual_seed(0), device="cpu")
