"""The processes of a `torchrun` job, or one process alone, for which all of this does nothing."""

import atexit
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

T = TypeVar("T")


class ProcessGroup(NamedTuple):
    """Collectives over the ranks. Every rank must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    group: Any = None  # The process group for tensors, if it is not the default one.

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def on(self, device: torch.device) -> ProcessGroup:
        """Return the group for tensors on a device: by NCCL, if each rank has its own GPU."""
        if self.size == 1 or distributed.get_backend() != "gloo":
            return self
        has_nccl = device.type == "cuda" and distributed.is_nccl_available()
        gpus = self.gather(str(torch.cuda.get_device_properties(device).uuid) if has_nccl else None)
        if None in gpus or len(set(gpus)) < self.size:
            return self
        torch.cuda.set_device(device)
        return self._replace(group=distributed.new_group(backend="nccl"))

    def share(self, n: int) -> slice:
        """Return this rank's contiguous shard of n items."""
        return slice(n * self.rank // self.size, n * (self.rank + 1) // self.size)

    def seed(self, seed: int | None, *more: int) -> int | None:
        """Return a seed for this rank, independent of the other ranks'."""
        if seed is None or self.size == 1:
            return seed
        return int(np.random.SeedSequence([seed, self.rank, *more]).generate_state(1)[0])

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        if self.size > 1:
            distributed.all_reduce(values, group=self.group)
        return values

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite tensors with rank zero's."""
        for tensor in tensors if self.size > 1 else ():
            if tensor.numel():
                distributed.broadcast(buffer := tensor.contiguous(), 0, self.group)
                tensor.copy_(buffer)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in all ranks (an all-gather)."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Return every rank's result. A ValueError or OSError is raised in all, so none hangs."""
        if self.size == 1:
            return [work()]
        try:
            outcome: Any = work()
        except (ValueError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for result in outcomes:
            if isinstance(result, Exception):
                raise result
        return outcomes

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Have rank zero do the work, and return its result in all ranks."""
        return self.each(lambda: work() if self.is_rank_zero else None)[0]  # type: ignore[return-value]


def join() -> ProcessGroup:
    """Return the caller's process group, or join the one that `torchrun` describes, if any."""
    if not distributed.is_available():
        return ProcessGroup()
    if not distributed.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "MASTER_ADDR" not in os.environ:
            return ProcessGroup()
        distributed.init_process_group("gloo")
        atexit.register(_leave)
    return ProcessGroup(distributed.get_rank(), distributed.get_world_size())


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
