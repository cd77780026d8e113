"""Refitting a trained DDPM's reverse variances to data, with no change to its network."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probgen.chains.diffusion import DiffusionChain
from probgen.chains.observation import log_likelihood
from probgen.maths.cells import Cells
from probgen.maths.prediction import reverse_step
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.seeding import seeded

# The network's error changes smoothly along the chain, so it is measured at this many steps.
KNOTS = 48
# Each of them sees about this many cells: few rows get several noises, and many are thinned.
CELLS = 32_768
MAX_REPEATS = 256


def refit(chain: DiffusionChain, x: Any, context: Any, seed: int | None) -> None:
    """Give each step the variance that maximises the bound of these rows."""
    if chain.variance == "learned":
        raise ValueError("This model's network learns its variances. Train it further instead.")
    x, context = chain.read(x, context, gaps=False)
    with seeded(seed, chain.like.device), chain.mode(training=False):
        n = min(math.ceil(CELLS / chain.codec.dim), MAX_REPEATS * len(x))
        n = n if n >= 4 * len(x) else max(min(n, len(x)), min(len(x), 64))
        order = torch.randperm(len(x), device=x.device)
        rows = order[torch.arange(n, device=x.device) % len(x)]
        x, context = (
            chain.cells(x[rows]).middle,
            chain.contexts.encode(take(context, rows), chain.like),
        )
        knots = _knots(chain)
        errors = [_error(chain, x, context, t) for t in knots]
    if not all(0 < error < math.inf for error in errors):
        raise ValueError(
            "The network's error on these rows is zero or not finite, so no variance fits it. "
            "Check that they are in the units that the model was built for."
        )
    everywhere = np.interp(np.log(np.arange(1, chain.depth + 1)), np.log(knots), np.log(errors))
    chain.coefficients.refit(torch.from_numpy(np.exp(everywhere)))


def _knots(chain: DiffusionChain) -> list[int]:
    """Return steps 1, 2 and T, and others evenly spaced in the log signal-to-noise ratio."""
    if chain.depth <= KNOTS:
        return list(range(1, chain.depth + 1))
    at = chain.coefficients.everywhere()
    ratio = (at.noise / at.signal).log().cpu().numpy()
    between = np.searchsorted(ratio, np.linspace(ratio[0], ratio[-1], KNOTS)[:-1]) + 1
    return sorted({1, 2, chain.depth, *between.tolist()})


def _error(chain: DiffusionChain, x: Tensor, context: Tensor | None, t: int) -> float:
    """Return the mean squared error of the output in a cell, at one step."""
    squares, means = 0.0, []
    for rows in pieces(len(x), chunk_rows(chain)):
        steps = torch.full((len(x[rows]),), t, device=x.device)
        step = chain.try_step(x[rows], steps, torch.randn_like(x[rows]), take(context, rows))
        output = chain.clipped(step.output, step.x_t, step.at.blend)
        squares += float(chain.codec.sum_cells((output - step.target).double().square()).sum())
        means.append(reverse_step(step.at, step.x_t, output, None)[0])
    error = squares / (len(x) * chain.codec.dim)
    if t > 1 or not chain.codec.likelihood.levels:
        return error
    # Rounding adds spread of its own, so a discretized decoder's best scale has to be searched for.
    mean, gain = torch.cat(means), float(chain.at(1).gain.abs())

    def fit(candidate: float) -> float:
        log_scale = mean.new_full((), candidate).log() / 2 + math.log(gain)
        return float(log_likelihood(chain.codec, Cells.points(x), mean, log_scale).sum())

    return max((error * 2 ** (k / 4) for k in range(-32, 5)), key=fit)
