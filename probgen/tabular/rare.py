"""Giving their share to labels that have too few rows for a component of their own."""

import torch
from torch import Tensor
from torch.special import ndtr

from probgen.maths.cells import Cells
from probgen.maths.mixture import Components
from probgen.tabular.sample import Sample
from probgen.tabular.stacking import Ensemble, Member

SHORTFALL = 0.8  # A label is topped up if it has less than this share of its due.
MAX_ADDED = 24


def topped_up(ensemble: Ensemble, sample: Sample, boxes: Cells, labelled: Tensor) -> Ensemble:
    """Add, for each such label, the single Gaussian with that one cell moved into its interval.

    So the file learns how common the label is, and nothing of the rows that have it.
    """
    (weights, means, covariances), shortfalls = ensemble.flattened()[0], []
    bounds = torch.stack([boxes.lower, boxes.middle, boxes.upper], -1)
    for j in labelled.nonzero()[:, 0].tolist():
        seen = ~boxes.missing[:, j]
        intervals, which = bounds[seen, j].unique(dim=0, return_inverse=True)
        own = sample.weights[seen]
        due = own.new_zeros(len(intervals)).index_add(0, which, own) / own.sum()
        ends = (intervals[:, [0, 2], None] - means[:, j]) / covariances[:, j, j].sqrt()
        mass = ndtr(ends).diff(dim=1)[:, 0] @ weights / weights.sum()
        # Only rare ones: with gaps, the share among the other rows may be biased.
        short = (mass < SHORTFALL * due) & (due < 0.05)
        shortfalls += [(float(due[i] - mass[i]), j, intervals[i]) for i in short.nonzero()[:, 0]]
    added = sorted(shortfalls, key=lambda entry: -entry[0])[:MAX_ADDED]
    total = float(weights.sum()) / (1 - sum(entry[0] for entry in added))
    members = [Member(total * w, _moved(ensemble.gaussian, j, box)) for w, j, box in added]
    return ensemble._replace(members=[*ensemble.members, *members])


def _moved(gaussian: Components, j: int, interval: Tensor) -> Components:
    lower, middle, upper = interval
    weights, means, covariances = (v.clone() for v in gaussian)
    covariances[:, j], covariances[:, :, j] = 0, 0
    means[:, j], covariances[:, j, j] = (
        middle,
        (torch.minimum(middle - lower, upper - middle) / 4) ** 2,
    )
    return Components(weights, means, covariances)
