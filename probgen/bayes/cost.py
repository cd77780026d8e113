"""What a computation costs, counted rather than timed, so that a seeded run repeats exactly.

The unit of work is one number that an operation puts out. With its share of the backward pass, that
takes two CPU cores some nanoseconds.
"""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

WORK_PER_CALL = 4000  # What Python and Pyro cost for each operation.


class Counter(TorchFunctionMode):
    """Counts the operations in a block, and their numbers that follow from the latents."""

    def __init__(self, *, by_gradient: bool) -> None:
        self.by_gradient, self.python, self.numbers = by_gradient, 0, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.python += WORK_PER_CALL
            new = result._base is None and not any(result is given for given in args)
            if new and (result.requires_grad or not self.by_gradient):
                self.numbers += result.numel()
        return result
