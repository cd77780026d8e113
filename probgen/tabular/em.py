"""The Gaussian of rows with gaps, by EM (Dempster et al., 1977).

Plain EM fills each gap from a regression that has seen the gap's own row, and so drives some
variances towards zero, where new rows score very badly. Two penalties prevent that:

- A ridge, worth some rows of independent columns. Held-out rows choose how many.
- A multiple of log det(covariance), for directions that no row is whole enough to pin down. As in
  REML, it divides the scatter by fewer rows than there are.
"""

import math
import time

import torch
from torch import Tensor

from probgen.maths import ghk
from probgen.maths.cells import Cells
from probgen.maths.mixture import Components
from probgen.runtime.chunks import pieces
from probgen.tabular.sample import Sample

TOLERANCE, PATH_TOLERANCE = 1e-5, 1e-3  # Of a moment's change in one round.
MAX_ROUNDS, MIN_ROUNDS, MAX_PRODUCTS = 2000, 10, 2e10
MAX_NUMBERS = 1 << 22
# The ridge starts at this many rows for each column, and falls by this factor at a time. It never
# reaches zero, so that pairs never seen together have a covariance.
FIRST_RIDGE, RIDGE_FACTOR, MIN_RIDGE = 1, 3, 0.01
MIN_PATH_ROWS, MAX_TESTED = 10, 400
# Held-out losses, in nats a row, that count for nothing, and that count whatever their error.
MIN_LOSS, CLEAR_LOSS = 0.02, 1.0

Moments = tuple[Tensor, Tensor]  # A mean and a covariance.


def gaussian(sample: Sample, deadline: float = math.inf) -> Components:
    """Fit standardised rows that are in a random order. More gaps take more rounds."""
    dim = sample.x.shape[1]
    ridge, moments = MIN_RIDGE, (sample.x.new_zeros(dim), torch.eye(dim).to(sample.x))
    if len(sample.x) >= MIN_PATH_ROWS:
        ridge, moments = _choose_ridge(sample, moments, deadline)
    em = _EM(sample)
    return _law(em.run(moments, ridge, TOLERANCE, em.rounds, deadline))


def _choose_ridge(sample: Sample, moments: Moments, deadline: float) -> tuple[float, Moments]:
    """Lower the ridge until held-out rows do clearly worse, and then return the best one."""
    (n, dim), folds = sample.x.shape, sample.folds(5)
    folds = folds[
        : max(1, MAX_TESTED // int(n * (1 + dim**2 / 400) / 5 + 1))
    ]  # Few rows need more.
    most = max(20, int(MAX_PRODUCTS / 20 / dim**3))
    places = [held.nonzero()[:most, 0] for held in folds]
    ems, tested = [_EM(sample.take(~held)) for held in folds], sample.take(torch.cat(places))
    fits, ridge = [moments] * len(folds), float(FIRST_RIDGE * dim)
    path = list[tuple[float, float, Moments, Tensor]]()
    while ridge > MIN_RIDGE:
        # Small variances change by little, and matter as much.
        tolerance = min(PATH_TOLERANCE, 0.1 * ridge / n)
        pairs = zip(ems, fits, strict=True)
        fits = [
            em.run(fit, ridge, tolerance, max(4, em.rounds // 32), deadline) for em, fit in pairs
        ]
        cells = (Cells.with_gaps(sample.x[rows]) for rows in places)
        draws = map(ghk.draw, map(_law, fits), cells, [1] * len(folds), strict=True)
        scores, moments = torch.cat([v.log_weights[:, 0] for v in draws]), fits[0]
        path.append((float(tested.mean(scores)), ridge, moments, scores))
        _, best_ridge, best_moments, best_scores = max(path, key=lambda entry: entry[0])
        differences = best_scores - scores
        loss, stderr = tested.mean(differences), differences.std(correction=0) / len(scores) ** 0.5
        if loss > min(2 * stderr + MIN_LOSS, CLEAR_LOSS) or time.monotonic() > deadline:
            return best_ridge, best_moments
        ridge /= RIDGE_FACTOR
    return (best_ridge, best_moments) if loss > MIN_LOSS else (MIN_RIDGE, moments)


def _law(moments: Moments) -> Components:
    mean, covariance = moments
    return Components(mean.new_ones(1), mean[None], covariance[None])


class _EM:
    """EM on one set of rows, which are grouped by their pattern of gaps.

    Attributes:
        rounds: How many it can afford.
        lost: The degrees of freedom given up. Every column keeps half of its own.
    """

    def __init__(self, sample: Sample) -> None:
        (n, dim), self.x, self.counts = sample.x.shape, sample.x, sample.counts
        patterns, self.which = self.x.isnan().unique(dim=0, return_inverse=True)
        self.totals = self.counts.new_zeros(len(patterns)).index_add(0, self.which, self.counts)
        self.size = size = max(1, int(patterns.sum(1).max()))
        # Each pattern's missing columns, padded with others to a common size.
        self.columns = (~patterns).byte().argsort(dim=1, stable=True)[:, :size]
        real = patterns.gather(1, self.columns)
        self.pairs = real[:, :, None] & real[:, None]
        self.lost = min(dim, float((self.counts @ (~self.x.isnan()).to(self.x)).min())) / 2
        products = 30 * (len(patterns) * size**2 * (size / 30 + 2) + n * size**2) + n * dim**2
        self.rounds = int(min(MAX_ROUNDS, max(MIN_ROUNDS, MAX_PRODUCTS / products)))

    def run(
        self, moments: Moments, ridge: float, tolerance: float, rounds: int, deadline: float
    ) -> Moments:
        for _ in range(rounds):
            before, moments = moments, self._step(*moments, ridge)
            change = max((a - b).abs().max() for a, b in zip(before, moments, strict=True))
            if change < tolerance or time.monotonic() > deadline:
                break
        return moments

    def _step(self, mean: Tensor, covariance: Tensor, ridge: float) -> Moments:
        which, columns, size, total = self.which, self.columns, self.size, self.counts.sum()
        eye, batch = torch.eye(len(mean)).to(mean), max(1, MAX_NUMBERS // size**2)
        precision, centred = covariance.inverse(), (self.x - mean).nan_to_num(0)
        pulls, scatter = centred @ precision, ridge * eye
        for chunk in pieces(len(columns), batch):
            i, j, pairs = columns[chunk, :, None], columns[chunk, None], self.pairs[chunk]
            # Given the other cells, the gaps' covariance is the inverse of their precision.
            within = torch.where(pairs, precision[i, j], eye[:size, :size]).inverse() * pairs
            weighted = self.totals[chunk, None, None] * within
            scatter = scatter.index_put((i, j), weighted, accumulate=True)
            members = ((which >= chunk.start) & (which < chunk.stop)).nonzero()[:, 0]
            for rows in members.split(batch):
                gaps = rows[:, None], columns[which[rows]]
                centred[gaps] -= (within[which[rows] - chunk.start] * pulls[gaps][:, None]).sum(2)
        shift = self.counts @ centred / total
        centred = centred - shift
        scatter = scatter + centred.T * self.counts @ centred
        return mean + shift, scatter / (total + ridge - self.lost)
