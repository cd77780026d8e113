"""A module for tables of numbers that are worked out, rather than trained."""

from collections.abc import Callable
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
