"""What a diffusion network's output means.

A noisy state is x_t = signal * x_0 + noise * eps, with signal = sqrt(abar_t) and
noise = sqrt(1 - abar_t). The network estimates another blend of the same two,

    target = p * x_0 + q * eps,

so with det = signal * q - noise * p, its output stands for estimates of both:

    x_0 = (q * x_t - noise * output) / det        eps = (signal * output - p * x_t) / det
"""

from typing import NamedTuple

import torch
from torch import Tensor

from probgen.maths.schedule import Schedule

PREDICTIONS = ("noise", "data", "velocity")
VARIANCES = ("beta", "posterior")


class Blend(NamedTuple):
    """The five numbers above, at some steps."""

    signal: Tensor
    noise: Tensor
    p: Tensor
    q: Tensor
    det: Tensor


class Stride(NamedTuple):
    """A reverse move, p(x_s | x_t) = N(keep * x_t + gain * output, variance I)."""

    keep: Tensor
    gain: Tensor
    variance: Tensor


def blend(schedule: Schedule, prediction: str, t: Tensor) -> Blend:
    """Return what the network estimates at steps t."""
    signal, variance = schedule.transition_weights(torch.zeros_like(t), t)
    noise, zero, one = variance.sqrt(), torch.zeros_like(signal), torch.ones_like(signal)
    p, q = {"noise": (zero, one), "data": (one, zero), "velocity": (-noise, signal)}[prediction]
    return Blend(signal, noise, p, q, signal * q - noise * p)


def stride(schedule: Schedule, prediction: str, variance: str, s: Tensor, t: Tensor) -> Stride:
    """Return the reverse move from t to s: the bridge, with x_0 replaced by its estimate.

    Its variance is the forward move's ("beta") or the bridge's ("posterior"). The bridge's is
    zero at s = 0, so there both use the forward move's, which is beta_1 from t = 1.
    """
    weight_t, weight_0, bridge = schedule.bridge_weights(s, t)
    _, forward = schedule.transition_weights(s, t)
    mix = blend(schedule, prediction, t)
    return Stride(
        keep=weight_t + weight_0 * mix.q / mix.det,
        gain=-weight_0 * mix.noise / mix.det,
        variance=forward if variance == "beta" else torch.where(s == 0, forward, bridge),
    )
