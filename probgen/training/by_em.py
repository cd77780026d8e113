"""`fit` for a mixture, which takes no gradient steps and holds no rows out."""

import time
from typing import Any

from probgen.tabular import censored
from probgen.training import codecs
from probgen.training.history import History
from probgen.training.recipe import Recipe
from probgen.training.sources import Source


def refuse_options(options: dict[str, Any]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(
            f"A Mixture is fitted by EM, and cross-validates by itself, so {given[0]}= has no "
            "meaning for it. Leave it out."
        )


def fit(
    recipe: Recipe, source: Source, deadline: float, *, designed: bool, share: float | None = 0
) -> History:
    """Fit the components anew.

    Args:
        designed: Whether there are weights or groups, which `from_data` knew nothing of.
        share: Of the rows, to be left out as `Source.split` does.
    """
    model, (train, held) = source.chain, source.split(share)
    if train.rows < censored.MIN_ROWS:
        raise ValueError(f"A Mixture needs at least {censored.MIN_ROWS} different rows.")
    if not model.trained:
        fitted = codecs.fitted(
            recipe.transforms, source, train, held, anew=designed, deadline=deadline
        )
        model.codec, model.contexts = fitted
    recipe.initialize(train, deadline)
    model.mark_trained()
    return History(stopped="max_seconds" if time.monotonic() > deadline else "converged")
