"""Splitting a command's rows between the ranks of a `torchrun` job, and joining their results."""

from collections.abc import Callable, Sequence
from typing import Any

import click
lazy import pandas as pd
lazy import torch

lazy from probgen.runtime.distributed import join


def map_shards[T](n: int, seed: int | None, work: Callable[[slice, int | None], T]) -> list[T]:
    """Under torchrun, have each rank work on its shard of n rows, from its own seed.

    Returns the results in order, on rank zero. The other ranks, which have no more to do, exit.
    """
    processes = join()
    shard = processes.share(n)
    by_rank = processes.each(
        lambda: [work(shard, processes.seed(seed))] if shard.stop > shard.start else []
    )
    if not processes.is_rank_zero:
        raise click.exceptions.Exit
    return [result for results in by_rank for result in results]


def take(rows: Any, shard: slice) -> Any:
    """Return a shard of an array or a DataFrame. None stays None."""
    return None if rows is None else getattr(rows, "iloc", rows)[shard]


def on_cpu(result: Any) -> Any:
    return result.cpu() if hasattr(result, "cpu") else result


def concat(results: Sequence[Any]) -> Any:
    """Concatenate tensors, or DataFrames, along their rows."""
    tensors = isinstance(results[0], torch.Tensor)
    return torch.cat(list(results)) if tensors else pd.concat(results, ignore_index=True)
