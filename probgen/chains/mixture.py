"""The chain of a Gaussian mixture: one discrete level, whose exact posterior is the guide."""

from typing import Any

import pyro
import torch
from pyro.distributions import Categorical, TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from probgen.chains.base_mixture import BaseMixture
from probgen.chains.chain import Chain
from probgen.chains.observation import Observation
from probgen.data.codec import Codec
from probgen.data.context import ContextCodec
from probgen.maths.cells import Cells
from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.maths.mixture import EigenMixture


class MixtureChain(Chain):
    """The component is at the site "z", and the row at "x"."""

    observed_site = "x"
    takes_boxes = False

    def __init__(self, codec: Codec, contexts: ContextCodec) -> None:
        super().__init__(codec, contexts, 1)
        self.base = BaseMixture(contexts.width)
        self.double()

    def law(self, context: Tensor | None) -> EigenMixture:
        """Return that of internal rows."""
        self.check_fitted()
        return self.base.law(context)

    def check_fitted(self) -> None:
        if not self.base.fitted:
            raise ValueError("This Mixture has no components yet. Call probgen.fit(model, data).")

    def site(self, level: int) -> str:
        return "z"

    def p_top(self, context: Tensor | None = None) -> Any:
        return Categorical(logits=self.law(context).log_weights)

    def p_level(self, level: int, above: Tensor, context: Tensor | None) -> TorchDistribution:
        raise ValueError("A mixture has one level.")

    def p_data(self, z_1: Tensor, context: Tensor | None) -> Observation:
        return _Component(self.codec, self.law(context), z_1)

    def q_evidence(self, cells: Cells, context: Tensor | None) -> Tensor:
        return self.law(context).log_joint(cells.middle.double())

    def q_level(
        self, level: int, above: Tensor | None, evidence: Tensor, context: Tensor | None
    ) -> Any:
        return Categorical(logits=evidence)

    def cost(self, cells: Cells, context: Tensor | None) -> Tensor:
        return -self.q_evidence(cells, context).logsumexp(-1) - _constants(self.codec)

    def _draw_from_prior(self, context: Tensor | None) -> Tensor:
        return pyro.sample("z", self.p_top(context))


class Marginal(TorchDistribution):
    """Internal rows with their component summed out, so that a latent row is continuous."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, law: EigenMixture, dtype: torch.dtype, batch_shape: Any = None) -> None:
        self.law, self.dtype = law, dtype
        batch_shape = law.log_weights.shape[:-1] if batch_shape is None else batch_shape
        super().__init__(torch.Size(batch_shape), law.means.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        return Marginal(self.law, self.dtype, batch_shape)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape, like = self._extended_shape(sample_shape), self.law.axes
        options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
        k = self.law.pick(torch.rand(shape[:-1], **options))
        return self.law.point(k, torch.randn(shape, **options)).to(self.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        density = self.law.log_prob(value.to(self.law.axes)).to(value.dtype)
        return density.expand(torch.broadcast_shapes(density.shape, self.batch_shape))


class _Component(Observation):
    """p(x | z), in the data's units. Intervals are scored at the point `u`, as a bound."""

    def __init__(self, codec: Codec, law: EigenMixture, k: Tensor) -> None:
        self.law, self.k = law, k
        centre = law.point(k, law.axes.new_zeros(codec.shape))
        super().__init__(codec, centre, centre.new_zeros(()))

    @property
    def variance(self) -> Tensor:
        raise NotImplementedError("A component's cells are dependent. Take the variance of draws.")

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        expanded = _Component(self.codec, self.law, self.k.expand(batch_shape))
        expanded.u = self.u
        return expanded

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        noise = self._loc.new_empty(self._extended_shape(sample_shape)).normal_()
        return self.codec.decode(self.law.point(self.k, noise))

    def log_prob(self, value: Tensor) -> Tensor:
        cells = self.codec.points(value, torch.float64, self.u)
        unweighted = self.law._replace(log_weights=torch.zeros_like(self.law.log_weights))
        each = unweighted.log_joint(cells.middle)
        chosen = self.k[..., None] == torch.arange(each.shape[-1], device=each.device)
        internal = torch.where(chosen, each, 0).sum(-1) + _constants(self.codec)
        return internal + cells.log_jacobian


def _constants(codec: Codec) -> float:
    """Constant cells are standard normal in the mixture, and are to add nothing to its density."""
    return (codec.shape[0] - codec.dim) * LOG_ROOT_2PI
