"""Setting up a table's model: warps and whitening, a base mixture, and a baseline Gaussian."""

import math

import torch
from torch import Tensor

from probgen.chains.chain import Chain
from probgen.data.codes import LABEL_SHARE
from probgen.data.context import ContextSpace
from probgen.data.rows import RowSpace
from probgen.maths.gaussian import LinearGaussian
from probgen.maths.region import Region
from probgen.maths.warp import interpolate
from probgen.runtime.chunks import take
from probgen.tabular import censored, mixtures, rare, regression, warps
from probgen.tabular.sample import Sample, shuffle

MAX_COLUMNS = 256
MIN_ROWS = censored.MIN_ROWS
MAX_ROWS = 100_000
MAX_REGRESSED, MAX_WITH_GAPS = 5000, 10_000_000  # Rows, and rows times columns squared.
MAX_SCREENED = 1 << 22  # Cells, for wild ones.
WILD = 1000


def is_table(space: RowSpace) -> bool:
    """Whether rows are few enough real columns for a mixture."""
    return len(space.shape) == 1 and not space.likelihood.levels and space.shape[0] <= MAX_COLUMNS


def check_fillable(chain: Chain, verb: str) -> None:
    if not is_table(chain.space):
        raise ValueError(
            f"Some cells are NaN. A DDPM can {verb} rows with gaps only if they are tables of up "
            f"to {MAX_COLUMNS} columns. Use a VAE, which takes any, or drop those rows."
        )


def suits_mixture(space: RowSpace, contexts: ContextSpace) -> bool:
    return is_table(space) and contexts.width <= MAX_COLUMNS


def wants_warps(chain: Chain) -> bool:
    """A VAE of a table gets warps too, but no whitening, which would tie its cells."""
    real = is_table(chain.space) and chain.space.units.learned
    return chain.tabular or (real and chain.takes_regions and not chain.options["scale"])


def shape_units(chain: Chain, sample: Sample, held_out: Tensor) -> None:
    """Warp and whiten units that have just been set, from the rows that will be trained on.

    Had the whitening seen the held-out rows, they would no longer show what new rows are like.
    """
    units, free = chain.space.units, _free(chain)
    units.reshape(None)
    stride = 1 + sample.x.numel() // MAX_SCREENED
    every = torch.cat([sample.x, held_out[:MAX_ROWS].to(sample.x)])
    if stride > 1:
        ends = [every.nan_to_num(-math.inf).argmax(0), every.nan_to_num(math.inf).argmin(0)]
        every = torch.cat([every[::stride], every[torch.cat(ends).unique()]])
    tame = warps.taming(_prepared(chain, every))
    units.reshape(tame)
    if not (chain.tabular or chain.space.codes):  # That is all for a VAE of plain numbers.
        return
    sample = sample.take(~sample.x.isnan().any(1).cpu())
    sample = sample.take(shuffle(len(sample.x)))
    if len(x := sample.x) < MIN_ROWS:
        return
    standard, held = _prepared(chain, x), _prepared(chain, held_out[:MAX_ROWS])
    # A warp would close up the margins of labels, so it is shown their whole intervals.
    whole = sample.having(_prepared(chain, x, label_share=1)[:, free])
    knots = warps.choose(whole.thinned().x)
    if knots is not None:
        line = torch.arange(knots.shape[-1], device="cpu").double().repeat(2, len(free), 1)
        line[:, free] = knots  # A constant column stays at 0.
        knots, standard, held = line, interpolate(standard, *line)[0], interpolate(held, *line)[0]
    knots = warps.composed(tame, knots)
    if not chain.whitens:
        return units.reshape(knots)
    matrix = _embedded(mixtures.whitening(sample.having(standard[:, free])), free)
    # Except that none of them may be blown up, as one in an otherwise constant column would be.
    if (wild := ((held - standard.mean(0)) @ matrix).norm(dim=1) > WILD).any():
        both = Sample.of(torch.cat([standard, held[wild]])[:, free])
        matrix = _embedded(mixtures.whitening(both), free)
    units.reshape(knots, sample.mean(standard), matrix)


