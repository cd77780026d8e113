"""A trained model as a prior: standard normal noise at a latent site, and the row made of it."""

import math
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.distributions import Delta, Normal
from pyro.distributions.util import is_validation_enabled
from pyro.ops.provenance import detach_provenance, get_provenance, track_provenance
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor

from probgen.chains.chain import Chain
from probgen.tasks.sampling import Sampler

# Maps noise, and a context in its own units, to rows.
Map = Callable[[Tensor, Tensor | None], Tensor]


def draw(
    chain: Chain, name: str, context: Any, sampler: Sampler, dtype: torch.dtype | None
) -> Tensor:
    """Add the sites "<name>.noise" and `name` to the Pyro program that is running."""
    if not isinstance(name, str) or not name:
        raise ValueError(f'prior needs the name of its site, as in prior("x"), got {name!r}.')
    dtype = dtype or torch.get_default_dtype()
    context = chain.contexts.read_batch(context, check=is_validation_enabled())

    def generate(noise: Tensor, context: Tensor | None) -> Tensor:
        # render_model traces tensors of a class whose shapes are not torch's. The networks get
        # plain ones, and the row depends on whatever the noise and the context do.
        sources = get_provenance(noise) | get_provenance(context)
        noise, context = detach_provenance(noise), detach_provenance(context)  # type: ignore[type-var]
        rest, batch = noise.to(chain.like), noise.shape[:-1]

        def take(shape: tuple[int, ...]) -> Tensor:
            nonlocal rest
            part, rest = rest[..., : math.prod(shape)], rest[..., math.prod(shape) :]
            return part.reshape(*batch, *shape)

        with chain.frozen():
            x = sampler.run(take, chain.contexts.encode(context, chain.like)).to(dtype)
        return track_provenance(x, sources)

    # Each context gets noise of its own. The user's plates broadcast it further.
    zero = chain.like.new_zeros(() if context is None else context.shape[:-1], dtype=dtype)
    standard = Normal(zero[..., None], 1).expand((*zero.shape, sampler.size)).to_event(1)
    site, marks = f"{name}.noise", {"noise_of": name}
    if sampler.latent is not None:
        with chain.query():
            given = chain.contexts.encode(detach_provenance(context), chain.like)
        standard, site, marks = sampler.latent(given, dtype), f"{name}.latent", {"latent_of": name}
    guard = _RowGuard(name, chain.codec.standardization.scale)
    with guard:
        noise = pyro.sample(site, standard, infer=marks)  # type: ignore[arg-type]
    x = _generate(generate, noise, context, name=site)
    assert x is not None
    # As pyro.deterministic, which has no place for the columns' names.
    infer: Any = {"_deterministic": True, "columns": chain.schema.columns}
    row, guard.row = Delta(x, event_dim=len(chain.shape)).mask(False), x
    with guard:
        return pyro.sample(name, row, obs=x, infer=infer)


class _RowGuard(Messenger):
    """Watches the noise's site and then the row's, and refuses data at the row's.

    Attributes:
        row: What the noise makes, once that is known.
    """

    def __init__(self, name: str, spread: Tensor) -> None:
        self.name, self.spread = name, spread
        self.row: Tensor | None = None
        self.noise_given = False

    def _pyro_post_sample(self, message: Any) -> None:
        if self.row is None:
            self.noise_given = message["is_observed"]
            return
        value, row = detach_provenance(message["value"]), detach_provenance(self.row)
        intervened = message["stop"] and "_intervener_id" in message
        # Predictive masks the whole model: it takes no density, and only passes values on.
        unscored = message["mask"] is False or not message["is_observed"]
        if value is row or intervened or unscored or self._restates(value, row):
            return
        raise ValueError(
            f"The site {self.name!r} cannot be conditioned on: it is a deterministic function of "
            f"'{self.name}.noise', with no density, so the data would be ignored. Observe the row "
            'through a likelihood with noise, as in pyro.sample("y", Normal(row, sd).to_event(1), '
            "obs=data). To fill in a row from its known cells, use the model's impute; to score "
            "rows, its log_likelihood; to set the row without inferring anything, poutine.do."
        )

    def _restates(self, value: Any, row: Tensor) -> bool:
        """Whether this is the row of the given noise, as in a saved draw that holds both."""
        if not self.noise_given or not isinstance(value, Tensor):
            return False
        try:
            gap = (value.to(row) - row).abs()
        except RuntimeError:  # Their shapes do not match.
            return False
        if torch._C._functorch.is_batchedtensor(gap):  # torch.vmap cannot branch on it.
            return True
        return bool((gap <= 1e-2 * self.spread.to(row) + 1e-4 * row.abs()).all())


@effectful(type="generate")
def _generate(generate: Map, noise: Tensor, context: Tensor | None) -> Tensor:
    """A Pyro effect, so that `posterior` can leave the networks in their own precision."""
    return generate(noise, context)
