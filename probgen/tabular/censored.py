"""Fitting an ensemble to rows whose cells may be intervals or gaps, by stochastic EM.

Gaps start as draws of the Gaussian that exact EM finds. Then each round draws a point in every
row's box from the ensemble, and refits it to those (Celeux and Diebolt, 1985).
"""

import math
import time

import torch
from torch import Tensor

from probgen.maths import ghk
from probgen.maths.cells import Cells
from probgen.maths.mixture import Components, Experts
from probgen.maths.weights import log_mean, resample
from probgen.seeding import seeded
from probgen.tabular import em, stacking
from probgen.tabular.mixtures import Fitter
from probgen.tabular.sample import Sample
from probgen.tabular.stacking import Ensemble, Member

MIN_ROWS = 5
JITTER = 1e-3  # One-hot contexts add up to 1, which no Gaussian fits without a little noise.
MIN_ROUNDS, MAX_ROUNDS, MAX_WORK = 2, 60, 5e8  # The latter as about N * K * D^2, over all rounds.
ROWS_PER_ROUND = 50  # On few rows, many rounds overfit.
TOLERANCE = 2e-4  # Of the gain over the latest rounds, in nats for each cell.
MIN_CANDIDATES, MAX_CANDIDATES = 8, 64
PASSES = 3
MAX_COPIES, COPIED_ROWS = 16, 4000
# With this share of the cells missing, the members are chosen only once the gaps are drawn well.
MANY_GAPS = 0.02
LADDER = (2, 5)  # The most components before that.
MIN_GAIN = 0.01  # In nats a row. Below it, an ensemble is as good as its Gaussian.


def fit(
    points: Sample,
    context: Tensor | None = None,
    *,
    boxes: Cells | None = None,
    labels: Tensor | None = None,
    single: bool = False,
    deadline: float = math.inf,
) -> Ensemble:
    """Fit standardised rows that are in a random order. The result is always the same.

    Args:
        points: A point in each cell's interval, or NaN.
        boxes: The intervals, if it is their mass that counts, and not the density of the points.
        labels: See `stacking.stacked`.
        single: Fit just one Gaussian.
    """
    context = points.x[:, :0] if context is None else context.to(points.x)
    (_, dim), given = points.x.shape, context.shape[1]
    rows, searched = slice(stacking.MAX_ROWS), slice(stacking.max_rows(dim + given))
    points, context = points.take(rows), context[rows]
    labels = _with_context(points.x[:, :0] if labels is None else labels[rows], context)
    gaps = points.x.isnan()
    boxes = Cells.with_gaps(points.x) if boxes is None else boxes[rows]

    def choose(sample: Sample, most: float = math.inf) -> Ensemble:
        if not single:
            return stacking.stacked(sample, labels[searched], given, deadline, most)
        gaussian = Fitter(sample).gaussian()
        return Ensemble([Member(1, gaussian)], gaussian, given)

    with seeded(0):
        jittered = context + JITTER * torch.randn_like(context)
        sample = points.having(torch.cat([points.x, jittered], 1))
        every, sample = sample, sample.take(searched)
        if gaps.any() or len(gaps) < MIN_ROWS:
            gaussian = em.gaussian(sample, deadline)
            if len(gaps) < MIN_ROWS:
                return Ensemble([Member(1, gaussian)], gaussian, given)
            copies = min(MAX_COPIES, math.ceil(COPIED_ROWS / len(sample.x)))
            completions = ghk.draw(gaussian, Cells.with_gaps(sample.x), copies).points
            sample = sample.having(completions[:, 0])
        known = boxes[searched], context[searched]
        # Many components would learn the Gaussian's draws by heart, so a few improve those first.
        for most in LADDER if gaps.double().mean() > MANY_GAPS and not single else ():
            if time.monotonic() < deadline:
                drawn = _converge(choose(sample, most), sample, *known, deadline)[1].x
                x = torch.where(gaps[searched], drawn[:, :dim], points.x[searched])
                sample = sample.having(torch.cat([x, jittered[searched]], 1))
        ensemble = _converge(choose(sample), sample, *known, deadline)[0]
        if len(every.x) > len(sample.x) and time.monotonic() < deadline:
            completed = _completed(ensemble, every, boxes, context, MIN_CANDIDATES)[0]
            ensemble = ensemble.refitted(completed, PASSES)
        elif gaps.any() and boxes.exact.all() and ensemble.gain < MIN_GAIN:
            # The Gaussian is all there is, and several completions make it less noisy than one.
            each = torch.arange(len(sample.x), device="cpu").repeat_interleave(copies)
            stacked = sample.take(each).having(completions.flatten(0, 1))
            ensemble = ensemble.with_gaussian(Fitter(stacked).gaussian())
    return ensemble


