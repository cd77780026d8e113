"""Drawing from a Gaussian mixture within a box, and its mass there.

Within a component, the cells are drawn in turn, each from its Gaussian given those before, cut to
its interval. The product of the intervals' chances is an unbiased estimate of the box's (the
Geweke-Hajivassiliou-Keane simulator). The narrowest cells go first, so the estimate hardly varies,
and it is exact if every cell is a point or missing.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from probgen.maths import truncated
from probgen.maths.cells import Cells
from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.maths.mixture import Components

# With intervals, this share of the draws goes to components that a pilot may have misjudged.
DEFENCE = 0.1
MAX_NUMBERS = 1 << 22
MAX_CONDITION = 1e7  # Of a covariance whose inverse keeps enough digits.


class Draws(NamedTuple):
    """The mean weight is the box's mass, or its density in the cells that are points."""

    points: Tensor  # (N, draws, D), within each row's box.
    log_weights: Tensor  # (N, draws)
    posterior: Tensor  # (N, K), of the components. With intervals it is a rough estimate.


def draw(law: Components, cells: Cells, draws: int) -> Draws:
    mixture, (k, dim) = law.definite(), law.means.shape[-2:]
    law = law._replace(covariances=mixture.components().covariances)
    gaps, (least, most) = int(cells.missing.sum(1).max()), mixture.variances.aminmax(dim=1)
    method: Callable[[Components, Cells, int], Draws] = _draw
    side = dim  # Of the matrix that is factorised for each row.
    if cells.exact.all() and 0 < 2 * gaps < dim and (most < MAX_CONDITION * least).all():
        precisions = mixture._replace(variances=1 / mixture.variances).components().covariances
        method, side = partial(_fill, torch.linalg.cholesky(precisions), precisions), gaps
    size = max(1, MAX_NUMBERS // (k * (side**2 + dim) + 4 * dim * draws))
    chunks = (slice(i, i + size) for i in range(0, len(cells), size))
    pieces = [method(law.of_rows(rows), cells[rows], draws) for rows in chunks]
    return Draws(*map(torch.cat, zip(*pieces, strict=True)))


def _fill(roots: Tensor, precisions: Tensor, law: Components, cells: Cells, draws: int) -> Draws:
    """Draw a few gaps among points, from their block of the precision. It costs D^2, not D^3."""
    missing, n = cells.missing, len(cells)
    columns = (~missing).byte().argsort(dim=1, stable=True)[:, : max(1, int(missing.sum(1).max()))]
    real = missing.gather(1, columns)  # The other columns are padding.
    blocks = precisions[:, columns[:, :, None], columns[:, None]].transpose(0, 1)
    eye = torch.eye(columns.shape[1]).to(blocks)
    factors = torch.linalg.cholesky(
        torch.where((real[:, :, None] & real[:, None])[:, None], blocks, eye)
    )
    means, places = law.means.expand(n, -1, -1), columns[:, None].expand(factors.shape[:3])
    offsets = (cells.lower[:, None] - means).masked_fill(missing[:, None], 0)
    pulls = torch.einsum("nki,kij->nkj", offsets, precisions).gather(2, places) * real[:, None]
    offsets = offsets.scatter_add(2, places, -pulls[..., None].cholesky_solve(factors)[..., 0])

    # The density of the given cells is the joint one over the gaps' conditional one, at its mode.
    squares = torch.einsum("nki,kij->nkj", offsets, roots).square().sum(2)
    whole, part = (v.diagonal(dim1=-2, dim2=-1).log().sum(-1) for v in (roots, factors))
    log_joint = law.weights.log() + whole - part - squares / 2
    log_joint = log_joint - (~missing).sum(1, keepdim=True).to(squares) * LOG_ROOT_2PI
    posterior = log_joint.softmax(1)
    component = torch.multinomial(posterior.nan_to_num(1), draws, replacement=True)
    x = (means + offsets).take_along_dim(component[..., None], 1)
    z = torch.randn(n, columns.shape[1], draws, dtype=x.dtype, device=x.device)
    noise = torch.zeros_like(z)
    for k in component.unique().tolist():
        own = torch.linalg.solve_triangular(factors[:, k].mT, z, upper=True)
        noise = torch.where((component == k)[:, None], own, noise)
    x = x.scatter_add(2, columns[:, None].expand(-1, draws, -1), noise.mT)
    log_weights = log_joint.logsumexp(1, keepdim=True).nan_to_num(-math.inf).expand(-1, draws)
    return Draws(torch.where(missing[:, None], x, cells.lower[:, None]), log_weights, posterior)


def _draw(law: Components, cells: Cells, draws: int) -> Draws:
    widths = (cells.upper - cells.lower).nan_to_num(posinf=1e300)
    # All narrow cells count alike, so that rows share their order, and with it the factorisation.
    rank = (widths > 0).int() + (widths > 0.5) + (widths > 1e299) + cells.missing
    orders, which = rank.argsort(dim=1, stable=True).unique(dim=0, return_inverse=True)
    covariances = law.covariances[:, orders[:, :, None], orders[:, None, :]].transpose(0, 1)
    roots, order, n = torch.linalg.cholesky(covariances), orders[which], len(cells)
    means = law.means.expand(n, -1, -1).take_along_dim(order[:, None], 2)
    priors = law.weights.log().expand(n, -1)
    lower, upper = cells.lower.gather(1, order), cells.upper.gather(1, order)
    # The points that every row begins with are standardised at once, in all components.
    first = int((rank == 0).sum(1).min())
    corners = roots[:, :, :first, :first][which]
    offsets = (lower[:, None, :first] - means[..., :first])[..., None]
    known = torch.linalg.solve_triangular(corners, offsets, upper=False)
    scales = corners.diagonal(dim1=-2, dim2=-1)
    priors = priors - (known[..., 0].square() / 2 + LOG_ROOT_2PI + scales.log()).sum(-1)
    means = means + (roots[..., :first][which] @ known)[..., 0]

    def in_turn(
        component: Tensor, cut: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], last: int
    ) -> tuple[Tensor, Tensor]:
        x = means.take_along_dim(component[..., None], 1)
        z, log_weights = torch.zeros_like(x), priors.gather(1, component)
        for j in range(first, last):
            row = roots[:, :, j, first : j + 1][which[:, None], component]
            centre, scale = x[..., j] + (row[..., :-1] * z[..., first:j]).sum(-1), row[..., -1]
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

    every = torch.arange(priors.shape[1], device=lower.device).expand(len(cells), -1)
    pilot = in_turn(every, _roughly, int((~cells.missing).sum(1).max()))[1]
    chances = pilot.softmax(1)
    if not cells.exact.all():
        chances = torch.lerp(chances, (pilot / 4).softmax(1), DEFENCE)
    component = torch.multinomial(chances.nan_to_num(1), draws, replacement=True)
    x, log_weights = in_turn(component, _exactly, order.shape[1])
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
