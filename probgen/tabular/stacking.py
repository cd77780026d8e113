"""An ensemble of Gaussian mixtures, weighted by cross-validation (Smyth and Wolpert, 1999).

Separate fits err in different places, so the ensemble does better than the best of them.
"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from probgen.maths.mixture import Components
from probgen.tabular.mixtures import Fitter
from probgen.tabular.sample import Sample

SIZES = (1, 2, 3, 5, 8, 16, 32, 64)
# Copies of the single Gaussian with its variance multiplied, each with its least and most weight.
# They keep an outlier's cost within bounds, and are so light that samples keep the data's spread.
INFLATIONS = {2: (1e-3, 1.0), 9: (1e-5, 1e-3), 400: (1e-7, 1e-7)}
# A copy of a mixture with its variances multiplied by this gives its components heavy tails.
TAIL = 3
MIN_WEIGHT = 0.05
# These cap the cost of fitting, as N * D^2, and that of a denoiser, as K * D.
MAX_PRODUCTS, MAX_ROWS, ROWS_PER_COLUMN = 24_000_000, 40_000, 24
MAX_CELLS = 1024
MAX_GROUPED = 16  # Columns of labels that are tried as groups.
# Groups may share a covariance where their own would cost this many nats a row in estimation error.
# So many such groups are affordable at any width.
MIN_TIED_GAIN, MAX_TIED = 0.05, 6
# In a conditional mixture the single Gaussian has this weight, for contexts unlike any component's.
FALLBACK = 1e-3


class Member(NamedTuple):
    weight: float
    components: Components
    inflation: float = 1  # What its covariances are multiplied by.

    def law(self, fallback: Components | None = None) -> Components:
        """Return the components, with weights that add up to the member's."""
        weights, means, covariances = self.components
        law = Components(weights / weights.sum(), means, self.inflation * covariances)
        if fallback is not None and len(weights) > 1:
            law = _joined([law, fallback._replace(weights=FALLBACK * fallback.weights)])
        return law._replace(weights=self.weight * law.weights)


class Ensemble(NamedTuple):
    """Joint mixtures of rows and, in the last `given` columns, their contexts.

    Attributes:
        gaussian: The single Gaussian of the same columns.
        gain: By how much the ensemble beats that in cross-validation, in nats a row.
    """

    members: list[Member]
    gaussian: Components
    given: int = 0
    gain: float = 0.0

    def flattened(self) -> tuple[Components, Tensor]:
        """Return all the components, and the member that each belongs to."""
        laws = [member.law(self.gaussian if self.given else None) for member in self.members]
        sizes = torch.tensor([len(law.weights) for law in laws], device="cpu")
        return _joined(laws), torch.arange(len(laws), device="cpu").repeat_interleave(sizes)

    def with_gaussian(self, gaussian: Components) -> Ensemble:
        """Replace the single Gaussian, in every member that is a copy of it."""
        members = [
            m._replace(components=gaussian) if m.components is self.gaussian else m
            for m in self.members
        ]
        return self._replace(members=members, gaussian=gaussian)

    def refitted(self, sample: Sample, passes: int) -> Ensemble:
        """Move each member on by some passes of EM over other values of the same rows."""
        fitter = Fitter(sample)
        fits = {id(m.components): m.components for m in self.members}  # Tails share theirs.
        fits = {key: fitter.continued(fit, passes) for key, fit in fits.items()}
        members = [m._replace(components=fits[id(m.components)]) for m in self.members]
        return self._replace(members=members, gaussian=fitter.gaussian())


