"""Rows of shape (C, H, W) as pictures."""

import math

import numpy as np

from probgen.maths.likelihoods import Likelihood


def as_bytes(rows: np.ndarray, likelihood: Likelihood) -> np.ndarray:
    """Spread a likelihood's range, or else the rows' own, over 0 to 255."""
    low, high = 0, likelihood.levels - 1 if likelihood.levels else 1
    if likelihood.units is None:
        low, high = np.nanmin(rows), np.nanmax(rows)
    shares = np.nan_to_num((rows - low) / (float(high - low) or 1), nan=0.5)
    return (255 * shares.clip(0, 1)).round().astype(np.uint8)


def tiled(rows: np.ndarray, across: int | None = None, *, fill: int) -> np.ndarray:
    """Lay images (N, C, H, W) out as one, (C, H', W'), with a line between them."""
    across = across or math.ceil(math.sqrt(len(rows)))
    padded = np.pad(rows, [(0, -len(rows) % across), (0, 0), (0, 1), (0, 1)], constant_values=fill)
    _, channels, height, width = padded.shape
    grid = padded.reshape(-1, across, channels, height, width).transpose(2, 0, 3, 1, 4)
    return grid.reshape(channels, -1, across * width)[:, :-1, :-1]
