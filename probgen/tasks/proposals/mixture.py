"""Points within the boxes of a diffusion's rows, for importance sampling."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probgen.chains.base_mixture import BaseMixture
from probgen.chains.chain import Chain
from probgen.chains.diffusion import DiffusionChain
from probgen.maths import ghk
from probgen.maths.cells import Cells
from probgen.maths.mixture import Components
from probgen.maths.weights import log_mean, resample
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.seeding import seeded
from probgen.tabular import censored
from probgen.tabular.sample import Sample
from probgen.tasks import sampling
from probgen.tasks.importance import relative_variance

MODEL_DRAWS = 12_000
MIN_CANDIDATES = 64


class Points(NamedTuple):
    """Some points for each of N rows.

    The mean over a row's points of exp(offset + log_jacobian) * the model's internal density is an
    unbiased estimate of the row's likelihood, in the data's units.
    """

    x: Tensor  # (N, n, D), internal, in float64.
    offset: Tensor  # (N, n)
    variance: Tensor  # (N,): that of the error which a row's offsets share.
    log_jacobian: Tensor  # (N,)


def flattened(chain: Chain, points: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the points of all rows as the network takes them, each with its row's context."""
    n = points.shape[1]
    repeated = None if context is None else context.repeat_interleave(n, 0)
    return points.flatten(0, 1).to(chain.like), repeated


class UniformProposal:
    """Points drawn uniformly within intervals. It cannot fill gaps."""

    def __init__(self, chain: DiffusionChain) -> None:
        self.codec = chain.codec

    def __call__(self, x: Tensor, context: Tensor | None, n: int) -> Points:
        cells = self.codec.points(x[:, None].expand(-1, n, *x.shape[1:]), torch.float64)
        broken = cells.log_jacobian == -math.inf
        zeros = torch.zeros_like(cells.log_jacobian[:, 0])
        offset = cells.log_jacobian.masked_fill(broken, 0)
        return Points(cells.middle, offset, zeros, zeros.masked_fill(broken[:, 0], -math.inf))


class MixtureProposal:
    """Points from a Gaussian mixture that is close to the model, and can be conditioned exactly.

    That is the model's own base, if it has one. Otherwise it is fitted to draws of the model.
    """

    def __init__(self, chain: Chain, context: Tensor | None) -> None:
        self.chain, self.free = chain, chain.codec.free
        self.base = chain.base if chain.base.fitted else self._fitted(context)

    def __call__(self, x: Tensor, context: Tensor | None, n: int) -> Points:
        codec = self.chain.codec
        law, cells = self.base.warped_law(context, codec), codec.boxes(x)
        points, log_weights = self._draw(law, cells, n)
        offset = log_mean(log_weights)[:, None] - law.log_prob(points) + codec.whitening.log_det
        variance = relative_variance(log_weights) / log_weights.shape[1]
        return Points(self._internal(points), offset, variance, cells.log_jacobian)

    def sample(self, x: Tensor, context: Tensor | None, n: int) -> Tensor:
        """Return just the points, in any order, without the work of their offsets."""
        codec = self.chain.codec
        points, _ = self._draw(self.base.warped_law(context, codec), codec.boxes(x), n)
        order = torch.rand(points.shape[:2], device=x.device).argsort(1)
        return self._internal(points.take_along_dim(order[..., None], 1))

    def _draw(self, law: Components, cells: Cells, n: int) -> tuple[Tensor, Tensor]:
        """Return warped points of the free cells, and weights whose mean is each box's mass."""
        exact = bool(cells.exact.all())
        size = n if exact else max(4 * n, MIN_CANDIDATES)
        points, log_weights, _ = ghk.draw(law, cells.columns(self.free), size)
        if not exact:
            points = points.take_along_dim(resample(log_weights, n)[..., None], 1)
        return points, log_weights

    def _internal(self, points: Tensor) -> Tensor:
        warped = points.new_zeros(*points.shape[:2], len(self.free))
        warped[..., self.free] = points
        return self.chain.codec.whitening(warped)

    def _fitted(self, context: Tensor | None) -> BaseMixture:
        chain: Any = self.chain
        device, draws = chain.like.device, []
        sampler = sampling.diffusion(chain, None, None, "internal")
        with seeded(0, device), chain.mode(training=False):
            given = chain.contexts.encode(context, chain.like)
            if given is not None:
                given = given[torch.randint(len(given), (MODEL_DRAWS,), device=device)]
            for chunk in pieces(MODEL_DRAWS, chunk_rows(chain)):
                noise = sampling.fresh_noise(chain, chunk.stop - chunk.start)
                x = sampler.run(noise, take(given, chunk))
                draws.append(chain.codec.whitening.inverse(x)[:, self.free])
        if not (rows := torch.cat(draws).cpu()).isfinite().all():
            raise ValueError("The model's draws are NaN. Train it again, with a smaller lr=.")
        base = BaseMixture(chain.base.given).to(device)
        ensemble = censored.fit(Sample.of(rows), None if given is None else given[:, : base.given])
        base.set(*ensemble.flattened(), chain.codec)
        return base
