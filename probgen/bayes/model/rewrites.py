"""The arithmetic in which a user's model runs.

It is float64 throughout, whatever the model's own constants and data are, so that rounding limits
neither the draws nor the evidence. A few torch functions give way to equivalents that batch, that
are quicker, or that fail for one draw alone and not for the whole batch.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import torch
from pyro.ops.special import _SafeLog
from torch import Tensor
from torch.overrides import TorchFunctionMode

from probgen.bayes.model import placement

MAX_POISSON_RATE = 1e15  # torch's sampler overflows above 2^63. Here it is normal anyway.

_BLANK = {torch.empty, Tensor.new, Tensor.new_empty}
_FRESH = _BLANK | {torch.zeros, torch.ones, torch.full, Tensor.new_zeros, Tensor.new_ones}
_FRESH |= {torch.zeros_like, torch.empty_like, torch.ones_like, Tensor.clone, torch.eye}
_active: ContextVar[_Rewrites | None] = ContextVar("rewrites", default=None)


@contextmanager
def rewritten(zero: Tensor | None = None, *, writable: bool = False) -> Iterator[None]:
    """Run a block in this arithmetic.

    Args:
        zero: Under `vmap`, a zero for each draw. It gives each draw its own copy of a blank
            tensor, which torch's samplers fill in place.
        writable: Do so for every new tensor, so that the model can write into it.
    """
    mode = _Rewrites(zero, set() if zero is None else _FRESH if writable else _BLANK)
    with (
        placement.moving_to_device(),
        _switched(mode, torch.float64),
        patch.object(_SafeLog, "apply", _safe_log),
        mode,
    ):
        yield


@contextmanager
def native() -> Iterator[None]:
    """Suspend `rewritten`, as for a learned prior, whose networks keep their own precision."""
    mode = _active.get()
    with placement.suspended(), _switched(None, mode.dtype if mode else torch.get_default_dtype()):
        yield


@contextmanager
def _switched(mode: _Rewrites | None, dtype: torch.dtype) -> Iterator[None]:
    before, token = torch.get_default_dtype(), _active.set(mode)
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
        _active.reset(token)


class _Rewrites(TorchFunctionMode):
    def __init__(self, zero: Tensor | None, copied: set[Any]) -> None:
        outer = _active.get()
        self.dtype: torch.dtype = outer.dtype if outer else torch.get_default_dtype()
        self.zero, self.copied = zero, copied
        # One float64 copy of each tensor, so that what is written into it stays there.
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _active.get() is not self:
            return func(*args, **kwargs)
        args, kwargs = self._to_float64(args), {k: self._to_float64(v) for k, v in kwargs.items()}
        result = _REPLACED.get(func, func)(*args, **kwargs)
        if func in self.copied and self.zero is not None:
            return result + self.zero.to(result)
        return result

    def _to_float64(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype is not torch.float32:
                return value
            if id(value) not in self.copies:
                self.copies[id(value)] = value, value.double()
            return self.copies[id(value)][1]
        if type(value) in (list, tuple):
            return type(value)([self._to_float64(v) for v in value])
        return torch.float64 if value is torch.float32 else value


def _getitem(x: Tensor, index: Any) -> Tensor:
    """Index by tensors through `gather`: five times as quick, and it takes a batched scalar."""
    items = index if isinstance(index, tuple) else (index,)
    tensors = [v for v in items if isinstance(v, Tensor)]
    if not tensors or any(v.dtype is not torch.long for v in tensors):
        return x[index]
    scalars = all(v.ndim == 0 for v in tensors)
    if scalars and not any(map(torch._C._functorch.is_batchedtensor, tensors)):
        return x[index]  # A view, into which the model may write.
    flat_indices = torch.arange(x.numel(), device=x.device).view(x.shape)
    if scalars:
        shape = flat_indices[tuple(0 if isinstance(v, Tensor) else v for v in items)].shape
        flat_indices = flat_indices[
            tuple(v[None] if isinstance(v, Tensor) else v for v in items)
        ].view(shape)
    else:
        flat_indices = flat_indices[index]
    return x.flatten().gather(0, flat_indices.flatten()).view(flat_indices.shape)


def _setitem(x: Tensor, index: Any, value: Any) -> None:
    """`x[mask] = number`, as in `Multinomial.log_prob`, has a form that batches."""
    is_mask = isinstance(index, Tensor) and index.dtype is torch.bool and index.shape == x.shape
    if is_mask and isinstance(value, int | float):
        x.masked_fill_(index, value)
    else:
        x[index] = value


def _or_nan(function: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
    """Turn a factorisation that reports failure into one whose result is then NaN."""

    def call(*args: Any, **kwargs: Any) -> Tensor:
        result, failed = function(*args, **kwargs)
        failed = failed.reshape(failed.shape + (1,) * (result.ndim - failed.ndim))
        return torch.where(failed == 0, result, math.nan)

    return call


def _eigh(matrix: Tensor, *args: Any, **kwargs: Any) -> Any:
    values, vectors = decomposition = torch.linalg.eigh(matrix.nan_to_num(0, 0, 0), *args, **kwargs)
    finite = matrix.isfinite().all(-1).all(-1, keepdim=True)
    return type(decomposition)((torch.where(finite, values, math.nan), vectors))


def _poisson(rate: Tensor) -> Tensor:
    in_range = (rate >= 0) & (rate < MAX_POISSON_RATE)
    normal_approximation = rate * (1 + torch.randn_like(rate) * rate.rsqrt())
    return torch.where(
        in_range, torch.poisson(torch.where(in_range, rate, 0)), normal_approximation
    )


def _binomial(count: Tensor, p: Tensor) -> Tensor:
    """`vmap` shapes the result after the count alone."""
    return torch.binomial(count + torch.zeros_like(p), p)


def _normal(*args: Any, **kwargs: Any) -> Tensor:
    """An undefined scale gives an undefined draw, where torch raises."""
    if len(args) != 2 or kwargs or not all(isinstance(v, Tensor) for v in args):
        return torch.normal(*args, **kwargs)
    mean, scale = torch.broadcast_tensors(*args)
    return mean + torch.where(scale >= 0, scale, math.nan) * torch.randn_like(mean)


def _safe_log(x: Tensor) -> Tensor:
    """Pyro's own, in `DiscreteHMM`, is an autograd function that `vmap` cannot map."""
    return torch.where(x == 0, -math.inf, torch.where(x == 0, 1, x).log())


def _bernoulli(p: Tensor) -> Tensor:
    return torch.where(p.isnan(), p, torch.rand_like(p) < p)


_REPLACED: dict[Any, Callable[..., Any]] = {
    Tensor.float: Tensor.double,
    Tensor.__getitem__: _getitem,
    Tensor.__setitem__: _setitem,
    **dict.fromkeys([torch.linalg.cholesky, torch.cholesky], _or_nan(torch.linalg.cholesky_ex)),
    **dict.fromkeys(
        [torch.linalg.inv, torch.inverse, Tensor.inverse], _or_nan(torch.linalg.inv_ex)
    ),
    torch.linalg.eigh: _eigh,
    torch.linalg.solve: _or_nan(torch.linalg.solve_ex),
    torch.poisson: _poisson,
    torch.binomial: _binomial,
    torch.normal: _normal,
    torch.bernoulli: _bernoulli,
}
