"""Comparing probgen's numbers with an oracle's, to a tolerance that has a reason."""

import math
from contextlib import contextmanager

import numpy as np
import torch
from scipy.linalg import hadamard
from torch.overrides import TorchFunctionMode

DRAWS = 100_000
PARTICLES = 64
_SIGNS = torch.tensor(hadamard(PARTICLES), dtype=torch.float64)


def floats(values):
    values = values.detach().double().numpy() if isinstance(values, torch.Tensor) else values
    return np.asarray(values, dtype=float)


def tensor(values):
    return torch.tensor(floats(values))


def agree(actual, expected, size=0.0, dtype=torch.float64):
    """Whether the gap is within 100 roundings of |expected| + size.

    `size` is the magnitude of the terms that cancel on the way, times the condition number.
    """
    actual, expected, unit = floats(actual), floats(expected), torch.finfo(dtype)
    allowed = 100 * unit.eps * (np.abs(expected) + floats(size)) + 100 * unit.tiny
    return bool(np.all((np.abs(actual - expected) <= allowed) & np.isfinite(allowed)))


def close(actual, expected, size=0.0, dtype=torch.float64):
    assert agree(actual, expected, size, dtype), f"{floats(actual)} is not {floats(expected)}"


def apart(actual, expected, least=0.01):
    """A counter-example must miss by a finite amount that no rounding explains."""
    assert least < np.abs(floats(actual) - floats(expected)).max() < math.inf


def mean_is(draws, expected):
    """The mean over the first dim is within six standard errors."""
    draws, expected = floats(draws), floats(expected)
    centred = draws - draws[0]
    error = centred.std(0) / math.sqrt(len(draws))
    gap = np.abs(centred.mean(0) + draws[0] - expected)
    rounding = 1e-13 * np.abs(draws).max(0) + 1e-100  # Ours, and the oracle's.
    assert np.all(gap <= 6 * error + rounding), f"off by {gap} ± {error}"


def moments_are(draws, mean, variance):
    mean_is(draws, mean)
    mean_is((floats(draws) - floats(mean)) ** 2, variance)


class _Noise(TorchFunctionMode):
    """Replaces each standard normal draw that torch makes with supply(shape)."""

    def __init__(self, supply):
        super().__init__()
        self.supply = supply

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.randn_like, torch.Tensor.normal_):
            return result.copy_(self.supply(result.shape))
        return args[0] + args[1] * self.supply(result.shape) if function is torch.normal else result


@contextmanager
def balanced_noise(restart=PARTICLES - 1):
    """Make Monte Carlo over PARTICLES draws exact for anything quadratic in the noise.

    Each normal variable gets a column of its own from a Hadamard matrix, so over the first dim
    their means are exactly 0 and their covariance exactly I. Real noise would need 4e7 draws to
    show a scale that is 0.1% off. After `restart` variables, the columns repeat.
    """
    used = 0

    def supply(shape):
        nonlocal used
        start, used = used, used + math.prod(shape[1:])
        columns = 1 + torch.arange(start, used) % restart  # The first is all ones.
        return _SIGNS[:, columns].repeat(shape[0] // PARTICLES, 1).view(shape)

    with _Noise(supply):
        yield


def constant_noise(*values):
    """Make the normal draws these, in turn. Averaging -1 and 1 is exact for 1-d quadratics."""
    return _Noise(lambda shape: tensor(np.resize(values, shape)))
