"""The Gaussian mixture whose exact denoiser a table's network corrects."""

import torch
from torch import Tensor

from probgen.maths.mixture import Mixture
from probgen.maths.precision import KeepsPrecision
from probgen.maths.prediction import Blend


class BaseMixture(KeepsPrecision):
    """Holds a `Mixture` in internal coordinates, once one has been fitted.

    Attributes:
        slopes: (C, D), by which a context moves all the means. Empty if there is none.
    """

    means: Tensor
    slopes: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_resizable(*Mixture._fields, "slopes")

    @property
    def fitted(self) -> bool:
        return len(self.means) > 0

    def set(self, mixture: Mixture, **slopes: Tensor) -> None:
        for name, values in (mixture._asdict() | slopes).items():
            setattr(self, name, values.to(self.means).contiguous())

    def get(self, dtype: torch.dtype) -> Mixture:
        return Mixture(*(getattr(self, name).to(dtype) for name in Mixture._fields))

    def forward(self, x_t: Tensor, context: Tensor | None, at: Blend) -> Tensor:
        mixture = self.get(x_t.dtype)
        if context is None or not len(self.slopes):
            return mixture.denoise(x_t, at)
        shift = context.to(x_t) @ self.slopes.to(x_t)
        centred = (x_t - at.signal * shift).to(x_t.dtype)
        return (mixture.denoise(centred, at) + at.p * shift).to(x_t.dtype)
