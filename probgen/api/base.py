"""What every public model can do."""

import logging
import math
from abc import abstractmethod
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
lazy from pandas import DataFrame

from probgen.api.blueprint import Blueprint
from probgen.bayes import learned_prior
from probgen.chains.chain import Chain
from probgen.data.arrays import Data
from probgen.data.table import Table
from probgen.storage import files
from probgen.tasks import imputing, sampling
from probgen.tasks.scoring.estimate import Estimate
from probgen.tasks.scoring.rows import Scorer, ScorerFactory, score
from probgen.training import codecs
from probgen.training.history import History
from probgen.training.recipe import Recipe
from probgen.training.sources import ArraySource, Source


class Family(Chain):
    """A chain with the methods that users call.

    Attributes:
        family: The name under which files know the class.
        own_networks: The names of the constructor's arguments that took the user's networks.
        history: That of the latest `fit`, if there was one.
        selection: How each candidate did, if `learn` chose this model.
    """

    family: str
    own_networks: list[str]
    history: History | None = None
    selection: DataFrame | None = None
    _checked = False

    def _built(self, options: dict[str, Any], networks: dict[str, Any]) -> None:
        """Finish a constructor, taking on the device and dtype of the user's networks."""
        contexts, likelihood = self.contexts, self.codec.likelihood
        self.options = {
            "shape": list(self.shape),
            "likelihood": likelihood.name,
            "levels": likelihood.levels,
            "classes": contexts.classes,
            "context_dim": contexts.context_dim,
            **options,
        }
        self.own_networks = [name for name, network in networks.items() if network is not None]
        prefixes = tuple(f"{name}." for name in self.own_networks)
        if any(isinstance(p, nn.UninitializedParameter) for p in self.parameters()):
            raise ValueError("A lazy layer has no weights yet. Call the network once first.")
        like = next(
            (p for key, p in self.named_parameters() if key.startswith(prefixes)), self.like
        )
        self.to(like.device, like.dtype)
        self.mark_trained(False)

    @classmethod
    def from_data(
        cls,
        data: Any,
        context: Any = None,
        *,
        types: Any = None,
        groups: Any = None,
        **options: Any,
    ) -> Self:
        """Build an untrained model with the shape, units and columns of the data.

        Args:
            data: A tensor, an array or a DataFrame, rows first, with NaN in any missing cell.
            context: Makes the model conditional. One integer per row is a label, and other numbers
                are covariates, unless `classes` or `context_dim` says otherwise. Text is labels.
            types: Overrides the inferred types of a DataFrame's columns, by name or all at once:
                "real", "continuous", "positive", "count", "bounded:LOW:HIGH", "boolean",
                "ordinal", "categorical", "date", "date:FORMAT" or "ignore".
            groups: As in `fit`. What the model stores then rests on five groups, not five rows.
            options: Any of the constructor's.
        """
        plan = Blueprint.of(data, context, types, options, groups)
        model = plan.build(cls)
        train = model.fit_codecs(data, context, groups)
        if sizes := model._sizes_for(train, plan.options):
            first, model = model, plan.build(cls, **sizes)
            model.codec, model.contexts = first.codec, first.contexts
        return model

    def fit_codecs(
        self, data: Any, context: Any, groups: Any, deadline: float = math.inf
    ) -> Source:
        """Fit them to rows that the likelihood need not yet take. Returns those to train on."""
        source = ArraySource(self, data, context, None, "data", checked=False, groups=groups)
        train, held = source.split(None)
        fitted = codecs.fitted(
            self.recipe.transforms, source, train, held, anew=False, deadline=deadline
        )
        self.codec, self.contexts = fitted
        return train

    def _sizes_for(self, train: Source, stated: dict[str, Any]) -> dict[str, Any]:
        """Return options that suit these rows better than the constructor's defaults do."""
        return {}

    @property
    def types(self) -> Table | None:
        """The types of the columns, if the model was built from a DataFrame. Print it to see."""
        return self.schema.table

    @property
    @abstractmethod
    def recipe(self) -> Recipe:
        """What it asks of `fit`."""

    def _note_if_untrained(self) -> None:
        """Say, once, that a result comes from the built-in networks' random first weights."""
        if not (self._checked or self.own_networks or self.trained) and self.recipe.objectives:
            logging.getLogger("probgen").warning(
                "This %s has not been trained. Call probgen.fit(model, data) first.", self.family
            )
        self._checked = True

    def elbo(
        self, x: Any, context: Any = None, *, samples: int | None = None, seed: int | None = None
    ) -> Estimate:
        """Return the evidence lower bound of each row, with its standard error and its terms.

        Args:
            x: Rows in the data's units.
            context: A label or covariates, one per row or one for all.
            samples: About how many network evaluations to spend on each row. A VAE's default
                is 64 draws of its latents. A DDPM's is every step for small rows, falling to
                200 at 512 cells. Below T it draws steps at random, still without bias.
                A Mixture's guide is exact, so its bound is its `log_likelihood`.
        """
        return self._score(partial(self._bound, samples), x, context, seed)

    @abstractmethod
    def log_likelihood(
        self, x: Any, context: Any = None, *, samples: int | None = None, seed: int | None = None
    ) -> Estimate:
        """Return the best estimate of log p(x) for each row. Its `method` says what kind it is."""

    def sample(
        self, n: int = 1, context: Any = None, *, mean: bool = False, seed: int | None = None
    ) -> Data:
        """Draw n rows in the data's units: a tensor, or a DataFrame if built from one.

        With `mean=True` each row is the decoder's mean, and so no longer a draw of p(x).
        """
        self._note_if_untrained()
        sampler = self._sampler("mean" if mean else "draw")
        return self.schema.write(sampling.sample(self, n, context, seed, sampler), draws=not mean)

    def prior(
        self,
        name: str,
        context: Any = None,
        *,
        mean: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Draw one row inside a Pyro model, or one for each entry of the plates around the call.

        The latent site "<name>.noise" is standard normal, and the deterministic site `name` is the
        row that `sample` would make of it. No gradient reaches the model's weights.

        Args:
            context: A label or covariates, which may be latent.
            mean: End on the decoder's mean, which leaves its noise out of the latents.
            dtype: Of the result and the noise; torch's default if None.

        Returns:
            A tensor of shape (*plates, *shape), in the data's units. A binary cell is its
            probability of being 1, and a discretized one is not yet rounded.
        """
        self._note_if_untrained()
        sampler = self._sampler("mean" if mean else "smooth")
        return learned_prior.draw(self, name, context, sampler, dtype)

    def impute(
        self, x: Any, context: Any = None, *, draws: int = 100, seed: int | None = None
    ) -> Any:
        """Draw the missing cells of x, marked by NaN, given the others, which stay as they are.

        Returns:
            A tensor of shape (draws, *x.shape), or for a DataFrame a list of completed copies.
        """
        self._note_if_untrained()
        return imputing.impute(self, self._complete, x, context, draws, seed)

    def save(self, path: files.PathLike) -> None:
        """Write the model to one safetensors file, atomically. `probgen.load` reads it."""
        contents = {
            "family": self.family,
            "options": self.options | {"beta": self.beta}
            if "beta" in self.options
            else self.options,
            "own_networks": self.own_networks,
            # With no units set, it may hold a network that was trained on the data as it is.
            "untrained": not self.trained and self.codec.fitted,
            "dtype": str(self.like.dtype).removeprefix("torch."),
            "columns": self.schema.columns,
            "context_columns": self.contexts.columns,
            # Without the time, so that one run always gives one file.
            "history": self.history and asdict(self.history) | {"seconds": 0.0},
            "selection": None if self.selection is None else self.selection.to_dict("index"),
            "table": self.types and self.types.to_json(),
            "context_table": self.contexts.table and self.contexts.table.to_json(),
        }
        files.write(path, "model", contents, dict(self.state_dict()) | self.fixed_tensors())

    def _score(self, factory: ScorerFactory, x: Any, context: Any, seed: int | None) -> Estimate:
        self._note_if_untrained()
        return score(self, factory, x, context, seed)

    @abstractmethod
    def _bound(self, samples: int | None, x: Tensor, context: Tensor | None) -> Scorer:
        """Return the scorer behind `elbo`, for these rows."""

    @abstractmethod
    def _sampler(self, ending: sampling.Ending) -> sampling.Sampler:
        """Return the sampler of the distribution that the model stands for."""

    @abstractmethod
    def _complete(self, x: Tensor, context: Tensor | None, draws: int) -> Tensor:
        """An `imputing.Completer`."""
