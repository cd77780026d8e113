"""The Gaussian mixture, as a model of its own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probgen.api.base import Family
from probgen.chains.base_mixture import suits_mixture
from probgen.chains.mixture import MixtureChain
from probgen.data.codec import Codec
from probgen.data.context import ContextCodec
from probgen.data.schema import MAX_TABLE_COLUMNS, Schema
from probgen.maths import likelihoods
from probgen.tasks import imputing, sampling
from probgen.tasks.scoring import boxes
from probgen.tasks.scoring.estimate import Estimate
from probgen.tasks.scoring.rows import Scorer
from probgen.training import initial
from probgen.training.recipe import Recipe, Transforms


class Mixture(MixtureChain, Family):
    """A mixture of Gaussians: a component at the site "z", and then x given it at "x".

    `fit` runs EM, and chooses the number of components and their tails by cross-validation.
    Densities and conditionals have closed forms.

    Args:
        shape: The number of columns, up to 1024.
        classes, context_dim: Make the model conditional, on a label or on covariates.
        single: Fit one plain Gaussian, as a yardstick.
        likelihood, levels, seed: Are there to match the other families. Only "gaussian" is taken.
    """

    family = "Mixture"

    def __init__(
        self,
        shape: int | Sequence[int],
        *,
        classes: int | None = None,
        context_dim: int | None = None,
        single: bool = False,
        likelihood: str = "gaussian",
        levels: int | None = None,
        seed: int | None = None,
    ) -> None:
        codec = Codec(Schema.of(shape, likelihoods.by_name(likelihood, levels)))
        contexts = ContextCodec(classes, context_dim)
        if likelihood != "gaussian" or not suits_mixture(codec, contexts):
            raise ValueError(
                f"A Mixture takes a table of up to {MAX_TABLE_COLUMNS} columns, given as many at "
                'most, with likelihood="gaussian". Use a VAE or a DDPM for other data.'
            )
        super().__init__(codec, contexts)
        self._built({"single": bool(single)}, {})

    @property
    def recipe(self) -> Recipe:
        single = self.options["single"]
        transforms = Transforms.STANDARDIZATION if single else Transforms.WARP
        return Recipe(transforms, partial(initial.fit_mixture, of_boxes=True, single=single))

    def log_likelihood(
        self, x: Any, context: Any = None, *, samples: int | None = None, seed: int | None = None
    ) -> Estimate:
        """Return log p(x) for each row: exactly, or with its error if some cells are intervals.

        Args:
            samples: Draws within each row's intervals; 64 by default, and more where that is poor.
        """
        return self._score(
            lambda *_: boxes.likelihood(self, samples, terms=False), x, context, seed
        )

    def _bound(self, samples: int | None, x: Tensor, context: Tensor | None) -> Scorer:
        return boxes.likelihood(self, samples, terms=True)

    def _sampler(self, ending: sampling.Ending) -> sampling.Sampler:
        return sampling.components(self, ending)

    def _complete(self, x: Tensor, context: Tensor | None, draws: int) -> Tensor:
        self.check_fitted()
        return imputing.from_mixture(self, x, context, draws)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """It has no networks, and stays in float64 whatever it is cast to."""
        super()._apply(fn, recurse)
        self.like = self.like.to(torch.float64)
        return self
