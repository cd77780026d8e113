"""Drawing from a Gaussian mixture within a box, and its mass there.

Within a component, the cells are drawn in turn, each from its Gaussian given those before, cut to
its interval. The product of the intervals' chances is an unbiased estimate of the box's (the
Geweke-Hajivassiliou-Keane simulator). The narrowest cells go first, so the estimate hardly varies,
and it is exact if every cell is a point or missing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from probgen.maths import truncated
from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.maths.mixture import Components
from probgen.maths.region import Region

# With intervals, this share of the draws goes to components that a pilot may have misjudged.
DEFENCE = 0.1
MAX_NUMBERS = 1 << 22


class Draws(NamedTuple):
    """The mean weight is the box's mass, or its density in the cells that are points."""

    points: Tensor  # (N, draws, D), within each row's box.
    log_weights: Tensor  # (N, draws)
    posterior: Tensor  # (N, K), of the components. With intervals it is a rough estimate.


def draw(law: Components, region: Region, draws: int) -> Draws:
    law = law._replace(covariances=law.definite().components().covariances)
    (k, dim), n = law.means.shape[-2:], len(region)
    size = max(1, MAX_NUMBERS // (dim * (k * dim + 4 * draws)))
    chunks = (slice(i, i + size) for i in range(0, n, size))
    found = [_draw(law.of_rows(rows), region[rows], draws) for rows in chunks]
    return Draws(*map(torch.cat, zip(*found, strict=True)))


def _draw(law: Components, region: Region, draws: int) -> Draws:
    widths = (region.upper - region.lower).nan_to_num(posinf=1e300)
    # All narrow cells count alike, so that rows share their order, and with it the factorisation.
    rank = (widths > 0).int() + (widths > 0.5) + (widths > 1e299) + region.missing
    orders, which = rank.argsort(dim=1, stable=True).unique(dim=0, return_inverse=True)
    covariances = law.covariances[:, orders[:, :, None], orders[:, None, :]].transpose(0, 1)
    roots, order, n = torch.linalg.cholesky(covariances), orders[which], len(region)
    means = law.means.expand(n, -1, -1).take_along_dim(order[:, None], 2)
    priors = law.weights.log().expand(n, -1)
    lower, upper = region.lower.gather(1, order), region.upper.gather(1, order)

    def in_turn(
        component: Tensor, cut: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        x = means.take_along_dim(component[..., None], 1)
        z, log_weights = torch.zeros_like(x), priors.gather(1, component)
        for j in range(x.shape[-1]):
            row = roots[:, :, j, : j + 1][which[:, None], component]
            centre, scale = x[..., j] + (row[..., :j] * z[..., :j]).sum(-1), row[..., j]
            low, high = ((end[:, j, None] - centre) / scale for end in (lower, upper))
            point = (lower[:, j] == upper[:, j])[:, None]
            z[..., j], gain = low, -low.square() / 2 - LOG_ROOT_2PI - scale.log()
            if not point.all():
                inside, log_mass = cut(low, high)
                z[..., j], gain = (
                    torch.where(point, low, inside),
                    torch.where(point, gain, log_mass),
                )
            x[..., j], log_weights = centre + scale * z[..., j], log_weights + gain
        return x.clamp(lower[:, None], upper[:, None]), log_weights

    every = torch.arange(priors.shape[1], device=lower.device).expand(len(region), -1)
    pilot = in_turn(every, _roughly)[1]
    chances = pilot.softmax(1)
    if not region.exact.all():
        chances = torch.lerp(chances, (pilot / 4).softmax(1), DEFENCE)
    component = torch.multinomial(chances.nan_to_num(1), draws, replacement=True)
    x, log_weights = in_turn(component, _exactly)
    log_weights = (log_weights - chances.gather(1, component).log()).nan_to_num(-math.inf)
    return Draws(x.take_along_dim(order.argsort(1)[:, None], 2), log_weights, pilot.softmax(1))


def _exactly(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    return truncated.draw(low, high), truncated.log_mass(low, high)


def _roughly(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Guess a standard normal's mean and log mass in an interval, with no special function."""
    nearest = low.clamp(min=0) + high.clamp(max=0)
    width = (high - low).minimum(math.sqrt(2 * math.pi) / (1 + nearest.abs())).clamp(min=1e-300)
    margin = width.clamp(max=1) / 2
    z = (low + margin).clamp(min=0) + (high - margin).clamp(max=0)
    return z, width.log() - z.square() / 2 - LOG_ROOT_2PI
