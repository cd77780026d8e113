"""One transition of all the walkers, with its step-size adaptation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from probgen.bayes.kernels import gibbs
from probgen.bayes.kernels.hmc import Info, hmc
from probgen.bayes.kernels.independence import independence_step
from probgen.bayes.kernels.metric import Metric
from probgen.bayes.kernels.proposal import Proposal
from probgen.bayes.kernels.state import State
from probgen.bayes.target import Target

TARGET_ACCEPT = 0.85
MAX_LEAPFROGS = 128
JITTER = 0.3  # Each walker's step size is uniform within this fraction of the tuned one.
MAX_BACKOFF = 4.0  # Above 1, so that two rejections in a row change nothing.


class SampleStats(NamedTuple):
    """Each walker's statistics for one iteration, named as in ArviZ's `sample_stats`."""

    diverging: Tensor
    acceptance_rate: Tensor
    step_size: Tensor
    n_steps: Tensor


class Trajectory:
    """The step size and the length of HMC's trajectories: one of each, or one for each group.

    Attributes:
        diverged: Marks those that have diverged since `reduce_step_size` was last called.
        backoff: In warm-up, a walker that keeps being rejected has its step size multiplied by
            this, where it is below 1. That frees it from high curvature in the tails.
        length_factor: Shortens the trajectories, if many end outside the support.
    """

    def __init__(self, step: Tensor, max_leapfrogs: int) -> None:
        self.step, self.length = step, torch.full_like(step, math.pi / 2)
        self.max_leapfrogs, self.length_factor = max_leapfrogs, 1.0
        self.diverged = torch.zeros_like(step, dtype=torch.bool)
        self.backoff = torch.full_like(step, MAX_BACKOFF)

    @property
    def n_leapfrogs(self) -> float:
        """The number of leapfrog steps that covers the length, for 90% of the groups."""
        return self.length_factor * float((self.length / self.step).quantile(0.9))

    def run(
        self, target: Target, state: State, metric: Metric, group_start: int | None, gain: float
    ) -> tuple[State, Info, int]:
        """Make one HMC transition, and adapt the log step size by Robbins-Monro with this gain."""
        leapfrogs = min(self.max_leapfrogs, math.ceil(self.n_leapfrogs))
        noise = torch.rand(len(state.u), len(self.step), dtype=torch.float64, device=state.u.device)
        step = self.step.minimum(self.length_factor * self.length / leapfrogs)
        steps = step * (1 + JITTER * (2 * noise - 1)) * (self.backoff.clamp(max=1) if gain else 1)
        state, info = hmc(target, state, metric, steps, leapfrogs, group_start)
        self.diverged |= info.diverging.any(0)
        if gain:
            # No step size gets past the edge of the support. A shorter trajectory meets it less.
            inside = ~info.out_of_support
            error = (info.acceptance - TARGET_ACCEPT - 2 * info.diverging.double()) * inside
            tuned = torch.where(error.mean(0) < 0, step, self.step)
            self.step = (tuned * (gain * error.mean(0).clamp(min=-0.5)).exp()).clamp(max=1.5)
            rejected = (info.acceptance < 0.1) & inside
            backoff = self.backoff * torch.where(rejected, 0.5, 1.25)
            self.backoff = backoff.clamp(1e-3, MAX_BACKOFF)
            outside = float(info.out_of_support.double().mean())
            self.length_factor = min(1.0, self.length_factor * math.exp(gain * (0.4 - outside) / 2))
        return state, info, leapfrogs

    def reduce_step_size(self, factor: float) -> None:
        """Multiply by this factor the step sizes with which a trajectory has diverged."""
        used = self.step.minimum(self.length / math.ceil(self.n_leapfrogs))
        self.step = torch.where(self.diverged, factor * used, self.step)
        self.diverged = torch.zeros_like(self.diverged)


class Sampler:
    """Walkers, each a Markov chain of its own. They share their tuning and nothing else.

    An iteration updates any discrete latents that are not marginalised; then each group given the
    shared latents, by an independence sampler and by HMC; and then all latents jointly, by HMC.

    Attributes:
        proposal: For each group, or with no groups for the whole point. None if it does not pay.
        n_jumps: The independence steps in an iteration. `jump_rates` has their acceptance rates.
    """

    def __init__(self, target: Target, state: State, metric: Metric, step: float) -> None:
        self.target, self.state, self.metric = target, state, metric
        max_leapfrogs = MAX_LEAPFROGS if target.differentiable else 1
        self.joint = Trajectory(state.u.new_full((1,), step), max_leapfrogs)
        self.by_group: Trajectory | None = None
        self.group_metric = metric.without_axes()
        self.proposal: Proposal | None = None
        self.n_jumps, self.jump_rates = 1, list[float]()
        self.code_scales = torch.ones_like(state.codes[0])

    def iterate(self, gain: float = 0.0) -> SampleStats:
        target, state = self.target, self.state
        zero = torch.zeros_like(state.log_p)
        diverging = zero > 0
        if target.colours:
            state = update_codes(target, state, self.code_scales)
        for _ in range(self.n_jumps if self.proposal else 0):
            assert self.proposal is not None
            state, acceptance = independence_step(target, state, self.proposal, target.group_start)
            self.jump_rates += [float(acceptance.mean())] if gain else []
        if self.by_group is not None:
            state, info, _ = self.by_group.run(
                target, state, self.group_metric, target.group_start, gain
            )
            diverging = info.diverging.any(1)
        if not target.dim:
            self.state = state
            return SampleStats(diverging, zero + 1, zero, zero)
        self.state, info, leapfrogs = self.joint.run(target, state, self.metric, None, gain)
        diverging = diverging | info.diverging[:, 0]
        return SampleStats(
            diverging, info.acceptance[:, 0], zero + self.joint.step, zero + leapfrogs
        )

    def reduce_step_size(self, factor: float) -> None:
        for trajectory in filter(None, (self.joint, self.by_group)):
            trajectory.reduce_step_size(factor)


def update_codes(target: Target, state: State, scales: Tensor) -> State:
    def terms(codes: Tensor) -> Tensor:
        return target.terms(state.u, codes)

    codes = gibbs.sweep(terms, state.codes, target.colours, target.joint.levels, scales)
    return target.state(state.u, codes, gradient=True)
