"""The design of a sample: its weights, its groups, and the rows that are copies of others."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd
lazy from scipy.sparse import coo_array, csgraph

from probgen.data.arrays import PIECE_CELLS, as_tensor, floats

# Equal rows are copies if chance would give such a row fewer than this many twins,
RARE = 0.1
# unless they are this many times as common as the median row, and are zeros or this share of all,
SPIKE, SPIKE_SHARE = 10, 0.05
# or there are fewer different rows than this.
MIN_DISTINCT = 10


def read_weights(weights: Any, data: Any, n: int) -> np.ndarray:
    if weights is None:
        return np.ones(n)
    _check_lines_up("weights", weights, data, n)
    values = weights.to_frame() if hasattr(weights, "to_frame") else weights
    w = as_tensor(values, "weights").detach().cpu().double().numpy().ravel()
    if (bad := ~np.isfinite(w) | (w < 0)).any():
        raise ValueError(
            f"weights holds {w[bad][0]:g} for row {bad.argmax()} (counting from 0). A weight is a "
            "finite number from 0 up, and 0 leaves its row out."
        )
    if np.count_nonzero(w) < 2:
        raise ValueError("weights leaves fewer than two rows with a weight above 0.")
    return w / w.max()


def read_groups(groups: Any, data: Any, n: int) -> np.ndarray:
    """Number the groups. A row with none is a group of its own."""
    _check_lines_up("groups", groups, data, n)
    codes, labels = pd.Series(groups.cpu() if isinstance(groups, Tensor) else groups).factorize()
    return np.where(codes < 0, len(labels) + np.arange(n), codes)


def _check_lines_up(name: str, values: Any, data: Any, n: int) -> None:
    if (shape := tuple(np.shape(values))) != (n,):
        raise ValueError(
            f"{name} needs one value for each of the {n} rows, as frame['column'] has. "
            f"Got {repr(values) if shape == () else f'shape {shape}'}."
        )
    if hasattr(values, "iloc") and hasattr(data, "iloc"):
        own, rows = values.index, data.index
        if not own.equals(rows) and own.isin(rows).all():
            raise ValueError(
                f"{name} has the data's index in another order. Pass {name}.loc[data.index], or "
                f"{name}.to_numpy() to go by position."
            )


def originals(
    read: Callable[[np.ndarray], tuple[Tensor, Tensor | None]],
    n: int,
    size: int,
    labels: Tensor | None,
) -> np.ndarray:
    """Return the place of the first row that each is a copy of, or else its own.

    Rows of a few labels or counts are often equal by chance. Those are independent draws, and to
    hold all of them out would keep their value from the model.

    Args:
        read: Returns the rows at some places, and their contexts.
        n, size: How many rows there are, and how many cells each has.
        labels: Marks the cells of a row that are labels.
    """

    def cells(index: np.ndarray) -> Tensor:
        parts = [floats(v).flatten(1) for v in read(index) if v is not None]
        return (torch.cat(parts, 1).nan_to_num(-math.inf) + 0).cpu()  # No NaN, and no -0.

    def pieces(index: np.ndarray) -> list[np.ndarray]:
        return np.array_split(index, min(len(index), 1 + len(index) * size // PIECE_CELLS))

    def hashes(rows: Tensor) -> list[int]:
        return list(map(hash, rows.numpy().view(f"V{rows[0].nbytes}").ravel().tolist()))

    own = np.arange(n)
    keys = np.concatenate([hashes(cells(some)) for some in pieces(own)])
    _, firsts, which, counts = np.unique(keys, True, True, True)
    if (heaped := counts > SPIKE * np.median(counts)).any():
        zeros = [cells(some).nan_to_num(0, 0, 0).eq(0).all(1) for some in pieces(firsts[heaped])]
        heaped[heaped] = np.concatenate(zeros) | (counts[heaped] >= SPIKE_SHARE * n)
    copied = (counts > 1) & ~heaped
    if len(firsts) < MIN_DISTINCT or not copied.any():
        return own
    distinct = np.sort(firsts)
    stride = math.ceil(len(firsts) / max(100, 4 * PIECE_CELLS // size))
    columns = cells(distinct[::stride]).T.contiguous().sort().values
    chances = [_log_chance(cells(some), columns, labels) for some in pieces(firsts[copied])]
    copied[copied] = np.concatenate(chances) < math.log(RARE / len(firsts))
    return np.where(copied[which], firsts[which], own)


def _log_chance(rows: Tensor, columns: Tensor, labels: Tensor | None) -> np.ndarray:
    """Return that of each row if its cells were drawn independently, from sorted columns (D, M)."""
    values = rows.T.contiguous()
    equal = torch.searchsorted(columns, values, right=True) - torch.searchsorted(columns, values)
    shares = (equal.T - 0.5).clamp(min=0.5) / columns.shape[1]
    if labels is not None:  # A label that no other row has, as a town and its code, shows nothing.
        own = slice(len(labels))
        shares[:, own].masked_fill_(labels.cpu() & (equal.T[:, own] <= 1), 1)
    return shares.log().sum(1).numpy()


def merged(groups: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Join the groups that share a copied row."""
    if np.array_equal(groups, groups[original]):
        return groups
    links = coo_array((np.ones(len(groups)), (groups, groups[original])), (groups.max() + 1,) * 2)
    return csgraph.connected_components(links, directed=False)[1][groups]
