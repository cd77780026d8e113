"""What every public model can do."""

from abc import abstractmethod
from typing import Any, Self

import torch
from torch import Tensor, nn

from probgen.algorithms import files, sampling
from probgen.algorithms.bayes import learned_prior
from probgen.algorithms.likelihood import bound
from probgen.algorithms.likelihood.estimate import Estimate
from probgen.algorithms.tabular import start
from probgen.algorithms.training.sources import split_indices
from probgen.chains.chain import Chain
from probgen.space.arrays import Data, as_tensor, check_finite, column_names
from probgen.space.context import infer_options


class Family(Chain):
    """A chain with the methods that users call.

    Attributes:
        family: The name under which files know the class.
        own_networks: The names of the constructor's arguments that took the user's networks.
    """

    family: str
    own_networks: list[str]

    def _built(self, options: dict[str, Any], networks: dict[str, Any]) -> None:
        """Finish a constructor, taking on the device and dtype of the user's networks."""
        contexts, likelihood = self.contexts, self.space.likelihood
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
        self.mark_untrained()

    @classmethod
    def from_data(cls, data: Any, context: Any = None, **options: Any) -> Self:
        """Build an untrained model with the shape, units and columns of the data.

        Args:
            data: A tensor, an array or a numeric DataFrame, rows first.
            context: Makes the model conditional. One integer per row is a label, and anything
                else is covariates, unless `classes` or `context_dim` says otherwise.
            options: Any of the constructor's.
        """
        x = as_tensor(data, "data")
        if x.ndim == 0 or x.numel() == 0:
            raise ValueError(f"data has shape {tuple(x.shape)}, with no rows. Pass rows first.")
        if context is not None and not (options.get("classes") or options.get("context_dim")):
            options |= infer_options(context)
        model = cls(x.shape[1:] or (1,), **options)  # type: ignore[arg-type]
        x = model.space.read(x, "data")
        # Not against the likelihood: fit's transform= may yet binarise the rows.
        check_finite(x, "data", column_names(data))
        model.space.learn([x], column_names(data))
        if start.wants_start(model):
            start.shape_units(model, *(x[rows] for rows in split_indices(len(x), None)))
        if context is not None:
            model.contexts.learn([model.contexts.read_rows(context, len(x))], column_names(context))
        return model

    def elbo(
        self, x: Any, context: Any = None, *, samples: int | None = None, seed: int | None = None
    ) -> Estimate:
        """Return the evidence lower bound of each row, with its standard error and its terms.

        Args:
            x: Rows in the data's units.
            context: A label or covariates, one per row or one for all.
            samples: About how many network evaluations to spend on each row. A VAE's default
                is 64 draws of its latents. A DDPM's is every step for small rows, and 200 for
                rows of 512 cells or more. Below T it draws steps at random, still without bias.
        """
        return bound.elbo(self, x, context, samples, seed)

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
        sampler = sampling.default(self, "mean" if mean else "draw")
        return self.space.write(sampling.sample(self, n, context, seed, sampler))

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
        sampler = sampling.default(self, "mean" if mean else "smooth")
        return learned_prior.draw(self, name, context, sampler, dtype)

    def save(self, path: files.PathLike) -> None:
        """Write the model to one safetensors file, atomically. `probgen.load` reads it."""
        contents = {
            "family": self.family,
            "options": self.options,
            "own_networks": self.own_networks,
            "dtype": str(self.like.dtype).removeprefix("torch."),
            "columns": self.space.columns,
            "context_columns": self.contexts.columns,
        }
        files.write(path, "model", contents, dict(self.state_dict()) | self._extra_tensors())

    def _extra_tensors(self) -> dict[str, Tensor]:
        """Return what a file needs besides the state dict."""
        return {}
