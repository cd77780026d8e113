"""Choosing where a model runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from probgen.chains.chain import Chain


def choose_device(model: Chain, given: Any) -> torch.device:
    """Return the device asked for, or else CUDA if there is one and the model is on the CPU."""
    if given is None:
        idle_gpu = model.like.is_cpu and torch.cuda.is_available()
        given = "cuda" if idle_gpu else model.like.device
    try:
        return torch.empty(0, device=given).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:80]
        raise ValueError(f'Cannot use the device {given!r} ({reason}). Try "cpu".') from None


@contextmanager
def moved(model: Chain, device: torch.device, *, stay: bool) -> Iterator[None]:
    """Put a model on a device for one block, or for good."""
    home = model.like.device
    model.to(device)
    try:
        yield
    finally:
        if not stay:
            model.to(home)


def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 matrices in hardware."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
