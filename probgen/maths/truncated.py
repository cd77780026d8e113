"""The standard normal on an interval, whose ends may be infinite. Everything is elementwise."""

import math

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtri

from probgen.maths.likelihoods import LOG_ROOT_2PI

FAR = 1e6  # Stands for infinity, which would make gradients NaN.
NARROW = 1e-4


def log_mass(lower: Tensor, upper: Tensor) -> Tensor:
    """Return log P(lower < Z < upper), with its digits however narrow or far out that is."""
    _, low, high = _mirrored(lower, upper)
    narrow = high - low < NARROW
    flat = (high - low).clamp(min=1e-300).log() - ((low + high) / 2).square() / 2 - LOG_ROOT_2PI
    top, bottom = log_ndtr(high), log_ndtr(torch.where(narrow, high - 1, low))
    return torch.where(narrow, flat, top + (-(bottom - top).expm1()).log())


def draw(lower: Tensor, upper: Tensor) -> Tensor:
    """Return a draw from within each interval."""
    sign, low, high = _mirrored(lower, upper)
    top, u = log_ndtr(high), torch.rand_like(low).clamp(min=1e-16)
    share = torch.lerp((log_ndtr(low) - top).exp(), torch.ones_like(u), u)
    # Beyond the reach of float64's chances, the tail is an exponential.
    z = torch.where(top > -600, ndtri(top.exp() * share), high - share.log() / high)
    return sign * z.nan_to_num(0, 8, -math.inf).clamp(low, high)


def _mirrored(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turn each interval towards the lower tail, where the log CDF is precise."""
    lower, upper = lower.clamp(-FAR, FAR), upper.clamp(-FAR, FAR)
    flip = lower + upper > 0
    return 1 - 2 * flip, torch.where(flip, -upper, lower), torch.where(flip, -lower, upper)