def max_rows(dim: int) -> int:
    """Return on how many rows an ensemble's members are chosen."""
    return min(max(MAX_PRODUCTS // dim**2, ROWS_PER_COLUMN * dim), MAX_ROWS)


def stacked(
    sample: Sample,
    labels: Tensor | None = None,
    given: int = 0,
    deadline: float = math.inf,
    most: float = math.inf,
) -> Ensemble:
    """Choose and fit the members, for up to `max_rows` rows in a random order.

    Args:
        labels: Some columns (N, L) by which to try a component for each group of rows.
        deadline: No further size is tried after this time.
        most: Nor any with more components.
    """
    if time.monotonic() > deadline:
        gaussian = Fitter(sample).gaussian()
        wider = [Member(least, gaussian, inflation) for inflation, (least, _) in INFLATIONS.items()]
        return Ensemble([*wider, Member(1, gaussian)], gaussian, given)
    folds = _Folds(sample, given)
    wide = [folds.score([fitter.gaussian() for fitter in folds.fitters], w) for w in INFLATIONS]
    sizes = _try_sizes(folds, wide[-1], deadline, most)
    groupings = {} if labels is None else _try_groupings(folds, labels, wide[0], deadline)
    scores = torch.stack([*wide, *sizes.values(), *groupings.values()], 1)
    best = _stacking_weights(folds.tested.having(scores))
    gain = float(folds.tested.mean((scores + best.log()).logsumexp(1) - sizes[1, 1]))

    whole, weights = Fitter(sample), iter(best.tolist())
    gaussian = whole.gaussian()
    members = [
        Member(min(max(next(weights), least), most), gaussian, inflation)
        for inflation, (least, most) in INFLATIONS.items()
    ]
    kept = {key: w for key in sizes if (w := next(weights)) > MIN_WEIGHT or key == (1, 1)}
    for columns, tied in groupings:
        if (weight := next(weights)) > MIN_WEIGHT and labels is not None:
            members.append(Member(weight, whole.grouped(labels[:, columns], tied=tied)))
    room = MAX_CELLS // sample.x.shape[1] - sum(len(m.components.weights) for m in members[3:])
    repeats = 1 if time.monotonic() > deadline else max(1, min(3, room // sum(k for k, _ in kept)))
    fits: dict[int, list[Components]] = {1: [gaussian]}
    for (k, inflation), weight in kept.items():
        if k not in fits:
            fits[k] = [whole.mixture(k, k + i) for i in range(repeats)]
        some = fits[k] if inflation == 1 else fits[k][:1]
        members += [Member(weight / len(some), fit, inflation) for fit in some]
    return Ensemble(members, gaussian, given, gain)


class _Folds:
    """A fitter for each fold's training rows. Large samples need fewer folds."""

    def __init__(self, sample: Sample, given: int) -> None:
        self.sample, self.given = sample, given
        self.held = sample.folds(5)[: max(1, min(5, 8000 // len(sample.x)))]
        self.fitters = [Fitter(sample.take(~held)) for held in self.held]
        self.tested = sample.take(torch.cat([held.nonzero()[:, 0] for held in self.held]))

    def score(self, fits: Sequence[Components], inflation: float = 1) -> Tensor:
        """Return the log density of each tested row given its context, by the fit that lacks it."""
        scores, given = [], slice(-self.given, None)
        for fit, fitter, held in zip(fits, self.fitters, self.held, strict=True):
            law = Member(1, fit, inflation).law(fitter.gaussian() if self.given else None)
            x = self.sample.x[held]
            scores.append(
                law.log_prob(x) - (self.given and law.within(given).log_prob(x[:, given]))
            )
        return torch.cat(scores)

    def value(self, scores: Tensor, floor: Tensor) -> float:
        """Return the mean score. The floor keeps a few outliers from deciding it."""
        return float(self.tested.mean(torch.logaddexp(scores, floor)))


def _try_sizes(
    folds: _Folds, widest: Tensor, deadline: float, most: float
) -> dict[tuple[int, int], Tensor]:
    """Add components until that fails twice running. Returns scores by size and inflation."""
    dim, scores, values = folds.sample.x.shape[1], {}, list[float]()
    for k in SIZES:
        affordable = k <= min(most, MAX_CELLS / 2 / dim)
        supported = 10 * k <= folds.sample.counts.sum()
        if k > 1 and not (affordable and supported and time.monotonic() < deadline):
            break
        fits = [fitter.mixture(k, i) for i, fitter in enumerate(folds.fitters)]
        scores[k, 1] = folds.score(fits)
        values.append(folds.value(scores[k, 1], widest - 5))
        if k > 1 and values[-1] == max(values):
            scores = {key: v for key, v in scores.items() if key[1] == 1}
            scores[k, TAIL] = folds.score(fits, TAIL)
        if max(values[-2:]) < max(values):
            break
    return scores


class _Grouping(NamedTuple):
    columns: tuple[int, ...]
    tied: bool


def _try_groupings(
    folds: _Folds, labels: Tensor, fallback: Tensor, deadline: float
) -> dict[_Grouping, Tensor]:
    """Group by one more column of labels while that helps. Returns each stage's scores."""
    scores: dict[_Grouping, Tensor] = {}
    chosen, best = _Grouping((), False), -math.inf
    while True:
        trials = {}
        for trial in _next_groupings(chosen.columns, labels, folds.sample.x.shape[1]):
            if time.monotonic() < deadline:
                own, pairs = labels[:, trial.columns], zip(folds.fitters, folds.held, strict=True)
                fits = [fitter.grouped(own[~held], tied=trial.tied) for fitter, held in pairs]
                trials[trial] = folds.score(fits)
        values = {trial: folds.value(v, fallback - 3) for trial, v in trials.items()}
        if not values or max(values.values()) <= best:
            break
        chosen = max(values, key=values.__getitem__)
        scores[chosen], best = trials[chosen], values[chosen]
    return scores


def _next_groupings(chosen: tuple[int, ...], labels: Tensor, dim: int) -> Iterator[_Grouping]:
    """Yield those that have one more column, and few enough groups."""
    rows, affordable = len(labels), MAX_CELLS / 2 / dim
    for column in sorted(set(range(min(labels.shape[1], MAX_GROUPED))) - set(chosen)):
        groups = len(labels[:, (columns := (*chosen, column))].unique(dim=0))
        if not 1 < groups <= rows / 6:
            continue
        if groups <= affordable:
            yield _Grouping(columns, tied=False)
        noisy = (groups - 1) * dim**2 / 4 / rows > MIN_TIED_GAIN
        if noisy and groups <= max(affordable, MAX_TIED):
            yield _Grouping(columns, tied=True)


def _stacking_weights(scores: Sample) -> Tensor:
    """Return the weights that best predict rows with these log densities (N, M), by EM."""
    weights = torch.ones_like(scores.x[0])
    # Half a row for each fit, so that none is ruled out by rows that happened not to need it.
    prior = 0.5 * (torch.arange(len(weights), device=weights.device) >= len(INFLATIONS))
    for _ in range(100):
        weights = scores.counts @ (scores.x + weights.log()).softmax(1) + prior
    return weights / weights.sum()


def _joined(laws: Sequence[Components]) -> Components:
    return Components(*map(torch.cat, zip(*laws, strict=True)))
