"""What every way of scoring shares: reading rows, allowing for odd values, and the loop."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probgen.chains.chain import Chain
from probgen.checks import warn
from probgen.data import novelty
from probgen.data.arrays import cell_name
from probgen.maths.cells import Cells
from probgen.runtime.chunks import pieces, take
from probgen.seeding import seeded
from probgen.tasks.scoring.estimate import Estimate

Scores = dict[str, Tensor]  # A "value" and a "stderr" for each row, and any other parts.
LIKELIHOODS = ("value", "reconstruction")  # The parts that depend on the units.


class Scorer(NamedTuple):
    method: str  # As in `Estimate`.
    run: Callable[[Tensor, Tensor | None], Scores]  # Of rows in the data's units.
    block: int  # How many rows it takes at once.


# Is given all the rows and their contexts, in their own units.
ScorerFactory = Callable[[Tensor, Tensor | None], Scorer]


def of_cells(
    chain: Chain, method: str, run: Callable[[Cells, Tensor | None], Scores], block: int
) -> Scorer:
    """Return the scorer for a function that works in internal coordinates."""

    def in_data_units(x: Tensor, context: Tensor | None) -> Scores:
        cells = chain.cells(x)
        return shifted(run(cells, context), cells.log_jacobian)

    return Scorer(method, in_data_units, block)


def shifted(scores: Scores, gain: Tensor) -> Scores:
    return {key: v + gain.to(v.device) if key in LIKELIHOODS else v for key, v in scores.items()}


def score(
    chain: Chain, factory: ScorerFactory, data: Any, context: Any, seed: int | None
) -> Estimate:
    """Score each of a user's rows, in working memory that does not grow with their number."""
    codec, device = chain.codec, chain.like.device
    x, gain = _without_novelties(chain, data)
    x, gain = _within_support(chain, x, gain)
    x, context = chain.read(x, context)
    scorer, dtype = factory(x, context), torch.promote_types(x.dtype, chain.like.dtype)
    scores: Scores = {}
    with seeded(seed, device), torch.inference_mode(False), chain.mode(training=False):
        for rows in pieces(len(x), max(1, scorer.block)):
            block = x[rows].to(device, copy=True)
            encoded = chain.contexts.encode(take(context, rows), chain.like)
            empty = block.isnan().flatten(1).all(1)  # Nothing was seen, which is certain.
            for key, part in scorer.run(block, encoded).items():
                if key not in scores:
                    scores[key] = part.new_empty((len(x), *part.shape[1:]), dtype=dtype)
                scores[key][rows] = part.masked_fill(empty.view(-1, *[1] * (part.ndim - 1)), 0)
    _explain_failures(chain, x, scores["value"])
    terms = shifted(scores, gain.to(dtype))
    value, stderr, pareto_k = terms.pop("value"), terms.pop("stderr"), terms.pop("pareto_k", None)
    gaps = (x.isnan() & codec.free.to(x.device)).flatten(1).sum(1).to(device)
    return Estimate(value, stderr, codec.dim, scorer.method, terms, pareto_k, gaps)


def _without_novelties(chain: Chain, data: Any) -> tuple[Tensor, Tensor]:
    """Read rows with their novel cells missing, and return what each row's score gains for that."""
    novelties = novelty.find(chain.codec, data, off_grid=True)
    if novelties is None or (novelties.novel.any() and not chain.takes_gaps):
        x = chain.schema.read(data)
        return x, x.new_zeros(len(x))
    novelty.warn(chain.codec, novelties, "are scored as very unlikely")
    return novelties.hidden(), novelty.log_chance(chain.codec, novelties)


def _within_support(chain: Chain, x: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """Put possible values in place of impossible ones, whose rows get -inf and a warning."""
    codec = chain.codec
    outside = codec.outside(x.masked_fill(x.isinf(), math.nan)) if codec.codes else None
    if outside is None:
        return x, gain
    (row, cell), impossible = outside.flatten(1).nonzero()[0].tolist(), outside.flatten(1).any(1)
    warn(
        f"The score is -inf for {int(impossible.sum())} of {len(x)} rows, which the model can "
        f"never draw. Row {row} {codec.refusal(x[row], cell)}"
    )
    usual = codec.decode(chain.like.new_zeros(chain.shape)).to(x)
    return torch.where(outside, usual, x), gain.masked_fill(impossible, -math.inf)


def _explain_failures(chain: Chain, x: Tensor, value: Tensor) -> None:
    """Say why any row's value is not a finite number."""
    if not (failed := ~value.isfinite()).any():
        return
    off = chain.codec.off_constants(x[failed.to(x.device)].to(value.device))
    unexplained = ~off.flatten(1).any(1)
    row = int(failed.nonzero()[unexplained.int().argmax()])
    where = f"{int(failed.sum())} of {len(x)} rows, such as row {row}"
    if unexplained.any():
        raise ValueError(
            f"The score overflows or is undefined for {where}. Either those rows lie very far "
            "outside the data that the model was built for (check their units), or its networks "
            "put out NaN (train it again, with a smaller learning rate)."
        )
    cell = cell_name(off[0].nonzero()[0].tolist(), chain.schema.columns)
    warn(
        f"The score is -inf for {where}: {cell} was constant in the training data and has "
        "another value here, which the model can never draw. Drop that column, or build the model "
        "from data in which it varies."
    )
