"""Plots of rows: draws against data, the chain, and the latent space."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from probgen.api.base import Family
from probgen.api.ddpm import DDPM
from probgen.data.pictures import as_bytes, tiled
from probgen.maths.solvers import even_steps
from probgen.plot.axes import axes, plain, some_rows
from probgen.seeding import seeded

MAX_POINTS = 1000
MAX_COLUMNS = 5
STAGES = 6


def samples(
    model: Family,
    x: Any,
    context: Any = None,
    *,
    columns: Sequence[str | int] | None = None,
    ax: Any = None,
    seed: int | None = None,
) -> Any:
    """Draw the model's samples against data.

    Images go side by side, on one axes. So do the first two of a table's columns, if `ax` is one
    axes; otherwise each pair of `columns` (by default the first five) gets its own.
    """
    images = len(model.shape) == 3
    x, context, _ = some_rows(model, x, context, 32 if images else MAX_POINTS)
    drawn = model.schema.read(model.sample(len(x), context, seed=seed)).cpu()
    if images:
        ax, across = axes(ax, size=(8, 4.4)), min(4, len(x))
        halves = [
            tiled(v, 2 * across, fill=128)
            for v in np.split(_bytes(model, torch.cat([x.cpu(), drawn])), 2)
        ]
        _show(ax, np.concatenate([halves[0], np.full_like(halves[0][:, :2], 255), halves[1]], 1))
        ax.set_title("data above, samples below")
        return ax
    picked, both = (
        _columns(model, columns),
        {"data": x.cpu().flatten(1), "samples": drawn.flatten(1)},
    )
    if ax is not None and np.size(ax) == 1:
        _pair(model, axes(ax), both, picked[0], picked[:2][-1]).legend()
        return ax
    grid = np.reshape(
        axes(ax, len(picked), len(picked), (2.4, 2.2) if len(picked) > 2 else (3.5, 3)),
        (len(picked), -1),
    )
    for (i, j), cell in np.ndenumerate(grid):
        _pair(model, cell, both, picked[j], picked[i]).label_outer()
    grid[0, 0].legend()
    return grid


def chain(
    model: Family, x: Any, context: Any = None, *, ax: Any = None, seed: int | None = None
) -> Any:
    """Draw rows turning into noise, and below them noise turning into samples, on 2 x 6 axes."""
    if not isinstance(model, DDPM):
        raise ValueError("Only a DDPM has a chain from data to noise. Plot its samples.")
    images = len(model.shape) == 3
    x, context, _ = some_rows(model, x, context, 4 if images else MAX_POINTS)
    steps = min(50, model.depth)
    path = even_steps(model.depth, steps)
    stages = np.linspace(0, steps, STAGES).round().astype(int)
    with seeded(seed, model.like.device):
        back = model.sample(len(x), context, sampler="ancestral", steps=steps, trajectory=True)
        start = model.cells(model.impute(x, context, draws=1)[0]).middle
        noise = torch.randn_like(start)
    grid, picked = axes(ax, 2, STAGES, (2, 2.2)), _columns(model, None)
    for column, stage in enumerate(stages[::-1]):
        abar = float(model.schedule.alpha_bar(path[stage]))
        there = model.codec.decode(abar**0.5 * start + (1 - abar) ** 0.5 * noise, draws=False)
        for cell, rows in ((grid[0, column], there), (grid[1, STAGES - 1 - column], back[stage])):
            if images:
                _show(cell, tiled(_bytes(model, rows), fill=128))
            else:
                rows = model.codec.warped(model.codec.coded(rows))  # Where noise is normal.
                cell.scatter(
                    *rows.cpu().flatten(1)[:, [picked[0], picked[:2][-1]]].T, s=3, alpha=0.5
                )
                cell.set(xticks=[], yticks=[])
            cell.set_title(f"t = {path[stage]}")
    grid[0, 0].set_ylabel("forward")
    grid[1, 0].set_ylabel("reverse")
    return grid


def latents(
    model: Family,
    x: Any,
    context: Any = None,
    *,
    color: Any = None,
    ax: Any = None,
    seed: int | None = None,
) -> Any:
    """Draw where a VAE's encoder puts rows, in the two lowest latents that vary most.

    Args:
        color: A number or a label for each row.
    """
    if isinstance(model, DDPM):
        raise ValueError("A DDPM's latents are noised data, so plot its chain instead.")
    if not hasattr(model, "encode"):
        raise ValueError("A Mixture's latent is its component, so plot its samples instead.")
    x, context, places = some_rows(model, x, context, 5 * MAX_POINTS)
    with seeded(seed, model.like.device), torch.no_grad():
        guide = model.encode(x, context)  # type: ignore[operator]
    z = (guide[0] if isinstance(guide, list) else guide).mean.cpu()
    ax, (i, j) = (
        axes(ax, size=(5, 4.5)),
        z.var(0, correction=0).argsort(descending=True)[[0, min(1, z.shape[1] - 1)]].tolist(),
    )
    values = None if color is None else np.asarray(color)[places.numpy()]
    if values is None or values.dtype.kind == "f":
        ax.scatter(z[:, i], z[:, j], s=6, c=values)
    else:
        for label in np.unique(values := values.astype(str)):
            ax.scatter(*z[values == label][:, [i, j]].T, s=6, label=plain(label))
        ax.legend()
    ax.set(xlabel=f"latent {i}", ylabel=f"latent {j}")
    return ax


def _columns(model: Family, asked: Sequence[str | int] | None) -> list[int]:
    """Return the places of the columns asked for, or of the first that vary, numbers first."""
    varying = model.codec.free.flatten().tolist()
    names = [str(name) for name in model.schema.columns or range(len(varying))]
    if asked is None:
        labelled = [bool(c.labels) for c in model.schema.cell_types] or [False] * len(names)
        return sorted(np.flatnonzero(varying).tolist(), key=labelled.__getitem__)[:MAX_COLUMNS]
    if unknown := [name for name in asked if str(name) not in names]:
        raise ValueError(f"The model has no column {unknown[0]!r}. It has {names[:50]}.")
    return [names.index(str(name)) for name in asked]


def _pair(model: Family, ax: Any, both: dict[str, Tensor], across: int, up: int) -> Any:
    """Draw two columns against each other, or one column's histogram."""
    columns, rng = model.schema.cell_types, np.random.default_rng(0)

    def values(rows: Tensor, i: int) -> np.ndarray:
        values = rows[:, i].double().numpy()
        return (
            values + rng.uniform(-0.25, 0.25, len(values))
            if columns and columns[i].labels
            else values
        )

    pooled = np.concatenate([values(rows, across) for rows in both.values()])
    bins = np.histogram_bin_edges(pooled[~np.isnan(pooled)], 24)
    for label, rows in both.items():
        if across == up:
            ax.hist(values(rows, across), bins, histtype="step", label=label)
        else:
            ax.scatter(values(rows, across), values(rows, up), s=4, alpha=0.5, label=label)
    for axis, i in ((ax.xaxis, across), (ax.yaxis, up)):
        axis.set_label_text(
            plain(model.schema.columns[i] if model.schema.columns else f"column {i}")
        )
        if axis is ax.yaxis and across == up:
            axis.set_ticks([])
        elif columns and 0 < len(columns[i].labels) <= 12:
            names = [plain(label)[:10] for label in columns[i].labels]
            axis.set_ticks(
                range(len(names)), names, fontsize="small", rotation=30 * (axis is ax.xaxis)
            )
        elif columns and columns[i].unit:
            axis.set_major_locator(MaxNLocator(2))
            axis.set_major_formatter(
                lambda v, _, c=columns[i]: str(c.values(np.array([v]))[0])[:10]
            )
    return ax


def _bytes(model: Family, rows: Tensor) -> np.ndarray:
    return as_bytes(rows.cpu().numpy(), model.codec.likelihood)


def _show(ax: Any, cells: np.ndarray) -> None:
    ax.imshow(
        cells.transpose(1, 2, 0) if len(cells) == 3 else cells[0], cmap="gray", vmin=0, vmax=255
    )
    ax.set(xticks=[], yticks=[])
