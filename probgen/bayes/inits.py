"""Overdispersed initial points with finite density, for probing the model and starting chains."""

import math

import torch
from torch import Tensor

from probgen.bayes.kernels.gibbs import IMPOSSIBLE
from probgen.bayes.target import Target

ATTEMPTS = 16
MIN_POINTS = 8  # Fewer are repeated to make this many.


def candidates(target: Target, n: int, best: int) -> tuple[Tensor, Tensor]:
    """Return up to `best` of about n overdispersed points, in descending order of density."""
    for attempt in range(ATTEMPTS):
        u, codes = target.draw(n)
        u[n // 3 :] = shrink_draws(u[n // 3 :])
        if codes.shape[1]:  # Where these codes are impossible, others may not be.
            log_p = target.terms(u, codes).clamp(min=IMPOSSIBLE).sum(1)
        else:
            log_p = target.state(u, codes).log_p
        log_p = log_p.nan_to_num(-math.inf, -math.inf, -math.inf)
        order = log_p.argsort(descending=True)[: min(best, int(log_p.isfinite().sum()))]
        if len(order) >= (2 if attempt < ATTEMPTS - 1 else 1):
            order = order.repeat(best)[: max(len(order), min(best, MIN_POINTS))]
            return u[order], codes[order]
        n = min(2 * n, max(n, int(1 / target.per_row)), 4096)
    raise no_density_error(target, u, codes)


def shrink_draws(u: Tensor) -> Tensor:
    """Make draws of a vague prior usable: shrink half to their median, and put half in (-2, 2)."""
    low, high = u.nan_to_num(1e300).amin(0), u.nan_to_num(-1e300).amax(0)
    median, near_zero, half = u.nanmedian(0).values, 4 * torch.rand_like(u) - 2, len(u) // 2
    if len(u) > 2:  # Within the range of the draws, unless that is all far below zero.
        near_zero = near_zero.clamp(low, high.where((high > -2) | (high - low < 100), 2))
    return torch.cat([torch.lerp(median, u[:half], 0.3), near_zero[half:]]).nan_to_num(0)


def no_density_error(target: Target, u: Tensor, codes: Tensor) -> ValueError:
    """Return the error for a model that has no density at these points."""
    terms = target.by_site(u[:256], codes[:256])
    name = min(terms, key=lambda name: int(terms[name].isfinite().sum()))
    if terms[name].isnan().double().mean() > 0.5:
        state = "undefined (NaN)"
        advice = "Look for NaN among its covariates, or for an invalid parameter, such as a scale"
        advice += " below zero"
    else:
        state, family = "zero", type(target.program.sites[name].base).__name__
        advice = f"Check that its values are ones that a {family} can take"
    return ValueError(
        f"The density at the site {name!r} is {state} at all, or nearly all, draws of the prior. "
        f"{advice}."
    )