def tame_context(chain: Chain, context: Tensor) -> None:
    """Draw in the wild cells of covariates whose units have just been set."""
    units = chain.contexts.units
    assert units is not None
    units.reshape(None)
    units.reshape(warps.taming(units.warped(context.to(units.shift.device)).cpu()))


def fit_base(
    chain: Chain, sample: Sample, context: Tensor | None, *, of_boxes: bool, deadline: float
) -> None:
    """Fit the chain's mixture.

    Args:
        of_boxes: Whether the mass of intervals counts, or the density of random points in them.
    """
    space, free, order = chain.space, _free(chain), shuffle(len(sample.x))
    sample, x = sample.take(order), sample.x[order].detach().to(chain.like.device)
    if not chain.single:  # A cell with a fifth of its column's variance would widen a component.
        squares = ((space.coded(x, 0.5) - space.units.shift) * space.units.inverse).square()
        wild = squares > max(25, len(x) / 5)
        x = x.masked_fill(wild if space.codes is None else wild & ~space.codes.labelled, math.nan)
    given = chain.contexts.encode(take(context, order), chain.like)
    given = None if given is None else given[:, : chain.base.given].cpu().double()
    # Before whitening, which has seen these rows and so would mislead the cross-validation.
    points = _prepared(chain, x)[:, free]
    boxes = Region(space.region(x).planes.cpu()[..., free])
    ensemble = censored.fit(
        sample.having(points),
        given,
        boxes=boxes if of_boxes else None,
        labels=None if space.codes is None else x.cpu()[:, space.codes.labelled.cpu() & free],
        single=chain.single,
        deadline=deadline,
    )
    if space.codes is not None and not chain.single:
        ensemble = rare.topped_up(ensemble, sample, boxes, space.codes.labelled.cpu()[free])
    chain.base.set(*ensemble.flattened(), space.units, chain.finest_variance)


def wants_gaussian(chain: Chain) -> bool:
    trained = all(p.requires_grad for p in chain.parameters())
    return suits_mixture(chain.space, chain.contexts) and chain.holds_gaussians and trained


def fit_gaussian(chain: Chain, sample: Sample, context: Tensor | None) -> LinearGaussian:
    """Fit the Gaussian of the free cells, in warped coordinates."""
    rows, given = (
        _prepared(chain, sample.x)[:, _free(chain)],
        chain.contexts.encode(context, chain.like),
    )
    return regression.fit(sample.having(rows), rows[:, :0] if given is None else given.to(rows))


def gaussian_rows(chain: Chain, rows: float, gaps: bool) -> int:
    """Return how many rows to fit a Gaussian to in a moment, or 0 if those would be too few."""
    dim = chain.shape[0]
    most = min(MAX_REGRESSED, MAX_WITH_GAPS // dim**2) if gaps else MAX_REGRESSED
    return most if rows >= MIN_ROWS and most >= min(rows, 10 * dim) else 0


def score_gaussian(chain: Chain, law: LinearGaussian, x: Region, context: Tensor | None) -> Tensor:
    """Return the internal log-likelihood of each row under what `fit_gaussian` gave."""
    planes = x.planes.cpu()[..., _free(chain)]
    given = planes[:, 0, :0] if context is None else context.to(planes)
    return regression.log_mass(law, planes, given)


def _prepared(chain: Chain, x: Tensor, label_share: float = LABEL_SHARE) -> Tensor:
    """Return the rows, warped and on the CPU, at fixed random points of their intervals."""
    rows, generator = x.detach().to(chain.like.device), torch.Generator().manual_seed(1)
    u = torch.rand(rows.shape, dtype=torch.float64, generator=generator, device="cpu")
    warped = chain.space.units.warped(chain.space.coded(rows, u.to(rows.device), label_share))
    return warped.masked_fill(rows.isnan(), math.nan).cpu()


def _free(chain: Chain) -> Tensor:
    return chain.space.units.scale.cpu() > 0


def _embedded(matrices: Tensor, free: Tensor) -> Tensor:
    """Extend matrices over the free columns with the identity over the constant ones."""
    whole = torch.eye(len(free), device="cpu").to(matrices).repeat(*matrices.shape[:-2], 1, 1)
    whole[..., free[:, None] & free] = matrices.flatten(-2)
    return whole
