"""Checking that a user's likelihood is a distribution, and that its sampler draws from it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import integrate
from torch import Tensor
from torch.distributions import Distribution

from probgen.testing import strategies
from probgen.testing.search import STANDARD_ERRORS, require, search

DRAWS = 20_000
# A Kolmogorov distance this large between the CDF and the empirical CDF has probability at most
# 2e-9 (the DKW inequality).
MAX_CDF_DISTANCE = math.sqrt(math.log(1e9) / (2 * DRAWS))
MASS_TOLERANCE = 1e-5
MAX_VALUES = 10_000_000


def check_likelihood(
    likelihood: Callable[..., Distribution],
    outputs: Any = None,
    *,
    examples: int = 50,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless a likelihood has mass 1, and its draws, mean and gradient agree.

    Args:
        likelihood: Maps a decoder's output for one cell, a float64 scalar tensor, to that cell's
            distribution: one with `support`, `log_prob` and `sample`.
        outputs: A strategy for the output, or for a tuple of them if the likelihood takes several.
            By default, numbers from -5 to 5.
    """

    def check(output: Any) -> None:
        given = output if isinstance(output, tuple) else (output,)
        inputs = [torch.as_tensor(v, dtype=torch.float64).clone().requires_grad_() for v in given]
        p: Any = likelihood(*inputs)
        shape = p.batch_shape + p.event_shape
        require(shape.numel() == 1, f"The likelihood must be of one cell, not of shape {shape}.")
        draws = p.sample(torch.Size([DRAWS])).detach()
        require(p.support.check(draws).all(), f"Some draws lie outside the support, {p.support}.")

        def log_prob(x: np.ndarray) -> Tensor:
            return p.log_prob(torch.tensor(x, dtype=torch.float64).reshape(-1, *shape)).view(
                x.shape
            )

        sorted_draws = np.sort(draws.double().numpy().ravel())
        _check_distribution(p, log_prob, sorted_draws)
        _check_gradient(log_prob(sorted_draws), inputs)

    search(check, "output", strategies.reals() if outputs is None else outputs, examples, seed)


def _check_distribution(
    p: Distribution, log_prob: Callable[..., Tensor], draws: np.ndarray
) -> None:
    def density(x: np.ndarray) -> np.ndarray:
        return log_prob(x).detach().exp().numpy()

    support: Any = p.support
    support = getattr(support, "base_constraint", support)
    boolean = support is torch.distributions.constraints.boolean
    low = float(torch.as_tensor(getattr(support, "lower_bound", 0 if boolean else -math.inf)).data)
    high = float(torch.as_tensor(getattr(support, "upper_bound", 1 if boolean else math.inf)).data)
    if not support.is_discrete:
        ends = np.array([end for end in (low, high) if math.isfinite(end)])
        nearest = ends + np.sign(draws[DRAWS // 2] - ends) * (np.spacing(abs(ends)) + 1e-300)
        if (density(nearest) * abs(nearest - ends)).sum() > MASS_TOLERANCE / 1000:
            return  # Some of the mass is closer to an end of the support than float64 can tell.
    measure = _sum if support.is_discrete else _integrate
    ends, masses, error = measure(density, low, high, draws)

    total = masses.sum()
    require(
        abs(total - 1) <= MASS_TOLERANCE + error,
        f"The likelihood has total mass {total:.6g}, not 1, so it is no distribution and a bound "
        "built on it bounds nothing. Look for a missing constant, Jacobian or tail, or for "
        "a support that is declared too wide.",
    )
    distances = np.abs(masses.cumsum() - np.searchsorted(draws, ends, "right") / DRAWS)
    require(
        distances.max() <= MAX_CDF_DISTANCE + error,
        f"sample and log_prob disagree: their CDFs differ by {distances.max():.3f} at "
        f"{ends[distances.argmax()]:.6g}. Look for a variance used as a scale.",
    )
    try:
        mean = float(p.mean.detach())
    except NotImplementedError:
        return
    # The standard error of a heavy tail's mean cannot be read from its draws, so that is let pass.
    first, last = draws[[DRAWS // 100, -DRAWS // 100]]
    light_tailed = draws[-1] - draws[0] <= 5 * (last - first)
    tolerance = (
        STANDARD_ERRORS * draws.std() / math.sqrt(DRAWS) + 20 * max(np.ptp(draws), 1e-9) / DRAWS
    )
    rare = 20 / DRAWS if support.is_discrete else 0
    require(
        not (light_tailed and math.isfinite(mean)) or abs(draws.mean() - mean) <= tolerance + rare,
        f"The stated mean is {mean:.6g}, but the draws' mean is {draws.mean():.6g}.",
    )


def _sum(
    mass: Callable[..., np.ndarray], low: float, high: float, draws: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the integers out to far beyond the draws, their masses, and an error of zero."""
    margin = 30 * (np.ptp(draws) + 10)
    first, last = max(low, draws[0] - margin), min(high, draws[-1] + margin)
    require(
        last - first <= MAX_VALUES,
        f"The draws span {np.ptp(draws):.3g}, too many values to sum. Pass smaller outputs=.",
    )
    values = np.arange(first, last + 1)
    return values, mass(values), 0.0


def _integrate(
    density: Callable[..., np.ndarray], low: float, high: float, draws: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the ends of pieces of the support, their masses, and the quadrature's error.

    The pieces end at quantiles of the draws, so that no peak is missed, however narrow.
    """
    ends = np.unique([low, *draws[:: DRAWS // 100], draws[-1], high])
    inside = np.nextafter(low, high), np.nextafter(high, low)
    with np.errstate(all="ignore"):
        pieces = integrate.tanhsinh(
            lambda x: density(np.nan_to_num(x).clip(*inside)), ends[:-1], ends[1:], atol=1e-9
        )
    return ends[1:], np.nan_to_num(pieces.integral), float(np.nansum(pieces.error))


def _check_gradient(log_probs: Tensor, inputs: list[Tensor]) -> None:
    require(log_probs.isfinite().all(), "log_prob is not finite at some of its own draws.")
    require(
        log_probs.requires_grad,
        "log_prob has no gradient in the decoder's output. Do not detach it or leave torch.",
    )
    gradients = torch.autograd.grad(log_probs.mean(), inputs, materialize_grads=True)
    require(
        all(g.isfinite().all() for g in gradients),
        "The gradient of log_prob is NaN or infinite. Look for a parameter on the edge of its "
        "range (a missing link function), or for torch.where around a NaN branch.",
    )
