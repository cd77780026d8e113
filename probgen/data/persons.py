"""Whom each row is about, so that nothing that a model stores rests on too few persons.

A person is a group if there are groups, and otherwise a row with its copies.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from probgen.data import design

MIN_PERSONS = 5


class Persons(NamedTuple):
    ids: np.ndarray  # One for each row.
    least: int = MIN_PERSONS  # How many a stored value needs. Among fewer, none can be hidden.

    @classmethod
    def of(cls, frame: pd.DataFrame, groups: np.ndarray | None) -> Self:
        """Find copies by these columns, if any. Groups are numbered, and count if enough."""
        numeric = [values.dtype.kind in "biuf" for _, values in frame.items()]
        x = np.empty(frame.shape)
        for j, (_, values) in enumerate(frame.items()):
            numbers = (
                values.to_numpy(float, na_value=np.nan) if numeric[j] else values.factorize()[0] + 1
            )
            x[:, j] = numbers

        def read(places: np.ndarray) -> tuple[Tensor, None]:
            return torch.from_numpy(x[places]), None

        ids = np.arange(len(x))
        if numeric:
            ids = design.originals(read, len(x), x.shape[1], ~torch.tensor(numeric, device="cpu"))
        if groups is not None and len(np.unique(groups)) >= MIN_PERSONS:
            ids = design.merged(groups, ids)
        return cls(ids, MIN_PERSONS if len(np.unique(ids)) >= MIN_PERSONS else 0)

    @classmethod
    def apart(cls, n: int) -> Self:
        return cls(np.arange(n))

    def take(self, rows: Any) -> Persons:
        return self._replace(ids=self.ids[rows])

    @property
    def are_few(self) -> bool:
        return len(np.unique(self.ids)) < self.least

    def holding(self, codes: np.ndarray) -> np.ndarray:
        """Return how many persons hold each of the values that are numbered 0, 1, ... by row."""
        size = int(self.ids.max()) + 1
        return np.bincount(np.unique(codes.astype(np.int64) * size + self.ids) // size)

    def winsorized(self, x: np.ndarray) -> np.ndarray:
        """Return values cut off at the most extreme ones that enough persons reach."""
        order = x.argsort()

        def end(rows: np.ndarray) -> float:
            firsts = np.sort(np.unique(self.ids[rows], return_index=True)[1])
            return float(x[rows[firsts[: max(1, self.least)][-1]]])

        low, high = sorted([end(order), end(order[::-1])])
        return x.clip(low, high)
