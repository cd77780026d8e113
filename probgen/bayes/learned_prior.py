"""A trained model as a prior: standard normal noise at a latent site, and the row made of it."""

import math
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.distributions import Delta, Normal
from pyro.distributions.util import is_validation_enabled
from pyro.poutine.runtime import effectful
from torch import Tensor

from probgen.algorithms.sampling import Sampler
from probgen.chains.chain import Chain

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
        rest, batch = noise.to(chain.like), noise.shape[:-1]

        def take(shape: tuple[int, ...]) -> Tensor:
            nonlocal rest
            part, rest = rest[..., : math.prod(shape)], rest[..., math.prod(shape) :]
            return part.reshape(*batch, *shape)

        with chain.frozen():
            return sampler.run(take, chain.contexts.encode(context, chain.like)).to(dtype)

    # Each context gets noise of its own. The user's plates broadcast it further.
    zero = chain.like.new_zeros(() if context is None else context.shape[:-1], dtype=dtype)
    standard = Normal(zero[..., None], 1).expand((*zero.shape, sampler.size)).to_event(1)
    site = f"{name}.noise"
    noise = pyro.sample(site, standard, infer={"noise_of": name})  # type: ignore[arg-type]
    x = _generate(generate, noise, context, name=site)
    assert x is not None
    # As pyro.deterministic, which has no place for the columns' names.
    infer: Any = {"_deterministic": True, "columns": chain.space.columns}
    return pyro.sample(name, Delta(x, event_dim=len(chain.shape)).mask(False), obs=x, infer=infer)


@effectful(type="generate")
def _generate(generate: Map, noise: Tensor, context: Tensor | None) -> Tensor:
    """A Pyro effect, so that `posterior` can run this part for all its draws at once."""
    return generate(noise, context)
