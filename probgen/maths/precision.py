"""Keeping digits: in tables of float64, and against a device's shorter formats."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn


class KeepsPrecision(nn.Module):
    """`model.float()` and `model.half()` leave this module's float64 buffers whole.

    Attributes:
        resizable: The buffers whose size depends on the data. They load at any size.
    """

    resizable: tuple[str, ...] = ()

    def register_resizable(self, *names: str) -> None:
        """Add buffers that are empty until they are set."""
        self.resizable = names
        for name in names:
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    def derive(self) -> None:
        """Refresh whatever follows from the stored buffers."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move_only, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        for name in self.resizable:
            if prefix + name in state:
                setattr(self, name, getattr(self, name).new_empty(state[prefix + name].shape))
        super()._load_from_state_dict(*args, **kwargs)
        self.derive()


def mixed_precision(device: torch.device, *, cached: bool = False) -> torch.autocast:
    """Run networks in bfloat16. `cached` keeps cast weights until the outermost autocast ends."""
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=cached)


@contextmanager
def own_precision() -> Iterator[None]:
    """Suspend the caller's `torch.autocast`."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Keep CUDA from rounding float32 to ten bits, as its convolutions do by default."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as restore:
        # torch has older flags and newer ones, and refuses to read the older once the two differ.
        with suppress(RuntimeError):
            if cudnn.allow_tf32:
                cudnn.allow_tf32 = False
                restore.callback(setattr, cudnn, "allow_tf32", True)
        with suppress(RuntimeError):
            if (before := torch.get_float32_matmul_precision()) != "highest":
                torch.set_float32_matmul_precision("highest")
                restore.callback(torch.set_float32_matmul_precision, before)
        for kind in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul):
            if kind.fp32_precision == "tf32":
                kind.fp32_precision = "ieee"
                restore.callback(setattr, kind, "fp32_precision", "tf32")
        yield
