"""A linear map that whitens a posterior: a scale for each latent, a block for each group, and a
stretch along a few axes.

Each is fitted so that points and gradients get the same covariance (Seyboldt et al.'s choice for
nutpie). For a Gaussian that is its covariance, from only a few points for each dimension, since the
sampling errors of the two cancel. Otherwise it lies between the width of the whole posterior
and that of its narrow places.
"""

import math
from typing import Self

import torch
from torch import Tensor

MAX_ROWS = 2048
MAX_RANK = 128
MAX_DENSE = 128  # Up to this size, the map is multiplied out.
ROWS_PER_AXIS = 4


class Metric:
    """The map v -> scale * blocks(stretch(v)), a square root of the inverse mass matrix.

    Args:
        scale: Shape (D,).
        blocks: Symmetric, shape (groups, size, size). They act on the end of a vector.
        axes: Orthonormal, shape (D, rank), with a `stretch` for each.
    """

    def __init__(
        self,
        scale: Tensor,
        blocks: Tensor | None = None,
        axes: Tensor | None = None,
        stretch: Tensor | None = None,
    ) -> None:
        self.scale, self.blocks, self._dense = scale, blocks, None
        self.axes = scale.new_zeros(len(scale), 0) if axes is None else axes
        self.stretch = scale.new_zeros(0) if stretch is None else stretch
        self._excess = (self.axes * (self.stretch - 1)).T.contiguous()
        if len(scale) <= MAX_DENSE:
            self._dense = self.times(torch.eye(len(scale)).to(scale))

    def times(self, v: Tensor) -> Tensor:
        if self._dense is not None:
            return v @ self._dense
        return self.scale * _by_block(self.blocks, self._stretched(v))

    def transposed(self, v: Tensor) -> Tensor:
        if self._dense is not None:
            return v @ self._dense.T
        return self._stretched(_by_block(self.blocks, self.scale * v))

    def inverse(self, v: Tensor) -> Tensor:
        v = _by_block(None if self.blocks is None else self.blocks.inverse(), v / self.scale)
        return torch.addmm(v, v @ self.axes * (1 / self.stretch - 1), self.axes.T)

    def log_det(self) -> Tensor:
        blocks = 0 if self.blocks is None else self.blocks.logdet().sum()
        return self.scale.log().sum() + self.stretch.log().sum() + blocks

    def without_axes(self) -> Self:
        return type(self)(self.scale, self.blocks)

    def _stretched(self, v: Tensor) -> Tensor:
        return torch.addmm(v, v @ self.axes, self._excess) if len(self.stretch) else v


def fit(z: Tensor, g: Tensor, groups: tuple[int, int] | None = None) -> Metric:
    """Fit the metric to centred points z and their centred gradients g, shape (n, D).

    Args:
        groups: The number and the size of the groups at the end of a point.
    """
    z, g = _thinned(z), _thinned(g)
    width = _rms(z)
    scale = (width / _rms(g).maximum(0.01 / width)).sqrt()
    z, g, blocks = z / scale, g * scale, None
    # Each is now as large as the other. Small moves say as much about curvature as large ones.
    unit = _rms(z).median().clamp(max=1)
    z, g = z / unit, g / unit
    if groups is not None and 1 < groups[1] <= len(z) / ROWS_PER_AXIS:
        local = [v[:, -math.prod(groups) :].view(len(z), *groups).transpose(0, 1) for v in (z, g)]
        blocks = _power(_matched(*local), 0.5)
        z, g = _by_block(blocks.inverse(), z), _by_block(blocks, g)
    basis = _basis(z, g, z.shape[1] - math.prod(groups) if groups else 0)
    variances, axes = torch.linalg.eigh(_matched(z @ basis, g @ basis))
    return Metric(scale, blocks, basis @ axes, variances.clamp(min=1e-14).sqrt())


def spread(z: Tensor) -> Metric:
    """Return a root of the covariance of centred points, where there are no gradients."""
    z = _thinned(z)
    scale = _rms(z)
    z = z / scale
    basis = _identity(z) if _suffice(z) else _leading(z, 0.0)
    variances, axes = torch.linalg.eigh(_moments(z @ basis))
    return Metric(scale, None, basis @ axes, variances.sqrt())


