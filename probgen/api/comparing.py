"""Ranking models on the same held-out rows."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
lazy from pandas import DataFrame

from probgen.api.base import Family
from probgen.maths.likelihoods import Bernoulli
from probgen.tasks.scoring.estimate import Estimate


def compare(
    models: Mapping[str, Family], x: Any, context: Any = None, *, seed: int | None = None
) -> DataFrame:
    """Rank models by their mean `log_likelihood` of held-out rows, best first.

    Args:
        models: The models by name. All must give masses, or all densities.
        context: Passed to those of the models that are conditional.

    Returns:
        A table indexed by name. `log_likelihood` and `stderr` are in nats per row. `difference`
        is from the best model, and `difference_stderr` is paired row by row, so it is far smaller
        where models find the same rows hard. `note` says where the ranking may mislead.
    """
    if not isinstance(models, Mapping) or not models:
        raise ValueError(
            'compare takes models by name, as in compare({"vae": vae, "ddpm": ddpm}, x).'
        )
    if others := [name for name, model in models.items() if not isinstance(model, Family)]:
        raise ValueError(f"{others[0]!r} is no probgen model. Pass a VAE, a DDPM or a loaded one.")
    _check_alike(models)
    if len(next(iter(models.values())).schema.read(x, new_labels=True)) < 2:
        raise ValueError("A standard error over rows needs at least two. Pass more held-out rows.")
    estimates = {
        name: model.log_likelihood(x, context if model.contexts.width else None, seed=seed)
        for name, model in models.items()
    }
    values = {name: estimate.value.double().cpu() for name, estimate in estimates.items()}
    ranked = sorted(models, key=lambda name: -float(values[name].mean()))
    best, rows = ranked[0], []
    for name in ranked:
        gaps = values[name] - values[best]
        notes = _notes(estimates[name], estimates[best])
        if (
            any(model.contexts.width for model in models.values())
            and not models[name].contexts.width
        ):
            notes.append("not given the context")
        mean, difference = _mean(values[name]), _mean(gaps)
        rows.append((estimates[name].method, *mean, *difference, "; ".join(notes)))
    columns = ["method", "log_likelihood", "stderr", "difference", "difference_stderr", "note"]
    return DataFrame(rows, index=ranked, columns=columns)


def _mean(values: Tensor) -> tuple[float, float]:
    """The spread over rows already holds each row's Monte Carlo error."""
    return float(values.mean()), float(values.std()) / math.sqrt(len(values))


def _notes(estimate: Estimate, best: Estimate) -> list[str]:
    notes = []
    if estimate.method == "bound" and estimate is not best:
        against = "another bound" if best.method == "bound" else "an estimate"
        notes.append(f"a lower bound set against {against}: its true value may be higher")
    elif best.method == "bound" and estimate is not best:
        notes.append("an estimate set against a lower bound: the true gap is at least this")
    if estimate.doubtful:
        notes.append(f"{estimate.doubtful} rows have a high Pareto k and may be too low")
    return notes


def _check_alike(models: Mapping[str, Family]) -> None:
    """Refuse numbers that are not in the same units."""

    def kind(model: Family) -> str:
        likelihood = model.codec.likelihood
        discrete = likelihood.support.is_discrete or isinstance(likelihood, Bernoulli)
        return "mass" if discrete else "density"

    def cells(model: Family) -> Any:
        free = model.codec.free.tolist()
        return {
            str(name) for name, used in zip(model.schema.columns or (), free, strict=True) if used
        }

    def measure(model: Family) -> Any:
        columns = model.schema.cell_types
        grids = (
            (str(c.name), c.step, c.unit, *sorted(at for at, _ in c.spikes if not c.step))
            for c in columns
        )
        return {grid for grid in grids if grid[1:] != (0, None)}

    (first_name, first), *rest = models.items()
    for name, model in rest:
        if kind(model) != kind(first):
            raise ValueError(
                f"{first_name!r} gives a probability {kind(first)} and {name!r} a {kind(model)}. "
                "A density depends on the data's units and a mass does not, so they cannot be "
                "ranked. Give both models the same kind of likelihood."
            )
        if measure(model) != measure(first):
            raise ValueError(
                f"{first_name!r} and {name!r} differ in which columns have a mass, or on what "
                "grid, so they cannot be ranked. Build both from one table, with the same types=."
            )
        named = model.schema.columns is not None and first.schema.columns is not None
        if model.codec.dim != first.codec.dim or (named and cells(model) != cells(first)):
            raise ValueError(
                f"{first_name!r} and {name!r} model different cells (a constant column does not "
                "count), so their densities cannot be ranked. Build both from the same columns."
            )
