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
from probgen.bayes.evidence.allowance import AIM, Allowance, LogEvidence
from probgen.bayes.kernels import metric as metrics
from probgen.bayes.kernels import proposal
from probgen.bayes.kernels.state import State
from probgen.bayes.target import Target
from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.runtime.chunks import pieces

MAX_MIXTURE_DIM, MIN_METRIC_DIM = 64, 12
COMPONENTS = 8
MAX_GROWTH = 64  # The most draws of the proposal for each of the posterior.
MAX_CELLS = 1 << 21  # In one batch of draws.
DEFENCE = 0.05  # The share of a code's proposals that do not come from its draws.
# The squared error is about one over the number of draws that lie where the densities overlap.
MAX_STDERR = 0.3


class Law(Protocol):
    def sample(self, n: int) -> Tensor: ...

    def log_prob(self, rows: Tensor) -> Tensor: ...


def estimate(target: Target, state: State, chains: int, allowance: Allowance) -> LogEvidence | None:
    """Return the log evidence from draws that lie chain after chain, unless overlap is too poor."""
    first, second = torch.arange(len(state.u)).view(chains, -1).tensor_split(2, 1)
    seen, unseen = state.take(first.flatten()), state.take(second.flatten())
    of_codes, n = _Codes(seen.codes, target.joint.levels), len(unseen.u)
    laws = [(law, law.log_prob(unseen.u)) for law in _laws(target, seen)]
    of_u, log_q = max(laws, key=lambda pair: float(pair[1].mean()))
    of_posterior = (unseen.log_p - log_q - of_codes.log_prob(unseen.codes)).view(chains, -1)

    def draw(n: int) -> Tensor:
        u, codes = of_u.sample(n), of_codes.sample(n)
        log_p = target.state(u, codes).log_p.nan_to_num(-math.inf, -math.inf, -math.inf)
        return log_p - of_u.log_prob(u) - of_codes.log_prob(codes)

    batches, more = list[Tensor](), max(n, 256)
    while True:
        work = target.work
        for some in pieces(more, max(1, MAX_CELLS // (1 + target.dim))):
            if not batches or not allowance.expired:
                batches.append(draw(some.stop - some.start))
        found, of_proposal = solve(of_posterior, torch.cat(batches)), sum(map(len, batches))
        work, more = 3 * of_proposal * (target.work - work) / more, 3 * of_proposal
        futile = found.stderr > 3 * MAX_STDERR or found.reducible < 0.3 or more > MAX_GROWTH * n
        if found.stderr <= AIM or futile or not allowance.covers(work, found.stderr):
            break
    if not found.stderr <= MAX_STDERR:
        return None
    return LogEvidence(found.value, found.stderr, found.by_chain, "By bridge sampling.")


class Solution(NamedTuple):
    value: float
    stderr: float
    by_chain: Tensor
    reducible: float  # The share of the variance that comes from the proposal's draws.


def solve(of_posterior: Tensor, of_proposal: Tensor) -> Solution:
    """Solve the bridge equation, and give its error (Fruehwirth-Schnatter, 2004).

    Args:
        of_posterior: log p - log q at draws of p, shape (chains, draws).
        of_proposal: The same at independent draws of q.
    """
    chains, middle = len(of_posterior), float(of_posterior.median())
    a, b = (v.cpu() - middle for v in (of_posterior, of_proposal))
    odds = math.log(_effective(a.tanh()) / len(b))

    def summands(value: float) -> tuple[Tensor, Tensor]:
        return (value - a - odds).sigmoid(), (b - value + odds).sigmoid()

    def balance(value: float) -> float:
        of_p, of_q = summands(value)
        return float(of_p.mean() * math.exp(odds) - of_q.mean())

    if not balance(-200) < 0 < balance(200):
        return Solution(math.nan, math.inf, a[:, 0] * math.nan, 0)
    value = brentq(balance, -200, 200)
    of_p, of_q = summands(value)
    # Chains that disagree count for more than their autocorrelation says.
    within = float(of_p.var()) / _effective(of_p)
    between = float(of_p.mean(1).var()) / chains if chains > 1 else 0
    posterior_part = max(within, between) / float(of_p.mean()) ** 2
    proposal_part = float(of_q.var() / of_q.mean() ** 2) / len(b)
    # With no overlap to speak of, tiny summands can be nearly equal.
    overlap = float(
        (of_q * (1 - of_q)).sum() + (of_p * (1 - of_p)).sum() * _effective(of_p) / a.numel()
    )
    variance = posterior_part + proposal_part + (1 / max(overlap, 1e-9) if overlap < 10 else 0)
    by_chain = middle + value + (of_p.mean() / of_p.mean(1)).log()
    return Solution(
        middle + value, math.sqrt(variance), by_chain, proposal_part / (variance + 1e-300)
    )


def _effective(x: Tensor) -> float:
    return (
        x.numel() if x.shape[1] < 4 else min(x.numel(), float(effective_size(x[None].numpy())[0]))
    )


def _laws(target: Target, seen: State) -> list[Law]:
    """Return the proposals that may suit these draws."""
    if not target.dim:
        return [_Gaussian(seen.u[0], metrics.Metric(seen.u[0]))]
    z, centre = metrics.centred(seen.u)
    laws: list[Law] = [_Gaussian(centre, metrics.Metric(z.std(0)))]
    if target.dim <= min(MAX_MIXTURE_DIM, len(z) / 4):
        laws.append(_Whole(proposal.fit(seen.u[torch.randperm(len(seen.u))][:, None], COMPONENTS)))
    if target.dim >= MIN_METRIC_DIM:
        laws.append(_Gaussian(centre, metrics.spread(z)))
    if target.dim >= MIN_METRIC_DIM and target.differentiable:
        u, codes = (v[:: math.ceil(len(v) / 1000)] for v in seen[:2])
        gradient, groups = target.gradient(u, codes), target.groups
        shape = groups and (groups.count, groups.size)
        metric = metrics.fit(u - u.mean(0), gradient - gradient.mean(0), shape)
        laws.append(_Gaussian(centre, metric))
    return laws


class _Gaussian(NamedTuple):
    centre: Tensor
    root: metrics.Metric

    def sample(self, n: int) -> Tensor:
        return self.centre + self.root.times(torch.randn_like(self.centre.expand(n, -1)))

    def log_prob(self, rows: Tensor) -> Tensor:
        squares = self.root.inverse(rows - self.centre).square().sum(1)
        return -squares / 2 - self.root.log_det() - len(self.centre) * LOG_ROOT_2PI


class _Whole(NamedTuple):
    mixture: proposal.Proposal

    def sample(self, n: int) -> Tensor:
        return self.mixture.sample(n)[:, 0]

    def log_prob(self, rows: Tensor) -> Tensor:
        return self.mixture.log_prob(rows[:, None])[:, 0]


class _Codes:
    """Independent codes: mostly as in the draws, and else uniform, or geometric for a count."""

    def __init__(self, draws: Tensor, levels: Tensor) -> None:
        self.ordered, self.levels = draws.T.contiguous().sort().values, levels[: draws.shape[1]]
        self.log_ratio = (1 - 1 / (2 + draws.mean(0))).log()

    def sample(self, n: int) -> Tensor:
        (cells, size), device = self.ordered.shape, self.ordered.device
        usual = self.ordered.gather(1, torch.randint(size, (cells, n), device=device)).T
        noise = torch.rand_like(usual)
        wide = torch.where(self.levels > 0, noise * self.levels, (-noise).log1p() / self.log_ratio)
        return torch.where(torch.rand_like(usual) < DEFENCE, wide.floor(), usual)

    def log_prob(self, rows: Tensor) -> Tensor:
        ends = (
            torch.searchsorted(self.ordered, rows.T.contiguous(), right=v) for v in (True, False)
        )
        usual = torch.sub(*ends).T.to(rows) / self.ordered.shape[1]
        geometric = -self.log_ratio.expm1() * (rows * self.log_ratio).exp()
        wide = torch.where(self.levels > 0, 1 / self.levels, geometric)
        return torch.lerp(usual, wide, DEFENCE).log().sum(1)
