"""Fitting an ensemble to rows whose cells may be intervals or gaps, by stochastic EM.

Gaps start as draws of the Gaussian that exact EM finds. Then each round draws a point in every
row's box from the ensemble, and refits it to those (Celeux and Diebolt, 1985).
"""

import math
import time

import torch
from torch import Tensor

from probgen.maths import ghk
from probgen.maths.mixture import Components, Experts
from probgen.maths.region import Region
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
# With this share of the cells missing, the members are chosen only once the gaps are drawn well.
MANY_GAPS = 0.02
LADDER = (2, 5)  # The most components before that.
MIN_GAIN = 0.01  # In nats a row. Below it, an ensemble is as good as its Gaussian.


def fit(
    points: Sample,
    context: Tensor | None = None,
    *,
    boxes: Region | None = None,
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
    rows = slice(stacking.max_rows(dim + given))
    points, context = points.take(rows), context[rows]
    labels = _with_context(points.x[:, :0] if labels is None else labels[rows], context)
    gaps = points.x.isnan()
    boxes = Region.between(*[points.x] * 3) if boxes is None else boxes[rows]

    def choose(sample: Sample, most: float = math.inf) -> Ensemble:
        if not single:
            return stacking.stacked(sample, labels, given, deadline, most)
        gaussian = Fitter(sample).gaussian()
        return Ensemble([Member(1, gaussian)], gaussian, given)

    with seeded(0):
        jittered = context + JITTER * torch.randn_like(context)
        sample = points.having(torch.cat([points.x, jittered], 1))
        if gaps.any() or len(gaps) < MIN_ROWS:
            gaussian = em.gaussian(sample, deadline)
            if len(gaps) < MIN_ROWS:
                return Ensemble([Member(1, gaussian)], gaussian, given)
            drawn = ghk.draw(gaussian, Region.between(*[sample.x] * 3), 1).points[:, 0]
            sample = sample.having(drawn)
        # Many components would learn the Gaussian's draws by heart, so a few improve those first.
        for most in LADDER if gaps.double().mean() > MANY_GAPS and not single else ():
            if time.monotonic() < deadline:
                drawn = _converge(choose(sample, most), sample, boxes, context, deadline)[1].x
                x = torch.where(gaps, drawn[:, :dim], points.x)
                sample = sample.having(torch.cat([x, jittered], 1))
        ensemble = _converge(choose(sample), sample, boxes, context, deadline)[0]
    return ensemble


def law(ensemble: Ensemble, context: Tensor) -> Components:
    """Return that of each row, given contexts (N, C), where C may be 0."""
    joint, members = ensemble.flattened()
    if not ensemble.given:
        return joint._replace(weights=joint.weights / joint.weights.sum())
    return Experts.of(joint, members, ensemble.given).given(context).components()


def _converge(
    ensemble: Ensemble, sample: Sample, boxes: Region, context: Tensor, deadline: float
) -> tuple[Ensemble, Sample]:
    """Take rounds until the likelihood stops rising."""
    whole, dim = boxes.point.all(1), boxes.point.shape[1]
    exact = bool(boxes.exact.all())
    if whole.all() or (exact and ensemble.gain < MIN_GAIN):  # Exact EM has found the Gaussian.
        return ensemble, sample
    boxes, values, scores = boxes[~whole], list[float](), torch.zeros_like(sample.weights)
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
        laws = law(ensemble, context)
        points, log_weights, _ = ghk.draw(laws.of_rows(~whole), boxes, draws)
        picked = resample(log_weights, 1)
        scores[~whole] = log_mean(log_weights)
        if whole.any():
            scores[whole] = laws.of_rows(whole).log_prob(sample.x[whole, :dim])
        values.append(float(sample.mean(scores.clamp(min=-1e3))))
        if turn >= patience and values[-1] < values[-1 - patience] + TOLERANCE * dim:
            break
        x = sample.x.clone()
        x[~whole, :dim] = points.take_along_dim(picked[..., None], 1)[:, 0]
        sample = sample.having(x)
        ensemble = ensemble.refitted(sample, PASSES)
    return ensemble, sample


def _with_context(labels: Tensor, context: Tensor) -> Tensor:
    """Put first a label for each combination of the context's two-valued columns."""
    labels = labels.nan_to_num(-1)  # A missing label is one of its own.
    binary = ((context == context.amax(0)) | (context == context.amin(0))).all(0)
    if not binary.any():
        return labels
    combinations = context[:, binary].unique(dim=0, return_inverse=True)[1]
    return torch.cat([combinations[:, None].to(labels), labels], 1)
