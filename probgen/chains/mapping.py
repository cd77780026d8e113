"""Stand-ins for the few operations that `torch.vmap` refuses, warns of, or runs in a loop."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def mappable(needed: bool) -> AbstractContextManager[Any]:
    """Use the stand-ins in a block, if it needs them and runs under a `torch.func` transform."""
    return _StandIns() if needed and torch._C._are_functorch_transforms_active() else nullcontext()


class _StandIns(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _STAND_INS.get(func, func)(*args, **(kwargs or {}))


def _contiguous(x: Tensor, memory_format: Any = torch.contiguous_format) -> Tensor:
    """Leave out a change to channels last, which is only for speed."""
    return x.contiguous() if memory_format == torch.contiguous_format else x


def _searchsorted(knots: Tensor, x: Tensor, **options: Any) -> Tensor:
    """Search twice for a lone value: vmap would pass it on strided, which torch warns of."""
    if x.shape[-1:] != (1,):
        return torch.searchsorted(knots, x, **options)
    return torch.searchsorted(knots, torch.cat([x, x], -1), **options)[..., :1]


def _log_ndtr(x: Tensor) -> Tensor:
    # Each branch sees only its own side, so that the other gives no NaN gradient.
    far = x < -1
    low, high = (torch.where(side, x, -1) / math.sqrt(2) for side in (far, ~far))
    tail = (torch.special.erfcx(-low) / 2).log() - low.square()
    return torch.where(far, tail, (-high.erfc() / 2).log1p())


_STAND_INS: dict[Any, Callable[..., Tensor]] = {
    Tensor.contiguous: _contiguous,
    torch.searchsorted: _searchsorted,
    torch.special.log_ndtr: _log_ndtr,
}
