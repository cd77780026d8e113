"""The Gaussian of rows with gaps, by EM (Dempster et al., 1977).

With much missing, the likelihood is greatest where some direction that no row pins down has next to
no variance, and new rows then score very badly. So a multiple of log det(covariance) is added to
it. As in REML, that divides the scatter by fewer rows than there are, and it has no scale.
"""

import math
import time

import torch
from torch import Tensor

from probgen.maths.mixture import Components
from probgen.runtime.chunks import pieces
from probgen.tabular.sample import Sample

TOLERANCE = 1e-5  # Of a moment's change in one round, for standardised columns.
MAX_ROUNDS, MIN_ROUNDS, MAX_PRODUCTS = 2000, 20, 2e10
MAX_NUMBERS = 1 << 22
# Rows' worth of independent columns, so that pairs never seen together have a covariance.
PRIOR_ROWS = 0.01


def gaussian(sample: Sample, deadline: float = math.inf) -> Components:
    """Fit standardised rows. The more is missing, the more rounds that takes."""
    (n, dim), x, counts = sample.x.shape, sample.x, sample.counts
    patterns, which = x.isnan().unique(dim=0, return_inverse=True)
    totals = counts.new_zeros(len(patterns)).index_add(0, which, counts)
    size = max(1, int(patterns.sum(1).max()))
    # Each pattern's missing columns, padded with others to a common size.
    columns = (~patterns).byte().argsort(dim=1, stable=True)[:, :size]
    real = patterns.gather(1, columns)
    pairs = real[:, :, None] & real[:, None]
    eye, total = torch.eye(dim).to(x), counts.sum()
    # The degrees of freedom given up. Every column keeps half of its own.
    lost = min(dim / 2, float((counts @ (~x.isnan()).to(x)).min()) / 2)

    def step(mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        precision, centred = covariance.inverse(), (x - mean).nan_to_num(0)
        pulls, scatter = centred @ precision, PRIOR_ROWS * eye
        for chunk in pieces(len(patterns), max(1, MAX_NUMBERS // size**2)):
            i, j = columns[chunk, :, None], columns[chunk, None]
            # Given the other cells, the gaps' covariance is the inverse of their precision.
            within = torch.where(pairs[chunk], precision[i, j], eye[:size, :size]).inverse()
            within = within * pairs[chunk]
            scatter = scatter.index_put((i, j), totals[chunk, None, None] * within, accumulate=True)
            own = ((which >= chunk.start) & (which < chunk.stop)).nonzero()[:, 0]
            for rows in own.split(max(1, MAX_NUMBERS // size**2)):
                gaps = rows[:, None], columns[which[rows]]
                centred[gaps] -= (within[which[rows] - chunk.start] * pulls[gaps][:, None]).sum(2)
        shift = counts @ centred / total
        centred = centred - shift
        scatter = scatter + centred.T * counts @ centred
        return mean + shift, scatter / (total + PRIOR_ROWS - lost)

    moments = x.new_zeros(dim), eye
    products = 30 * (len(patterns) * size**2 * (size / 30 + 2) + n * size**2) + n * dim**2
    for _ in range(int(min(MAX_ROUNDS, max(MIN_ROUNDS, MAX_PRODUCTS / products)))):
        before, moments = moments, step(*moments)
        if max((a - b).abs().max() for a, b in zip(before, moments, strict=True)) < TOLERANCE:
            break
        if time.monotonic() > deadline:
            break
    return Components(x.new_ones(1), moments[0][None], moments[1][None])
