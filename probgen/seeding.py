"""What `seed=` means, everywhere."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from probgen.checks import whole


def check_seed(seed: object) -> int:
    """Return seed as an int that torch's generators accept."""
    return whole("seed", seed, 0, 2**64 - 1)


@contextmanager
def seeded(seed: int | None, device: torch.device | None = None) -> Iterator[None]:
    """Run a block from a seed, then put torch's global generators back as they were.

    Borrowing the global generators, rather than passing one around, also covers dropout in
    a user's network and the draws of their `transform`. With no seed, nothing is changed.
    """
    if seed is None:
        yield
        return
    seed = check_seed(seed)
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
