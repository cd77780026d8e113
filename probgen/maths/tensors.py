"""Broadcasting and summing over the cells of a row."""

import torch
from torch import Tensor


def per_row(values: Tensor, like: Tensor, event_dim: int) -> Tensor:
    """Cast one number per row, shape (*batch,), to broadcast against rows (*batch, *event)."""
    return values.to(like).reshape(values.shape + (1,) * event_dim)


def sum_cells(values: Tensor, event_dim: int, free: Tensor | None = None) -> Tensor:
    """Sum (*batch, *event) to (*batch,), over the cells marked free if there is a mask."""
    if free is not None:
        values = torch.where(free, values, 0)
    return values.sum(tuple(range(-event_dim, 0)))
