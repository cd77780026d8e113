"""The map between the data's units and the chain's.

It is x = shift + scale * internal. A table's standardised columns may go on through a warp each,
and then a matrix that whitens them together.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from probgen.data.arrays import cell_name, in_pieces
from probgen.maths.likelihoods import FixedUnits
from probgen.maths.precision import KeepsPrecision
from probgen.maths.tensors import sum_cells
from probgen.maths.warp import interpolate


class Units(KeepsPrecision):
    """An affine map per cell, held in float64. It is the identity until it is set, once.

    A scale of zero marks a constant cell, which is 0 internally and adds nothing to a density.

    Attributes:
        free: Marks the cells that are not constant; None if all are free.
        dim: The number of free cells.
        log_jacobian: What a row's log density gains from internal coordinates to the data's,
            apart from the warps' share, which depends on the row.
    """

    shift: Tensor
    scale: Tensor
    bits: Tensor
    inverse: Tensor
    log_unit: Tensor
    free: Tensor | None
    knots: Tensor  # (2, D, M), or empty.
    centre: Tensor  # (D,), or empty.
    whitening: Tensor  # (D, D), symmetric, or empty.
    colouring: Tensor  # Its inverse.

    def __init__(self, shape: tuple[int, ...], fixed: FixedUnits | None = None) -> None:
        super().__init__()
        self.shape, self.learned = shape, fixed is None
        shift, scale = fixed or (0.0, 1.0)
        self.register_buffer("shift", torch.full(shape, shift, dtype=torch.float64))
        self.register_buffer("scale", torch.full(shape, scale, dtype=torch.float64))
        # The precision of the data that set the map, or 0 until it is set.
        self.register_buffer("bits", torch.tensor(0))
        self.register_resizable("knots", "centre", "whitening")
        self.derive()

    @property
    def is_set(self) -> bool:
        return self._bits > 0

    def learn(self, batches: Iterable[Tensor]) -> None:
        """Set the map so that the rows have mean 0 and variance 1 in each cell.

        An image, shape (C, H, W), gets one shift and scale per channel, since convolutions
        treat all pixels alike. Units that the likelihood fixes learn only the precision.
        """
        bits, origin = 32, torch.full_like(self.shift, math.nan)
        n, total, squares = (torch.zeros_like(self.shift) for _ in range(3))
        for batch in batches:
            bits = max(bits, torch.finfo(batch.dtype).bits)
            if not self.learned:
                break
            for chunk in in_pieces(batch.detach()):
                x = chunk.to(total)
                if len(self.shape) == 3:
                    x = x.permute(0, 2, 3, 1).reshape(-1, self.shape[0], 1, 1)
                    origin = origin[:, :1, :1]
                # Sums about a value of the data's own: large offsets cancel first, and a
                # constant cell sums to exactly zero.
                if origin.isnan().any():
                    first = x.isnan().byte().argmin(0, keepdim=True)
                    origin = torch.where(origin.isnan(), x.take_along_dim(first, 0)[0], origin)
                x = x - origin
                n = n + len(x) - x.isnan().sum(0)
                total, squares = total + x.nansum(0), squares + x.square().nansum(0)
        if self.learned:
            if (empty := n == 0).any():
                cell = cell_name(empty.nonzero()[0].tolist(), None)
                raise ValueError(f"The data has no value at all in {cell}. Leave it out.")
            scale = (squares / n - (total / n) ** 2).clamp(min=0).sqrt()
            if not scale.isfinite().all():
                raise ValueError("The data's variance overflows float64. Rescale the data.")
            self.shift.copy_(origin + total / n)
            self.scale.copy_(scale)
        self.bits.fill_(bits)
        self.derive()

    def reshape(self, knots: Tensor | None, *whitening: Tensor) -> None:
        """Set a table's warps, if any, and perhaps the warped columns' centre and whitening."""
        given = (torch.empty(0) if v is None else v for v in (knots, *(whitening or [None] * 2)))
        self.knots, self.centre, self.whitening = (v.to(self.shift) for v in given)
        self.derive()

    def warped(self, x: Tensor) -> Tensor:
        """Return rows standardised and warped, but not yet whitened, in float64."""
        x = self._standard(x)
        return interpolate(x, *self.knots)[0] if len(self.knots) else x

    def whitened(self, warped: Tensor) -> Tensor:
        return (warped - self.centre) @ self.whitening if len(self.whitening) else warped

    def to_internal(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return (x if self._identity else self.whitened(self.warped(x))).to(dtype)

    def coloured(self, internal: Tensor) -> Tensor:
        """Undo `whitened`, in float64."""
        x = internal.double()
        return x @ self.colouring + self.centre if len(self.whitening) else x

    def to_data(self, internal: Tensor) -> Tensor:
        """Undo `to_internal`, in float64."""
        x = self.coloured(internal)
        x = interpolate(x, *self.knots.flip(0))[0] if len(self.knots) else x
        return torch.addcmul(self.shift, self.scale, x)

    def log_jacobian_at(self, x: Tensor, points: Tensor | None = None) -> Tensor | float:
        """Return what the log density of rows x gains from internal coordinates to the data's.

        Args:
            points: Marks the cells that count, if not all do. The whitening's share always does.
        """
        total: Tensor | float = self.log_jacobian
        if points is not None and self.learned:
            total = total + sum_cells(self.log_unit * ~points, len(self.shape))
        if len(self.knots):
            total = total + sum_cells(
                interpolate(self._standard(x), *self.knots)[1].log(), 1, points
            )
        return total

    def _standard(self, x: Tensor) -> Tensor:
        return (x.double() - self.shift) * self.inverse

    def log_scale_inside(self, scale: float, like: Tensor) -> Tensor:
        """Return the log of a spread given in the data's units, in internal coordinates."""
        return (math.log(scale) - self.log_unit).to(like.dtype)

    def dtype(self, internal: Tensor) -> torch.dtype:
        """Return the precision of results: the data's, or the model's if no data set the map."""
        return {32: torch.float32, 64: torch.float64}.get(self._bits, internal.dtype)

    def derive(self) -> None:
        """Refresh what follows from the stored buffers, so that hot paths need not ask them."""
        free = self.scale > 0
        self.dim = int(free.sum())
        self.register_buffer("inverse", torch.where(free, 1 / self.scale, 0), persistent=False)
        self.register_buffer("log_unit", torch.where(free, self.scale, 1).log(), persistent=False)
        all_free = self.dim == math.prod(self.shape)
        self.register_buffer("free", None if all_free else free, persistent=False)
        self.log_jacobian = -float(self.log_unit.sum()) if self.learned else 0.0
        self._identity = bool(((self.shift == 0) & (self.scale == 1)).all())
        self._bits = int(self.bits)
        self._identity &= not len(self.knots)
        if len(self.whitening):
            self.register_buffer("colouring", self.whitening.inverse(), persistent=False)
            self.log_jacobian += float(self.whitening.logdet())
            self._identity = False
