"""Fitting a model's codecs to its data. `from_data`, `fit` and `learn` all come here."""

import math
import time

import torch
from torch import Tensor

from probgen.data.codec import Codec
from probgen.data.codes import LABEL_SHARE
from probgen.data.context import ContextCodec
from probgen.data.transforms import Standardization, Warp, Whitening
from probgen.maths.warp import interpolate
from probgen.tabular import censored, mixtures, warps
from probgen.tabular.sample import Sample, shuffle
from probgen.training.filling import MixtureImputer
from probgen.training.recipe import Transforms
from probgen.training.sources import Source

MAX_ROWS = 100_000
MAX_SCREENED = 1 << 22  # Cells, for wild ones.
WILD = 1000  # The norm of a whitened row.


def fitted(
    transforms: Transforms,
    source: Source,
    train: Source,
    held: Source | None,
    *,
    anew: bool,
    deadline: float = math.inf,
) -> tuple[Codec, ContextCodec]:
    """Return the codecs for the source's chain, which is left as it is.

    Args:
        train, held: The source's rows, as `fit` splits them.
        anew: Whether to fit even those that are fitted already.
        deadline: That of the whole fit. Searches take at most a third of the time left.
    """
    codec, contexts = source.chain.codec, source.chain.contexts
    if anew or not codec.fitted:
        codec = codec.standardizing(
            (x for x, _ in source.once()), source.columns or codec.schema.columns
        )
        if codec.dim == 0:
            raise ValueError(
                "Every column of the data is constant, so there is nothing to model. "
                "Pass at least two different rows."
            )
        if transforms > Transforms.STANDARDIZATION:
            share = (2 * time.monotonic() + deadline) / 3
            codec = _table_codec(codec, transforms, train, held, share)
    if contexts.codec is not None and (anew or not contexts.codec.fitted):
        given = contexts.codec.standardizing((c for _, c in source.once() if c is not None), None)
        rows = source.sample(MAX_SCREENED // max(contexts.width, math.prod(codec.shape)) + 1)[1]
        assert rows is not None
        given = _tamed(given, rows)
        contexts = contexts.replace(codec=given, columns=source.context_columns or contexts.columns)
    return codec, contexts


def warped_points(codec: Codec, x: Tensor, label_share: float = LABEL_SHARE) -> Tensor:
    """Return rows, warped and on the CPU, at fixed random points of their intervals."""
    rows, generator = x.detach().to(codec.device), torch.Generator().manual_seed(1)
    u = torch.rand(rows.shape, dtype=torch.float64, generator=generator, device="cpu")
    warped = codec.warped(codec.coded(rows, u.to(rows.device), label_share))
    return warped.masked_fill(rows.isnan(), math.nan).cpu()


def _table_codec(
    codec: Codec, transforms: Transforms, train: Source, held: Source | None, deadline: float
) -> Codec:
    """Add warps and whitening, from the rows that will be trained on.

    Had the whitening seen the held-out rows, they would no longer show what new rows are like.
    """
    sample, context = train.sample(MAX_ROWS)
    others = sample.x[:0] if held is None or held is train else held.gather(MAX_ROWS)[0]
    tamed, free = _tamed(codec, torch.cat([sample.x, others.to(sample.x)])), codec.free.cpu()
    if transforms == Transforms.TAMING:
        return tamed
    if (holed := sample.x.isnan().any(1)).any() and not train.chain.takes_boxes:
        imputer = MixtureImputer(codec, sample, context, single=True, deadline=deadline)
        fills = imputer(sample.x[holed], None if context is None else context[holed], 1)
        sample = sample.having(sample.x.index_put((holed,), fills[:, 0]))
    sample = sample.take(~sample.x.isnan().any(1).cpu())
    sample = sample.take(shuffle(len(sample.x)))
    if len(sample.x) < censored.MIN_ROWS:
        return tamed
    # A warp would close up the margins of labels, so it is shown their whole intervals.
    whole = sample.having(warped_points(tamed, sample.x, label_share=1)[:, free])
    rows, others, knots = warped_points(tamed, sample.x), warped_points(tamed, others), None
    if (chosen := warps.choose(whole.thinned(), deadline)) is not None:
        knots = torch.arange(chosen.shape[-1], device="cpu").double().repeat(2, len(free), 1)
        knots[:, free] = chosen  # A constant column stays at 0.
        rows, others = interpolate(rows, *knots)[0], interpolate(others, *knots)[0]
    tame = None if tamed.warp.is_identity else tamed.warp.knots.cpu()
    codec = tamed.replace(warp=Warp(warps.composed(tame, knots)))
    if transforms == Transforms.WARP:
        return codec
    return codec.replace(whitening=_whitening(sample.having(rows), others, free))


def _tamed(codec: Codec, x: Tensor) -> Codec:
    """Draw in wild cells. Of very many rows, it screens a share with each column's extremes."""
    if (stride := 1 + x.numel() // MAX_SCREENED) > 1:
        ends = [x.nan_to_num(-math.inf).argmax(0), x.nan_to_num(math.inf).argmin(0)]
        x = torch.cat([x[::stride], x[torch.cat(ends).unique()]])
    if (knots := warps.taming(points := warped_points(codec, x))) is None:
        return codec
    # The mean and the spread of such a column would give its wild cell away.
    wild, old = (knots[0] != knots[1]).any(1).to(codec.device), codec.standardization
    centre = interpolate(points.new_zeros(1, len(wild)), *knots.flip(0))[0][0].to(codec.device)
    shift = torch.where(wild, old.inverse(centre), old.shift)
    scale = torch.where(wild, 2 ** old.scale.log2().ceil(), old.scale)
    codec = codec.replace(standardization=Standardization(shift, scale, old.precision))
    return codec.replace(warp=Warp(warps.taming(warped_points(codec, x))))


def _whitening(sample: Sample, held_out: Tensor, free: Tensor) -> Whitening:
    centre, rows = sample.mean(sample.x), sample.x[:, free]
    held_out = torch.where(held_out.isnan(), centre, held_out)[:, free]
    matrix = mixtures.whitening(sample.having(rows))
    # No held-out row may be blown up, as one in an otherwise constant column would be.
    if (wild := ((held_out - centre[free]) @ matrix).norm(dim=1) > WILD).any():
        matrix = mixtures.whitening(Sample.of(torch.cat([rows, held_out[wild]])))
    whole = torch.eye(len(free), device="cpu").to(matrix)
    whole[free[:, None] & free] = matrix.flatten()
    return Whitening(centre, whole)
