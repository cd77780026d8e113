"""The shape of a population, as a scale for each coordinate and a stretch along a few axes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MOST_ROWS = 2048
# With this many different points for each dimension, every axis can be estimated.
DENSE = 6


class Factor(NamedTuple):
    """The linear map v -> scale * stretched(v), a square root of a covariance."""

    scale: Tensor  # (D,)
    axes: Tensor  # (D, r), orthonormal.
    stretch: Tensor  # (r,)

    def times(self, v: Tensor) -> Tensor:
        return self.scale * self._stretched(v, self.stretch)

    def transposed(self, v: Tensor) -> Tensor:
        return self._stretched(self.scale * v, self.stretch)

    def inverse(self, v: Tensor) -> Tensor:
        return self._stretched(v / self.scale, 1 / self.stretch)

    def _stretched(self, v: Tensor, stretch: Tensor) -> Tensor:
        return torch.addmm(v, v @ self.axes * (stretch - 1), self.axes.T)


def spread(u: Tensor) -> tuple[Tensor, Factor]:
    """Return the centre of some points, and a root of their covariance."""
    z, centre = _centred(_thinned(u))
    scale = _size(z, centre)
    z = z / scale
    basis = _basis([z])
    variances, axes = torch.linalg.eigh(_moments(z @ basis))
    return centre, Factor(scale, basis @ axes, variances.sqrt())


def metric(u: Tensor, gradient: Tensor) -> Factor:
    """Return the map under which points and gradients have the same covariance.

    For a Gaussian that is the root of its covariance, and the sampling errors of the two cancel.
    Otherwise it lies between the width of the whole population and that of its narrow places
    (Seyboldt et al.'s choice for nutpie).
    """
    (z, centre), (g, _) = _centred(_thinned(u)), _centred(_thinned(gradient))
    wide = _size(z, centre)
    scale = (wide / _size(g, 0 * centre).maximum(0.1 / wide)).sqrt()
    z, g = z / scale, g * scale
    basis = _basis([z, g])
    of_points, of_gradients = _moments(z @ basis), _moments(g @ basis)
    root, inverse = _power(of_gradients, 0.5), _power(of_gradients, -0.5)
    variances, axes = torch.linalg.eigh(inverse @ _power(root @ of_points @ root, 0.5) @ inverse)
    return Factor(scale, basis @ axes, variances.clamp(min=1e-14).sqrt())


def _thinned(rows: Tensor) -> Tensor:
    return rows[:: math.ceil(len(rows) / MOST_ROWS)]


def _centred(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return rows less their mean, and the mean, after drawing far outliers in."""
    middle = rows.median(0).values
    z = rows - middle
    typical = z.abs().kthvalue(math.ceil(0.9 * len(z)), 0).values.clamp(min=1e-300)
    # Whole rows, so that they stay on any thin ridge that they lie on.
    z = z / ((z / typical).abs().amax(1, keepdim=True) / 4).clamp(min=1)
    return z - z.mean(0), middle + z.mean(0)


def _size(z: Tensor, centre: Tensor) -> Tensor:
    """Return each column's spread. One that has collapsed to a point gets a little."""
    size = z.square().mean(0).sqrt()
    return torch.where(size > 1e-12 * abs(centre) + 1e-100, size, 1e-4 * (1 + abs(centre)))


def _basis(groups: list[Tensor]) -> Tensor:
    """Return the directions in which rows vary more than chance would have it, or all of them."""
    rows, dim = groups[0], groups[0].shape[1]
    n = len(rows[:, 0].unique())
    if n >= DENSE * dim:
        return torch.eye(dim).to(rows)
    found = []
    for rows in groups:
        wide = len(rows) < dim
        squares, vectors = torch.linalg.eigh(rows @ rows.T if wide else rows.T @ rows)
        # The edge of the Marchenko-Pastur law, and a margin for the rows that are copies.
        edge = 1.5 * (1 + math.sqrt(dim / n)) ** 2 * rows.square().sum(0).median()
        kept = vectors[:, squares > edge][:, -(n // DENSE + 1) :]
        found.append(rows.T @ kept if wide else kept)
    return torch.linalg.qr(torch.cat(found, 1)).Q


def _moments(rows: Tensor) -> Tensor:
    return rows.T @ rows / len(rows) + 1e-8 * torch.eye(rows.shape[1]).to(rows)


def _power(matrix: Tensor, power: float) -> Tensor:
    values, axes = torch.linalg.eigh(matrix)
    return axes * values.clamp(min=1e-16) ** power @ axes.T
