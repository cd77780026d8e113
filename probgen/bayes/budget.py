"""When to stop: at a deadline, on Ctrl-C, or once enough work has been spent."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

# Work is in nominal seconds, as `Target` counts them. With no deadline, no round starts past this.
MAX_WORK = 600.0


class Budget:
    """The time left, and the progress bar.

    Attributes:
        reserve: Seconds to keep back for what follows the current task.
    """

    def __init__(self, seconds: float = math.inf, *, progress: bool = False) -> None:
        self.seconds, self.deadline = seconds, time.monotonic() + seconds
        self.reserve, self.interrupted = 0.0, False
        self._bar = tqdm(desc="posterior", disable=not progress, mininterval=0.5, leave=False)

    @property
    def timed(self) -> bool:
        return self.seconds < math.inf

    @property
    def left(self) -> float:
        return 0.0 if self.interrupted else self.deadline - self.reserve - time.monotonic()

    @property
    def expired(self) -> bool:
        return self.left <= 0

    def allows(self, work: float) -> bool:
        """Whether to go on improving, after this much work. A deadline lifts the usual limit."""
        return not self.expired and (self.timed or work < MAX_WORK)

    def begin(self, task: str, steps: float) -> None:
        self._bar.set_description_str(f"posterior, {task}", refresh=False)
        self._bar.reset(steps)

    def advance(self, steps: float = 1) -> None:
        self._bar.update(steps)

    def advance_to(self, step: float) -> None:
        self.advance(step - self._bar.n)

    @contextmanager
    def reserving(self, seconds: float) -> Iterator[None]:
        """Add to the reserve for the duration of a block."""
        self.reserve += seconds
        try:
            yield
        finally:
            self.reserve -= seconds

    def time_fraction(self, fraction: float) -> float:
        """Return this fraction of the seconds left, or 0 if there is no deadline."""
        return fraction * max(0, self.left) if self.timed else 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Take a first Ctrl-C as the deadline. A second one interrupts as usual."""

        def interrupt(*_: Any) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        catch = default_handler and threading.current_thread() is threading.main_thread()
        if catch:
            signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            if catch:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            self._bar.close()
