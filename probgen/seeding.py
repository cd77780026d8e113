"""What `seed=` means, everywhere."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from probgen.checks import check_int

# The generators are the process's, so seeded blocks of different threads take turns.
_turn = threading.RLock()


def check_seed(seed: object) -> int:
    """Return seed as an int that torch's generators accept."""
    return check_int("seed", seed, 0, 2**64 - 1)


@contextmanager
def seeded(
    seed: int | None, device: torch.device | None = None, *, exact: bool = True
) -> Iterator[None]:
    """Run a block from a seed, then put torch's global generators back as they were.

    Borrowing the global generators, rather than passing one around, also covers dropout in
    a user's network and the draws of their `transform`. With no seed, nothing is changed.

    Args:
        exact: Whether CUDA is to use kernels that add in a fixed order, so that results repeat
            to the last bit.
    """
    if seed is None:
        yield
        return
    seed = check_seed(seed)
    gpus = [device] if device is not None and device.type == "cuda" else []
    with (
        _turn,
        torch.random.fork_rng(gpus, device_type="cuda"),
        _deterministic() if gpus and exact else nullcontext(),
    ):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def _deterministic() -> Iterator[None]:
    """Torch warns of an operation that has no such kernel."""
    mode, cudnn = torch.get_deterministic_debug_mode(), torch.backends.cudnn
    options: Any = torch.utils.deterministic
    filling, timing = options.fill_uninitialized_memory, cudnn.benchmark
    torch.set_deterministic_debug_mode(max(mode, 1))
    options.fill_uninitialized_memory = cudnn.benchmark = False
    try:
        with warnings.catch_warnings():
            # Only the place of a median among equal values is left open, and none is used.
            warnings.filterwarnings("ignore", "median CUDA with indices")
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        options.fill_uninitialized_memory, cudnn.benchmark = filling, timing
