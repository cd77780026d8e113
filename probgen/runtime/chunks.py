"""Cutting work into pieces that stay in the cache on a CPU, and fill a GPU."""

import math
from collections.abc import Iterator

from torch import Tensor

from probgen.chains.chain import Chain


def chunk_rows(chain: Chain) -> int:
    """Return how many rows to give the networks at once."""
    cells = math.prod(chain.shape)
    # An image's activations are tens of times its size; a vector's are about as wide as it is.
    budget = 1 << 15 if len(chain.shape) == 3 else 1 << 18
    rows = max(4, min(2048, budget // cells))
    return rows if chain.like.device.type == "cpu" else 16 * rows


def pieces(total: int, size: int) -> Iterator[slice]:
    """Cover range(total) with slices of at most size."""
    return (slice(start, min(start + size, total)) for start in range(0, total, size))


def take(context: Tensor | None, rows: slice | Tensor) -> Tensor | None:
    """Return the contexts of some rows, if there are contexts."""
    return None if context is None else context[rows]
