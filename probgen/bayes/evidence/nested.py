"""The log evidence by nested importance sampling: of the groups, inside the shared latents.

This is IS^2 (Tran et al., 2013), and each replicate is unbiased for the evidence. The sample sizes
grow until the replicates vary little, so that the log of their mean is nearly normal and unbiased.
"""

import math

import torch
from scipy import stats
from torch import Tensor

from probgen.bayes.evidence.allowance import (
    ACCEPTABLE_STDERR,
    TARGET_STDERR,
    Allowance,
    LogEvidence,
)
from probgen.bayes.evidence.integrator import Integrator
from probgen.bayes.kernels import proposal
from probgen.maths.weights import effective_size, log_mean

PILOTS, MIN_REPLICATES, MAX_REPLICATES = 6, 16, 128
MAX_DRAWS = 1 << 14
COMPONENTS, INFLATION = 4, 1.15
MAX_LOG_SD = 1.0  # Of a replicate's log. Beyond it, the mean rests on too few of them.
MIN_RELATIVE_ESS = 0.02  # Of the weights of the shared latents.


def estimate(
    integrator: Integrator, shared: Tensor, chains: int, allowance: Allowance
) -> LogEvidence | None:
    """Return the log evidence from draws of the shared latents, or None if weights degenerate."""
    target, dim = integrator.target, shared.shape[1]
    outer = (
        proposal.fit(shared[torch.randperm(len(shared))][:, None], COMPONENTS, INFLATION)
        if dim
        else None
    )

    def replicates(count: int, n_outer: int, n_inner: int) -> Tensor:
        log_weights: list[Tensor] = []
        while len(log_weights) < count and not (log_weights and allowance.expired):
            points = outer.sample(n_outer, stratified=True) if outer else shared[:1, None]
            log_q = outer.log_prob(points)[:, 0] if outer else 0
            log_weights.append(integrator(points[:, 0], n_inner).sum(1) - log_q)
        return torch.stack(log_weights).nan_to_num(-math.inf, -math.inf, -math.inf)

    n_outer, n_inner = 32 if dim else 1, 32
    while True:
        pilots = replicates(PILOTS, n_outer, n_inner)
        sd = float(log_mean(pilots).std().nan_to_num(1e3, 1e3))
        work = n_outer * n_inner * integrator.seconds_per_row
        stderr = sd / math.sqrt(MIN_REPLICATES)
        doubled_work = 2 * (PILOTS + MIN_REPLICATES) * work
        if (
            stderr <= TARGET_STDERR
            or n_inner * n_outer > MAX_DRAWS * 32
            or not allowance.covers(doubled_work, stderr)
        ):
            break
        rough = stderr > 2 * ACCEPTABLE_STDERR
        factor = 4 if rough and allowance.covers(2 * doubled_work, stderr) else 2
        # Stratified draws do better than their effective size says.
        if float((1 / effective_size(pilots)).mean()) - 1 / n_outer > sd**2 or n_inner >= MAX_DRAWS:
            n_outer *= factor
        else:
            n_inner *= factor
    if sd > 2 * MAX_LOG_SD or allowance.expired:
        return None
    # Fixed in advance, since stopping on a small standard error would bias that error downwards.
    count = min(MAX_REPLICATES, (sd / ACCEPTABLE_STDERR) ** 2, allowance.left(math.inf) / work)
    count = chains * math.ceil(max(MIN_REPLICATES, count) / chains)
    log_weights = replicates(count, n_outer, n_inner)
    log_estimates = log_mean(log_weights)
    enough_ess = effective_size(log_weights.flatten()) >= MIN_RELATIVE_ESS * log_weights.numel()
    if len(log_estimates) < count or not log_estimates.std() <= MAX_LOG_SD or not enough_ess:
        return None
    value = log_mean(log_estimates)
    # Scaled by a t quantile, so that two standard errors have the coverage of a normal interval.
    stderr = (
        float((log_estimates - value).exp().std()) / count**0.5 * stats.t.ppf(0.977, count - 1) / 2
    )
    rounding = 1e-7 * math.sqrt(len(target.groups.owners)) if target.groups else 0
    by_chain = log_mean(log_estimates.view(chains, -1)).cpu()
    return LogEvidence(
        float(value), float(stderr) + rounding, by_chain, "By nested importance sampling."
    )
