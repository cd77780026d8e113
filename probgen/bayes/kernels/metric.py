"""HMC's metric, as a linear map that whitens a posterior: diagonal, block-diagonal and low-rank.

Each factor is fitted so that draws and gradients get the same covariance (Seyboldt et al.'s choice
for nutpie). For a Gaussian that recovers its covariance from only a few draws per dimension, since
the sampling errors of the two cancel. Otherwise it lies between the posterior's marginal scale and
the local scale of its regions of high curvature.
"""

import math
from typing import Self

import torch
from torch import Tensor

MAX_ROWS = 2048
MAX_RANK = 128
MAX_DENSE = 128  # Up to this size, the map is stored as a dense matrix.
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
    sd = _rms(z)
    scale = (sd / _rms(g).maximum(0.01 / sd)).sqrt()
    z, g, blocks = z / scale, g * scale, None
    # z and g now have equal scales. Normalise them, as small moves show the curvature equally well.
    unit = _rms(z).median().clamp(max=1)
    z, g = z / unit, g / unit
    if groups is not None and 1 < groups[1] <= len(z) / ROWS_PER_AXIS:
        local = [v[:, -math.prod(groups) :].view(len(z), *groups).transpose(0, 1) for v in (z, g)]
        blocks = _matrix_power(_geometric_mean(*local), 0.5)
        z, g = _by_block(blocks.inverse(), z), _by_block(blocks, g)
    basis = _basis(z, g, z.shape[1] - math.prod(groups) if groups else 0)
    variances, axes = torch.linalg.eigh(_geometric_mean(z @ basis, g @ basis))
    return Metric(scale, blocks, basis @ axes, variances.clamp(min=1e-14).sqrt())


def fit_covariance(z: Tensor) -> Metric:
    """Return a square root of the covariance of centred points, for use without gradients."""
    z = _thinned(z)
    scale = _rms(z)
    z = z / scale
    basis = _identity(z) if _enough_for_dense(z) else _principal_components(z, 0.0)
    variances, axes = torch.linalg.eigh(_covariance(z @ basis))
    return Metric(scale, None, basis @ axes, variances.sqrt())


def centred(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return rows less their mean, and the mean, after winsorising far outliers."""
    rows = _thinned(rows)
    median = rows.median(0).values
    z = rows - median
    # A column that has collapsed to a point gets a little jitter.
    z = torch.where((z == 0).all(0), 1e-4 * (1 + median.abs()) * torch.randn_like(z), z)
    q90 = z.abs().kthvalue(math.ceil(0.9 * len(z)), 0).values.clamp(min=1e-300)
    # Whole rows are scaled, so that they stay on any thin ridge that they lie on.
    z = z / ((z / q90).abs().amax(1, keepdim=True) / 4).clamp(min=1)
    return z - z.mean(0), median + z.mean(0)


def _basis(z: Tensor, g: Tensor, shared: int) -> Tensor:
    """Return an orthonormal basis of the directions that are not yet whitened.

    For a standard normal g = -z, so these are the principal components of z + g.
    """
    if _enough_for_dense(z):
        return _identity(z)
    directions = _principal_components(z + g, 0.25)
    if 0 < shared <= min(MAX_RANK, len(z) / (2 * ROWS_PER_AXIS)):
        directions = torch.cat([torch.eye(z.shape[1], shared).to(z), directions], 1)
    return torch.linalg.qr(directions).Q


def _enough_for_dense(z: Tensor) -> bool:
    """Whether there are enough different points to estimate every axis."""
    return z.shape[1] <= min(MAX_RANK, len(z[:, 0].unique()) / ROWS_PER_AXIS)


def _principal_components(rows: Tensor, min_variance: float) -> Tensor:
    """Return the principal components with variance above `min_variance` and the noise level."""
    n, dim = rows.shape
    eigenvalues, vectors = torch.linalg.eigh(rows @ rows.T if n < dim else rows.T @ rows)
    # The edge of the Marchenko-Pastur law, and a margin for autocorrelated rows.
    median = eigenvalues[eigenvalues >= 1e-9 * eigenvalues[-1]].median()
    edge = 1.5 * (1 + math.sqrt(min(n, dim) / max(n, dim))) ** 2 * median
    kept = vectors[:, eigenvalues > edge.clamp(min=min_variance * n)]
    kept = kept[:, -min(MAX_RANK, n // ROWS_PER_AXIS + 1) :]
    return torch.linalg.qr(rows.T @ kept).Q if n < dim else kept


def _geometric_mean(z: Tensor, g: Tensor) -> Tensor:
    """Return the S for which S cov(g) S = cov(z): the geometric mean of cov(z) and cov(g)^-1."""
    cov_z = _covariance(z)
    # Where the gradient hardly varies, this keeps S within a hundred times cov(z).
    cov_g = _covariance(g) + 1e-4 * _matrix_power(cov_z, -1)
    root, inverse = _matrix_power(cov_g, 0.5), _matrix_power(cov_g, -0.5)
    return inverse @ _matrix_power(root @ cov_z @ root, 0.5) @ inverse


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


def _covariance(rows: Tensor) -> Tensor:
    return rows.mT @ rows / rows.shape[-2] + 1e-8 * _identity(rows)


def _matrix_power(matrix: Tensor, power: float) -> Tensor:
    values, axes = torch.linalg.eigh(matrix)
    return axes * values.clamp(min=1e-16)[..., None, :] ** power @ axes.mT
