"""The Gaussian mixture of a table: all that a `Mixture` is, and what a DDPM's network corrects."""

import torch
from torch import Tensor

from probgen.data.codec import Codec
from probgen.data.context import ContextCodec
from probgen.data.schema import MAX_TABLE_COLUMNS
from probgen.maths.mixture import Components, EigenMixture, Experts
from probgen.maths.precision import KeepsPrecision


def suits_mixture(codec: Codec, contexts: ContextCodec) -> bool:
    return codec.schema.is_table and contexts.width <= MAX_TABLE_COLUMNS


class BaseMixture(KeepsPrecision):
    """Once it is fitted, it holds an `EigenMixture` of internal rows and their encoded contexts.

    Attributes:
        given: How many columns are the context's.
        finest: The least variance that the internal cells have in any direction.
        members: For `Experts`, the member of the ensemble that each component belongs to.
    """

    means: Tensor
    members: Tensor
    slopes: Tensor

    def __init__(self, given: int, finest: float = 0) -> None:
        super().__init__()
        self.given, self.finest = given, finest
        self.register_resizable(*EigenMixture._fields, "members")

    @property
    def fitted(self) -> bool:
        return len(self.means) > 0

    def set(self, joint: Components, members: Tensor, codec: Codec) -> None:
        """Take a mixture of the free cells in warped coordinates, and of the context."""
        free, eye = codec.free.cpu(), torch.eye(codec.shape[0], device="cpu").double()
        whitening = eye if codec.whitening.is_identity else codec.whitening.matrix.cpu()
        matrix = torch.block_diag(whitening[free], torch.eye(self.given, device="cpu"))
        shift, constant = codec.whitening(eye[0].to(codec.device) * 0).cpu(), (~free).double()
        pad = shift.new_zeros(self.given)
        joint = joint.mapped(matrix, torch.cat([shift, pad]))
        extra = torch.cat([constant + self.finest * bool(self.given), pad]).diag()
        mixture = EigenMixture.of(joint.weights, joint.means, joint.covariances + extra)
        mixture.variances.clamp_(min=0 if self.given else self.finest)
        for name, values in (mixture._asdict() | {"members": members}).items():
            setattr(self, name, values.to(self.means).contiguous())
        self.derive()

    def derive(self) -> None:
        if self.fitted and self.given:
            experts = Experts.of(self._held().components(), self.members, self.given)
            self._sizes = experts.sizes
            derived = {"slopes": experts.slopes}
            for name in ("gate", "residual"):
                derived |= {f"{name}_{k}": v for k, v in getattr(experts, name)._asdict().items()}
            for name, tensor in derived.items():
                self.register_buffer(name, tensor, persistent=False)

    def law(self, context: Tensor | None, dtype: torch.dtype = torch.float64) -> EigenMixture:
        """Return that of internal rows, with the batch dims of any encoded contexts."""
        mixture = self._held()
        if context is not None:
            experts = Experts(
                self._held("gate_"), self._sizes, self.slopes, self._held("residual_")
            )
            mixture = experts.given(context[..., : self.given].double())
        return EigenMixture(*(v.to(dtype) for v in mixture))

    def warped_law(self, context: Tensor | None, codec: Codec) -> Components:
        """Return that of the free cells before whitening, where a row's boxes are."""
        law = self.law(context).components()
        if not codec.whitening.is_identity:
            law = law.mapped(codec.whitening.colouring, codec.whitening.centre)
        return law.within(codec.free)

    def _held(self, prefix: str = "") -> EigenMixture:
        return EigenMixture(*(getattr(self, prefix + name) for name in EigenMixture._fields))
