"""Running a user's model on one device.

torch lets a CPU scalar meet a GPU tensor, so `Normal(0., 1.)` beside a prior on CUDA works for one
draw. A batch of draws is no scalar. So once a model has shown a device other than the CPU, each of
its CPU tensors goes there when it is used.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_ON_HOST = (Tensor.numpy, Tensor.__array__)
_device: ContextVar[torch.device | None] = ContextVar("device", default=None)
_active: ContextVar[MoveToDevice | None] = ContextVar("move_to_device", default=None)


class MoveToDevice(TorchFunctionMode):
    """Moves CPU tensors to `device`, which if None becomes the first other one that is seen."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        # One copy of each tensor, so that what is written into it stays there.
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def active(self) -> Iterator[MoveToDevice]:
        with _set(_active, self), self:
            yield self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.device = self.device or device_of((args, kwargs))
        if self.device is None or _active.get() is not self:
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, self._copy, (args, kwargs))
        if func in _ON_HOST:
            args = (args[0].cpu(), *args[1:])
        return func(*args, **kwargs)

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and id(tensor) not in self.copies:
            self.copies[id(tensor)] = tensor, tensor.to(self.device)
        return self.copies[id(tensor)][1] if tensor.is_cpu else tensor


def device_of(values: Any) -> torch.device | None:
    """Return the first device other than the CPU that holds any of some nested values."""
    tensors = (v for v in tree_leaves(values) if isinstance(v, Tensor))
    return next((v.device for v in tensors if not v.is_cpu), None)


@contextmanager
def moving_to_device() -> Iterator[None]:
    """Run a block of the model on the device that `model_device` has set, if any."""
    if (device := _device.get()) is None:
        yield
        return
    with MoveToDevice(device).active():
        yield


def model_device(device: torch.device | None) -> Any:
    """Set the model's device for a block. None is the CPU."""
    return _set(_device, device)


def to_model_device(value: Any) -> Any:
    """Return a tensor on the model's device, for use outside `moving_to_device`."""
    device = _device.get()
    return value.to(device) if device is not None and isinstance(value, Tensor) else value


def suspended() -> Any:
    """Leave tensors where they are for a block."""
    return _set(_active, None)


@contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
