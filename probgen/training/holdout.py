"""Which rows to hold out, so that they show how a model does on new ones.

A row whose copy, or whose patient's other visit, has been trained on is no new row.
"""

import math

import numpy as np

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 4096


def split(groups: np.ndarray, share: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the places of the rows to train on, and of whole groups to hold out.

    They do not depend on the run's seed, so a second `fit` on the same data never validates on
    rows that the first trained on.
    """
    n = len(groups)
    if share is None:
        wanted = min(int(n * HELD_OUT_SHARE), MAX_HELD_OUT)
    else:
        wanted = min(math.ceil(n * share), n - 1)
    _, firsts, which, sizes = np.unique(groups, True, True, True)
    order = np.random.default_rng(0).permutation(n)
    order = which[order[np.isin(order, firsts)]]
    # A group that is larger than the whole hold-out comes last, and the last is never held out.
    order = order[np.argsort(sizes[order].clip(wanted), kind="stable")][:-1]
    held = np.isin(which, order[sizes[order].cumsum() - sizes[order] < wanted])
    return np.flatnonzero(~held), np.flatnonzero(held)
