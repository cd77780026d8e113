"""One line of the table: our time, a peer's and the bare network's, and our peak memory."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch


class Cost(NamedTuple):
    """What work returns if it has timed itself."""

    seconds: float
    megabytes: float | None = None


class Contest(NamedTuple):
    name: str
    ours: Callable
    peer: Callable | None = None
    floor: Callable | None = None
    repeats: int = 3  # With more than one, a first run warms up.


def timed(work):
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result if isinstance(result, Cost) else Cost(time.perf_counter() - start)


def with_memory(work):
    """Time work, and find what it adds to the GPU's memory, or else to the process's (on Linux)."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return Cost(timed(work).seconds, (torch.cuda.max_memory_allocated() - before) / 1e6)
    if not (status := Path("/proc/self/status")).exists():
        return timed(work)

    def megabytes(field):
        return int(status.read_text().split(field)[1].split()[0]) / 1e3

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, cost = megabytes("VmRSS:"), timed(work)
    return Cost(cost.seconds, cost.megabytes or megabytes("VmHWM:") - before)


def run(contest):
    """Print a line of a Markdown table. The contestants take turns, and each time is a median."""
    runs = [
        (
            contest.peer and timed(contest.peer),
            with_memory(contest.ours),
            contest.floor and timed(contest.floor),
        )
        for _ in range(contest.repeats + (contest.repeats > 1))
    ]
    peer, ours, floor = (
        costs[0] and statistics.median(cost.seconds for cost in costs[-contest.repeats :])
        for costs in zip(*runs, strict=True)
    )
    cells = [
        contest.name,
        f"{ours:.3g}",
        f"{peer:.3g}" if peer else "",
        f"{peer / ours:.3g}" if peer else "",
        f"{ours / floor:.2f}" if floor else "",
        f"{max(0, *(cost.megabytes or 0 for _, cost, _ in runs)):.0f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def race(name, peer, ours, steps):
    """Return the contest to reach the loss on which the peer ends.

    Both take a number of steps, train from the same weights, and return a function for the loss.
    """
    target = []

    def theirs():
        cost = timed(lambda: target.append(peer(steps)))
        target[0] = target[0]()
        return cost

    def soonest():
        for share in (0.1, 0.14, 0.2, 0.28, 0.4, 0.56, 0.8, 1.1):
            found = []
            cost = timed(lambda share=share, found=found: found.append(ours(int(share * steps))))
            if found[0]() <= target[0]:
                return cost
        return Cost(float("inf"))

    return Contest(name, soonest, theirs, repeats=1)
