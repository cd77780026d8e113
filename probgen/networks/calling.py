"""Calling a network, the user's or ours, on inputs with any batch shape."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Network = Callable[..., Any]


def call(
    network: Network,
    role: str,
    x: Tensor,
    event_dim: int,
    t: Tensor | None,
    context: Tensor | None,
    *,
    shape: tuple[int, ...],
    pair: bool = False,
) -> tuple[Tensor, ...]:
    """Return network(x[, t][, context]) as one tensor, or a pair, of shape (*batch, *shape).

    Networks always see one dim of rows. Pyro's particle dims are folded into it, because a
    convolution would refuse them and a normalisation would silently act on the wrong axes.
    """
    inputs = [(v, n) for v, n in ((x, event_dim), (t, 0), (context, 1)) if v is not None]
    batches = [v.shape[: v.ndim - n] for v, n in inputs]
    batch = batches[0]
    flat = len(batch) == 1 and batches.count(batch) == len(batches)
    if flat:
        args = [v for v, _ in inputs]
    else:
        batch = torch.broadcast_shapes(*batches)
        events = [(v, v.shape[v.ndim - n :]) for v, n in inputs]
        args = [v.expand(batch + event).reshape(-1, *event) for v, event in events]

    result = network(*args)

    outputs = result if isinstance(result, tuple | list) else (result,)
    expected = (math.prod(batch), *shape)
    shapes = [tuple(v.shape) if isinstance(v, Tensor) else type(v).__name__ for v in outputs]
    if shapes != [expected] * (1 + pair):
        names = "(prediction, variance)" if t is not None else "(mean, logvar)"
        wanted = f"a pair {names}, each" if pair else "one tensor"
        raise ValueError(
            f"The {role} must return {wanted} of shape {expected} for an input of shape "
            f"{tuple(args[0].shape)}, but it returned {', '.join(map(str, shapes))}. Change its "
            "last layer, or the sizes that the model was built with."
        )
    # Under mixed precision only the network runs in bfloat16, never the densities.
    outputs = tuple(v if v.dtype == x.dtype else v.to(x.dtype) for v in outputs)
    return outputs if flat else tuple(v.reshape(batch + shape) for v in outputs)
