"""An adaptation window: the walkers' recent states, and what is estimated from them."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from probgen.bayes.diagnostics import r_hat
from probgen.bayes.kernels import metric as metrics
from probgen.bayes.kernels.metric import Metric
from probgen.bayes.kernels.state import State
from probgen.bayes.recentring import recentre
from probgen.bayes.target import Target

MIN_SPLIT, DIRECTIONS = 12, 3


class Window(NamedTuple):
    """The fields of a `State`, with shape (iterations, walkers, ...)."""

    u: Tensor
    codes: Tensor
    log_p: Tensor
    term_sums: Tensor
    gradient: Tensor

    @classmethod
    def of(cls, states: list[State]) -> Self:
        return cls(*map(torch.stack, zip(*states, strict=True)))

    @property
    def last(self) -> State:
        return State(*(v[-1] for v in self))

    def recentred(self, target: Target, walkers: Tensor) -> Self:
        """Fit the target's non-centring to these walkers, and return the same history under it."""
        if not target.joint.summaries or not target.differentiable:
            return self
        fitted = walkers.expand(self.log_p.shape).flatten().nonzero()[:, 0]
        u = recentre(target, self.u.flatten(0, 1), self.codes.flatten(0, 1), fitted)
        pairs = zip(u.view(self.u.shape), self.codes, strict=True)
        return self.of([target.state(u, codes, gradient=True) for u, codes in pairs])

    def metric(self, target: Target, walkers: Tensor, *, balance: bool = False) -> Metric | None:
        """Fit a metric to the moves of these walkers, each about its own mean; None if too few.

        Args:
            balance: Downweight walkers in regions of high curvature, so that none dominates.
        """
        z, g = (v[:, walkers] - v[:, walkers].mean(0) for v in (self.u, self.gradient))
        if int((self.u[1:, walkers] != self.u[:-1, walkers]).any(2).sum()) < 4:
            return None
        if balance:
            magnitude = (z * g).abs().sum(2).mean(0).clamp(min=1e-300)
            weight = (magnitude.quantile(0.75) / magnitude).clamp(max=1).sqrt()[:, None]
            z, g = z * weight, g * weight
        z, g = (v.transpose(0, 1).flatten(0, 1) for v in (z, g))
        if not target.differentiable:
            return metrics.fit_covariance(z)
        groups = target.groups
        return metrics.fit(z, g, groups and (groups.count, groups.size))

    def stiffness(self, metric: Metric) -> Tensor:
        """Return each walker's frequency of oscillation under a metric, shape (walkers, 1)."""
        z, g = ((v - v.mean(0)).flatten(0, 1) for v in (self.u, self.gradient))
        norms = (
            v.square().sum(1).view(self.log_p.shape).sum(0)
            for v in (metric.transposed(g), metric.inverse(z))
        )
        return torch.div(*norms)[:, None] ** 0.25


def max_r_hat(u: Tensor, log_p: Tensor) -> float:
    """Return the largest R-hat between the walkers of (iterations, walkers, ...).

    Modes can lie apart along a direction in which no single latent shows it. So the first half of
    the iterations finds the discriminants between the walkers, and the second gives their R-hat.
    """
    if min(log_p.shape) < 2:
        return 1.0
    worst = _r_hat(torch.cat([u, log_p[..., None]], 2))
    if len(u) < MIN_SPLIT or u.shape[2] < 2:
        return worst
    first, second = (half - u[0].mean(0) for half in u.tensor_split(2))
    means = first.mean(0)
    within = metrics.fit_covariance((first - means).flatten(0, 1))
    axes = torch.linalg.svd(within.inverse(means - means.mean(0)), full_matrices=False).Vh
    projected = within.inverse(second.flatten(0, 1)) @ axes[:DIRECTIONS].T
    # Half the iterations would by chance show twice the excess.
    return max(worst, math.sqrt((1 + _r_hat(projected.unflatten(0, second.shape[:2])) ** 2) / 2))


def _r_hat(cells: Tensor) -> float:
    cells = cells.permute(2, 1, 0).cpu()
    # A constant can be a last digit off from walker to walker.
    cells = cells[cells.std((1, 2)) > 1e-12 * cells.abs().amax((1, 2))]
    return float(r_hat(cells.numpy()).max(initial=1))
