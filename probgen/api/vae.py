"""Variational autoencoders, of one level or several."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from pyro.distributions import TorchDistribution
from pyro.distributions.util import is_validation_enabled
from torch import Tensor, nn

from probgen.api.base import Family
from probgen.chains.base_mixture import suits_mixture
from probgen.chains.learned import LearnedChain
from probgen.checks import check_int, positive
from probgen.data.arrays import as_tensor, check_finite
from probgen.data.codec import Codec
from probgen.data.context import ContextCodec
from probgen.data.schema import Schema
from probgen.maths import likelihoods
from probgen.networks import defaults
from probgen.networks.calling import Network
from probgen.seeding import seeded
from probgen.tasks import imputing, sampling
from probgen.tasks.scoring import bound, latent
from probgen.tasks.scoring.estimate import Estimate
from probgen.tasks.scoring.rows import Scorer
from probgen.training import initial
from probgen.training.objectives import Objective, WeightedObjective
from probgen.training.recipe import Recipe, Transforms
from probgen.training.sources import Source

LATENT_STEP, MAX_FACTOR_KL = 16, 0.2  # The latter in nats a row.


class _Autoencoder(LearnedChain, Family):
    """What `VAE` and `HierarchicalVAE` share, which is all but their names for things."""

    def __init__(
        self,
        shape: int | Sequence[int],
        latent_dims: Sequence[int] | None = None,
        *,
        likelihood: str = "gaussian",
        scale: float | None = None,
        levels: int | None = None,
        beta: float = 1.0,
        classes: int | None = None,
        context_dim: int | None = None,
        encoder: Network | None = None,
        decoder: Network | None = None,
        priors: Sequence[nn.Module] | None = None,
        width: int | None = None,
        depth: int | None = None,
        seed: int | None = None,
    ) -> None:
        codec = Codec(Schema.of(shape, likelihoods.by_name(likelihood, levels)))
        contexts = ContextCodec(classes, context_dim)
        # A table's VAE has room to be its Gaussian, which `fit` then has it beat.
        roomy = likelihood == "gaussian" and suits_mixture(codec, contexts)
        roomy &= all(own is None for own in (scale, encoder, decoder, priors)) and beta == 1
        usual = defaults.latent_dim(codec.shape)
        dims = self._latent_dims(latent_dims, max(usual, codec.shape[0] * roomy), usual)
        if scale is not None:
            scale = positive("scale", scale)
            if not codec.likelihood.has_scale:
                raise ValueError(f"likelihood={likelihood!r} has no scale. Leave scale= out.")
        if priors is not None and len(priors) != len(dims) - 1:
            raise ValueError(
                f"priors needs a network for each level below the top: {len(dims) - 1} of them, "
                f"not {len(priors)}. priors[0] maps z_2 to the (mean, logvar) of z_1."
            )
        own = {"encoder": encoder, "decoder": decoder, "priors": priors}
        carried = roomy * (dims[0] + contexts.width)
        size = defaults.size(codec.shape, width, depth, diffusion=False, carried=carried)
        with seeded(seed):
            if encoder is None:
                encoder = defaults.encoder(codec.shape, sum(dims), contexts.width, size)
            if decoder is None:
                decoder = defaults.decoder(codec.shape, dims[0], contexts.width, size)
            if priors is None:
                priors = [defaults.level_prior(b, a, contexts.width) for a, b in pairwise(dims)]
        super().__init__(codec, contexts, dims, encoder, decoder, priors, scale, beta)
        options = {"scale": scale, "beta": self.beta, **size._asdict()}
        self._built(self._latent_option(dims) | options, own)

    @staticmethod
    def _latent_dims(given: Any, lowest: int, usual: int) -> tuple[int, ...]:
        if given is None:
            return (lowest, (usual + 1) // 2)
        if not isinstance(given, Sequence) or len(given) == 0:
            raise ValueError(f"latent_dims needs one size per level, as (32, 16), got {given!r}.")
        return tuple(check_int("Each size in latent_dims", size) for size in given)

    @staticmethod
    def _latent_option(dims: tuple[int, ...]) -> dict[str, Any]:
        return {"latent_dims": list(dims)}

    def _sizes_for(self, train: Source, stated: dict[str, Any]) -> dict[str, Any]:
        """Drop the latents that the table's Gaussian has no need of."""
        (ample, *above), usual = self.latent_dims, defaults.latent_dim(self.shape)
        if ample == usual or not stated.keys().isdisjoint(("latent_dim", "latent_dims")):
            return {}
        if (gaussian := self.recipe.initialize(train, math.inf)) is None:
            return {}
        sizes = range(usual, ample, LATENT_STEP)
        fewest = bisect_left(sizes, True, key=lambda v: gaussian.factor_kl(v) < MAX_FACTOR_KL)
        return self._latent_option((sizes[fewest], *above)) if fewest < len(sizes) else {}

    @property
    def recipe(self) -> Recipe:
        """A table gets warps, but no whitening, which would tie its cells."""
        codec, transforms = self.codec, Transforms.STANDARDIZATION
        if self.schema.is_table and codec.learns_units and self.fixed_scale is None:
            transforms = Transforms.WARP if codec.codes else Transforms.TAMING

        usual = self.holds_gaussians and all(p.requires_grad for p in self.parameters())
        usual &= suits_mixture(codec, self.contexts)
        objectives = {"elbo": Objective, "iwae": WeightedObjective}
        initialize = initial.fit_gaussian if usual else lambda *_: None
        return Recipe(transforms, initialize, objectives, refines=usual)

    def log_likelihood(
        self,
        x: Any,
        context: Any = None,
        *,
        samples: int | None = None,
        refine: bool = True,
        seed: int | None = None,
    ) -> Estimate:
        """Estimate log p(x) for each row by importance sampling, with its error and Pareto k.

        Args:
            samples: Draws from the guide for each row; 1024 by default.
            refine: Whether rows with poor weights are done again, with a proposal fitted to each.
        """
        return self._score(lambda *_: latent.likelihood(self, samples, refine), x, context, seed)

    def decode(self, z: Any, context: Any = None) -> TorchDistribution:
        """Return p(x | z) in the data's units, for the lowest level's z, shape (*batch, size).

        Its `mean` is the reconstruction, and its `sample()` adds the decoder's noise.
        """
        z = as_tensor(z, "z").to(self.like)
        if z.ndim == 0 or z.shape[-1] != self.latent_dims[0]:
            raise ValueError(
                f"z has shape {tuple(z.shape)}, but the decoder needs (N, {self.latent_dims[0]}). "
                "Pass a draw or the mean of what encode returns."
            )
        # Values are checked under Pyro's switch, since torch.vmap cannot branch on them.
        if check := is_validation_enabled():
            check_finite(z, "z")
        c = self.contexts.read(context, z.shape[-2] if z.ndim > 1 else None, check=check)
        with self.query():
            return self.p_data(z, self.contexts.encode(c, self.like))

    def _bound(self, samples: int | None, x: Tensor, context: Tensor | None) -> Scorer:
        return bound.Draws(self, samples).scorer()

    def _sampler(self, ending: sampling.Ending) -> sampling.Sampler:
        return sampling.levels(self, ending)

    def _complete(self, x: Tensor, context: Tensor | None, draws: int) -> Tensor:
        return imputing.from_latents(self, x, context, draws)

    def _encode(self, x: Any, context: Any) -> list[TorchDistribution]:
        x, c = self.read(x, context, training=True)
        c = self.contexts.encode(c, self.like)
        with self.query():
            evidence = self.q_evidence(self.cells(x), c)
            guides = [self.q_level(self.depth, None, evidence, c)]
            for level in range(self.depth - 1, 0, -1):
                guides.insert(0, self.q_level(level, guides[0].rsample(), evidence, c))
        return guides


