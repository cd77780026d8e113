"""Plots along an axis: of training, of the bound's steps, and of a posterior."""

from typing import Any

import numpy as np

from probgen.api.base import Family
from probgen.api.ddpm import DDPM
from probgen.plot.axes import axes, plain, some_rows
from probgen.training.history import History


def history(run: History | Family, *, ax: Any = None) -> Any:
    """Draw the losses of what `fit` returned, or of a model's latest `fit`."""
    curves = run if isinstance(run, History) else getattr(run, "history", None)
    if curves is None or not curves.checked_at:
        raise ValueError(
            "There are no training curves. Pass a network that fit trained, or its History."
        )
    ax = axes(ax)
    ax.plot(curves.checked_at, curves.train_loss, ".-", label="training")
    ax.plot(curves.checked_at, curves.validation_loss, ".-", label="validation")
    if curves.gaussian_loss is not None:
        label = "Gaussian" if curves.best_step else "Gaussian, kept"
        ax.axhline(curves.gaussian_loss, color="grey", linestyle="--", label=label)
    if curves.best_step:
        ax.axvline(curves.best_step, color="grey", linestyle=":", label="weights kept")
    ax.set(xlabel="step", ylabel="loss per row", xscale="log")
    ax.legend()
    return ax


def bound(
    model: Family, x: Any, context: Any = None, *, ax: Any = None, seed: int | None = None
) -> Any:
    """Draw what each term of the bound costs, as a mean over up to 256 rows."""
    x, context, _ = some_rows(model, x, context, 16 if len(model.shape) == 3 else 256)
    terms = {k: v.mean(0).cpu().numpy() for k, v in model.elbo(x, context, seed=seed).terms.items()}
    ax, levels = axes(ax), terms["levels"]
    if not isinstance(model, DDPM):
        names = ["reconstruction", *(f"KL of {model.site(i + 1)}" for i in range(model.depth))]
        ax.bar(names, [-terms["reconstruction"], *levels, terms["prior"]])
        ax.set(ylabel="nats per row")
        return ax
    # Steps are drawn at random, so they are averaged in logarithmically spaced bins.
    edges = np.unique(np.geomspace(2, model.depth + 1, 40).round().astype(int))
    if len(levels):
        ax.stairs(
            np.add.reduceat(levels, edges[:-1] - 2) / np.diff(edges), edges - 0.5, baseline=None
        )
    ax.set(xlabel="step t", ylabel="KL, nats per row and step", xscale="log", yscale="log")
    ax.set_title(
        f"reconstruction {-terms['reconstruction']:.2f} + steps {levels.sum():.2f} + prior "
        f"{terms['prior']:.2f} nats"
    )
    return ax


def bands(
    idata: Any,
    name: str | None = None,
    *,
    at: Any = None,
    truth: Any = None,
    group: str = "posterior",
    ax: Any = None,
    **selection: Any,
) -> Any:
    """Draw the median of a vector in ArviZ's container, with its central 50% and 90% intervals.

    Args:
        name: The variable. It may be left out if only one, but for a prior's noise, is a vector.
        at: Where its entries lie along the axis.
        truth: A curve to set against it.
        selection: A label for each of its other dims, such as `day=3`.
    """
    dataset = idata[group]
    vectors = [k for k, v in dataset.data_vars.items() if v.ndim > 2 and not k.endswith(".noise")]
    name = vectors[0] if name is None and len(vectors) == 1 else name
    if name not in dataset.data_vars:
        raise ValueError(f"Name the variable to draw. The vectors in {group} are {vectors}.")
    draws = dataset[name].sel(selection)
    if len(dims := [dim for dim in draws.dims if dim not in ("chain", "draw")]) != 1:
        raise ValueError(f"{name!r} has the dims {dims}. Select until one is left, as in day=3.")
    low, lower, median, upper, high = draws.quantile(
        [0.05, 0.25, 0.5, 0.75, 0.95], ("chain", "draw")
    ).values
    ax, at = axes(ax), np.arange(len(median)) if at is None else np.asarray(at)
    (line,) = ax.plot(at, median, label="median")
    for ends, level, alpha in (((lower, upper), 50, 0.35), ((low, high), 90, 0.15)):
        ax.fill_between(
            at, *ends, color=line.get_color(), alpha=alpha, linewidth=0, label=f"{level}%"
        )
    if truth is not None:
        ax.plot(at, np.asarray(truth), "k--", linewidth=1, label="truth")
    ax.set(xlabel=plain(dims[0]), ylabel=plain(name))
    ax.legend()
    return ax
