"""The log evidence by bridge sampling (Meng and Wong, 1996), with the optimal bridge.

A proposal is fitted to the first half of each chain. The second half and the proposal's own draws
make the estimate. Its summands lie between 0 and 1, so their variance can be trusted, whatever
the tails of the two densities are.
"""

import math
from typing import NamedTuple, Protocol

import torch
from scipy.optimize import brentq
from torch import Tensor

from probgen.bayes.diagnostics import effective_size
from probgen.bayes.evidence.allowance import TARGET_STDERR, Allowance, LogEvidence
from probgen.bayes.kernels import metric as metrics
from probgen.bayes.kernels import proposal
from probgen.bayes.kernels.state import State
from probgen.bayes.target import Target
from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.runtime.chunks import pieces

MAX_MIXTURE_DIM, MIN_METRIC_DIM = 64, 12
COMPONENTS = 8
MAX_DRAWS_RATIO = 64  # The most proposal draws per posterior draw.
MAX_CELLS = 1 << 21  # In one batch of draws.
DEFENSIVE_WEIGHT = 0.05  # The weight of the defensive component in a discrete latent's proposal.
# The squared error is about one over the number of draws that lie where the densities overlap.
MAX_STDERR = 0.3


class _Sampleable(Protocol):
    def sample(self, n: int) -> Tensor: ...

    def log_prob(self, rows: Tensor) -> Tensor: ...


