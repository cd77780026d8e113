"""The chain of a DDPM: level t is the noisy state x_t, the guide is fixed, and one network serves.

The bound is  R - P - sum over t >= 2 of L_t,  with

    R = E log p(x_0 | x_1)                                   the reconstruction
    P = KL(q(x_T | x_0) || N(0, I))                          the prior term
    L_t = E KL(q(x_{t-1} | x_t, x_0) || p(x_{t-1} | x_t))    the levels

`step_cost` gives one draw of L_t, or of -R at t = 1, from one call of the network.
"""

import math
from typing import Any

import pyro
import torch
from pyro.distributions import TorchDistribution, Uniform
from torch import Tensor

from probgen.chains.chain import Batch, Chain, weighted
from probgen.chains.latents import WithoutKL, normal
from probgen.chains.observation import Observation, log_likelihood
from probgen.maths import gaussian
from probgen.maths.prediction import Blend
from probgen.maths.schedule import Schedule
from probgen.maths.step_table import AtStep, StepTable
from probgen.maths.tensors import sum_cells
from probgen.networks.calling import Network, call
from probgen.space.context import ContextSpace
from probgen.space.rows import RowSpace


class DiffusionChain(Chain):
    """T levels of the data's shape."""

    observed_site = "x_0"

    def __init__(
        self,
        space: RowSpace,
        contexts: ContextSpace,
        schedule: Schedule,
        network: Network,
        prediction: str,
        variance: str,
        clip: bool,
        whole_steps: bool,
    ) -> None:
        super().__init__(space, contexts, schedule.timesteps)
        self.schedule, self.network = schedule, network
        self.prediction, self.variance = prediction, variance
        self.clip, self.whole_steps = clip, whole_steps
        self.table = StepTable(schedule, prediction, variance)
        self._log_abar_T = float(schedule.log_alpha_bar(self.depth))

    # The conditionals.

    def site(self, level: int) -> str:
        return f"x_{level}"

    def p_top(self) -> TorchDistribution:
        return self._normal(self.like.new_zeros(self.shape), self.like.new_ones(()))

    def p_level(
        self, level: int | Tensor, above: Tensor, context: Tensor | None
    ) -> TorchDistribution:
        return self._normal(*self._reverse(above, level + 1, context))

    def p_data(self, z_1: Tensor, context: Tensor | None) -> Observation:
        mean, scale = self._reverse(z_1, 1, context)
        return Observation(self.space, mean, scale.log())

    def q_evidence(self, x: Tensor, context: Tensor | None) -> Tensor:
        return x

    def q_level(
        self, level: int, above: Tensor | None, evidence: Tensor, context: Tensor | None
    ) -> TorchDistribution:
        if above is None:
            at = self.at(level)
            return self._normal(at.signal * evidence, at.noise)
        at = self.at(level + 1)
        return self._normal(at.weight_t * above + at.weight_0 * evidence, at.bridge_scale)

    # The bound in closed form.

    def prior_kl(self, x: Tensor) -> Tensor:
        """Return P per row."""
        logvar = x.new_full((), _log_one_minus_exp(self._log_abar_T), dtype=torch.float64)
        cells = x.square() * (math.exp(self._log_abar_T) / 2) + gaussian.variance_kl(logvar)
        return self._sum(cells)

    def step_cost(self, x: Tensor, t: Tensor, eps: Tensor, context: Tensor | None) -> Tensor:
        """Return the KL at step t, or -log p(x_0 | x_1) at t = 1, at the x_t that eps makes."""
        at = self.at(t)
        x_t, target = _noised(x, eps, at)
        output = self.clipped(self.output(x_t, t, context), x_t, at.blend)
        cost = self._sum(torch.addcmul(at.constant, at.output_weight, (output - target).square()))
        if not self.space.likelihood.levels:
            return cost
        first = (t == 1).expand(cost.shape).nonzero(as_tuple=True)
        mean = (at.keep * x_t + at.gain * output)[first]
        decoded = log_likelihood(self.space, x.expand_as(x_t)[first], mean, self.at(1).scale.log())
        return cost.index_put(first, -decoded)

    def noise_error(self, x: Tensor, t: Tensor, eps: Tensor, context: Tensor | None) -> Tensor:
        """Return ||eps - predicted eps||^2 per row, without clipping."""
        at = self.at(t)
        x_t, target = _noised(x, eps, at)
        return self._sum((at.signal / at.det * (self.output(x_t, t, context) - target)).square())

    def cost(self, x: Tensor, context: Tensor | None) -> Tensor:
        return self._cost_at(x, self.table.draw(_spread(x)), torch.randn_like(x), context)

    def simple_cost(self, x: Tensor, context: Tensor | None) -> Tensor:
        """Return one draw per row of the simplified loss: the noise error at a uniform step."""
        t = (_spread(x) * self.depth).long().clamp(max=self.depth - 1) + 1
        return self.noise_error(x, t, torch.randn_like(x), context)

    def _cost_at(
        self, x: Tensor, t: Tensor, eps: Tensor, context: Tensor | None, beta: float = 1.0
    ) -> Tensor:
        """Return minus the bound, as estimated from a step that `table.draw` picked."""
        step = self.step_cost(x, t, eps, context) / self.table.chance(t).to(x.dtype)
        if beta == 1:
            return step + self.prior_kl(x)
        return torch.where(t == 1, step, beta * step) + beta * self.prior_kl(x)

    # The other Pyro programs.

    def forward_guide(
        self,
        x: Any = None,
        context: Any = None,
        *,
        size: int | None = None,
        beta: float | None = None,
    ) -> Tensor:
        """The same distribution as `guide`, as the product of q(x_t | x_{t-1}). Returns x_T.

        It runs against the model's order, so no KL can be taken site by site. Use `Trace_ELBO`.
        `TraceMeanField_ELBO` warns about the order, and falls back on the same estimate.
        """
        with self.rows(x, context, size, beta, guide=True) as batch, weighted(batch.beta):
            state = self._start(batch, "forward_guide")
            for t in range(1, self.depth + 1):
                at = self.at(t)
                q = self._normal(at.root_alpha * state, at.root_beta)
                state = pyro.sample(self.site(t), WithoutKL(q))
            return state

    def step_model(
        self,
        x: Any = None,
        context: Any = None,
        *,
        size: int | None = None,
        beta: float | None = None,
    ) -> None:
        """With `step_guide`, an unbiased estimate of `model`'s bound from one step per row.

        The sites "u" and "noise" pick the step and make x_t, and the factor "bound" is the
        estimate. It is no log joint density, so use it with ordinary ELBOs only, never for
        importance weights as `RenyiELBO` does.
        """
        with self.rows(x, context, size, beta, guide=False) as batch:
            start = self._start(batch, "step_model")
            cost = self._cost_at(start, *self._pick_step(), batch.context, batch.beta)
            assert batch.observed is not None
            pyro.factor("bound", self.space.to_data_density(-cost, batch.observed))

    def step_guide(
        self,
        x: Any = None,
        context: Any = None,
        *,
        size: int | None = None,
        beta: float | None = None,
    ) -> None:
        """The guide of `step_model`, which draws the step and the noise from their priors."""
        with self.rows(x, context, size, beta, guide=True):
            self._pick_step()

    def _pick_step(self) -> tuple[Tensor, Tensor]:
        # A uniform number rather than a categorical step, since TraceMeanField_ELBO takes only
        # reparameterised sites. Masked, since model and guide would cancel anyway.
        zero = self.like.new_zeros((), dtype=torch.float64)
        u = pyro.sample("u", Uniform(zero, zero + 1).mask(False))
        return self.table.draw(u), pyro.sample("noise", self.p_top().mask(False))

    def _start(self, batch: Batch, name: str) -> Tensor:
        if batch.observed is None:
            raise ValueError(f"{name} needs rows x. To generate, call model() or sample(n).")
        return self.internal(batch.observed)

    # The network.

    def output(self, x_t: Tensor, t: int | Tensor, context: Tensor | None) -> Tensor:
        """Return the network's raw output."""
        n, free = len(self.shape), self.space.units.free
        dtype = torch.long if self.whole_steps else x_t.dtype
        if isinstance(t, Tensor):
            t = t.to(dtype)
        else:
            t = x_t.new_full(x_t.shape[: x_t.ndim - n], t, dtype=dtype)
        # Constant cells are outside the density, so nothing may depend on them.
        x_t = x_t if free is None else torch.where(free, x_t, 0)
        return call(self.network, "network", x_t, n, t, context, shape=self.shape)[0]

    def clipped(self, output: Tensor, x_t: Tensor, mix: Blend) -> Tensor:
        """Return the nearest output whose estimate of x_0 is in [-1, 1], if the model clips."""
        if not self.clip:
            return output
        centre, reach = mix.q / mix.noise * x_t, (mix.det / mix.noise).abs()
        return output.clamp(centre - reach, centre + reach)

    def at(self, t: int | Tensor) -> AtStep:
        """Return the step table's entries, ready to broadcast against states."""
        return self.table.at(t, self.like.dtype, len(self.shape))

    def _reverse(
        self, x_t: Tensor, t: int | Tensor, context: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the mean and scale of p(x_{t-1} | x_t)."""
        at = self.at(t)
        output = self.clipped(self.output(x_t, t, context), x_t, at.blend)
        return at.keep * x_t + at.gain * output, at.scale

    def _normal(self, loc: Tensor, scale: Tensor) -> TorchDistribution:
        return normal(loc, scale, len(self.shape), self.space.units.free)

    def _sum(self, cells: Tensor) -> Tensor:
        return sum_cells(cells, len(self.shape), self.space.units.free)


def _noised(x: Tensor, eps: Tensor, at: AtStep) -> tuple[Tensor, Tensor]:
    """Return x_t, and what the network should put out for it."""
    return torch.addcmul(at.signal * x, at.noise, eps), torch.addcmul(at.p * x, at.q, eps)


def _spread(x: Tensor) -> Tensor:
    """Return a uniform number for each row, together spread evenly over [0, 1)."""
    options: dict[str, Any] = {"dtype": torch.float64, "device": x.device}
    return (torch.arange(len(x), **options) / len(x) + torch.rand((), **options)) % 1


def _log_one_minus_exp(value: float) -> float:
    return math.log(-math.expm1(value)) if value > -1 else math.log1p(-math.exp(value))
