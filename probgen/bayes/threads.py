"""Running small models on one thread.

Their operations are too short to parallelise. Threads then only wait for each other, and on a busy
machine they make a run tens of times slower.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from probgen.bayes.target import Target

MIN_RATIO = 8  # Of a call's arithmetic to its overhead, for threads to pay.


@contextmanager
def threads_for(target: Target, rows: int) -> Iterator[None]:
    """Set the threads for a block that evaluates about this many rows at a time."""
    previous = torch.get_num_threads()
    if rows * target.per_row < MIN_RATIO * target.overhead:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