def law(ensemble: Ensemble, context: Tensor) -> Components:
    """Return that of each row, given contexts (N, C), where C may be 0."""
    joint, members = ensemble.flattened()
    if not ensemble.given:
        return joint._replace(weights=joint.weights / joint.weights.sum())
    return Experts.of(joint, members, ensemble.given).given(context).components()


def _converge(
    ensemble: Ensemble, sample: Sample, boxes: Cells, context: Tensor, deadline: float
) -> tuple[Ensemble, Sample]:
    """Take rounds until the likelihood stops rising."""
    whole, dim = boxes.point.all(1), boxes.point.shape[1]
    exact = bool(boxes.exact.all())
    if whole.all() or (exact and ensemble.gain < MIN_GAIN):  # Exact EM has found the Gaussian.
        return ensemble, sample
    values = list[float]()
    size = len(whole) * (dim**2 + 20)
    # Resampling from few candidates is biased, and slow EM magnifies that.
    draws = min(MAX_CANDIDATES, max(MIN_CANDIDATES, int(MAX_WORK / MAX_ROUNDS / size)))
    draws = 1 if exact else draws
    work = size * (len(ensemble.flattened()[1]) + draws)
    rounds = min(
        MAX_ROUNDS, max(MIN_ROUNDS, int(min(MAX_WORK / work, len(whole) / ROWS_PER_ROUND)))
    )
    # With much missing, a round gains little and many are needed. Quick ones get long to show it.
    patience = max(2, rounds // 3)
    for turn in range(rounds):
        if time.monotonic() > deadline:
            break
        completed, value = _completed(ensemble, sample, boxes, context, draws)
        values.append(value)
        if turn >= patience and value < values[-1 - patience] + TOLERANCE * dim:
            break
        ensemble, sample = ensemble.refitted(completed, PASSES), completed
    return ensemble, sample


def _completed(
    ensemble: Ensemble, sample: Sample, boxes: Cells, context: Tensor, draws: int
) -> tuple[Sample, float]:
    """The stochastic E step: return a point in each box, and the mean log-likelihood."""
    laws, (_, dim), whole = law(ensemble, context), boxes.middle.shape, boxes.point.all(1)
    x, scores = sample.x.clone(), torch.zeros_like(sample.weights)
    if not whole.all():
        draws = 1 if boxes.exact.all() else draws
        points, log_weights, _ = ghk.draw(laws.of_rows(~whole), boxes[~whole], draws)
        x[~whole, :dim] = points.take_along_dim(resample(log_weights, 1)[..., None], 1)[:, 0]
        scores[~whole] = log_mean(log_weights)
    if whole.any():
        scores[whole] = laws.of_rows(whole).log_prob(x[whole, :dim])
    return sample.having(x), float(sample.mean(scores.clamp(min=-1e3)))


def _with_context(labels: Tensor, context: Tensor) -> Tensor:
    """Put first a label for each combination of the context's two-valued columns."""
    labels = labels.nan_to_num(-1)  # A missing label is one of its own.
    binary = ((context == context.amax(0)) | (context == context.amin(0))).all(0)
    if not binary.any():
        return labels
    combinations = context[:, binary].unique(dim=0, return_inverse=True)[1]
    return torch.cat([combinations[:, None].to(labels), labels], 1)
