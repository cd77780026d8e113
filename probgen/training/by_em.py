"""`fit` for a mixture, which takes no gradient steps and holds no rows out."""

import time
from typing import Any

from probgen.chains.chain import Chain
from probgen.tabular import setup
from probgen.training.history import History
from probgen.training.preparing import fill_gaps, set_units
from probgen.training.sources import Source


def refuse_options(options: dict[str, Any]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(
            f"A Mixture is fitted by EM, and cross-validates by itself, so {given[0]}= has no "
            "meaning for it. Leave it out."
        )


def fit(
    model: Chain, source: Source, deadline: float, *, designed: bool, share: float | None = 0
) -> History:
    """Fit the components anew.

    Args:
        designed: As in `preparing.learn_from_data`.
        share: Of the rows, to be left out as `Source.split` does.
    """
    train, held = source.split(share)
    if train.rows < setup.MIN_ROWS:
        raise ValueError(f"A Mixture needs at least {setup.MIN_ROWS} different rows.")
    sample, context = train.sample(setup.MAX_ROWS)
    if model.untrained and set_units(model, source, anew=designed) and setup.wants_warps(model):
        fill_gaps(train, train, quickly=True)
        others = sample.x[:0] if held is None else held.gather()[0]
        setup.shape_units(model, train.sample(setup.MAX_ROWS)[0], others)
    setup.fit_base(model, sample, context, of_boxes=True, deadline=deadline)
    return History(stopped="max_seconds" if time.monotonic() > deadline else "converged")
