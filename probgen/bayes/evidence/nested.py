"""The log evidence by importance sampling of the groups, inside that of the shared latents.

Each replicate is unbiased for the evidence (Tran et al., 2013). Its draws are raised until the
replicates are close to one another, so that the log of their mean is nearly normal and unbiased.
"""

import math

import torch
from scipy import stats
from torch import Tensor

from probgen.bayes.evidence.allowance import AIM, GOOD, Allowance, LogEvidence
from probgen.bayes.evidence.integrator import Integrator
from probgen.bayes.kernels import proposal
from probgen.maths.weights import effective_size, log_mean

PILOTS, MIN_REPLICATES, MAX_REPLICATES = 6, 16, 128
MAX_DRAWS = 1 << 14
COMPONENTS, WIDEN = 4, 1.15
MAX_SPREAD = 1.0  # Of a replicate's log. Beyond it, the mean rests on too few of them.
MIN_EFFECTIVE_SHARE = 0.02  # Of the weights of the shared latents.


def estimate(
    integrator: Integrator, shared: Tensor, chains: int, allowance: Allowance
) -> LogEvidence | None:
    """Return the log evidence, given draws of the shared latents, unless weights are too uneven."""
    target, dim = integrator.target, shared.shape[1]
    outer = (
        proposal.fit(shared[torch.randperm(len(shared))][:, None], COMPONENTS, WIDEN)
        if dim
        else None
    )

    def replicates(count: int, n_outer: int, n_inner: int) -> Tensor:
        found: list[Tensor] = []
        while len(found) < count and not (found and allowance.expired):
            points = outer.sample(n_outer, stratified=True) if outer else shared[:1, None]
            log_q = outer.log_prob(points)[:, 0] if outer else 0
            found.append(integrator(points[:, 0], n_inner).sum(1) - log_q)
        return torch.stack(found).nan_to_num(-math.inf, -math.inf, -math.inf)

    n_outer, n_inner = 32 if dim else 1, 32
    while True:
        pilots = replicates(PILOTS, n_outer, n_inner)
        spread = float(log_mean(pilots).std().nan_to_num(1e3, 1e3))
        work = n_outer * n_inner * integrator.seconds_per_row
        stderr = spread / math.sqrt(MIN_REPLICATES)
        dearer = 2 * (PILOTS + MIN_REPLICATES) * work
        if (
            stderr <= AIM
            or n_inner * n_outer > MAX_DRAWS * 32
            or not allowance.covers(dearer, stderr)
        ):
            break
        factor = 4 if stderr > 2 * GOOD and allowance.covers(2 * dearer, stderr) else 2
        # Stratified draws do better than their effective size says.
        if (
            float((1 / effective_size(pilots)).mean()) - 1 / n_outer > spread**2
            or n_inner >= MAX_DRAWS
        ):
            n_outer *= factor
        else:
            n_inner *= factor
    if spread > 2 * MAX_SPREAD or allowance.expired:
        return None
    # Fixed in advance, since a rule that stopped on a small error would favour too small ones.
    count = min(MAX_REPLICATES, (spread / GOOD) ** 2, allowance.left(math.inf) / work)
    count = chains * math.ceil(max(MIN_REPLICATES, count) / chains)
    log_weights = replicates(count, n_outer, n_inner)
    each = log_mean(log_weights)
    even = effective_size(log_weights.flatten()) >= MIN_EFFECTIVE_SHARE * log_weights.numel()
    if len(each) < count or not each.std() <= MAX_SPREAD or not even:
        return None
    value = log_mean(each)
    # Widened so that two errors cover what they would for a normal estimate of known variance.
    stderr = float((each - value).exp().std()) / count**0.5 * stats.t.ppf(0.977, count - 1) / 2
    rounding = 1e-7 * math.sqrt(len(target.groups.owners)) if target.groups else 0
    by_chain = log_mean(each.view(chains, -1)).cpu()
    return LogEvidence(
        float(value), float(stderr) + rounding, by_chain, "By nested importance sampling."
    )
