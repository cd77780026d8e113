"""Points within the boxes of a diffusion's rows, for importance sampling."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from probgen.chains.base_mixture import BaseMixture
from probgen.chains.chain import Chain
from probgen.chains.diffusion import DiffusionChain
from probgen.maths import ghk
from probgen.maths.mixture import Components
from probgen.maths.region import Region
from probgen.maths.weights import log_mean, resample
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.seeding import seeded
from probgen.tabular import censored
from probgen.tabular.sample import Sample
from probgen.tasks import sampling

MODEL_DRAWS = 12_000
MIN_CANDIDATES = 64


class Points(NamedTuple):
    """Some points for each of N rows.

    The mean over a row's points of exp(offset) * the model's internal density is an unbiased
    estimate of the row's likelihood, in the data's units.
    """

    x: Tensor  # (N, n, D), internal, in float64.
    offset: Tensor  # (N, n)
    variance: Tensor  # (N,): that of the error which a row's offsets share.


def flattened(chain: Chain, points: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the points of all rows as the network takes them, each with its row's context."""
    n = points.shape[1]
    repeated = None if context is None else context.repeat_interleave(n, 0)
    return points.flatten(0, 1).to(chain.like), repeated


class Evenly:
    """Points spread evenly over intervals. It cannot fill gaps."""

    def __init__(self, chain: DiffusionChain) -> None:
        self.space = chain.space

    def __call__(self, x: Tensor, context: Tensor | None, n: int) -> Points:
        x = x[:, None].expand(-1, n, -1)
        u = torch.rand_like(x, dtype=torch.float64)
        offset = torch.zeros_like(u[..., 0]) + self.space.log_jacobian(x, u)
        points = self.space.internal(x, torch.float64, u)
        assert isinstance(points, Tensor)
        return Points(points, offset, torch.zeros_like(offset[:, 0]))


class MixtureProposal:
    """Points from a Gaussian mixture that is close to the model, and can be conditioned exactly.

    That is the model's own base, if it has one. Otherwise it is fitted to draws of the model.
    """

    def __init__(self, chain: Chain, context: Tensor | None) -> None:
        self.chain, self.free = chain, chain.space.units.scale > 0
        self.base = chain.base if chain.base.fitted else self._fitted(context)

    def __call__(self, x: Tensor, context: Tensor | None, n: int) -> Points:
        law = self.base.warped_law(context, self.chain.space.units)
        points, log_mass, variance = self._draw(law, x, n)
        offset = log_mass - law.log_prob(points)
        jacobian = torch.as_tensor(
            self.chain.space.log_jacobian(x), dtype=offset.dtype, device=x.device
        )
        return Points(self._internal(points), offset + jacobian[..., None], variance)

    def sample(self, x: Tensor, context: Tensor | None, n: int) -> Tensor:
        """Return just the points, without the work of their offsets."""
        law = self.base.warped_law(context, self.chain.space.units)
        return self._internal(self._draw(law, x, n)[0])

    def _draw(self, law: Components, x: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return warped points of the free cells, each box's log mass, and its variance."""
        region = self.chain.space.region(x)
        exact = bool(region.exact.all())
        size = n if exact else max(4 * n, MIN_CANDIDATES)
        points, log_weights, _ = ghk.draw(law, Region(region.planes[..., self.free]), size)
        log_mass = log_mean(log_weights)[:, None]
        variance = (log_weights - log_mass).exp().var(1, correction=int(size > 1)) / size
        if not exact:
            points = points.take_along_dim(resample(log_weights, n)[..., None], 1)
        return points, log_mass, variance

    def _internal(self, points: Tensor) -> Tensor:
        warped = points.new_zeros(*points.shape[:2], len(self.free))
        warped[..., self.free] = points
        return self.chain.space.units.whitened(warped)

    def _fitted(self, context: Tensor | None) -> BaseMixture:
        chain: Any = self.chain
        device, found = chain.like.device, []
        sampler = sampling.diffusion(chain, None, None, "internal")
        with seeded(0, device), chain.mode(training=False):
            given = chain.contexts.encode(context, chain.like)
            if given is not None:
                given = given[torch.randint(len(given), (MODEL_DRAWS,), device=device)]
            for some in pieces(MODEL_DRAWS, chunk_rows(chain)):
                noise = sampling.fresh_noise(chain, some.stop - some.start)
                x = sampler.run(noise, take(given, some))
                found.append(chain.space.units.coloured(x)[:, self.free])
        if not (rows := torch.cat(found).cpu()).isfinite().all():
            raise ValueError("The model's draws are NaN. Train it again, with a smaller lr=.")
        base = BaseMixture(chain.base.given).to(device)
        ensemble = censored.fit(Sample.of(rows), None if given is None else given[:, : base.given])
        base.set(*ensemble.flattened(), chain.space.units)
        return base
