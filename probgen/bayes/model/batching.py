"""Running a function of one draw on many draws.

`torch.vmap` hides the dim of draws from the function, so indexing and sums keep their meaning. It
cannot follow a branch on a value, so a function with one runs once for each path that the draws
take. One that calls NumPy runs on one draw at a time.
"""

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from probgen.bayes.model.branches import Fork, Unanimous
from probgen.bayes.model.rewrites import rewritten
from probgen.bayes.model.sites import is_out_of_memory
from probgen.bayes.model.tape import Values
from probgen.runtime.chunks import pieces

Function = Callable[[Values], Values]

# From the quickest. "writable" also lets a model write draws into a tensor that it has made.
STRATEGIES = ("mapped", "writable", "forked", "looped")
MIN_DRAWS_TO_LOOP = 32  # Draws, to tell that they take too many paths for forking to pay.


class Batcher:
    """Runs functions of one draw by one of `STRATEGIES`. All tensors have the draws first.

    Attributes:
        reason: Why the strategy is not the quickest, if it is not.
        chunk: The most draws to run at once.
        runs: How often a function has been run, each time at Python's full cost.
    """

    def __init__(self) -> None:
        self.strategy, self.reason, self.chunk = STRATEGIES[0], "", 64
        self.runs = 0

    @property
    def looped(self) -> bool:
        return self.strategy == "looped"

    @property
    def branching(self) -> bool:
        """Whether different draws may take different paths through the function."""
        return self.strategy in ("forked", "looped")

    def choose(self, function: Function, values: Values) -> Values:
        """Fall back to slower strategies until one agrees with a plain loop, on a few draws."""
        expected = self._looped(function, values)
        while not self.looped:
            try:
                if agree(self.run_batch(function, values), expected):
                    break
                reason = "its batched density differs from that of plain runs"
            except Exception as error:  # The plain runs have shown that the model is not at fault.
                if is_out_of_memory(error):
                    raise
                cause = error.__cause__ or error
                reason = f"torch.vmap cannot run it ({str(cause).splitlines()[0][:160]})"
            self.strategy, self.reason = STRATEGIES[STRATEGIES.index(self.strategy) + 1], reason
        return expected

    def run_batch(self, function: Function, values: Values, *, random: bool = False) -> Values:
        """Return the function's results for all the draws, run in one piece."""
        n, forked, writable = _length(values), self.strategy == "forked", self.strategy != "mapped"
        if self.looped or (forked and n == 1):
            return self._looped(function, values)

        def per_draw(values: Values, zero: Tensor) -> Values:
            with (
                Unanimous() if forked else nullcontext(),
                rewritten(zero if random or writable else None, writable=writable),
            ):
                return function(values)

        zeros = torch.zeros(n, dtype=torch.bool)
        self.runs += 1
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                return torch.vmap(per_draw, randomness="different" if random else "error")(
                    values, zeros
                )
        except Fork as fork:
            return self._forked(function, values, fork.branches, random)
        except (RuntimeError, ValueError) as error:
            # A rejection sampler cannot be mapped, which says nothing about the density.
            if not random or is_out_of_memory(error):
                raise
        return self._looped(function, values)

    def crossed(
        self, function: Callable[[Values, Tensor], Values], values: Values, others: Tensor
    ) -> Values:
        """Return the results for each draw with each of the others, shape (draws, others, ...).

        Under `vmap`, whatever depends on only one of the two is worked out once.
        """
        if self.strategy == "mapped":
            return self.run_batch(lambda row: torch.vmap(partial(function, row))(others), values)
        pairs = {name: v.repeat_interleave(len(others), 0) for name, v in values.items()}
        pairs[""] = others.repeat(_length(values), 1)
        outputs = self.run_batch(lambda row: function(row, row[""]), pairs)
        return {name: v.unflatten(0, (-1, len(others))) for name, v in outputs.items()}

    def __call__(
        self,
        function: Function,
        values: Values,
        *,
        random: bool = False,
        dtypes: Mapping[str, torch.dtype] | None = None,
    ) -> Values:
        """Like `run_batch`, but in chunks and with no gradients, into results of `dtypes`."""
        n, outputs = _length(values), dict[str, Tensor]()
        for rows in pieces(n, self.chunk):
            with torch.no_grad():
                chunk = self.run_batch(
                    function, {k: v[rows] for k, v in values.items()}, random=random
                )
            for name, v in chunk.items():
                if name not in outputs:
                    outputs[name] = v.new_empty(n, *v.shape[1:], dtype=(dtypes or {}).get(name))
                outputs[name][rows] = v
        return outputs

    def _forked(self, function: Function, values: Values, branches: Tensor, random: bool) -> Values:
        order, runs = branches.argsort(stable=True), self.runs
        by_branch = [
            self.run_batch(
                function, {k: v[rows.to(v.device)] for k, v in values.items()}, random=random
            )
            for rows in order.split(branches.bincount().tolist())
        ]
        if self.runs - runs > len(order) / 2 and len(order) >= MIN_DRAWS_TO_LOOP:
            self.strategy, self.reason = "looped", "most draws take a path of their own through it"
        inverse_order = order.argsort()
        return {
            name: torch.cat([outputs[name] for outputs in by_branch])[inverse_order]
            for name in by_branch[0]
        }

    def _looped(self, function: Function, values: Values) -> Values:
        rows, outputs = {name: v.unbind() for name, v in values.items()}, []
        for i in range(_length(values)):
            with rewritten():
                outputs.append(function({name: v[i] for name, v in rows.items()}))
        self.runs += len(outputs)
        return {name: torch.stack([output[name] for output in outputs]) for name in outputs[0]}


def dummy_input(n: int) -> Values:
    """Return the input of n draws of a function that takes nothing."""
    return {"": torch.zeros(n)}


def agree(a: Values, b: Values) -> bool:
    """Whether results are equal, up to the rounding of a float32 network."""
    return all(torch.allclose(a[name], b[name], 1e-3, 1e-2, equal_nan=True) for name in b)


def _length(values: Values) -> int:
    return len(next(iter(values.values())))
