"""What is fitted to a table with no gradient steps: its mixture, or its plain Gaussian."""

import math

from torch import Tensor

from probgen.chains.chain import Chain
from probgen.maths import ghk
from probgen.maths.cells import Cells
from probgen.maths.gaussian import LinearGaussian
from probgen.maths.mixture import Components
from probgen.runtime.chunks import take
from probgen.tabular import censored, rare
from probgen.tabular.sample import shuffle
from probgen.training.codecs import MAX_ROWS, warped_points
from probgen.training.sources import Source

GAUSSIAN_ROWS = 10_000  # Enough for a narrow table.


def fit_mixture(train: Source, deadline: float, *, of_boxes: bool, single: bool = False) -> None:
    """Fit the chain's `base`, if there are enough rows.

    Args:
        of_boxes: Whether the mass of intervals counts, or the density of random points in them.
        single: Fit just one Gaussian.
    """
    if train.rows < censored.MIN_ROWS:
        return
    chain, (sample, context) = train.chain, train.sample(MAX_ROWS)
    codec, free, order = chain.codec, chain.codec.free.cpu(), shuffle(len(sample.x))
    sample, x = sample.take(order), sample.x[order].detach().to(codec.device)
    labelled = None if codec.codes is None else codec.codes.labelled
    if not single:  # A cell with a fifth of its column's variance would widen a component.
        wild = codec.standardization(codec.coded(x, 0.5)).square() > max(25, len(x) / 5)
        x = x.masked_fill(wild if labelled is None else wild & ~labelled, math.nan)
    given = chain.contexts.encode(take(context, order), chain.like)
    given = None if given is None else given[:, : chain.base.given].cpu().double()
    # Before whitening, which has seen these rows and so would mislead the cross-validation.
    points, boxes = warped_points(codec, x)[:, free], codec.boxes(x).cpu().columns(free)
    ensemble = censored.fit(
        sample.having(points),
        given,
        boxes=boxes if of_boxes else None,
        labels=None if labelled is None else x.cpu()[:, labelled.cpu() & free],
        single=single,
        deadline=deadline,
    )
    if labelled is not None and not single:
        ensemble = rare.topped_up(ensemble, sample, boxes, labelled.cpu()[free])
    chain.base.set(*ensemble.flattened(), codec)


def fit_gaussian(train: Source, deadline: float) -> LinearGaussian | None:
    """Fit the Gaussian of the free cells, in warped coordinates, if there are enough rows."""
    if train.rows < censored.MIN_ROWS:
        return None
    chain = train.chain
    # Its estimation error is about D^2 / 4N nats a row.
    sample, context = train.sample(min(MAX_ROWS, max(GAUSSIAN_ROWS, 2 * chain.codec.dim**2)))
    rows = warped_points(chain.codec, sample.x)[:, chain.codec.free.cpu()]
    given = chain.contexts.encode(context, chain.like)
    order, dim = shuffle(len(rows)), rows.shape[1]
    given = None if given is None else given.to(rows)[order]
    joint = censored.fit(sample.having(rows).take(order), given, single=True, deadline=deadline)
    return LinearGaussian.of_joint(joint.gaussian.means[0], joint.gaussian.covariances[0], dim)


def score_gaussian(
    chain: Chain, law: LinearGaussian, cells: Cells, context: Tensor | None
) -> Tensor:
    """Return the internal log-likelihood of each row under what `fit_gaussian` gave."""
    cells = cells.cpu().columns(chain.codec.free.cpu())
    means = law.intercept + (0 if context is None else context.to(cells.middle) @ law.slopes)
    centred = Components(means.new_ones(1), 0 * law.intercept[None], law.covariance[None])
    return ghk.draw(centred, cells.map_bounds(lambda v: v - means), 1).log_weights[:, 0]
