"""The chain of a DDPM: level t is the noisy state x_t, the guide is fixed, and one network serves.

The bound is  R - P - sum over t >= 2 of L_t,  with

    R = E log p(x_0 | x_1)                                   the reconstruction
    P = KL(q(x_T | x_0) || N(0, I))                          the prior term
    L_t = E KL(q(x_{t-1} | x_t, x_0) || p(x_{t-1} | x_t))    the levels

`step_cost` gives one draw of L_t, or of -R at t = 1, from one call of the network.
"""

import math
from typing import Any, NamedTuple

import pyro
import torch
from pyro.distributions import TorchDistribution, Uniform
from torch import Tensor

from probgen.chains import deferred, weighing
from probgen.chains.base_mixture import BaseMixture
from probgen.chains.chain import Batch, Chain, weighted
from probgen.chains.latents import WithoutKL, normal
from probgen.chains.observation import Observation, log_likelihood
from probgen.data.codec import Codec
from probgen.data.context import ContextCodec
from probgen.maths import gaussian
from probgen.maths.cells import Cells
from probgen.maths.prediction import Blend, Reverse, reverse_step
from probgen.maths.schedule import WARN_ALPHA_BAR, Schedule
from probgen.maths.step_table import AtStep, StepTable
from probgen.networks.calling import Network, call

BETAS = "schedule.betas"
# A network that has seen this many levels of noise can be trusted between them.
FLOW_STEPS = 200
# The weight of the bound in the hybrid objective (Nichol and Dhariwal, 2021).
HYBRID_WEIGHT = 1e-3


