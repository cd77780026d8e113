"""Every per-step number that a diffusion chain needs, worked out once in float64."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from probgen.maths import gaussian
from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.maths.precision import KeepsPrecision
from probgen.maths.prediction import Blend, Reverse, blend, stride
from probgen.maths.schedule import Schedule
from probgen.maths.solvers import Move

# The share of draws spread evenly over the steps, so that none is starved.
EVEN_SHARE = 0.25


class AtStep(NamedTuple):
    """The table's entries at some steps t."""

    # x_t and the network's target: the fields of `prediction.Blend`.
    signal: Tensor
    noise: Tensor
    p: Tensor
    q: Tensor
    det: Tensor
    # q(x_t | x_{t-1}) = N(root_alpha * x_{t-1}, root_beta^2)
    root_alpha: Tensor
    root_beta: Tensor
    # q(x_{t-1} | x_t, x_0) = N(weight_t * x_t + weight_0 * x_0, bridge_scale^2)
    weight_t: Tensor
    weight_0: Tensor
    bridge_scale: Tensor
    # p(x_{t-1} | x_t) = N(keep * x_t + gain * output, scale^2)
    keep: Tensor
    gain: Tensor
    scale: Tensor
    widen: Tensor
    # The step costs output_weight * (output - target)^2 + constant in each cell.
    output_weight: Tensor
    constant: Tensor
    # The same weight on the error in the noise: w_t.
    noise_weight: Tensor

    @property
    def blend(self) -> Blend:
        return Blend(*self[:5])


class StepTable(KeepsPrecision):
    """Looks up `AtStep` for t = 1..T, and draws steps in proportion to their share of the bound."""

    entries: Tensor
    chances: Tensor
    edges: Tensor
    errors: Tensor

    def __init__(self, schedule: Schedule, reverse: Reverse, *, rounded: bool) -> None:
        """`rounded` says that the decoder is discretized, so step 1's cost has no constant."""
        super().__init__()
        self.schedule, self.reverse, self.rounded = schedule, reverse, rounded
        self.register_resizable("errors")
        self.derive()

    def refit(self, errors: Tensor) -> None:
        """Take the variances that are best for a network with these errors."""
        self.errors = errors.to(self.errors)
        self.derive()

    def derive(self) -> None:
        self.reverse = self.reverse._replace(errors=self.errors.cpu() if len(self.errors) else None)
        self.moves: dict[Any, list[Move]] = {}  # The samplers', kept once they are worked out.
        schedule, prediction = self.schedule, self.reverse.prediction
        t = torch.arange(1, schedule.timesteps + 1, device="cpu")
        mix = blend(schedule, prediction, t)
        root_alpha, beta = schedule.transition_weights(t - 1, t)
        weight_t, weight_0, bridge = schedule.bridge_weights(t - 1, t)
        keep, gain, variance, widen = stride(schedule, self.reverse, t - 1, t)
        # Two Gaussians' KL is their means' squared gap over twice the variance, plus a term in
        # the variances. The gap is gain * (output - target), so the means, which agree in most
        # of their digits, are never formed. At t = 1 the cost is a Gaussian's minus log
        # density, which differs only in the constant.
        output_weight = gain**2 / (2 * variance)
        constant = gaussian.variance_kl((bridge / variance).log())
        constant[0] = 0 if self.rounded else LOG_ROOT_2PI + variance[0].log() / 2
        noise_weight = beta**2 / (2 * variance * root_alpha**2 * mix.noise**2)
        # An untrained network's error in the noise is about 1 if that is what it predicts, and
        # about abar_t otherwise.
        share = noise_weight * (1 if prediction == "noise" else mix.signal**2)
        if self.reverse.errors is not None:
            share = output_weight * self.reverse.errors
        chance = (1 - EVEN_SHARE) * share / share.sum() + EVEN_SHARE / len(t)

        forward = (root_alpha, beta.sqrt(), weight_t, weight_0, bridge.sqrt())
        costs = (output_weight, constant, noise_weight)
        entries = torch.stack([*mix, *forward, keep, gain, variance.sqrt(), widen, *costs])
        if not entries.isfinite().all():
            raise ValueError(
                "This schedule loses the signal so completely that the data cannot be recovered "
                "from a predicted noise, even in float64. Drop its last steps, or use "
                'prediction="velocity".'
            )
        # The sums of `constant` at step 1, and over the other steps.
        self.constants = float(constant[0]), float(constant[1:].sum())
        derived = {"entries": entries, "chances": chance, "edges": chance.cumsum(0)[:-1]}
        for name, values in derived.items():
            self.register_buffer(name, values.to(self.errors.device), persistent=False)

    def at(self, t: int | Tensor, dtype: torch.dtype, event_dim: int = 0) -> AtStep:
        """Return the entries at whole steps t, ready to broadcast against (*t.shape, *event)."""
        entries = self.entries[:, t - 1].to(dtype)
        return AtStep(*entries.view(entries.shape + (1,) * event_dim))

    def everywhere(self) -> AtStep:
        """Return the entries at all steps, shape (T,), in float64."""
        return AtStep(*self.entries)

    def chance(self, t: Tensor) -> Tensor:
        """Return the probability that `draw` gives t."""
        return self.chances[t - 1]

    def draw(self, u: Tensor) -> Tensor:
        """Turn uniform numbers into steps, each with its `chance`."""
        return torch.searchsorted(self.edges, u.double().contiguous(), right=True) + 1
