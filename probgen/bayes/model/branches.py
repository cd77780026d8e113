"""Following an `if` on a latent under `vmap`, as long as all the draws take the same branch."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch.overrides import TorchFunctionMode

_READS = {Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.item}


class Fork(Exception):
    """The draws take different branches here. `branches` has each one's index, from 0."""

    def __init__(self, branches: Tensor) -> None:
        self.branches = branches


class Unanimous(TorchFunctionMode):
    """Reads a truth value or a whole number from a batch that agrees on it, or raises `Fork`."""

    def __init__(self) -> None:
        self.rng_state = _random_state()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS and functorch.is_batchedtensor(args[0]) and args[0].numel() == 1:
            # To keep random numbers only when they agree would favour the likelier branch.
            if not torch.equal(self.rng_state, _random_state()):
                raise RuntimeError("it branches after drawing random numbers")
            per_draw = functorch.get_unwrapped(args[0]).detach().flatten()
            per_draw = per_draw != 0 if func is Tensor.__bool__ else per_draw
            if not functorch.is_batchedtensor(per_draw) and (per_draw == per_draw.long()).all():
                values, branches = per_draw.unique(return_inverse=True)
                if len(values) > 1:
                    raise Fork(branches)
                return func(values[0])
        return func(*args, **(kwargs or {}))


def _random_state() -> Tensor:
    """Return what changes whenever a random number is drawn."""
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return torch.cat([torch.get_rng_state(), *gpus])
