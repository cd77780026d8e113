"""The Gaussian mixture, as a model of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from probgen.api.base import Family, scores
from probgen.chains.mixture import MixtureChain
from probgen.data.context import ContextSpace
from probgen.data.rows import RowSpace
from probgen.maths import likelihoods
from probgen.tabular import setup
from probgen.tasks import imputing, sampling
from probgen.tasks.scoring import boxes
from probgen.tasks.scoring.estimate import Estimate


class Mixture(MixtureChain, Family):
    """A mixture of Gaussians: a component at the site "z", and then x given it at "x".

    `fit` runs EM, and chooses the number of components and their tails by cross-validation.
    Densities and conditionals have closed forms.

    Args:
        shape: The number of columns, up to 256.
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
        space = RowSpace(shape, likelihoods.by_name(likelihood, levels))
        contexts = ContextSpace(classes, context_dim)
        if likelihood != "gaussian" or not setup.suits_mixture(space, contexts):
            raise ValueError(
                f"A Mixture takes a table of up to {setup.MAX_COLUMNS} columns, given as many at "
                'most, with likelihood="gaussian". Use a VAE or a DDPM for other data.'
            )
        super().__init__(space, contexts, bool(single))
        self._built({"single": self.single}, {})

    @scores
    def log_likelihood(
        self, x: Any, context: Any = None, *, samples: int | None = None, seed: int | None = None
    ) -> Estimate:
        """Return log p(x) for each row: exactly, or with its error if some cells are intervals.

        Args:
            samples: Draws within each row's intervals; 64 by default, and more where that is poor.
        """
        return boxes.log_likelihood(self, x, context, samples, seed, terms=False)

    def _bound(self, x: Any, context: Any, samples: int | None, seed: int | None) -> Estimate:
        return boxes.log_likelihood(self, x, context, samples, seed, terms=True)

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
