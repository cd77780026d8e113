"""Running small models on one thread.

Their operations are too short to share out. Threads that wait for each other gain nothing then, and
on a busy machine they make a run tens of times slower.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from probgen.bayes.target import Target

MIN_SHARE = 0.1  # Of a call's overhead, that one row's arithmetic must take for threads to pay.


@contextmanager
def threads_for(target: Target) -> Iterator[None]:
    usual = torch.get_num_threads()
    if target.per_row < MIN_SHARE * target.overhead:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
