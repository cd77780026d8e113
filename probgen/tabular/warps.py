"""Choosing a warp for each standardised column: one that evens out its skew, heaps and gaps.

A warp maps the column's quantiles onto those of a blurred copy. A little blur only evens out fine
detail, such as heaps on round numbers, and moves no value far. Infinite blur makes the column
normal, but bends its relations with the others. A mixture's likelihood judges between them.
"""

import math
import time
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor
lazy from scipy.special import ndtr

from probgen.data.persons import MIN_PERSONS
from probgen.maths.warp import interpolate
from probgen.tabular import mixtures
from probgen.tabular.sample import Sample

BLURS = (0.03, 0.1, 0.4, math.inf)
# A knot has to earn this many nats over all the rows. It is picked from many, so chance earns some.
KNOT_COST = 5.0
MAX_KNOTS = 512
# Wider tables get every column made normal, or none: trying each in turn costs D^3.
MAX_SEARCHED = 32
# Equal values are taken to differ by at least this, so that no warp is infinitely steep.
MIN_SPACING = 1e-3
# A share of cells is wild if it multiplies a column's spread by this much.
WILD_SHARE, WILD_RATIO, MIN_DISTINCT = 0.005, 4, 5
FARTHEST = 1e3  # No standardised cell of a million rows is beyond this.
# How many standard deviations beyond the others the wildest possible cell is put, and twice that.
TAIL, BEYOND = 2, 10

Knots = Tensor  # (2, M): sources and targets.
_IDENTITY = torch.tensor([[0.0, 1.0], [0.0, 1.0]], dtype=torch.float64, device="cpu")


