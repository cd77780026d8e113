"""Prior-data conflict: whether the data lie far outside what a learned prior expects."""

import torch
from torch import Tensor

from probgen.bayes.export.groups import ArvizGroups
from probgen.bayes.model.program import Program

# A conflict is reported below this p-value, or where a posterior predictive p-value is zero.
CONFLICT_ALPHA = 1e-4
MIN_REPLICATES = 200


def conflicts(program: Program, groups: ArvizGroups, ess: float) -> list[str]:
    """Describe each prior-data conflict and each failed posterior predictive check."""
    draws = groups.draws["posterior"]
    reasons = [
        f"{site.infer['noise_of']!r} is pulled into its prior's tails (p = {p_value:.0e})"
        for site in program.of("latent")
        if "noise_of" in site.infer
        and (p_value := prior_conflict_pvalue(draws[site.name], ess)) < CONFLICT_ALPHA
    ]
    if groups.log_joint.numel() >= MIN_REPLICATES:
        failed = (name for name, p in groups.predictive_pvalues.items() if p == 0)
        reasons += [f"no replicate of {name!r} fits as badly as the data" for name in failed]
    return reasons


def prior_conflict_pvalue(noise: Tensor, ess: float) -> float:
    """Return an approximate p-value for the distance of a prior's noise from N(0, I).

    In a linear model the posterior mean is normal, and its expected square is the reduction in
    variance from prior to posterior. So its square is at worst a chi-square with that many degrees
    of freedom. Each row of a plate is tested separately, with a Bonferroni correction.

    Args:
        noise: Posterior draws, shape (chains, draws, *plates, size).
    """
    variance, mean = (v.double() for v in torch.var_mean(noise.flatten(0, 1), 0))
    excess_variance = variance - 1
    statistic = (mean.square() + excess_variance.clamp(min=0)).sum(-1)
    df = 1 + (-excess_variance).clamp(min=0).sum(-1) + noise.shape[-1] / ess
    p_values = torch.special.gammaincc(df / 2, statistic / 2)
    return min(1.0, p_values.numel() * float(p_values.min()))
