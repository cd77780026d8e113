"""The plain Gaussian of a table, linear in its context: what a fit has to beat."""

import torch
from torch import Tensor

from probgen.maths import ghk
from probgen.maths.cells import Cells
from probgen.maths.gaussian import LinearGaussian
from probgen.maths.mixture import Components
from probgen.tabular import em, mixtures
from probgen.tabular.sample import Sample

# In rows' worth, for standardised covariates. The last all but ignores them.
RIDGES = (1e-4, 1e-2, 0.1, 1, 10, 100, 1e6)


def fit(sample: Sample, context: Tensor, deadline: float) -> LinearGaussian:
    """Fit standardised rows (N, D), which may have gaps, given contexts (N, C), where C may be 0.

    The ridge is cross-validated, and the covariance is that of residuals of held-out rows.
    """
    dim = sample.x.shape[1]
    both = sample.having(torch.cat([sample.x, context], 1))
    if both.x.isnan().any():
        completed = ghk.draw(em.gaussian(both, deadline), Cells.with_gaps(both.x), 1)[0]
        both = both.having(completed[:, 0])

    def solve(rows: Sample, ridge: float) -> tuple[Tensor, Tensor]:
        centre = rows.mean(rows.x)
        centred = rows.x - centre
        products = centred[:, dim:].T * rows.counts @ centred
        eye = torch.eye(context.shape[1], device="cpu")
        slopes = torch.linalg.solve(products[:, dim:] + ridge * eye, products[:, :dim])
        return centre[:dim] - centre[dim:] @ slopes, slopes

    def residuals(ridge: float) -> Tensor:
        errors = both.x[:, :dim].clone()
        for held in both.folds(10):
            intercept, slopes = solve(both.take(~held), ridge)
            errors[held] -= intercept + context[held] @ slopes
        return errors

    ridge, errors = RIDGES[0], both.x
    if context.shape[1]:
        tried = {ridge: residuals(ridge) for ridge in RIDGES}
        ridge = min(tried, key=lambda ridge: float(both.mean(tried[ridge] ** 2).log().sum()))
        errors = tried[ridge]
    root = mixtures.whitening(both.having(errors)).inverse()
    return LinearGaussian(*solve(both, ridge), root @ root)


def log_mass(law: LinearGaussian, cells: Cells, context: Tensor) -> Tensor:
    """Return that of each box, or its density in the cells that are points."""
    means = law.intercept + context @ law.slopes
    centred = Components(means.new_ones(1), 0 * means[:1], law.covariance[None])
    return ghk.draw(centred, cells.map_bounds(lambda v: v - means), 1)[1][:, 0]
