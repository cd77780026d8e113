"""Points within the boxes of a diffusion's rows, for importance sampling."""

from typing import NamedTuple

import torch
from torch import Tensor

from probgen.algorithms import sampling
from probgen.algorithms.chunks import chunk_rows, pieces, take
from probgen.algorithms.gaps.filling import JITTER
from probgen.algorithms.tabular import mixtures
from probgen.algorithms.tabular.sample import Sample
from probgen.chains.chain import Chain
from probgen.chains.diffusion import DiffusionChain
from probgen.maths import restricted
from probgen.maths.mixture import Parts
from probgen.maths.region import Region
from probgen.maths.weights import log_mean, resample
from probgen.seeding import seeded

MODEL_DRAWS = 12_000
LEAST_CANDIDATES = 64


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
        offset = torch.as_tensor(self.space.log_jacobian(x, u))
        points = self.space.internal(x, torch.float64, u)
        assert isinstance(points, Tensor)
        return Points(points, offset, torch.zeros_like(offset[:, 0]))


class StandIn:
    """Points from a Gaussian mixture that is close to the model, and can be conditioned exactly.

    That is an unconditional model's own base, if it has one. Otherwise it is fitted to draws of
    the model, side by side with their contexts.
    """

    def __init__(self, chain: DiffusionChain, context: Tensor | None) -> None:
        self.chain, units = chain, chain.space.units
        self.free = units.scale > 0
        if not chain.base.fitted or context is not None:
            self.parts = self._fitted(chain.contexts.encode(context, chain.like))
            return
        parts = chain.base.get(torch.float64).parts()
        if len(units.whitening):
            parts = parts.mapped(units.colouring, units.centre)
        self.parts = parts.within(self.free)

    def __call__(self, x: Tensor, context: Tensor | None, n: int) -> Points:
        space, units = self.chain.space, self.chain.space.units
        region = space.region(x)
        planes = region.planes[..., self.free]
        if context is not None:
            planes = torch.cat([planes, context.double()[:, None].expand(-1, 3, -1)], -1)
        exact = bool((region.point | region.missing).all())
        size = n if exact else max(4 * n, LEAST_CANDIDATES)
        points, log_weights = restricted.draw(self.parts, Region(planes), size)
        log_mass = log_mean(log_weights)[:, None]
        variance = (log_weights - log_mass).exp().var(1, correction=int(size > 1)) / size
        if not exact:
            points = points.take_along_dim(resample(log_weights, n)[..., None], 1)
        offset = log_mass - self.parts.log_prob(points.flatten(0, 1)).view(len(x), n)
        warped = points.new_zeros(len(x), n, len(self.free))
        warped[..., self.free] = points[..., : units.dim]
        jacobian = torch.as_tensor(space.log_jacobian(x), dtype=offset.dtype, device=x.device)
        return Points(units.whitened(warped), offset + jacobian[..., None], variance)

    def _fitted(self, contexts: Tensor | None) -> Parts:
        chain, device, found = self.chain, self.chain.like.device, []
        sampler = sampling.diffusion(chain, None, None, "internal")
        with seeded(0, device), chain.mode(training=False):
            for some in pieces(MODEL_DRAWS, chunk_rows(chain)):
                n = some.stop - some.start
                given = (
                    take(contexts, torch.randint(len(contexts), (n,), device=device))
                    if contexts is not None
                    else None
                )
                x = sampler.run(sampling.fresh_noise(chain, n), given)
                x = chain.space.units.coloured(x)[:, self.free]
                found.append(
                    x
                    if given is None
                    else torch.cat([x, given + JITTER * torch.randn_like(given)], 1)
                )
        rows = torch.cat(found).cpu()
        if not rows.isfinite().all():
            raise ValueError("The model's draws are NaN. Train it again, with a smaller lr=.")
        return Parts(*(v.to(device) for v in mixtures.stacked(Sample.of(rows))))