class HierarchicalVAE(_Autoencoder):
    """A VAE with several learned levels, at the sites "z_1" (next to the data) to "z_<L>".

    It takes the options of `VAE`, and:

    Args:
        latent_dims: The sizes of z_1, ..., z_L.
        encoder: Returns (mean, logvar) for all levels side by side, z_1's first.
        decoder: Takes z_1.
        priors: One module per level below the top. `priors[0](z_2)` is z_1's (mean, logvar).
    """

    family = "HierarchicalVAE"

    def encode(
        self, x: Any, context: Any = None, *, seed: int | None = None
    ) -> list[TorchDistribution]:
        """Return the guide at levels 1..L, each given one draw of the level above."""
        with seeded(seed, self.like.device):
            return self._encode(x, context)


class VAE(_Autoencoder):
    """A variational autoencoder: z ~ N(0, I) at the site "z", and then x given z at "x".

    Args:
        shape: The shape of one row. Images are (C, H, W).
        latent_dim: The size of z. By default that of a row, up to 32. A Gaussian VAE of a table has
            one for each column, and `from_data` drops those beyond 32 that it has no use for.
        likelihood: "gaussian", "bernoulli", "continuous_bernoulli", "discretized", or
            "cross_entropy", which trains on grey values but is no likelihood for them.
        scale: Fixes the decoder's standard deviation, in the data's units. By default each
            cell's is learned.
        levels: How many values a "discretized" cell can take; 256 by default.
        beta: The weight of the KL term in training. It never changes what `elbo` reports.
        classes, context_dim: Make the model conditional, on a label or on covariates.
        encoder: `encoder(x)` returns (mean, logvar), each of shape (N, latent_dim).
        decoder: `decoder(z)` returns the mean, or logits, of shape (N, *shape).
        width, depth: The size of the built-in networks.
        seed: Seeds their first weights.
    """

    family = "VAE"

    def __init__(
        self, shape: int | Sequence[int], latent_dim: int | None = None, **options: Any
    ) -> None:
        super().__init__(shape, latent_dim, **options)  # type: ignore[arg-type]

    @staticmethod
    def _latent_dims(given: Any, lowest: int, usual: int) -> tuple[int, ...]:
        return (lowest if given is None else check_int("latent_dim", given),)

    @staticmethod
    def _latent_option(dims: tuple[int, ...]) -> dict[str, Any]:
        return {"latent_dim": dims[0]}

    @property
    def latent_dim(self) -> int:
        """The size of z."""
        return self.latent_dims[0]

    def site(self, level: int) -> str:
        return "z"

    def encode(self, x: Any, context: Any = None) -> TorchDistribution:
        """Return q(z | x), a diagonal Gaussian with a `mean` and `stddev` of shape (N, size)."""
        return self._encode(x, context)[0]
