"""The invertible maps of a `Codec`, in float64. Each is the identity if it is given nothing."""

import math
from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor

from probgen.data.arrays import cell_name, in_pieces
from probgen.maths.precision import KeepsPrecision
from probgen.maths.warp import interpolate


class Standardization(KeepsPrecision):
    """(x - shift) / scale in each cell. A scale of zero marks a constant cell, which maps to 0.

    Attributes:
        bits: The precision of the data that it was fitted to, or 0 if it was not.
        free: Marks the cells that are not constant; None if all are free.
        dim: The number of free cells.
        log_scale: 0 in a constant cell.
        log_det: The log of its Jacobian determinant over the free cells.
    """

    shift: Tensor
    scale: Tensor
    bits: Tensor
    reciprocal: Tensor
    log_scale: Tensor
    log_det: Tensor
    free: Tensor | None

    def __init__(self, shift: Tensor, scale: Tensor, bits: int = 0) -> None:
        super().__init__()
        self.register_buffer("shift", shift)
        self.register_buffer("scale", scale)
        self.register_buffer("bits", torch.tensor(bits, device=shift.device))
        self.derive()

    @classmethod
    def uniform(cls, shape: tuple[int, ...], shift: float = 0.0, scale: float = 1.0) -> Self:
        return cls(*(torch.full(shape, v, dtype=torch.float64) for v in (shift, scale)))  # type: ignore[arg-type]

    def fitted_to(self, batches: Iterable[Tensor]) -> Standardization:
        """Return the one that gives rows, which may have gaps, mean 0 and variance 1 in each cell.

        An image, shape (C, H, W), gets one shift and scale per channel, since convolutions
        treat all pixels alike.
        """
        shape, bits, origin = self.shift.shape, 32, torch.full_like(self.shift, math.nan)
        n, total, squares = (torch.zeros_like(self.shift) for _ in range(3))
        for chunk in (chunk for batch in batches for chunk in in_pieces(batch.detach())):
            x, bits = chunk.to(total), max(bits, torch.finfo(chunk.dtype).bits)
            if len(shape) == 3:
                x = x.permute(0, 2, 3, 1).reshape(-1, shape[0], 1, 1)
                origin = origin[:, :1, :1]
            # Sums about a value of the data's own: large offsets cancel first, and a
            # constant cell sums to exactly zero.
            if origin.isnan().any():
                first = x.isnan().byte().argmin(0, keepdim=True)
                origin = torch.where(origin.isnan(), x.take_along_dim(first, 0)[0], origin)
            x = x - origin
            n = n + len(x) - x.isnan().sum(0)
            total, squares = total + x.nansum(0), squares + x.square().nansum(0)
        if (empty := n == 0).any():
            cell = cell_name(empty.nonzero()[0].tolist(), None)
            raise ValueError(f"The data has no value at all in {cell}. Leave it out.")
        scale = (squares / n - (total / n) ** 2).clamp(min=0).sqrt()
        if not scale.isfinite().all():
            raise ValueError("The data's variance overflows float64. Rescale the data.")
        return Standardization(origin + total / n, scale, bits)

    def forward(self, x: Tensor) -> Tensor:
        return (x.double() - self.shift) * self.reciprocal

    def inverse(self, y: Tensor) -> Tensor:
        return torch.addcmul(self.shift, self.scale, y)

    def derive(self) -> None:
        free = self.scale > 0
        self.dim, self.precision = int(free.sum()), int(self.bits)
        log_scale = torch.where(free, self.scale, 1).log()
        derived = {
            "reciprocal": torch.where(free, 1 / self.scale, 0),
            "log_scale": log_scale,
            "log_det": -log_scale.sum(),
            "free": None if self.dim == free.numel() else free,
        }
        for name, values in derived.items():
            self.register_buffer(name, values, persistent=False)
        self.is_identity = bool(((self.shift == 0) & (self.scale == 1)).all())


class Warp(KeepsPrecision):
    """An increasing, piecewise linear map for each column, with knots of shape (2, D, M)."""

    knots: Tensor

    def __init__(self, knots: Tensor | None = None) -> None:
        super().__init__()
        self.register_resizable("knots")
        if knots is not None:
            self.knots = knots

    @property
    def is_identity(self) -> bool:
        return not len(self.knots)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the warped cells and the slope at each, which the identity leaves out."""
        return (x, None) if self.is_identity else interpolate(x, *self.knots)

    def inverse(self, y: Tensor) -> Tensor:
        return y if self.is_identity else interpolate(y, *self.knots.flip(0))[0]


class Whitening(KeepsPrecision):
    """(x - centre) @ matrix, where the matrix is symmetric. It is the only map that mixes cells.

    Attributes:
        colouring: The matrix's inverse.
    """

    centre: Tensor
    matrix: Tensor
    colouring: Tensor

    def __init__(self, centre: Tensor | None = None, matrix: Tensor | None = None) -> None:
        super().__init__()
        self.register_resizable("centre", "matrix")
        if centre is not None and matrix is not None:
            self.centre, self.matrix = centre, matrix
        self.derive()

    @property
    def is_identity(self) -> bool:
        return not len(self.matrix)

    def forward(self, x: Tensor) -> Tensor:
        return x if self.is_identity else (x - self.centre) @ self.matrix

    def inverse(self, y: Tensor) -> Tensor:
        return y.double() if self.is_identity else y.double() @ self.colouring + self.centre

    def derive(self) -> None:
        self.log_det = 0.0
        if not self.is_identity:
            self.register_buffer("colouring", self.matrix.inverse(), persistent=False)
            self.log_det = float(self.matrix.logdet())
