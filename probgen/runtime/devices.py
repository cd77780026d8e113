"""Choosing where a model runs, and in what precision."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from probgen.chains.chain import Chain

# Starting CUDA takes seconds. Below this many multiply-adds, a CPU has finished by then.
GPU_WORK = 5e10


def multiply_adds(model: Chain) -> int:
    """Return roughly how many one pass of the networks takes, for each row."""
    # A convolution's weights serve at every pixel, of which the average layer has a quarter.
    pixels = math.prod(model.shape[1:]) // 4 + 1
    return sum(p.numel() * (pixels if p.ndim > 2 else 1) for p in model.parameters())


def choose_device(model: Chain, given: Any, passes: float = math.inf) -> torch.device:
    """Return the device asked for, or else the model's, or CUDA if that pays.

    Args:
        passes: About how many rows will go through the networks.
    """
    if given is None:
        pays = model.like.is_cpu and passes * multiply_adds(model) >= GPU_WORK
        given = "cuda" if pays and torch.cuda.is_available() else model.like.device
    try:
        # Units, schedules and densities are held in float64, which Apple's MPS does not have.
        return torch.empty(0, dtype=torch.float64, device=_own(torch.device(given))).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).splitlines()[0][:120]
        raise ValueError(f'Cannot use the device {given!r} ({reason}). Try "cpu".') from None


def _own(device: torch.device) -> torch.device:
    """Under `torchrun`, "cuda" is this process's GPU, unless the script has set another."""
    rank = int(os.environ.get("LOCAL_RANK", 0))
    if device == torch.device("cuda") and rank and torch.cuda.current_device() == 0:
        return torch.device("cuda", rank % torch.cuda.device_count())
    return device


@contextmanager
def moved(model: Chain, device: torch.device, *, stay: bool) -> Iterator[None]:
    """Put a model on a device for one block, or for good."""
    home = model.like.device
    try:
        model.to(device)
        yield
    finally:
        if not stay:
            model.to(home)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor, and do not wait for it if it is leaving the host."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


def has_bfloat16(device: torch.device) -> bool:
    """Whether a device multiplies bfloat16 matrices in hardware."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and (
        torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    )
