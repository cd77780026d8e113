"""The Gaussian mixture whose exact denoiser a table's network corrects."""

import torch
from torch import Tensor

from probgen.maths.mixture import Mixture
from probgen.maths.precision import KeepsPrecision
from probgen.maths.prediction import Blend


class BaseMixture(KeepsPrecision):
    """Holds a `Mixture` in internal coordinates, once one has been fitted."""

    means: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_resizable(*Mixture._fields)

    @property
    def fitted(self) -> bool:
        return len(self.means) > 0

    def set(self, mixture: Mixture) -> None:
        for name, values in mixture._asdict().items():
            setattr(self, name, values.to(self.means).contiguous())

    def get(self, dtype: torch.dtype) -> Mixture:
        return Mixture(*(getattr(self, name).to(dtype) for name in Mixture._fields))

    def forward(self, x_t: Tensor, at: Blend) -> Tensor:
        return self.get(x_t.dtype).denoise(x_t, at)
