"""What a diffusion network's output means.

A noisy state is x_t = signal * x_0 + noise * eps, with signal = sqrt(abar_t) and
noise = sqrt(1 - abar_t). The network estimates another blend of the same two,

    target = p * x_0 + q * eps,

so with det = signal * q - noise * p, its output stands for estimates of both:

    x_0 = (q * x_t - noise * output) / det        eps = (signal * output - p * x_t) / det
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from probgen.maths.schedule import Schedule

PREDICTIONS = ("noise", "data", "velocity")
VARIANCES = ("beta", "posterior", "learned")


class Blend(NamedTuple):
    """The five numbers above, at some steps: tensors, or floats for one step."""

    signal: Any
    noise: Any
    p: Any
    q: Any
    det: Any

    def recombine(self, of_data: Any, of_noise: Any) -> tuple[Any, Any]:
        """Return the weights of x_t and of the output in of_data * x_0 + of_noise * eps."""
        of_state = (of_data * self.q - of_noise * self.p) / self.det
        return of_state, (of_noise * self.signal - of_data * self.noise) / self.det


class Reverse(NamedTuple):
    """What turns a network's output into a reverse step."""

    prediction: str
    variance: str
    decoder_variance: float | None = None  # In place of beta_1.
    errors: Tensor | None = None  # The output's mean squared error per cell, at each step.


class Stride(NamedTuple):
    """A reverse move, p(x_s | x_t) = N(keep * x_t + gain * output, variance I)."""

    keep: Tensor
    gain: Tensor
    variance: Tensor
    widen: Tensor  # How far a learned variance may raise log(variance).


def blend(schedule: Schedule, prediction: str, t: Tensor) -> Blend:
    """Return what the network estimates at steps t."""
    signal, variance = schedule.transition_weights(torch.zeros_like(t), t)
    noise, zero, one = variance.sqrt(), torch.zeros_like(signal), torch.ones_like(signal)
    p, q = {"noise": (zero, one), "data": (one, zero), "velocity": (-noise, signal)}[prediction]
    return Blend(signal, noise, p, q, signal * q - noise * p)


def stride(schedule: Schedule, reverse: Reverse, s: Tensor, t: Tensor) -> Stride:
    """Return the reverse move from t to s: the bridge, with x_0 replaced by its estimate.

    Its variance is the forward move's ("beta"), the bridge's ("posterior"), or anywhere between
    ("learned"). The bridge's is zero at s = 0. There "posterior" takes the forward move's, and
    "learned" starts from that of the bridge from step 2.

    If the network's errors are known, the best variance is too: the bridge's, plus what the
    error adds to the mean (Bao et al., 2022).
    """
    weight_t, weight_0, bridge = schedule.bridge_weights(s, t)
    _, forward = schedule.transition_weights(s, t)
    keep, gain = blend(schedule, reverse.prediction, t).recombine(weight_0, 0)
    variance, widen = torch.where(s == 0, forward, bridge), torch.zeros_like(forward)
    if reverse.errors is not None:
        variance = bridge + gain**2 * reverse.errors.to(gain.device)[t - 1]
    elif reverse.variance == "learned":
        variance = torch.where(s == 0, second_bridge_variance(schedule), bridge)
        widen = (forward / variance).log()
    else:
        variance = forward if reverse.variance == "beta" else variance
        if reverse.decoder_variance is not None:
            variance = torch.where(t == 1, reverse.decoder_variance, variance)
    return Stride(weight_t + keep, gain, variance, widen)


def reverse_step(
    step: Any, x_t: Tensor, output: Tensor, share: Tensor | None
) -> tuple[Tensor, Any]:
    """Return the mean and the scale of the next state. The chain and every sampler step by this.

    Args:
        step: Has `keep`, `gain`, `scale` and `widen`, as tensors or as floats.
        share: How far a learned variance goes towards its upper end.
    """
    scale = step.scale if share is None else step.scale * (share * step.widen / 2).exp()
    return step.keep * x_t + step.gain * output, scale


def second_bridge_variance(schedule: Schedule) -> float:
    """Return the first variance of a bridge that is not zero, or beta_1 if there is none."""
    if schedule.timesteps == 1:
        return float(schedule.betas[0])
    return float(schedule.bridge_weights(*torch.tensor([1, 2], device="cpu"))[2])
