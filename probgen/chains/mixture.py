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
from probgen.data.context import ContextSpace
from probgen.data.rows import RowSpace
from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.maths.mixture import EigenMixture


class MixtureChain(Chain):
    """The component is at the site "z", and the row at "x"."""

    observed_site = "x"
    takes_regions = False
    fits_by_em = True

    def __init__(self, space: RowSpace, contexts: ContextSpace, single: bool) -> None:
        super().__init__(space, contexts, 1)
        self.base, self.single, self.tabular = BaseMixture(contexts.width), single, not single
        self.double()

    def law(self, context: Tensor | None) -> EigenMixture:
        """Return that of internal rows."""
        self.check_fitted()
        return self.base.law(context)

    def check_fitted(self) -> None:
        if not self.base.fitted:
            raise ValueError("This Mixture has no components yet. Call probgen.fit(model, data).")

    @property
    def untrained(self) -> bool:
        return not self.base.fitted

    def site(self, level: int) -> str:
        return "z"

    def p_top(self, context: Tensor | None = None) -> Any:
        return Categorical(logits=self.law(context).log_weights)

    def p_level(self, level: int, above: Tensor, context: Tensor | None) -> TorchDistribution:
        raise ValueError("A mixture has one level.")

    def p_data(self, z_1: Tensor, context: Tensor | None) -> Observation:
        return _Component(self.space, self.law(context), z_1)

    def q_evidence(self, x: Tensor, context: Tensor | None) -> Tensor:
        return self.law(context).log_joint(x.double())

    def q_level(
        self, level: int, above: Tensor | None, evidence: Tensor, context: Tensor | None
    ) -> Any:
        return Categorical(logits=evidence)

    def cost(self, x: Tensor, context: Tensor | None) -> Tensor:
        return -self.q_evidence(x, context).logsumexp(-1) - _constants(self.space)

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
        found = self.law.log_prob(value.to(self.law.axes)).to(value.dtype)
        return found.expand(torch.broadcast_shapes(found.shape, self.batch_shape))


class _Component(Observation):
    """p(x | z), in the data's units. Intervals are scored at the point `u`, as a bound."""

    def __init__(self, space: RowSpace, law: EigenMixture, k: Tensor) -> None:
        self.law, self.k = law, k
        centre = law.point(k, law.axes.new_zeros(space.shape))
        super().__init__(space, centre, centre.new_zeros(()))

    @property
    def variance(self) -> Tensor:
        raise NotImplementedError("A component's cells are dependent. Take the variance of draws.")

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        expanded = _Component(self.space, self.law, self.k.expand(batch_shape))
        expanded.u = self.u
        return expanded

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        noise = self._loc.new_empty(self._extended_shape(sample_shape)).normal_()
        return self.space.to_data(self.law.point(self.k, noise))

    def log_prob(self, value: Tensor) -> Tensor:
        x = self.space.units.to_internal(self.space.coded(value, self.u), torch.float64)
        each = self.law._replace(log_weights=torch.zeros_like(self.law.log_weights)).log_joint(x)
        chosen = self.k[..., None] == torch.arange(each.shape[-1], device=each.device)
        internal = torch.where(chosen, each, 0).sum(-1) + _constants(self.space)
        return self.space.to_data_density(internal, value, self.u)


def _constants(space: RowSpace) -> float:
    """Constant cells are standard normal in the mixture, and are to add nothing to its density."""
    return (space.shape[0] - space.units.dim) * LOG_ROOT_2PI
