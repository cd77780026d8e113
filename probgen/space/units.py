"""The map x = shift + scale * internal between the data's units and the chain's."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from probgen.maths.likelihoods import FixedUnits
from probgen.maths.precision import KeepsPrecision

_CHUNK_CELLS = 1 << 20


class Units(KeepsPrecision):
    """An affine map per cell, held in float64. It is the identity until it is set, once.

    A scale of zero marks a constant cell, which is 0 internally and adds nothing to a density.

    Attributes:
        free: Marks the cells that are not constant; None if all are free.
        dim: The number of free cells.
        log_jacobian: What a row's log density gains from internal coordinates to the data's.
    """

    shift: Tensor
    scale: Tensor
    bits: Tensor
    inverse: Tensor
    log_unit: Tensor
    free: Tensor | None

    def __init__(self, shape: tuple[int, ...], fixed: FixedUnits | None = None) -> None:
        super().__init__()
        self.shape, self.learned = shape, fixed is None
        shift, scale = fixed or (0.0, 1.0)
        self.register_buffer("shift", torch.full(shape, shift, dtype=torch.float64))
        self.register_buffer("scale", torch.full(shape, scale, dtype=torch.float64))
        # The precision of the data that set the map, or 0 until it is set.
        self.register_buffer("bits", torch.tensor(0))
        self._derive()

    @property
    def is_set(self) -> bool:
        return self._bits > 0

    def learn(self, batches: Iterable[Tensor]) -> None:
        """Set the map so that the rows have mean 0 and variance 1 in each cell.

        An image, shape (C, H, W), gets one shift and scale per channel, since convolutions
        treat all pixels alike. Units that the likelihood fixes learn only the precision.
        """
        n, bits = 0, 32
        total, squares = torch.zeros_like(self.shift), torch.zeros_like(self.shift)
        for batch in batches:
            bits = max(bits, torch.finfo(batch.dtype).bits)
            if not self.learned:
                break
            for chunk in batch.detach().split(max(1, _CHUNK_CELLS // total.numel())):
                x = chunk.to(total)
                if len(self.shape) == 3:
                    x = x.permute(0, 2, 3, 1).reshape(-1, self.shape[0], 1, 1)
                if n == 0:
                    # Sums about a value of the data's own: large offsets cancel first, and a
                    # constant cell sums to exactly zero.
                    origin = x[0]
                x = x - origin
                n, total, squares = n + len(x), total + x.sum(0), squares + x.square().sum(0)
        if self.learned:
            scale = (squares / n - (total / n) ** 2).clamp(min=0).sqrt()
            if not scale.isfinite().all():
                raise ValueError("The data's variance overflows float64. Rescale the data.")
            self.shift.copy_(origin + total / n)
            self.scale.copy_(scale)
        self.bits.fill_(bits)
        self._derive()

    def to_internal(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if self._identity:
            return x.to(dtype)
        return ((x.double() - self.shift) * self.inverse).to(dtype)

    def to_data(self, internal: Tensor) -> Tensor:
        return torch.addcmul(self.shift, self.scale, internal.double()).to(self.dtype(internal))

    def log_scale_inside(self, scale: float, like: Tensor) -> Tensor:
        """Return the log of a spread given in the data's units, in internal coordinates."""
        return (math.log(scale) - self.log_unit).to(like.dtype)

    def dtype(self, internal: Tensor) -> torch.dtype:
        """Return the precision of results: the data's, or the model's if no data set the map."""
        return {32: torch.float32, 64: torch.float64}.get(self._bits, internal.dtype)

    def off_constants(self, x: Tensor) -> Tensor:
        """Mark the cells of x that should hold a constant and, even in float32, do not."""
        return (self.scale == 0) & (x.float() != self.shift.float())

    def _derive(self) -> None:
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

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._derive()
