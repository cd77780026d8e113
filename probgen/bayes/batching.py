"""Running a function of one draw on many draws.

`torch.vmap` hides the dim of draws from the function, so indexing and sums keep their meaning. It
cannot follow a branch on a value, or NumPy. Such a function runs on one draw at a time.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from probgen.algorithms.chunks import pieces
from probgen.bayes.program import Program, Values

# Takes one draw's values, and what the learned priors make of them if that is known.
Function = Callable[[Values, Values | None], Values]

# From the quickest. "filled" also lets a model write draws into a tensor that it has made.
WAYS = ("mapped", "filled", "looped")
_BLANK = (torch.empty, Tensor.new, Tensor.new_empty)
_FILLED = (*_BLANK, torch.zeros, torch.ones, torch.full, Tensor.new_zeros, Tensor.new_ones)
_FILLED += (torch.zeros_like, torch.empty_like, torch.ones_like, Tensor.clone)  # type: ignore[assignment]


class Batcher:
    """Runs functions of a program in the quickest way that has not yet failed."""

    def __init__(self, program: Program, chunk: int = 64) -> None:
        self.program, self.chunk, self.way = program, chunk, WAYS[0]

    def slow_down(self) -> None:
        self.way = WAYS[WAYS.index(self.way) + 1]

    def __call__(self, function: Function, values: Values, n: int, *, random: bool) -> Values:
        """Return the function's results for n draws, stacked. All tensors have draws first."""
        parts = []
        for rows in pieces(n, self.chunk):
            some = {name: v[rows] for name, v in values.items()}
            parts.append(self.once(function, some, rows.stop - rows.start, random=random))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def once(self, function: Function, values: Values, n: int, *, random: bool) -> Values:
        """Like a call, but in one piece."""
        # Learned priors are most of the cost, and take a batch as they are.
        values, generated = dict(values), {}
        for name, (generate, context) in self.program.generators.items():
            if name not in values:
                noise = self.program.sites[name].value
                values[name] = noise.new_empty(n, *noise.shape).normal_()
            generated[name] = generate(values[name], context)
        while self.way != "looped":
            try:
                return self._mapped(function, values, generated, n, random)
            except Exception:  # If the fault is the model's own, the loop will raise it again.
                if random:  # A rejection sampler says nothing about the density.
                    break
                self.slow_down()
        return _looped(function, values, generated, n)

    def _mapped(
        self, function: Function, values: Values, generated: Values, n: int, random: bool
    ) -> Values:
        factories = _FILLED if self.way == "filled" else _BLANK if random else ()

        def one(values: Values, generated: Values, zero: Tensor) -> Values:
            with _PerDraw(factories, zero) if factories else nullcontext():
                return function(values, generated)

        with _quietly():
            mapped = torch.vmap(one, randomness="different" if random else "error")
            return mapped(values, generated, torch.zeros(n, dtype=torch.bool, device="cpu"))


def _looped(function: Function, values: Values, generated: Values, n: int) -> Values:
    parts = [{name: v.unbind() for name, v in part.items()} for part in (values, generated)]
    found = [function(*({k: v[i] for k, v in part.items()} for part in parts)) for i in range(n)]
    return {name: torch.stack([one[name] for one in found]) for name in found[0]}


class _PerDraw(TorchFunctionMode):
    """Gives each draw its own copy of new tensors, which torch's samplers then fill in place."""

    def __init__(self, factories: tuple[Any, ...], zero: Tensor) -> None:
        self.factories, self.zero = factories, zero

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result + self.zero.to(result) if func in self.factories else result


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield
