"""The denoising diffusion probabilistic model."""

from collections.abc import Sequence
from typing import Any

from pyro.distributions import TorchDistribution
from torch import Tensor

from probgen.algorithms import sampling
from probgen.chains.diffusion import DiffusionChain
from probgen.checks import one_of
from probgen.families.base import Family
from probgen.maths import likelihoods
from probgen.maths.prediction import PREDICTIONS, VARIANCES, blend
from probgen.maths.schedule import Schedule, Step
from probgen.maths.tensors import per_row
from probgen.networks import defaults
from probgen.networks.calling import Network
from probgen.seeding import seeded
from probgen.space.arrays import Data, as_tensor
from probgen.space.context import ContextSpace
from probgen.space.rows import RowSpace

BETAS = "schedule.betas"  # Their name in a model's file.


class DDPM(DiffusionChain, Family):
    """A diffusion model, as a hierarchical VAE with sites "x_<T>" ... "x_1" and the data at "x_0".

    Args:
        shape: The shape of one row. Images are (C, H, W).
        schedule: The forward process. By default `Schedule.cosine(1000)`, with a larger first
            step for discretized data of few levels.
        variance: The reverse steps' variance: "beta", or "posterior" for the bridge's. Either
            way the decoder p(x_0 | x_1) has variance beta_1.
        likelihood: "gaussian" for real values, or "discretized" for integers 0 ... levels - 1.
        levels: How many values a "discretized" cell can take; 256 by default.
        network: `network(x_t, t)` returns a tensor like x_t. t has shape (N,), and counts from 1.
        prediction: What the network estimates: "noise", "data" or "velocity". The default is
            "noise" for the user's network and "velocity" for the built-in one.
        clip: Keep every estimate of x_0 within the range of discretized data, as Ho et al. do.
            It changes the model, and so its bound.
        whole_steps: Give the network t as integers, as an embedding needs, not as floats.
        classes, context_dim: Make the model conditional, on a label or on covariates.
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
        likelihood: str = "gaussian",
        levels: int | None = None,
        network: Network | None = None,
        prediction: str | None = None,
        clip: bool = False,
        whole_steps: bool = False,
        classes: int | None = None,
        context_dim: int | None = None,
        width: int | None = None,
        depth: int | None = None,
        seed: int | None = None,
    ) -> None:
        one_of("A DDPM's likelihood", likelihood, ("gaussian", "discretized"))
        space = RowSpace(shape, likelihoods.by_name(likelihood, levels))
        contexts = ContextSpace(classes, context_dim)
        schedule = _default_schedule(space.likelihood.levels) if schedule is None else schedule
        if not isinstance(schedule, Schedule):
            raise ValueError(
                f"schedule must be a Schedule, got {type(schedule).__name__}. Use "
                "Schedule.cosine(timesteps), .linear, .geometric, or Schedule(betas)."
            )
        if clip and likelihood != "discretized":
            raise ValueError('clip=True needs data with a range: use likelihood="discretized".')
        if prediction is None:
            prediction = "velocity" if network is None else "noise"
        options: dict[str, Any] = {
            "prediction": one_of("prediction", prediction, PREDICTIONS),
            "variance": one_of("variance", variance, VARIANCES),
            "clip": bool(clip),
            "whole_steps": bool(whole_steps),
        }
        own = {"network": network}
        size = defaults.size(space.shape, width, depth, diffusion=True)
        if network is None:
            with seeded(seed):
                network = defaults.denoiser(space.shape, schedule.timesteps, contexts.width, size)
        super().__init__(space, contexts, schedule, network, **options)
        self._built(options | size._asdict(), own)

    def sample(
        self,
        n: int = 1,
        context: Any = None,
        *,
        sampler: str | None = None,
        steps: int | None = None,
        mean: bool = False,
        trajectory: bool = False,
        seed: int | None = None,
    ) -> Data:
        """Draw n rows in the data's units: a tensor, or a DataFrame if built from one.

        Args:
            sampler: "ancestral", which draws from the chain that `elbo` scores.
            steps: Visit only this many evenly spaced steps: quicker, and only approximate.
            mean: End on the decoder's mean rather than a draw.
            trajectory: Return every state from x_T to x_0, mapped to the data's units, as a
                tensor of shape (steps + 1, n, *shape).
        """
        one_of("sampler", sampler or "ancestral", ["ancestral"])
        draw = sampling.strided(self, steps, mean=mean, trajectory=trajectory)
        x = sampling.sample(self, n, context, seed, draw)
        return x if trajectory else self.space.write(x)

    def predict_noise(self, x_t: Any, t: Step, context: Any = None) -> Tensor:
        """Return the noise that the network sees in internal states x_t, whatever it predicts."""
        x_t = self._states(x_t, "x_t")
        t, c = self._conditions(t, context, len(x_t), least=1, whole=self.whole_steps)
        mix = blend(self.schedule, self.prediction, t)
        weights = (per_row(w / mix.det, x_t, len(self.shape)) for w in (mix.signal, mix.p))
        of_output, of_state = weights
        with self.query():
            return of_output * self.output(x_t, t, c) - of_state * x_t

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
        in internal coordinates.
        """
        return self.step_cost(*self._step(x_0, t, noise, context, least=2))

    def noise_loss(self, x_0: Any, t: Step, noise: Any, context: Any = None) -> Tensor:
        """Return ||noise - predicted noise||^2 per row, at the x_t of `step_kl`."""
        return self.noise_error(*self._step(x_0, t, noise, context, least=1))

    def loss_weight(self, t: Step) -> Tensor:
        """Return w_t = beta_t^2 / (2 sigma_t^2 alpha_t (1 - abar_t)), for reverse variance sigma^2.

        Without clipping, `step_kl` is w_t times `noise_loss`, plus a constant that is zero for
        `variance="posterior"`.
        """
        return self.table.at(self._steps(t, 1, whole=True), self.like.dtype).noise_weight

    def _extra_tensors(self) -> dict[str, Tensor]:
        return {BETAS: self.schedule.betas}

    def _states(self, values: Any, what: str) -> Tensor:
        return self.space.read(as_tensor(values, what), what).to(self.like)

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
        x = self.space.read(x_0, "x_0")
        self.space.check(x, "x_0", training=True)
        eps = self._states(noise, "noise")
        if len(eps) != len(x):
            raise ValueError(f"noise has {len(eps)} rows and x_0 has {len(x)}. Give each its own.")
        t, c = self._conditions(t, context, len(x), least)
        return self.internal(x), t, eps, c


def _default_schedule(levels: int | None) -> Schedule:
    """Return the cosine schedule, starting on no less noise than rounding to the levels adds.

    Below that, steps are spent on learning where the levels are, which the decoder knows.
    """
    betas = Schedule.cosine().betas
    if levels is not None:
        betas[0] = betas[0].clamp(min=(2 / (levels - 1)) ** 2 / 12)
    return Schedule(betas)
