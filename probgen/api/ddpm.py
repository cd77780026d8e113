"""The denoising diffusion probabilistic model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from probgen.api.base import Family
from probgen.bayes import learned_prior
from probgen.chains.base_mixture import suits_mixture
from probgen.chains.diffusion import DiffusionChain
from probgen.checks import one_of, positive
from probgen.data.arrays import Data, as_tensor
from probgen.data.codec import Codec
from probgen.data.context import ContextCodec
from probgen.data.schema import MAX_TABLE_COLUMNS, Schema
from probgen.maths import likelihoods
from probgen.maths.precision import without_tf32
from probgen.maths.prediction import PREDICTIONS, VARIANCES, Blend, Reverse, blend
from probgen.maths.schedule import Schedule, Step
from probgen.maths.tensors import per_row
from probgen.networks import defaults
from probgen.networks.calling import Network
from probgen.networks.diffusers_unet import DiffusersUNet
from probgen.seeding import seeded
from probgen.tasks import imputing, sampling
from probgen.tasks.scoring import dequantized
from probgen.tasks.scoring.estimate import Estimate
from probgen.tasks.scoring.rows import Scorer
from probgen.training import initial, variances
from probgen.training.denoising import StepObjective
from probgen.training.recipe import Recipe, Transforms
from probgen.training.sources import Source


class DDPM(DiffusionChain, Family):
    """A diffusion model, as a hierarchical VAE with sites "x_<T>" ... "x_1" and the data at "x_0".

    Args:
        shape: The shape of one row. Images are (C, H, W).
        schedule: The forward process. By default `Schedule.cosine(1000)`, with a larger first
            step for discretized data of few levels.
        variance: The reverse steps' variance: "beta", "posterior" for the bridge's, or "learned"
            for the network to choose between the two in each cell.
        decoder_variance: That of p(x_0 | x_1), in internal coordinates, if it is not learned.
            By default beta_1.
        likelihood: "gaussian" for real values, or "discretized" for integers 0 ... levels - 1.
        levels: How many values a "discretized" cell can take; 256 by default.
        network: `network(x_t, t)` returns a tensor like x_t. t has shape (N,), and counts from 1.
            For a learned variance it returns a second, from -1 for the bridge's to 1 for beta.
        prediction: What the network estimates: "noise", "data" or "velocity". The default is
            "noise" for the user's network and "velocity" for the built-in one.
        clip: Keep every estimate of x_0 within the range of discretized data, as Ho et al. do.
            It changes the model, and so its bound.
        whole_steps: Give the network t as integers, as an embedding needs, not as floats.
        classes, context_dim: Make the model conditional, on a label or on covariates.
        guidable: Whether `fit` withholds a tenth of the contexts, so that `sample` can take
            `guidance`. By default, yes for the built-in network.
        tabular: Whether to warp and whiten the columns, and have the network correct a Gaussian
            mixture. By default, yes for the built-in network on up to 1024 real columns.
        unet: The config of a diffusers `UNet2DModel`, to build in place of the built-in network.
        width, depth: The size of the built-in network.
        seed: Seeds its first weights.
    """

    family = "DDPM"

    def __init__(
        self,
        shape: int | Sequence[int],
        schedule: Schedule | None = None,
        *,
        variance: str = "beta",
        decoder_variance: float | None = None,
        likelihood: str = "gaussian",
        levels: int | None = None,
        network: Network | None = None,
        prediction: str | None = None,
        clip: bool = False,
        whole_steps: bool = False,
        classes: int | None = None,
        context_dim: int | None = None,
        guidable: bool | None = None,
        tabular: bool | None = None,
        unet: dict[str, Any] | None = None,
        width: int | None = None,
        depth: int | None = None,
        seed: int | None = None,
    ) -> None:
        one_of("A DDPM's likelihood", likelihood, ("gaussian", "discretized"))
        codec = Codec(Schema.of(shape, likelihoods.by_name(likelihood, levels)))
        built_in = network is None and unet is None
        guidable = built_in if guidable is None else bool(guidable)
        contexts = ContextCodec(classes, context_dim, optional=guidable)
        schedule = _default_schedule(codec.likelihood.levels) if schedule is None else schedule
        if not isinstance(schedule, Schedule):
            raise ValueError(
                f"schedule must be a Schedule, got {type(schedule).__name__}. Use "
                "Schedule.cosine(timesteps), .linear, .geometric, or Schedule(betas)."
            )
        if clip and likelihood != "discretized":
            raise ValueError('clip=True needs data with a range: use likelihood="discretized".')
        reverse = _reverse(
            prediction or ("velocity" if built_in else "noise"), variance, decoder_variance
        )
        switches = {"clip": bool(clip), "whole_steps": bool(whole_steps), "guidable": guidable}
        tabular = _tabular(codec, tabular, built_in)
        own = {"network": network}
        size = defaults.size(codec.shape, width, depth, diffusion=True)
        with seeded(seed):
            if network is None and unet is not None:
                network = DiffusersUNet(unet)
            elif network is None:
                sizes = (codec.shape, schedule.timesteps, contexts.width, size)
                network = defaults.denoiser(*sizes, pair=variance == "learned")
        super().__init__(codec, contexts, schedule, network, reverse, **switches)
        options = {name: v for name, v in reverse._asdict().items() if name != "errors"}
        self._built(options | switches | {"tabular": tabular, "unet": unet} | size._asdict(), own)

    @property
    def recipe(self) -> Recipe:
        tabular = self.options["tabular"]

        def initialize(train: Source, deadline: float) -> None:
            if tabular and suits_mixture(self.codec, self.contexts):
                initial.fit_mixture(train, deadline, of_boxes=False)

        names = ("elbo", "hybrid" if self.variance == "learned" else "noise")
        objectives = dict.fromkeys(names, StepObjective)
        # A gradient from one step per row is far noisier than a VAE's, so each takes 256 draws.
        if tabular:
            return Recipe(Transforms.WHITENING, initialize, objectives, batch_size=128, samples=2)
        return Recipe(Transforms.STANDARDIZATION, initialize, objectives, batch_size=256)

    def log_likelihood(
        self,
        x: Any,
        context: Any = None,
        *,
        method: str | None = None,
        samples: int | None = None,
        seed: int | None = None,
    ) -> Estimate:
        """Return log p(x) for each row with its error, for the law that `sample` draws from.

        Args:
            method: "flow", the density of the probability-flow ODE, which is the default for real
                vectors and 200 steps or more; or else "bound", which is `elbo`.
            samples: As in `elbo`, for the bound. For the flow, the number of probes of the trace,
                32 by default. It is exact if a row has no more cells than that.
        """
        # Over the labels of a very wide table, the flow's density cannot be integrated well.
        labelled = self.codec.codes is not None and bool(self.codec.codes.labelled.any())
        integrable = self.schema.is_table or not labelled
        method = method or ("flow" if self.flows and integrable else "bound")
        if one_of("method", method, ("flow", "bound")) == "bound":
            return self.elbo(x, context, samples=samples, seed=seed)
        if self.codec.likelihood.levels:
            raise ValueError(
                'The flow has a density, but discretized data needs a mass. Use method="bound".'
            )
        if not integrable:
            raise ValueError(
                f"The flow cannot score labels in a table of over {MAX_TABLE_COLUMNS} columns. "
                'Use method="bound".'
            )
        return self._score(partial(dequantized.flow_likelihood, self, samples), x, context, seed)

    def refit_variances(self, x: Any, context: Any = None, *, seed: int | None = None) -> None:
        """Set each reverse step's variance to the one that gives these rows the best bound.

        The network is unchanged, and so is the flow. Use other rows to report the bound.
        """
        variances.refit(self, x, context, seed)

    def sample(
        self,
        n: int = 1,
        context: Any = None,
        *,
        sampler: str | None = None,
        steps: int | None = None,
        guidance: float = 1.0,
        mean: bool = False,
        trajectory: bool = False,
        bfloat16: bool = True,
        seed: int | None = None,
    ) -> Data:
        """Draw n rows in the data's units: a tensor, or a DataFrame if built from one.

        Args:
            sampler: "ode", which solves the flow; "ancestral", which draws from the chain that
                `elbo` scores; or "ddim". The default goes with `log_likelihood`'s method.
            steps: How often to call the network. By default 24 times, T times and 50 times.
            guidance: Above 1, pushes the draws towards rows typical of their context. They are then
                no longer draws of the model. At 0, it ignores the context.
            mean: End on the decoder's mean rather than a draw.
            trajectory: Return every state from x_T to x_0, mapped to the data's units, as a
                tensor of shape (steps + 1, n, *shape).
            bfloat16: Whether a diffusers U-Net may run in bfloat16, where the device has it.
        """
        self._note_if_untrained()
        ending: sampling.Ending = "mean" if mean else "draw"
        draw = sampling.diffusion(
            self,
            sampler,
            steps,
            ending,
            guidance=guidance,
            trajectory=trajectory,
            bfloat16=bfloat16,
        )
        x = sampling.sample(self, n, context, seed, draw)
        return x if trajectory else self.schema.write(x, draws=not mean)

    def prior(
        self,
        name: str,
        context: Any = None,
        *,
        sampler: str | None = None,
        steps: int | None = None,
        mean: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Draw one row inside a Pyro model, as `VAE.prior` does, by any sampler of `sample`."""
        draw = sampling.diffusion(self, sampler, steps, "mean" if mean else "smooth")
        return learned_prior.draw(self, name, context, draw, dtype)

    def predict_noise(self, x_t: Any, t: Step, context: Any = None) -> Tensor:
        """Return the noise that the network sees in internal states x_t, whatever it predicts."""
        x_t = self._states(x_t, "x_t")
        t, c = self._conditions(t, context, len(x_t), least=1, whole=self.whole_steps)
        mix = blend(self.schedule, self.prediction, t)
        of_state, of_output = (per_row(w, x_t, len(self.shape)) for w in mix.recombine(0, 1))
        at = Blend(*(per_row(v, x_t, len(self.shape)) for v in mix))
        with self.query():
            return of_state * x_t + of_output * self.outputs(x_t, t, c, at)[0]

    def reverse(self, x_t: Any, t: Step, context: Any = None) -> TorchDistribution:
        """Return p(x_{t-1} | x_t), a Gaussian in internal coordinates.

        At t = 1 it is the decoder, before any rounding to a discretized cell's levels.
        """
        x_t = self._states(x_t, "x_t")
        t, c = self._conditions(t, context, len(x_t), least=1)
        with self.query():
            return self.p_level(t - 1, x_t, c)

    def step_kl(self, x_0: Any, t: Step, noise: Any, context: Any = None) -> Tensor:
        """Return KL(q(x_{t-1} | x_t, x_0) || p(x_{t-1} | x_t)) per row, for t >= 2.

        x_0 is in the data's units, and x_t = sqrt(abar_t) x_0 + sqrt(1 - abar_t) noise is formed
        in internal coordinates. A table's intervals are taken at their middles.
        """
        with without_tf32():
            return self.step_cost(*self._step(x_0, t, noise, context, least=2))

    def noise_loss(self, x_0: Any, t: Step, noise: Any, context: Any = None) -> Tensor:
        """Return ||noise - predicted noise||^2 per row, at the x_t of `step_kl`."""
        with without_tf32():
            return self.noise_error(self.try_step(*self._step(x_0, t, noise, context, least=1)))

    def loss_weight(self, t: Step) -> Tensor:
        """Return w_t = beta_t^2 / (2 sigma_t^2 alpha_t (1 - abar_t)), for reverse variance sigma^2.

        Without clipping, `step_kl` is w_t times `noise_loss`, plus a constant that is zero for
        `variance="posterior"`.
        """
        if self.variance == "learned":
            raise ValueError("A learned variance gives each cell its own weight. Use step_kl.")
        return self.coefficients.at(self._steps(t, 1, whole=True), self.like.dtype).noise_weight

    def _bound(self, samples: int | None, x: Tensor, context: Tensor | None) -> Scorer:
        return dequantized.elbo(self, samples, x, context)

    def _sampler(self, ending: sampling.Ending) -> sampling.Sampler:
        return sampling.diffusion(self, None, None, ending)

    def _complete(self, x: Tensor, context: Tensor | None, draws: int) -> Tensor:
        return imputing.from_diffusion(self, x, context, draws)

    def _states(self, values: Any, what: str) -> Tensor:
        return self.schema.read(as_tensor(values, what), what).to(self.like)

    def _steps(self, t: Step, least: int, whole: bool) -> Tensor:
        t = self.schedule.steps(t, least, self.like.device)
        if whole and (fractional := t != t.round()).any():
            raise ValueError(f"This needs whole steps, got t={t[fractional][0]:g}. Round it.")
        return t.long() if whole else t

    def _conditions(
        self, t: Step, context: Any, rows: int, least: int, whole: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        """Return a step and an encoded context for each row."""
        t = self._steps(t, least, whole)
        if t.shape not in ((), (1,), (rows,)):
            raise ValueError(
                f"t has shape {tuple(t.shape)}. Pass one step, or one for each of the {rows} rows."
            )
        c = self.contexts.read_rows(context, rows)
        return t.expand(rows), self.contexts.encode(c, self.like)

    def _step(
        self, x_0: Any, t: Step, noise: Any, context: Any, least: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        x = self.schema.read(x_0, "x_0")
        self.codec.check(x, "x_0", training=True, gaps=False)
        eps = self._states(noise, "noise")
        if len(eps) != len(x):
            raise ValueError(f"noise has {len(eps)} rows and x_0 has {len(x)}. Give each its own.")
        t, c = self._conditions(t, context, len(x), least)
        return self.cells(x, 0.5).middle, t, eps, c


def _reverse(prediction: str, variance: str, decoder_variance: float | None) -> Reverse:
    if decoder_variance is not None:
        decoder_variance = positive("decoder_variance", decoder_variance)
        if variance == "learned":
            raise ValueError('variance="learned" covers the decoder. Leave decoder_variance= out.')
    prediction = one_of("prediction", prediction, PREDICTIONS)
    return Reverse(prediction, one_of("variance", variance, VARIANCES), decoder_variance)


def _tabular(codec: Codec, given: bool | None, built_in: bool) -> bool:
    possible = codec.schema.is_table
    if given and not possible:
        raise ValueError(
            f"tabular=True is for rows of up to {MAX_TABLE_COLUMNS} real numbers. Leave it out."
        )
    return possible and built_in if given is None else bool(given)


def _default_schedule(levels: int | None) -> Schedule:
    """Return the cosine schedule, starting on no less noise than rounding to the levels adds.

    Below that, steps are spent on learning where the levels are, which the decoder knows.
    """
    betas = Schedule.cosine().betas
    if levels is not None:
        betas[0] = betas[0].clamp(min=(2 / (levels - 1)) ** 2 / 12)
    return Schedule(betas)