def centred(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return rows less their mean, and the mean, after drawing far outliers in."""
    rows = _thinned(rows)
    middle = rows.median(0).values
    z = rows - middle
    # A column that has collapsed to a point gets a little spread.
    z = torch.where((z == 0).all(0), 1e-4 * (1 + middle.abs()) * torch.randn_like(z), z)
    typical = z.abs().kthvalue(math.ceil(0.9 * len(z)), 0).values.clamp(min=1e-300)
    # Whole rows, so that they stay on any thin ridge that they lie on.
    z = z / ((z / typical).abs().amax(1, keepdim=True) / 4).clamp(min=1)
    return z - z.mean(0), middle + z.mean(0)


def _basis(z: Tensor, g: Tensor, shared: int) -> Tensor:
    """Return the directions that are not yet white.

    Were all white, the gradient would be minus the point. So these are the directions of their sum.
    """
    if _suffice(z):
        return _identity(z)
    found = _leading(z + g, 0.25)
    if 0 < shared <= min(MAX_RANK, len(z) / (2 * ROWS_PER_AXIS)):
        found = torch.cat([torch.eye(z.shape[1], shared).to(z), found], 1)
    return torch.linalg.qr(found).Q


def _suffice(z: Tensor) -> bool:
    """Whether there are enough different points to estimate every axis."""
    return z.shape[1] <= min(MAX_RANK, len(z[:, 0].unique()) / ROWS_PER_AXIS)


def _leading(rows: Tensor, least: float) -> Tensor:
    """Return the directions in which rows vary more than `least`, and more than by chance."""
    n, dim = rows.shape
    squares, vectors = torch.linalg.eigh(rows @ rows.T if n < dim else rows.T @ rows)
    # The edge of the Marchenko-Pastur law, and a margin for rows that are alike.
    usual = squares[squares >= 1e-9 * squares[-1]].median()
    edge = 1.5 * (1 + math.sqrt(min(n, dim) / max(n, dim))) ** 2 * usual
    kept = vectors[:, squares > edge.clamp(min=least * n)]
    kept = kept[:, -min(MAX_RANK, n // ROWS_PER_AXIS + 1) :]
    return torch.linalg.qr(rows.T @ kept).Q if n < dim else kept


def _matched(z: Tensor, g: Tensor) -> Tensor:
    """Return the S for which S cov(g) S = cov(z)."""
    of_points = _moments(z)
    # Where the gradient hardly varies, this keeps S within a hundred times cov(z).
    of_gradients = _moments(g) + 1e-4 * _power(of_points, -1)
    root, inverse = _power(of_gradients, 0.5), _power(of_gradients, -0.5)
    return inverse @ _power(root @ of_points @ root, 0.5) @ inverse


def _by_block(blocks: Tensor | None, v: Tensor) -> Tensor:
    if blocks is None:
        return v
    start = v.shape[1] - blocks.shape[0] * blocks.shape[1]
    local = v[:, start:].view(len(v), *blocks.shape[:2]).transpose(0, 1)
    return torch.cat([v[:, :start], (local @ blocks).transpose(0, 1).flatten(1)], 1)


def _thinned(rows: Tensor) -> Tensor:
    return rows[:: math.ceil(len(rows) / MAX_ROWS)]


def _rms(z: Tensor) -> Tensor:
    return z.square().mean(0).sqrt().clamp(1e-100, 1e100)


def _identity(z: Tensor) -> Tensor:
    return torch.eye(z.shape[-1]).to(z)


def _moments(rows: Tensor) -> Tensor:
    return rows.mT @ rows / rows.shape[-2] + 1e-8 * _identity(rows)


def _power(matrix: Tensor, power: float) -> Tensor:
    values, axes = torch.linalg.eigh(matrix)
    return axes * values.clamp(min=1e-16)[..., None, :] ** power @ axes.mT
