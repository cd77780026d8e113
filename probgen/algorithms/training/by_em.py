"""`fit` for a mixture, which takes no gradient steps and holds no rows out."""

import time
from typing import Any

from probgen.algorithms.tabular import setup
from probgen.algorithms.training.history import History
from probgen.algorithms.training.preparing import fill_gaps, set_units
from probgen.algorithms.training.sources import Source
from probgen.chains.chain import Chain


def refuse_options(options: dict[str, Any]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(
            f"A Mixture is fitted by EM, and cross-validates by itself, so {given[0]}= has no "
            "meaning for it. Leave it out."
        )


def fit(model: Chain, source: Source, deadline: float, *, designed: bool) -> History:
    """Fit the components anew. `designed` is as in `preparing.learn_from_data`."""
    if source.rows < setup.MIN_ROWS:
        raise ValueError(f"A Mixture needs at least {setup.MIN_ROWS} different rows.")
    sample, context = source.sample(setup.MAX_ROWS)
    if model.untrained and (set_units(model, source) or designed) and setup.wants_warps(model):
        fill_gaps(source, source, quickly=True)
        setup.shape_units(model, source.sample(setup.MAX_ROWS)[0], sample.x[:0])
    setup.fit_base(model, sample, context, of_boxes=True, deadline=deadline)
    return History(stopped="max_seconds" if time.monotonic() > deadline else "converged")
