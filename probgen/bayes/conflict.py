"""Whether the data lie far outside what a learned prior expects."""

import torch
from torch import Tensor

from probgen.bayes.export.groups import Groups
from probgen.bayes.model.program import Program

# Data are called surprising below this chance, and a misfit if no replicate is as bad.
SURPRISE = 1e-4
MIN_REPLICATES = 200


def conflicts(program: Program, found: Groups, ess: float) -> list[str]:
    """Say how the data disagree with a learned prior: by moving its noise, or by fitting badly."""
    draws = found.draws["posterior"]
    reasons = [
        f"{site.infer['noise_of']!r} is pulled into its prior's tails (p = {chance:.0e})"
        for site in program.of("latent")
        if "noise_of" in site.infer
        and (chance := prior_conflict_pvalue(draws[site.name], ess)) < SURPRISE
    ]
    if found.log_joint.numel() >= MIN_REPLICATES:
        bad = (name for name, share in found.predictive_pvalues.items() if share == 0)
        reasons += [f"no replicate of {name!r} fits as badly as the data" for name in bad]
    return reasons


def prior_conflict_pvalue(noise: Tensor, ess: float) -> float:
    """Return about how often data from the model would pull a prior's noise this far from N(0, I).

    Were the model linear, the posterior mean would be normal, and its expected square the variance
    that the data took away. That is a chi-square, at worst, with as many degrees of freedom. Each
    row of a plate is tested by itself.

    Args:
        noise: Posterior draws, shape (chains, draws, *plates, size).
    """
    variance, mean = (v.double() for v in torch.var_mean(noise.flatten(0, 1), 0))
    change = variance - 1
    pulled = (mean.square() + change.clamp(min=0)).sum(-1)
    freedom = 1 + (-change).clamp(min=0).sum(-1) + noise.shape[-1] / ess
    chances = torch.special.gammaincc(freedom / 2, pulled / 2)
    return min(1.0, chances.numel() * float(chances.min()))