class DiffusionChain(Chain):
    """T levels of the data's shape.

    Attributes:
        base: A mixture whose exact denoiser the network corrects. It is empty until it is fitted.
        guidable: Whether `fit` withholds some contexts, as guidance needs.
        saw_no_context: Whether it has done so.
    """

    observed_site = "x_0"
    takes_boxes = False
    saw_no_context: Tensor

    def __init__(
        self,
        codec: Codec,
        contexts: ContextCodec,
        schedule: Schedule,
        network: Network,
        reverse: Reverse,
        *,
        clip: bool,
        whole_steps: bool,
        guidable: bool,
    ) -> None:
        super().__init__(codec, contexts, schedule.timesteps)
        self.schedule, self.network = schedule, network
        self.prediction, self.variance = reverse.prediction, reverse.variance
        self.clip, self.whole_steps = clip, whole_steps
        self.coefficients = StepTable(schedule, reverse, rounded=bool(codec.likelihood.levels))
        # The chain sees nothing finer than its first step.
        finest = 2 * float(schedule.betas[0].clamp(max=1e-4))
        self.base = BaseMixture(contexts.width - contexts.flagged, finest)
        self.guidable = guidable
        self.register_buffer("saw_no_context", torch.tensor(False))
        self._log_abar_T = float(schedule.log_alpha_bar(self.depth))

    @property
    def flows(self) -> bool:
        """Whether `sample` and `log_likelihood` are by default of the flow, not of the chain."""
        real_vectors = not self.codec.likelihood.levels and len(self.shape) != 3
        reaches_noise = self._log_abar_T <= math.log(WARN_ALPHA_BAR)
        return real_vectors and self.depth >= FLOW_STEPS and reaches_noise

    def cheap_pair(self) -> tuple[Any, Any]:
        return self.step_model, self.step_guide

    def fixed_tensors(self) -> dict[str, Tensor]:
        return {BETAS: self.schedule.betas}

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
        return Observation(self.codec, mean, scale.log())

    def q_evidence(self, cells: Cells, context: Tensor | None) -> Tensor:
        return cells.middle

    def q_level(
        self, level: int, above: Tensor | None, evidence: Tensor, context: Tensor | None
    ) -> TorchDistribution:
        if above is None:
            at = self.at(level)
            return self._normal(at.signal * evidence, at.noise)
        at = self.at(level + 1)
        return self._normal(at.weight_t * above + at.weight_0 * evidence, at.bridge_scale)

    def _draw_from_prior(self, context: Tensor | None) -> Tensor:
        top = self.p_top()
        steps = deferred.Steps(
            lambda x, t: self._reverse(x, t, context), self._normal, top, context
        )
        x = pyro.sample(self.site(self.depth), top)
        for t in range(self.depth, 1, -1):
            x = pyro.sample(self.site(t - 1), steps.below(t, x))
        return x

    # The bound in closed form.

    def prior_kl(self, x: Tensor) -> Tensor:
        """Return P per row."""
        logvar = x.new_full((), _log_one_minus_exp(self._log_abar_T), dtype=torch.float64)
        cells = x.square() * (math.exp(self._log_abar_T) / 2) + gaussian.variance_kl(logvar)
        return self.codec.sum_cells(cells)

    def step_cost(self, x: Tensor, t: Tensor, eps: Tensor, context: Tensor | None) -> Tensor:
        """Return the KL at step t, or -log p(x_0 | x_1) at t = 1, at the x_t that eps makes."""
        step = self.try_step(x, t, eps, context)
        return self.excess(step) + self.codec.dim * step.at.constant.reshape(t.shape)

    def try_step(self, x: Tensor, t: Tensor, eps: Tensor, context: Tensor | None) -> Trial:
        """Noise rows x to steps t, and call the network there."""
        at = self.at(t)
        x_t = torch.addcmul(at.signal * x, at.noise, eps)
        target = torch.addcmul(at.p * x, at.q, eps)
        return Trial(x, t, at, x_t, target, *self.outputs(x_t, t, context, at.blend))

    def excess(self, step: Trial) -> Tensor:
        """Return a step's cost less the table's constant: all that the network can change."""
        x, t, at, x_t, target, output, share = step
        output = self.clipped(output, x_t, at.blend)
        cells = at.output_weight * (output - target).square()
        if share is not None:
            rise = share * at.widen
            first = (t == 1).view(at.widen.shape)
            cells = cells * (-rise).exp() + torch.where(
                first, rise / 2, gaussian.variance_kl(-rise)
            )
        cost = self.codec.sum_cells(cells)
        if not self.codec.likelihood.levels:
            return cost
        first, moments = (t == 1).expand(cost.shape), reverse_step(at, x_t, output, share)
        if first.is_cpu:
            rows = first.nonzero(as_tuple=True)
            x, mean, scale = (v.expand_as(x_t)[rows] for v in (x, *moments))
            return cost.index_put(rows, self._decoder_cost(x, mean, scale))
        # Picking out rows waits for the device. So all are decoded, the others from a safe place.
        cells = first.reshape(first.shape + (1,) * len(self.shape))
        mean, scale = torch.where(cells, moments[0], x), torch.where(cells, moments[1], 1)
        return torch.where(first, self._decoder_cost(x, mean, scale), cost)

    def _decoder_cost(self, x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        return -log_likelihood(self.codec, Cells.points(x), mean, scale.log())

    def noise_error(self, step: Trial) -> Tensor:
        """Return ||eps - predicted eps||^2 per row, without clipping."""
        return self.codec.sum_cells(
            (step.at.signal / step.at.det * (step.output - step.target)).square()
        )

    def hybrid_cost(self, step: Trial) -> Tensor:
        """Return the noise error, plus a little of the bound that trains only the variance."""
        variance_only = self.excess(step._replace(output=step.output.detach()))
        return self.noise_error(step) + HYBRID_WEIGHT * self.depth * variance_only

    def cost(self, cells: Cells, context: Tensor | None) -> Tensor:
        x = cells.middle
        t = self.coefficients.draw(stratified(len(x), x.device))
        return self._cost_at(x, t, torch.randn_like(x), context)

    def fixed_cost(self, x: Tensor, beta: float = 1.0) -> Tensor:
        """Return the part of minus the bound that needs no network: P, and the steps' constants."""
        first, others = (self.codec.dim * constant for constant in self.coefficients.constants)
        return beta * self.prior_kl(x) + (first + beta * others)

    def _cost_at(
        self, x: Tensor, t: Tensor, eps: Tensor, context: Tensor | None, beta: float = 1.0
    ) -> Tensor:
        """Return minus the bound, as estimated from a step that `coefficients.draw` picked."""
        step = self.excess(self.try_step(x, t, eps, context)) / self.coefficients.chance(t).to(
            x.dtype
        )
        return torch.where(t == 1, step, beta * step) + self.fixed_cost(x, beta)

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
            state = self._start(batch, "forward_guide").middle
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
        estimate. It is no log joint density, so it serves ordinary ELBOs only, and refuses
        inference that weighs its draws, as `RenyiELBO` does.
        """
        weighing.refuse(
            "step_model only estimates the bound, from one random step",
            "Pass the DDPM's model and guide in place of the step pair",
        )
        with self.rows(x, context, size, beta, guide=False) as batch:
            start = self._start(batch, "step_model")
            cost = self._cost_at(start.middle, *self._pick_step(), batch.context, batch.beta)
            pyro.factor("bound", (start.log_jacobian - cost).to(cost.dtype))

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
        return self.coefficients.draw(u), pyro.sample("noise", self.p_top().mask(False))

    def _start(self, batch: Batch, name: str) -> Cells:
        if batch.observed is None:
            raise ValueError(f"{name} needs rows x. To generate, call model() or sample(n).")
        return self.cells(batch.observed, batch.u)

    # The network.

    def outputs(
        self, x_t: Tensor, t: float | Tensor, context: Tensor | None, at: Blend
    ) -> tuple[Tensor, Tensor | None]:
        """Return the prediction, unclipped, and how far a learned variance goes towards beta."""
        n, free = len(self.shape), self.codec.mask
        if not isinstance(t, Tensor):
            t = self.like.new_full(x_t.shape[: x_t.ndim - n], t, dtype=torch.float64)
        # Constant cells are outside the density, so nothing may depend on them.
        x_t = x_t if free is None else torch.where(free, x_t, 0)
        given = t.to(torch.long if self.whole_steps else x_t.dtype)
        learned = self.variance == "learned"
        outputs = call(
            self.network, "network", x_t, n, given, context, shape=self.shape, pair=learned
        )
        output = outputs[0]
        if self.base.fitted:
            exact = self.base.law(context, x_t.dtype).denoise(x_t, at)
            # A withheld context is all zeros.
            if context is not None and self.guidable:
                exact = exact * (context != 0).any(-1, keepdim=True)
            output = output + exact
        return output, (outputs[1] + 1) / 2 if learned else None

    def clipped(self, output: Tensor, x_t: Tensor, mix: Blend) -> Tensor:
        """Return the nearest output whose estimate of x_0 is in [-1, 1], if the model clips."""
        if not self.clip:
            return output
        centre, reach = mix.q / mix.noise * x_t, abs(mix.det / mix.noise)
        return output.clamp(centre - reach, centre + reach)

    def at(self, t: int | Tensor) -> AtStep:
        """Return the step table's entries, ready to broadcast against states."""
        return self.coefficients.at(t, self.like.dtype, len(self.shape))

    def _reverse(
        self, x_t: Tensor, t: int | Tensor, context: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the mean and scale of p(x_{t-1} | x_t)."""
        at = self.at(t)
        output, share = self.outputs(x_t, t, context, at.blend)
        return reverse_step(at, x_t, self.clipped(output, x_t, at.blend), share)

    def _normal(self, loc: Tensor, scale: Tensor) -> TorchDistribution:
        return normal(loc, scale, len(self.shape), self.codec.mask)


class Trial(NamedTuple):
    """One call of the network on noised rows."""

    x: Tensor
    t: Tensor
    at: AtStep
    x_t: Tensor
    target: Tensor  # What the network should have put out.
    output: Tensor
    share: Tensor | None


def stratified(n: int, device: torch.device) -> Tensor:
    """Return n uniform numbers, together spread evenly over [0, 1)."""
    options: dict[str, Any] = {"dtype": torch.float64, "device": device}
    return (torch.arange(n, **options) / n + torch.rand((), **options)) % 1


def _log_one_minus_exp(value: float) -> float:
    return math.log(-math.expm1(value)) if value > -1 else math.log1p(-math.exp(value))
