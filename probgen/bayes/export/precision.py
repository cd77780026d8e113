"""Storing float64 results in the model's own precision, wherever that loses nothing."""

from collections.abc import Mapping

import torch
from torch import Tensor

from probgen.bayes.model.batching import Batcher, Function
from probgen.bayes.model.tape import Values

MAX_ROWS = 256  # Of the draws from which the precision is chosen.
MAX_ROUNDING = 1e-3  # Relative to the mean absolute difference between a cell's draws.


def map_downcast(
    batcher: Batcher,
    function: Function,
    rows: Values,
    dtypes: Mapping[str, torch.dtype],
    *,
    random: bool = False,
) -> Values:
    """Map a function over rows. A result gets the dtype that goes with its name, if it fits."""
    n = len(next(iter(rows.values())))

    def evaluate(stride: int, dtypes: Mapping[str, torch.dtype] | None = None) -> Values:
        thinned = {name: v[::stride] for name, v in rows.items()}
        return batcher(function, thinned, random=random, dtypes=dtypes)

    stride = 1 if n <= 8 * batcher.chunk else n // min(MAX_ROWS, max(32, batcher.chunk)) + 1
    pilot = evaluate(stride)
    chosen = {name: _precision(v, dtypes.get(name, v.dtype)) for name, v in pilot.items()}
    return (
        evaluate(1, chosen)
        if stride > 1
        else {name: v.to(chosen[name]) for name, v in pilot.items()}
    )


def _precision(draws: Tensor, preferred: torch.dtype) -> torch.dtype:
    if not draws.is_floating_point() or not preferred.is_floating_point or not draws.numel():
        return draws.dtype
    if preferred == draws.dtype:
        return preferred
    narrow, scale = draws.to(preferred), (draws - draws.roll(1, 0)).abs().nan_to_num(0).mean(0)
    lost = ((narrow - draws).abs() > MAX_ROUNDING * scale) & (scale > 0)
    # A value that rounds to an end of its support may have no density there.
    lost |= ((narrow == 0) & (draws != 0)) | (narrow.isinf() & draws.isfinite())
    return draws.dtype if lost.any() else preferred
