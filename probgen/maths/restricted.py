"""Drawing from a Gaussian mixture within a box, and its mass there.

Within a part, the cells are drawn in turn, each from its Gaussian given those before, cut to its
interval. The product of the intervals' chances is an unbiased estimate of the box's (the
Geweke-Hajivassiliou-Keane simulator). The narrowest cells go first, so the estimate hardly varies,
and it is exact if every cell is a point or missing.
"""

import math

import torch
from torch import Tensor

from probgen.maths import truncated
from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.maths.mixture import Parts
from probgen.maths.region import Region

# With intervals, this share of the draws goes to parts that a pilot may have misjudged.
DEFENCE = 0.1
MOST_NUMBERS = 1 << 22


def draw(parts: Parts, region: Region, draws: int) -> tuple[Tensor, Tensor]:
    """Return points in each row's box, (N, draws, D), and log weights, (N, draws).

    The mean weight is the box's mass, or its density in the cells that are points.
    """
    (k, dim), n = parts.means.shape, len(region)
    rows = max(1, MOST_NUMBERS // (dim * (k * dim + 4 * draws)))
    found = [_draw(parts, region[i : i + rows], draws) for i in range(0, n, rows)]
    return torch.cat([x for x, _ in found]), torch.cat([weights for _, weights in found])


def _draw(parts: Parts, region: Region, draws: int) -> tuple[Tensor, Tensor]:
    widths = (region.upper - region.lower).nan_to_num(posinf=1e300)
    # All narrow cells count alike, so that rows share their order, and with it the factorisation.
    rank = (widths > 0).int() + (widths > 0.5) + (widths > 1e299) + region.missing
    orders, which = rank.argsort(dim=1, stable=True).unique(dim=0, return_inverse=True)
    covariances = parts.covariances[:, orders[:, :, None], orders[:, None, :]].transpose(0, 1)
    roots, means = torch.linalg.cholesky(covariances), parts.means[:, orders].transpose(0, 1)
    order = orders[which]
    lower, upper = region.lower.gather(1, order), region.upper.gather(1, order)

    def in_turn(part: Tensor) -> tuple[Tensor, Tensor]:
        x = means[which[:, None], part]
        z, log_weights = torch.zeros_like(x), parts.weights.log()[part]
        for j in range(x.shape[-1]):
            row = roots[:, :, j, : j + 1][which[:, None], part]
            centre, scale = x[..., j] + (row[..., :j] * z[..., :j]).sum(-1), row[..., j]
            low, high = ((end[:, j, None] - centre) / scale for end in (lower, upper))
            point = (lower[:, j] == upper[:, j])[:, None]
            z[..., j], gain = low, -low.square() / 2 - LOG_ROOT_2PI - scale.log()
            if not point.all():
                z[..., j] = torch.where(point, low, truncated.draw(low, high))
                gain = torch.where(point, gain, truncated.log_mass(low, high))
            x[..., j], log_weights = centre + scale * z[..., j], log_weights + gain
        return x.clamp(lower[:, None], upper[:, None]), log_weights

    every = torch.arange(len(parts.weights), device=lower.device).expand(len(region), -1)
    pilot = in_turn(every)[1]
    chances = pilot.softmax(1)
    if not (region.point | region.missing).all():
        chances = torch.lerp(chances, (pilot / 4).softmax(1), DEFENCE)
    part = torch.multinomial(chances.nan_to_num(1), draws, replacement=True)
    x, log_weights = in_turn(part)
    log_weights = (log_weights - chances.gather(1, part).log()).nan_to_num(-math.inf)
    return x.take_along_dim(order.argsort(1)[:, None], 2), log_weights
