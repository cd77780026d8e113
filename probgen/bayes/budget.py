"""When to stop: at a deadline, on Ctrl-C, or once enough work has been spent."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

# Nominal seconds, counted by `Target`. Without a deadline, no new round starts beyond them.
MAX_WORK = 600.0


class Budget:
    """The time left, and the progress line.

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

    def reach(self, step: float) -> None:
        self.advance(step - self._bar.n)

    @contextmanager
    def keeping(self, seconds: float) -> Iterator[None]:
        """Keep some more time back during a block."""
        self.reserve += seconds
        try:
            yield
        finally:
            self.reserve -= seconds

    def share(self, share: float) -> float:
        """Return that much of the time left, or 0 if there is no deadline."""
        return share * max(0, self.left) if self.timed else 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Take a first Ctrl-C as the deadline. A second one interrupts as usual."""

        def interrupt(*_: Any) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        catch = usual and threading.current_thread() is threading.main_thread()
        if catch:
            signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            if catch:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            self._bar.close()