def choose(sample: Sample, deadline: float = math.inf) -> Tensor | None:
    """Return the knots (2, D, M) for standardised rows, or None if no warp is worth having."""
    x, dim, persons = sample.x, sample.x.shape[1], sample.persons.numpy()
    blurs = BLURS if dim <= MAX_SEARCHED else BLURS[-1:]
    candidates = [
        _candidates(v.numpy(), persons, blurs) for v in x.T if time.monotonic() < deadline
    ]
    if len(candidates) < dim:
        return None
    scorer = _WarpScorer(x[: max(2 * dim, min(10_000, 2_000_000 // dim**2))], len(x))

    starts = [[_IDENTITY] * dim, *map(list, zip(*candidates, strict=True))]
    (best, responsibilities), warps = max(
        ((scorer.afresh(w), w) for w in starts), key=lambda pair: pair[0][0]
    )
    if dim <= MAX_SEARCHED:
        for column in takewhile(lambda _: time.monotonic() < deadline, range(dim)):
            options = [k for k in (_IDENTITY, *candidates[column]) if k is not warps[column]]
            best, following = scorer.score(warps, responsibilities)
            for knots in options:
                trial = [*warps[:column], knots, *warps[column + 1 :]]
                value, after = scorer.score(trial, responsibilities)
                if value > best:
                    best, following, warps = value, after, trial
            responsibilities = following
    return None if all(knots is _IDENTITY for knots in warps) else padded(warps)


def taming(x: Tensor) -> Tensor | None:
    """Return knots (2, D, M) that draw in the wild cells of standardised rows, if there are any.

    Cells are wild if a few of them make up nearly all of a column's variance. The warp is straight
    across the other cells, which it standardises, and logarithmic beyond.
    """
    # By Chebyshev's inequality, only a column with few cells beyond 1 can have any.
    suspect = (x.abs() > 1).sum(0) < 0.15 * (~x.isnan()).sum(0)
    warps = [
        _tamed(column[~column.isnan()]) if doubt else _IDENTITY
        for column, doubt in zip(x.T, suspect, strict=True)
    ]
    return None if all(knots is _IDENTITY for knots in warps) else padded(warps)


def _tamed(values: Tensor) -> Knots:
    trimmed = math.ceil(WILD_SHARE * len(values))
    bulk = values[(values - values.median()).abs().argsort()[:-trimmed]]
    if len(bulk.unique()) < MIN_DISTINCT or WILD_RATIO * bulk.std() > 1:
        return _IDENTITY
    centre, sd = float(bulk.mean()), float(bulk.std())
    # No knot may say where one cell lies, so they go by whole sds, and by the size of the table.
    edge = float((bulk - centre).abs().topk(MIN_PERSONS).values[-1])
    straight = sd * max(3, math.ceil(edge / sd + 1))
    # Of a large table these are only some rows, which may lack the cell that set the scale.
    whole = bool(values.std() > 0.25)
    wildest = math.sqrt(len(values)) if whole else FARTHEST
    sides = []
    for sign in (-1, 1):
        knots = [[straight, straight / sd]]
        if wildest > 2 * straight and (
            not whole or (sign * (values - centre)).max() > 2 * straight
        ):
            doublings = math.ceil(math.log2(wildest / straight))
            for share in (i / doublings for i in range(1, doublings + 1)):
                knots.append([straight * (wildest / straight) ** share, knots[0][1] + TAIL * share])
            knots.append([2 * wildest, knots[-1][1] + BEYOND])
        sides.append(sign * values.new_tensor(knots).T)
    return torch.cat([sides[0].flip(1), sides[1]], 1) + values.new_tensor([[centre], [0]])


def composed(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Return the knots (2, D, M) of one warp after another."""
    if first is None or second is None:
        return second if first is None else first
    joints = interpolate(second[0].T, *first.flip(0))[0].T
    sources = [column.unique() for column in torch.cat([first[0], joints], 1)]
    warps = []
    for i, x in enumerate(sources):
        x = x[x.diff(prepend=x[:1] - 1) > 1e-13]
        y = interpolate(interpolate(x[:, None], *first[:, i, None])[0], *second[:, i, None])[0]
        warps.append(torch.stack([x, y[:, 0]]))
    return padded(warps)


def padded(warps: list[Knots]) -> Tensor:
    """Stack warps as (2, D, M), going on along the last piece of those with fewer knots."""
    size = max(knots.shape[1] for knots in warps)

    def pad(knots: Knots) -> Knots:
        more = torch.arange(1, size - knots.shape[1] + 1, device=knots.device)
        return torch.cat([knots, knots[:, -1:] + knots[:, -2:].diff() * more], 1)

    return torch.stack([pad(knots) for knots in warps], 1)


class _WarpScorer:
    """Scores warps by a small mixture's log-likelihood per row, less the cost of their knots."""

    def __init__(self, x: Tensor, rows: int) -> None:
        self.x, self.knot_cost = x, 0.6 * KNOT_COST / rows
        # Enough rows for a component that it cannot fit by chance what a warp would explain.
        self.components = max(1, min(12, len(x) // (10 * x.shape[1] + 20)))

    def afresh(self, warps: list[Knots]) -> tuple[float, Tensor]:
        start = mixtures.kmeans(interpolate(self.x, *padded(warps))[0], self.components, 0)
        return self.score(warps, start, passes=30)

    def score(
        self, warps: list[Knots], responsibilities: Tensor, passes: int = 2
    ) -> tuple[float, Tensor]:
        y, slopes = interpolate(self.x, *padded(warps))
        variances, axes = torch.linalg.eigh(torch.atleast_2d(y.T.cov()))
        scales = variances.clamp(min=mixtures.MIN_VARIANCE).rsqrt()
        white = Sample.of((y - y.mean(0)) @ axes * scales)
        _, log_joint = mixtures.em(white, responsibilities, passes)
        value = (log_joint.logsumexp(1) + slopes.log().sum(1)).mean() + scales.log().sum()
        knots = sum(k.shape[1] - 2 for k in warps)
        return float(value) - self.knot_cost * knots, log_joint.softmax(1)


def _candidates(column: np.ndarray, persons: np.ndarray, blurs: tuple[float, ...]) -> list[Knots]:
    """Return the column's warp for each blur, or the identity if there is nothing to even out."""
    x = _untied(column)
    n = len(x)
    # Knots may lie evenly among the rows, which finds heaps, or among the values, which finds gaps.
    by_row = np.linspace(0.002 * n, 0.998 * n - 1, min(n // 4, MAX_KNOTS)).round().astype(int)
    by_value = np.searchsorted(x, np.linspace(x[by_row[0]], x[by_row[-1]], len(by_row)))
    # A knot is the mean of a run of rows. At a gap, there is a run on either side.
    rank = np.r_[by_row, by_value + MIN_PERSONS // 2, by_value - MIN_PERSONS // 2 - 1]
    starts, ends = _runs(rank, persons[column.argsort()])
    if len(starts) < 3:
        return [_IDENTITY] * len(blurs)
    rank, sums = (starts + ends - 1) / 2, np.r_[0, x.cumsum()]
    sources, chance = (sums[ends] - sums[starts]) / (ends - starts), (rank + 0.5) / n
    low, middle, high = np.quantile(x, [0.1, 0.5, 0.9])
    unit, candidates = (high - low) / 2.56, []
    for blur in blurs:
        # The blurred copy is shrunk, so that it keeps the column's spread.
        kept = 1 / math.hypot(1, blur)
        centres = middle + kept * (x[((np.arange(128) + 0.5) * n / 128).astype(int)] - middle)
        width = unit * math.sqrt(1 - kept**2)
        grid = np.linspace(centres[0] - 5 * width, centres[-1] + 5 * width, 512)
        grid = np.union1d(grid, sources)
        cdf = ndtr((grid[:, None] - centres) / width).mean(1)
        # A little of a heavy tail, so that values far out are still told apart.
        measure = np.interp(sources, grid, cdf) + np.arctan((sources - middle) / unit) / 20
        picked = _blocks(measure, rank)
        knots = np.stack([sources, np.interp(chance, cdf, grid)])[:, picked]
        usable = len(picked) > 2 and (np.diff(knots) > 0).all()
        candidates.append(_with_tails(knots, middle) if usable else _IDENTITY)
    return candidates


def _runs(ranks: np.ndarray, persons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and ends of the shortest runs of rows, near ranks, with enough persons."""
    n = len(persons)
    starts = np.unique((ranks - MIN_PERSONS // 2).clip(0, n - MIN_PERSONS))
    order = persons.argsort(kind="stable")
    earlier = np.full(n, -1)  # The same person's row before each.
    earlier[order[1:]] = np.where(np.diff(persons[order]) == 0, order[:-1], -1)
    ends, found = starts.copy(), np.zeros_like(starts)
    while (short := (found < MIN_PERSONS) & (ends < n)).any():
        found[short] += earlier[ends[short]] < starts[short]
        ends[short] += 1
    return starts[found == MIN_PERSONS], ends[found == MIN_PERSONS]


def _untied(column: np.ndarray) -> np.ndarray:
    """Return sorted values, with equal ones spread over the step on which they were recorded."""
    values, counts = np.unique(column, return_counts=True)
    step = max(np.diff(values).min(initial=1), MIN_SPACING)
    place = np.arange(len(column)) - np.repeat(counts.cumsum() - counts, counts)
    return np.sort(
        np.repeat(values, counts) + step * ((place + 0.5) / np.repeat(counts, counts) - 0.5)
    )


def _blocks(edges: np.ndarray, rank: np.ndarray) -> list[int]:
    """Return the edges of the best histogram, at a cost for each (Scargle et al., 2013)."""
    best, back = np.zeros(len(edges)), np.zeros(len(edges), int)
    for end in range(1, len(edges)):
        count, width = rank[end] - rank[:end], (edges[end] - edges[:end]).clip(1e-12)
        # A bin of two or three close values is chance, however narrow it is.
        values = best[:end] + np.where(count < 4, -1e9, count * np.log(count / width) - KNOT_COST)
        back[end] = values.argmax()
        best[end] = values[back[end]]
    picked = [len(edges) - 1]
    while picked[0]:
        picked.insert(0, int(back[picked[0]]))
    return picked


def _with_tails(knots: np.ndarray, middle: float) -> Knots:
    """Add end pieces with the mean slope of each half, capped for rows beyond those seen."""
    centre = np.array([middle, np.interp(middle, *knots)])
    first, last = (
        np.array([1, min(10, dy / dx) if dx else 1]) for dx, dy in (knots[:, [0, -1]].T - centre)
    )
    return torch.from_numpy(np.column_stack([knots[:, 0] - first, knots, knots[:, -1] + last]))