def estimate(target: Target, state: State, chains: int, allowance: Allowance) -> LogEvidence | None:
    """Return the log evidence from draws that lie chain after chain, unless overlap is too poor."""
    first, second = torch.arange(len(state.u)).view(chains, -1).tensor_split(2, 1)
    train, test = state.take(first.flatten()), state.take(second.flatten())
    q_codes, n = _DiscreteProposal(train.codes, target.joint.levels), len(test.u)
    candidates = [(q, q.log_prob(test.u)) for q in _candidate_proposals(target, train)]
    q_u, log_q = max(candidates, key=lambda pair: float(pair[1].mean()))
    posterior_log_ratios = (test.log_p - log_q - q_codes.log_prob(test.codes)).view(chains, -1)

    def draw(n: int) -> Tensor:
        u, codes = q_u.sample(n), q_codes.sample(n)
        log_p = target.state(u, codes).log_p.nan_to_num(-math.inf, -math.inf, -math.inf)
        return log_p - q_u.log_prob(u) - q_codes.log_prob(codes)

    batches, n_more = list[Tensor](), max(n, 256)
    while True:
        work = target.work
        for chunk in pieces(n_more, max(1, MAX_CELLS // (1 + target.dim))):
            if not batches or not allowance.expired:
                batches.append(draw(chunk.stop - chunk.start))
        solution, n_drawn = solve(posterior_log_ratios, torch.cat(batches)), sum(map(len, batches))
        work, n_more = 3 * n_drawn * (target.work - work) / n_more, 3 * n_drawn
        futile = (
            solution.stderr > 3 * MAX_STDERR
            or solution.reducible < 0.3
            or n_more > MAX_DRAWS_RATIO * n
        )
        if (
            solution.stderr <= TARGET_STDERR
            or futile
            or not allowance.covers(work, solution.stderr)
        ):
            break
    if not solution.stderr <= MAX_STDERR:
        return None
    return LogEvidence(solution.value, solution.stderr, solution.by_chain, "By bridge sampling.")


class Solution(NamedTuple):
    value: float
    stderr: float
    by_chain: Tensor
    reducible: float  # The fraction of the variance that comes from the proposal's draws.


def solve(posterior_log_ratios: Tensor, proposal_log_ratios: Tensor) -> Solution:
    """Solve the bridge equation, and give its standard error (Fruehwirth-Schnatter, 2004).

    Args:
        posterior_log_ratios: log p - log q at draws of p, shape (chains, draws).
        proposal_log_ratios: The same at independent draws of q.
    """
    chains, median = len(posterior_log_ratios), float(posterior_log_ratios.median())
    a, b = (v.cpu() - median for v in (posterior_log_ratios, proposal_log_ratios))
    log_odds = math.log(_ess(a.tanh()) / len(b))

    def summands(value: float) -> tuple[Tensor, Tensor]:
        return (value - a - log_odds).sigmoid(), (b - value + log_odds).sigmoid()

    def residual(value: float) -> float:
        f_p, f_q = summands(value)
        return float(f_p.mean() * math.exp(log_odds) - f_q.mean())

    if not residual(-200) < 0 < residual(200):
        return Solution(math.nan, math.inf, a[:, 0] * math.nan, 0)
    value = brentq(residual, -200, 200)
    f_p, f_q = summands(value)
    # The between-chain variance catches poor mixing that the autocorrelation misses.
    within = float(f_p.var()) / _ess(f_p)
    between = float(f_p.mean(1).var()) / chains if chains > 1 else 0
    posterior_var = max(within, between) / float(f_p.mean()) ** 2
    proposal_var = float(f_q.var() / f_q.mean() ** 2) / len(b)
    # With no overlap to speak of, tiny summands can be nearly equal.
    overlap = float((f_q * (1 - f_q)).sum() + (f_p * (1 - f_p)).sum() * _ess(f_p) / a.numel())
    variance = posterior_var + proposal_var + (1 / max(overlap, 1e-9) if overlap < 10 else 0)
    by_chain = median + value + (f_p.mean() / f_p.mean(1)).log()
    return Solution(
        median + value, math.sqrt(variance), by_chain, proposal_var / (variance + 1e-300)
    )


def _ess(x: Tensor) -> float:
    return (
        x.numel() if x.shape[1] < 4 else min(x.numel(), float(effective_size(x[None].numpy())[0]))
    )


def _candidate_proposals(target: Target, train: State) -> list[_Sampleable]:
    """Return the proposals that may suit these draws."""
    if not target.dim:
        return [_Gaussian(train.u[0], metrics.Metric(train.u[0]))]
    z, centre = metrics.centred(train.u)
    candidates: list[_Sampleable] = [_Gaussian(centre, metrics.Metric(z.std(0)))]
    if target.dim <= min(MAX_MIXTURE_DIM, len(z) / 4):
        candidates.append(
            _Mixture(proposal.fit(train.u[torch.randperm(len(train.u))][:, None], COMPONENTS))
        )
    if target.dim >= MIN_METRIC_DIM:
        candidates.append(_Gaussian(centre, metrics.fit_covariance(z)))
    if target.dim >= MIN_METRIC_DIM and target.differentiable:
        u, codes = (v[:: math.ceil(len(v) / 1000)] for v in train[:2])
        gradient, groups = target.gradient(u, codes), target.groups
        shape = groups and (groups.count, groups.size)
        metric = metrics.fit(u - u.mean(0), gradient - gradient.mean(0), shape)
        candidates.append(_Gaussian(centre, metric))
    return candidates


class _Gaussian(NamedTuple):
    centre: Tensor
    root: metrics.Metric

    def sample(self, n: int) -> Tensor:
        return self.centre + self.root.times(torch.randn_like(self.centre.expand(n, -1)))

    def log_prob(self, rows: Tensor) -> Tensor:
        squares = self.root.inverse(rows - self.centre).square().sum(1)
        return -squares / 2 - self.root.log_det() - len(self.centre) * LOG_ROOT_2PI


class _Mixture(NamedTuple):
    mixture: proposal.Proposal

    def sample(self, n: int) -> Tensor:
        return self.mixture.sample(n)[:, 0]

    def log_prob(self, rows: Tensor) -> Tensor:
        return self.mixture.log_prob(rows[:, None])[:, 0]


class _DiscreteProposal:
    """Independent codes: empirical marginals, mixed with a uniform, or a geometric for a count."""

    def __init__(self, draws: Tensor, levels: Tensor) -> None:
        self.ordered, self.levels = draws.T.contiguous().sort().values, levels[: draws.shape[1]]
        self.log_ratio = (1 - 1 / (2 + draws.mean(0))).log()

    def sample(self, n: int) -> Tensor:
        (cells, size), device = self.ordered.shape, self.ordered.device
        empirical = self.ordered.gather(1, torch.randint(size, (cells, n), device=device)).T
        noise = torch.rand_like(empirical)
        wide = torch.where(self.levels > 0, noise * self.levels, (-noise).log1p() / self.log_ratio)
        return torch.where(torch.rand_like(empirical) < DEFENSIVE_WEIGHT, wide.floor(), empirical)

    def log_prob(self, rows: Tensor) -> Tensor:
        ends = (
            torch.searchsorted(self.ordered, rows.T.contiguous(), right=v) for v in (True, False)
        )
        empirical = torch.sub(*ends).T.to(rows) / self.ordered.shape[1]
        geometric = -self.log_ratio.expm1() * (rows * self.log_ratio).exp()
        wide = torch.where(self.levels > 0, 1 / self.levels, geometric)
        return torch.lerp(empirical, wide, DEFENSIVE_WEIGHT).log().sum(1)
