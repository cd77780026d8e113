"""Whether chains agree, and whether the data suit the prior."""

import math
from typing import NamedTuple

import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from probgen.bayes.program import Values


class Agreement(NamedTuple):
    """The worst of the variables, by rank-normalised diagnostics (Vehtari et al., 2021)."""

    r_hat: float
    ess: float
    worst: str  # The one with the largest R-hat.
    cells: int


def agreement(values: Values) -> Agreement:
    """Judge draws of shape (chains, draws, ...). Cells that never vary are left out."""
    found, cells = [(1.0, math.inf, "")], 0
    for name, draws in values.items():
        columns = draws.reshape(*draws.shape[:2], -1).cpu()
        varies = (columns != columns[:1, :1]).any(0).any(0) & columns.isfinite().all(0).all(0)
        for some in columns[..., varies].double().split(512, -1) if varies.any() else ():
            bulk, tails = _scores(some), _scores((some - some.flatten(0, 1).median(0).values).abs())
            r_hat = torch.fmax(split_gelman_rubin(bulk), split_gelman_rubin(tails))
            half = bulk.shape[1] // 2
            ess = effective_sample_size(torch.cat([bulk[:, :half], bulk[:, -half:]]))
            found.append((float(r_hat.max()), float(ess.nan_to_num(1).min()), name))
            cells += some.shape[-1]
    largest, _, worst = max(found)
    return Agreement(largest, min(ess for _, ess, _ in found), worst, cells)


def _scores(draws: Tensor) -> Tensor:
    """Return the normal scores of each column's ranks. Equal values get equal scores."""
    columns = draws.flatten(0, 1).T.contiguous()
    ordered = columns.sort().values
    ranks = torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)
    return torch.special.ndtri(ranks.double() / (2 * columns.shape[1])).T.reshape(draws.shape)


def strain(noise: Tensor, ess: float) -> float:
    """Return about how often data from the model would pull a prior's noise this far from N(0, I).

    Were the model linear, the posterior mean would be normal, and its expected square the variance
    that the data took away. That is a chi-square, at worst, with as many degrees of freedom. Each
    row of a plate is tested by itself.

    Args:
        noise: Posterior draws, shape (chains, draws, *plates, size).
    """
    draws = noise.flatten(0, 1).double()
    change = draws.var(0) - 1
    pulled = (draws.mean(0).square() + change.clamp(min=0)).sum(-1)
    freedom = 1 + (-change).clamp(min=0).sum(-1) + noise.shape[-1] / ess
    chances = torch.special.gammaincc(freedom / 2, pulled / 2)
    return min(1.0, chances.numel() * float(chances.min()))


def misfit(of_data: Tensor, of_replicates: Tensor) -> float:
    """Return the share of posterior replicates that fit as badly as the data, by log density."""
    return float((of_replicates <= of_data).double().mean())
