"""One iteration of all the walkers, and the tuning that it needs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from probgen.bayes.kernels import gibbs
from probgen.bayes.kernels.hmc import Info, hmc
from probgen.bayes.kernels.independence import jump
from probgen.bayes.kernels.metric import Metric
from probgen.bayes.kernels.proposal import Proposal
from probgen.bayes.kernels.state import State
from probgen.bayes.target import Target

ACCEPTANCE = 0.85
MAX_LEAPFROGS = 128
JITTER = 0.3  # Each walker's step lies within this share of the tuned one.
SLACK = 4.0  # So that two rejections in a row change nothing.


class Report(NamedTuple):
    """What happened to each walker in one iteration."""

    diverging: Tensor
    acceptance_rate: Tensor
    step_size: Tensor
    n_steps: Tensor


class Trajectory:
    """The step size and the length of HMC's trajectories: one of each, or one for each group.

    Attributes:
        diverged: Marks those that have diverged since `tighten` was last called.
        caution: While tuning, a walker that keeps being rejected has its steps shortened by this
            factor, where it is below 1. That frees it from a stiff place in the tails.
    """

    def __init__(self, step: Tensor, max_leapfrogs: int) -> None:
        self.step, self.length = step, torch.full_like(step, math.pi / 2)
        self.max_leapfrogs, self.reach = max_leapfrogs, 1.0
        self.diverged = torch.zeros_like(step, dtype=torch.bool)
        self.caution = torch.full_like(step, SLACK)

    @property
    def needed(self) -> float:
        """The leapfrog steps that cover the length, for nearly all groups."""
        return self.reach * float((self.length / self.step).quantile(0.9))

    def run(
        self, target: Target, state: State, metric: Metric, start: int | None, gain: float
    ) -> tuple[State, Info, int]:
        """Make one move, and tune the step size with this gain."""
        leapfrogs = min(self.max_leapfrogs, math.ceil(self.needed))
        noise = torch.rand(len(state.u), len(self.step), dtype=torch.float64, device=state.u.device)
        step = self.step.minimum(self.reach * self.length / leapfrogs)
        steps = step * (1 + JITTER * (2 * noise - 1)) * (self.caution.clamp(max=1) if gain else 1)
        state, info = hmc(target, state, metric, steps, leapfrogs, start)
        self.diverged |= info.diverging.any(0)
        if gain:
            # No step size gets past the edge of the support. A shorter trajectory meets it less.
            score = (info.acceptance - ACCEPTANCE - 2 * info.diverging.double()) * ~info.blocked
            tuned = torch.where(score.mean(0) < 0, step, self.step)
            self.step = (tuned * (gain * score.mean(0).clamp(min=-0.5)).exp()).clamp(max=1.5)
            rejected = (info.acceptance < 0.1) & ~info.blocked
            self.caution = (self.caution * torch.where(rejected, 0.5, 1.25)).clamp(1e-3, SLACK)
            blocked = float(info.blocked.double().mean())
            self.reach = min(1.0, self.reach * math.exp(gain * (0.4 - blocked) / 2))
        return state, info, leapfrogs

    def tighten(self, factor: float) -> None:
        """Shorten the steps of those that have diverged."""
        used = self.step.minimum(self.length / math.ceil(self.needed))
        self.step = torch.where(self.diverged, factor * used, self.step)
        self.diverged = torch.zeros_like(self.diverged)


class Sampler:
    """Walkers, each a Markov chain of its own. They share their tuning and nothing else.

    An iteration updates any discrete latents that are not summed out; then each group given the
    shared latents, by independent proposals and by HMC; and then all latents together, by HMC.

    Attributes:
        proposal: For each group, or with no groups for the whole point. None if it does not pay.
        jumps: How many proposals an iteration makes. `jumped` has the shares that were accepted.
    """

    def __init__(self, target: Target, state: State, metric: Metric, step: float) -> None:
        self.target, self.state, self.metric = target, state, metric
        most = MAX_LEAPFROGS if target.differentiable else 1
        self.joint = Trajectory(state.u.new_full((1,), step), most)
        self.by_group: Trajectory | None = None
        self.group_metric = metric.without_axes()
        self.proposal: Proposal | None = None
        self.jumps, self.jumped = 1, list[float]()
        self.reach = torch.ones_like(state.codes[0])

    def iterate(self, gain: float = 0.0) -> Report:
        target, state = self.target, self.state
        zero = torch.zeros_like(state.log_p)
        diverging = zero > 0
        if target.colours:
            state = update_codes(target, state, self.reach)
        for _ in range(self.jumps if self.proposal else 0):
            assert self.proposal is not None
            state, chance = jump(target, state, self.proposal, target.start)
            self.jumped += [float(chance.mean())] if gain else []
        if self.by_group is not None:
            state, info, _ = self.by_group.run(target, state, self.group_metric, target.start, gain)
            diverging = info.diverging.any(1)
        if not target.dim:
            self.state = state
            return Report(diverging, zero + 1, zero, zero)
        self.state, info, leapfrogs = self.joint.run(target, state, self.metric, None, gain)
        diverging = diverging | info.diverging[:, 0]
        return Report(diverging, info.acceptance[:, 0], zero + self.joint.step, zero + leapfrogs)

    def tighten(self, factor: float) -> None:
        for trajectory in filter(None, (self.joint, self.by_group)):
            trajectory.tighten(factor)


def update_codes(target: Target, state: State, reach: Tensor) -> State:
    def terms(codes: Tensor) -> Tensor:
        return target.terms(state.u, codes)

    codes = gibbs.sweep(terms, state.codes, target.colours, target.joint.levels, reach)
    return target.state(state.u, codes, gradient=True)
