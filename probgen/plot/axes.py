"""What the plots share: their axes, their rows and their text."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import Tensor

from probgen.api.base import Family
from probgen.runtime.chunks import take


def axes(ax: Any, rows: int = 1, columns: int = 1, size: tuple[float, float] = (6, 4)) -> Any:
    """Return the user's axes, or new ones: one, or an array of them, each of this size."""
    if ax is None:
        figsize = (columns * size[0], rows * size[1])
        return plt.subplots(rows, columns, figsize=figsize, layout="constrained")[1]
    if np.size(ax) != rows * columns:
        raise ValueError(f"This plot needs {rows} x {columns} axes, and ax= has {np.size(ax)}.")
    return np.ravel(ax)[0] if rows * columns == 1 else np.reshape(ax, (rows, columns)).squeeze()


def some_rows(
    model: Family, x: Any, context: Any, max_rows: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return evenly spaced rows, their contexts as calls take them, and their indices."""
    x = model.schema.read(x, convert=False)
    given = model.contexts.read_rows(context, len(x))
    indices = torch.linspace(0, len(x) - 1, min(max_rows, len(x)), dtype=torch.float64).long()
    return model.schema.read(x[indices]), take(given, indices), indices


def plain(text: Any) -> str:
    """Shorten a user's text, and escape it so that matplotlib does not read it as mathtext."""
    text = str(text)
    return (text if len(text) <= 24 else text[:21] + "...").replace("$", r"\$")
