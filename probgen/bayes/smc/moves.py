"""MCMC moves of all the particles, which leave reference * likelihood^beta invariant.

Each half of the population is moved by a kernel fitted to the other half. Fitted to itself, a
small population would shrink. Every particle draws its own step size, so that both narrow and wide
regions are explored.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from probgen.bayes.kernels import metric as metrics
from probgen.bayes.kernels import proposal
from probgen.bayes.kernels.hmc import hmc
from probgen.bayes.kernels.independence import crank_nicolson, independence_step
from probgen.bayes.kernels.metric import Metric
from probgen.bayes.kernels.state import State
from probgen.bayes.target import FORWARD_COST, Target


class Tempered:
    """The density at one beta. A state's term sums are the log reference and log-likelihood."""

    def __init__(self, target: Target, beta: float) -> None:
        self.target, self.beta = target, target.joint.zeros() + beta

    def state(self, u: Tensor, codes: Tensor, *, gradient: bool = False) -> State:
        return self.target.state(u, codes, gradient=gradient, beta=self.beta)

    def gradient(self, u: Tensor, codes: Tensor) -> Tensor:
        return self.target.evaluate(u, codes, ("gradient",), self.beta)["gradient"]

    def retemper(self, state: State) -> State:
        """Return a state from another beta with its log density at this one."""
        log_p = state.term_sums[:, 0] + self.beta * state.term_sums[:, 1]
        return state._replace(log_p=log_p, gradient=None)

    def with_gradient(self, state: State) -> State:
        return self.state(state.u, state.codes, gradient=True) if state.gradient is None else state


class CrossFitted:
    """Cross-fitting: two metrics or proposals as one, each for its own half of the rows."""

    def __init__(self, folds: list[Any]) -> None:
        self.folds = folds

    @classmethod
    def fit_halves(cls, fit: Any, *columns: Tensor) -> Self:
        return cls(list(map(fit, *(v.tensor_split(2)[::-1] for v in columns), strict=True)))

    def sample(self, n: int) -> Tensor:
        return torch.cat([fold.sample(n // 2) for fold in self.folds])

    def __getattr__(self, method: str) -> Any:
        def call(rows: Tensor) -> Tensor:
            halves = zip(self.folds, rows.tensor_split(2), strict=True)
            return torch.cat([getattr(fold, method)(half) for fold, half in halves])

        return call


class Move(ABC):
    """An MCMC kernel that adapts its own step size.

    Attributes:
        cost: That of the latest call, in evaluations of the density with its gradient.
    """

    fitted: Any

    def __init__(self, dim: int) -> None:
        self.step: Any = dim**-0.25  # Once tuned it is a tensor, so tuning waits for no device.
        self.cost = 1.0

    @abstractmethod
    def fit(self, density: Tempered, state: State) -> State:
        """Adapt to the particles. Returns them, with any gradient that this needed."""

    @abstractmethod
    def __call__(self, density: Tempered, state: State) -> State: ...

    def _steps(self, state: State, jitter: float) -> Tensor:
        return self.step * (jitter * torch.randn_like(state.u[:, :1])).exp()

    def _tune(self, acceptance: Tensor, target_accept: float) -> None:
        self.step = (self.step * (1.5 * (acceptance.mean() - target_accept)).exp()).clamp(max=1.5)


class CrankNicolson(Move):
    """Gradient-free pCN steps, reversible for a Student t fitted to the particles."""

    REPEATS = 4

    def fit(self, density: Tempered, state: State) -> State:
        rows, centres = zip(*map(metrics.centred, state.u.tensor_split(2)[::-1]), strict=True)
        self.centre = torch.stack(centres).repeat_interleave(len(state.u) // 2, 0)
        self.fitted = CrossFitted(list(map(metrics.fit_covariance, rows)))
        self.cost = FORWARD_COST * self.REPEATS
        return state

    def __call__(self, density: Tempered, state: State) -> State:
        for _ in range(self.REPEATS):
            steps = self._steps(state, 0.7).clamp(max=1)
            state, acceptance = crank_nicolson(density, state, self.centre, self.fitted, steps)
            self._tune(acceptance, 0.3)
        return state


class Independence(Move):
    """An independence sampler from a mixture fitted to the particles, to mix between modes."""

    REPEATS, COMPONENTS, MAX_DIM = 4, 12, 32

    def fit(self, density: Tempered, state: State) -> State:
        def fit(u: Tensor) -> proposal.Proposal:  # Shuffled, so that each split has every mode.
            return proposal.fit(u[torch.randperm(len(u))][:, None], self.COMPONENTS)

        self.fitted, self.cost = CrossFitted.fit_halves(fit, state.u), FORWARD_COST * self.REPEATS
        return state

    def __call__(self, density: Tempered, state: State) -> State:
        for _ in range(self.REPEATS):
            state, _ = independence_step(density, state, self.fitted)
        return state


class Hamiltonian(Move):
    """HMC with trajectory length pi/2 in the whitened metric."""

    def __init__(self, dim: int, max_leapfrogs: int) -> None:
        super().__init__(dim)
        self.max_leapfrogs = max_leapfrogs

    def fit(self, density: Tempered, state: State) -> State:
        def fit(u: Tensor, gradient: Tensor) -> Metric:
            return metrics.fit(metrics.centred(u)[0], metrics.centred(gradient)[0])

        state = density.with_gradient(state)
        assert state.gradient is not None
        self.fitted = CrossFitted.fit_halves(fit, state.u, state.gradient)
        z = self.fitted.inverse(state.u - state.u.median(0).values)
        self.length = math.pi / 2 * float((z.abs().median(0).values / 0.6745).quantile(0.9))
        return state

    def __call__(self, density: Tempered, state: State) -> State:
        needed = round(self.length / float(self.step))
        self.cost = leapfrogs = max(1, min(self.max_leapfrogs, needed))
        state, info = hmc(density, state, self.fitted, self._steps(state, 0.3), leapfrogs)
        self._tune(info.acceptance, 0.7)
        return state
