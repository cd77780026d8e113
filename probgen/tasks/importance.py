"""Adaptive importance sampling, with a proposal for each row.

Scores are the log of its mean weight, and imputations are its resampled candidates.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from probgen.maths.weights import effective_size, log_mean, resample


class Candidates(NamedTuple):
    """n draws of the proposal, for each of N rows."""

    log_weights: Tensor  # (N, n)
    points: Tensor | None = None  # (N, n, L)
    variance: Tensor | float = 0.0  # Of the log mean weight, beyond what the weights show.
    suspect: Tensor | bool = False  # Marks rows whose proposal is known to have missed something.


class Round(NamedTuple):
    propose: Callable[[Tensor, int], Candidates]  # Takes the places of some rows, and n.
    n: int


class Precision(NamedTuple):
    """What a row's weights must reach. The Pareto k is estimated only if it has a limit."""

    stderr: float = math.inf
    ess: float = 0.0
    pareto_k: float | None = None


class Weighted(NamedTuple):
    """What each row's weights came to. Each has shape (N,), but for the draws, (N, draws, L)."""

    log_mean: Tensor
    stderr: Tensor
    ess: Tensor
    pareto_k: Tensor
    draws: Tensor


def importance(
    rounds: Sequence[Round], rows: Tensor, precision: Precision, draws: int = 0
) -> Weighted:
    """Run the first round on the places `rows`, and each later one on those still imprecise.

    A round replaces the one before, so a row's estimate is not biased by the luck that kept it on.
    """
    result, pending = _round(rounds[0], rows, precision, draws)
    budget = 4 * len(rows) * rounds[0].n  # Candidates at a time.
    for later in rounds[1:]:
        if len(places := pending.nonzero()[:, 0]) == 0:
            break
        for chunk in places.split(max(1, budget // later.n)):
            better, pending[chunk] = _round(later, rows[chunk], precision, draws)
            for column, values in zip(result, better, strict=True):
                column[chunk] = values
    return result


def _round(plan: Round, rows: Tensor, precision: Precision, draws: int) -> tuple[Weighted, Tensor]:
    """Return the summary, and which rows fall short."""
    log_weights, points, variance, suspect = plan.propose(rows, plan.n)
    n, value = log_weights.shape[1], log_mean(log_weights)
    stderr = (relative_variance(log_weights) / n + variance).sqrt()
    usable = log_weights.nan_to_num(-math.inf)
    ess, k = effective_size(usable).nan_to_num(0), torch.full_like(value, math.nan)
    precise = (ess >= precision.ess) & (stderr.nan_to_num(math.inf) <= precision.stderr)
    if precision.pareto_k is not None:
        k = pareto_k(log_weights)
        precise &= k <= precision.pareto_k
    chosen = value.new_empty(len(rows), 0, 0)
    if points is not None:
        picked = resample(usable, draws)
        # In any order, so that neighbouring draws are not more alike than others.
        picked = picked.gather(1, torch.rand(picked.shape, device=picked.device).argsort(1))
        chosen = points.take_along_dim(picked[..., None], 1)
    return Weighted(value, stderr, ess, k, chosen), ~precise | suspect


def relative_variance(log_weights: Tensor) -> Tensor:
    """Return the variance of each row's weights over the square of their mean; 0 for one draw."""
    weights = (log_weights - log_mean(log_weights)[:, None]).exp()
    return weights.var(1, correction=int(weights.shape[1] > 1))


def pareto_k(log_weights: Tensor) -> Tensor:
    """Fit the tail of each row's weights (Vehtari et al., 2024).

    Weights that hardly differ have no tail, and get -inf. Too few to tell get inf.
    """
    n = log_weights.shape[1]
    size = int(min(n / 5, 3 * math.sqrt(n)))
    tails = (log_weights.topk(size + 1).values - log_mean(log_weights)[:, None]).exp().cpu()

    def shape(tail: Any) -> float:
        if tail[0] < 1.1:
            return -math.inf
        excess = tail[:-1] - tail[-1]
        usable = size >= 5 and excess[-size // 3] > 1e-100  # Else a few weights are all there is.
        k = fit_generalized_pareto(excess)[0] if usable else math.nan
        return math.inf if math.isnan(k) else k

    return log_weights.new_tensor([shape(tail) for tail in tails])
