"""A VAE's log-likelihood, as the log of the mean of p(x, z) / q(z) over draws of a proposal.

The first proposal is the guide. Rows for which that does badly get one of their own.
"""

import math
from typing import Any

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from probgen.chains.learned import LearnedChain
from probgen.checks import check_int
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.tasks.proposals.latent import Proposal
from probgen.tasks.scoring.estimate import Estimate, per_row

SAMPLES = 1024
# A row is refined if its standard error is above this, or its weights have no variance (k > 1/2).
GOOD_ERROR = 0.03
GOOD_K = 0.5
# Or if draws from the prior find this share of its evidence where the guide never went.
MAX_MISSED = 0.01
REFINED_SAMPLES = 2048


def log_likelihood(
    chain: LearnedChain, x: Any, context: Any, samples: int | None, refine: bool, seed: int | None
) -> Estimate:
    """Estimate each row's log-likelihood, in working memory that does not grow with the rows."""
    samples = SAMPLES if samples is None else check_int("samples", samples, 2)
    chunk = chunk_rows(chain)

    def draw(x: Tensor, context: Tensor | None, n: int, from_prior: bool = False) -> Tensor:
        """Return log p(z), log q(z) and log p(x | z), shape (3, n, N)."""
        sizes = (some.stop - some.start for some in pieces(n, max(1, chunk // len(x))))
        found = (chain.densities(x, context, size, from_prior=from_prior) for size in sizes)
        return torch.cat([torch.stack(part[1:]) for part in found], 1).double()

    def method(x: Tensor, context: Tensor | None) -> dict[str, Tensor]:
        prior, guide, likelihood = draw(x, context, samples)
        log_weights = likelihood + prior - guide
        found = summary(log_weights, chain.like.dtype)
        if not refine:
            return found
        # A mode that the guide misses leaves no trace in its weights, so scouts look for one.
        prior, guide, likelihood = draw(x, context, max(samples // 8, 32), from_prior=True)
        beyond = likelihood + prior - guide > log_weights.amax(0) + 0.1
        missed = ((likelihood - found["value"]).exp() * beyond).nan_to_num(0).mean(0) > MAX_MISSED
        bad = missed | ~((found["stderr"] <= GOOD_ERROR) & (found["pareto_k"] <= GOOD_K))
        if len(rows := bad.nonzero()[:, 0]):
            proposal = Proposal(chain, x[rows], take(context, rows))
            _, log_weights = proposal.draw(max(samples, REFINED_SAMPLES))
            for key, values in summary(log_weights, chain.like.dtype).items():
                found[key][rows] = values
        return found

    # Each block of rows is encoded again for every chunk of draws, so blocks are kept short.
    return per_row(
        chain, x, context, seed, "importance", method, min(chunk // 32, 2**20 // samples)
    )


def summary(log_weights: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the log of the mean weight, with its error and Pareto k, from shape (draws, N)."""
    n = len(log_weights)
    value = log_weights.logsumexp(0) - math.log(n)
    weights = (log_weights - value).exp()
    rounding = 4 * torch.finfo(dtype).eps * (1 + value.abs())
    stderr = (weights.var(0) / n + rounding**2).sqrt()
    return {"value": value, "stderr": stderr, "pareto_k": pareto_k(weights)}


def pareto_k(weights: Tensor) -> Tensor:
    """Fit the tail of each column of weights, whose mean is 1 (Vehtari et al., 2024).

    Weights that hardly differ have no tail, and get -inf. Too few to tell get inf.
    """
    size = int(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    top = weights.topk(size + 1, dim=0).values.T.cpu()

    def shape(column: Tensor) -> float:
        if column[0] < 1.1:
            return -math.inf
        excess = column[:-1] - column[-1]
        usable = size >= 5 and excess[-size // 3] > 1e-100  # Else a few weights are all there is.
        k = fit_generalized_pareto(excess)[0] if usable else math.nan
        return math.inf if math.isnan(k) else k

    return weights.new_tensor([shape(column) for column in top])
