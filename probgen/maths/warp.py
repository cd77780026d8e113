"""Increasing, piecewise linear maps, one for each column."""

import torch
from torch import Tensor


def interpolate(x: Tensor, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the map's value and slope at x, shape (..., D). Swap the knots to invert it.

    Args:
        sources, targets: The knots, shape (D, M), increasing. The end pieces go on for ever.
    """
    columns = x.reshape(-1, len(sources)).T.contiguous()
    piece = torch.searchsorted(sources[:, 1:-1].contiguous(), columns.detach())
    slope = (targets.diff() / sources.diff()).gather(1, piece)
    y = torch.addcmul(targets.gather(1, piece), slope, columns - sources.gather(1, piece))
    return y.T.reshape(x.shape), slope.T.reshape(x.shape)
