"""Running a function from a tape once it has been called often enough to repay the recording."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from probgen.bayes.model.batching import agree
from probgen.bayes.model.tape import Tape, Values

MAX_TAPES = 6


class Replayer:
    """Calls `function(inputs, with_gradient)`, or a tape of it for inputs of a familiar shape.

    A tape is used only if it reproduces an earlier plain call, on that call's inputs.

    Attributes:
        tape: That of the latest call, if it ran from one.
    """

    def __init__(self, function: Callable[[Values, bool], Values]) -> None:
        self.function = function
        self.tape: Tape | None = None
        self._tapes: dict[Any, Tape | None] = {}
        self._calls: Counter[Any] = Counter()

    def __call__(self, inputs: Values, names: tuple[str, ...], *, record: bool = True) -> Values:
        shapes = tuple((name, v.shape) for name, v in inputs.items())
        gradient = "gradient" in names
        key = shapes, gradient
        self.tape = self._tapes.get((shapes, True)) or self._tapes.get(key)
        if self.tape is not None:
            return self.tape(inputs, names)
        with torch.set_grad_enabled(gradient):
            outputs = self.function(inputs, gradient)
            self._calls[key] += 1
            if record and key not in self._tapes and (gradient or self._calls[key] > 2):
                self._record(key, inputs, outputs)
        return {name: outputs[name] for name in names}

    def _record(self, key: Any, inputs: Values, expected: Values) -> None:
        if len(self._tapes) >= MAX_TAPES:
            del self._tapes[next(iter(self._tapes))]
        # With the rows in another order, a value that the tape took for a constant would show.
        flipped = {name: v.flip(0) if name in ("u", "shared") else v for name, v in inputs.items()}
        tape = Tape(lambda values: self.function(values, key[1]), flipped)
        try:
            verified = tape.replayable and agree(tape(inputs, tuple(expected)), expected)
        except RuntimeError, TypeError, KeyError:  # An operation that a tape cannot express.
            verified = False
        self._tapes[key] = tape if verified else None
