"""A module whose buffers follow the model's device, but never its precision."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn


class KeepsPrecision(nn.Module):
    """`model.float()` and `model.half()` leave this module's float64 buffers whole."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move_only, recurse)
