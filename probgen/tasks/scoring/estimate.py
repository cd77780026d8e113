"""A number for each row with its error, and the loop over rows that every method shares."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from probgen.chains.chain import Chain
from probgen.data.arrays import cell_name
from probgen.runtime.chunks import pieces, take
from probgen.seeding import seeded

# Above this Pareto k, a few weights dominate and the standard error is too small.
BAD_K = 0.7

# Maps some internal rows and their encoded contexts to a "value", a "stderr" and any other parts.
Method = Callable[[Any, Tensor | None], dict[str, Tensor]]


@dataclass(frozen=True)
class Estimate:
    """An estimate for each row, in nats and in the data's units.

    Attributes:
        value: Shape (N,).
        stderr: The standard error of each value, shape (N,). Monte Carlo errors are independent
            from row to row; a solver's may not be.
        dim: The number of cells in a row, not counting constant ones.
        method: What kind of number the value is: "exact", log p(x) itself; "bound", a lower bound
            on it; "importance", an importance-sampled estimate of it; or "flow", the log density
            of a diffusion's probability-flow ODE.
        terms: A bound's parts: value = reconstruction - prior - levels.sum(-1). "levels" has shape
            (N, L - 1): a DDPM's steps 2..T, or a hierarchy's levels 1..L-1.
        pareto_k: How heavy the tail of each row's importance weights is. Above 0.7, the value is
            probably too low, by more than its standard error.
        gaps: How many of those `dim` cells are missing in each row.
    """

    value: Tensor
    stderr: Tensor
    dim: int
    method: str
    terms: dict[str, Tensor] = field(default_factory=dict)
    pareto_k: Tensor | None = None
    gaps: Tensor | int = 0

    @property
    def bits_per_dim(self) -> Tensor:
        """Minus the value, in bits per cell that is not missing. Lower is better."""
        cells = torch.as_tensor(self.dim - self.gaps).clamp(min=1).to(self.value)
        return -self.value / (cells * math.log(2))

    @property
    def doubtful(self) -> int:
        """How many rows have a Pareto k above 0.7."""
        return 0 if self.pareto_k is None else int((self.pareto_k > BAD_K).sum())

    def __repr__(self) -> str:
        n = len(self.value)
        summary = (
            f"mean {self.value.double().mean():.4f} nats, typical stderr {self.stderr.median():.2g}"
        )
        doubt = f", {self.doubtful} with Pareto k above {BAD_K}" if self.doubtful else ""
        return f"Estimate({self.method}, {n} rows, {summary}{doubt})"


def per_row(
    chain: Chain,
    x: Any,
    context: Any,
    seed: int | None,
    name: str,
    method: Method,
    block: int,
    *,
    internal: bool = True,
) -> Estimate:
    """Run a method over blocks of rows, and put its results into the data's units.

    Args:
        internal: False for a method that takes rows, and gives results, in the data's units.
    """
    space, x = chain.space, chain.space.read(x)
    x, outside = _inside(chain, x)
    x, context = chain.read(x, context)
    device, dtype = chain.like.device, torch.promote_types(x.dtype, chain.like.dtype)
    found: dict[str, Tensor] = {}
    with seeded(seed, device), torch.inference_mode(False), chain.mode(training=False):
        for rows in pieces(len(x), max(1, block)):
            given = x[rows].to(device, copy=True)
            encoded = chain.contexts.encode(take(context, rows), chain.like)
            empty = given.isnan().flatten(1).all(1)  # Nothing was seen, which is certain.
            for key, part in method(chain.internal(given) if internal else given, encoded).items():
                if key in ("value", "reconstruction"):
                    part = part + space.log_jacobian(given) if internal else part
                    part = space.possible(part, given)
                if key not in found:
                    found[key] = part.new_empty((len(x), *part.shape[1:]), dtype=dtype)
                found[key][rows] = part.masked_fill(empty.view(-1, *[1] * (part.ndim - 1)), 0)
    value, stderr, pareto_k = found.pop("value"), found.pop("stderr"), found.pop("pareto_k", None)
    _explain_failures(chain, x, value)
    if outside is not None:
        for part in (value, found.get("reconstruction", value)):
            part.masked_fill_(outside.to(device), -math.inf)
    gaps = (x.isnan() & (space.units.scale > 0).to(x.device)).flatten(1).sum(1).to(device)
    return Estimate(value, stderr, space.units.dim, name, found, pareto_k, gaps)


def _inside(chain: Chain, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Put possible values in place of impossible ones, and mark their rows, with a warning."""
    outside = chain.space.outside(x.masked_fill(x.isinf(), math.nan)) if chain.space.codes else None
    if outside is None:
        return x, None
    row, cell = outside.nonzero()[0].tolist()
    warnings.warn(
        f"The score is -inf for {int(outside.any(1).sum())} of {len(x)} rows, which the model can "
        f"never draw. Row {row} {chain.space.refusal(x[row], cell)}",
        stacklevel=5,
    )
    usual = chain.space.to_data(chain.like.new_zeros(chain.shape)).to(x)
    return torch.where(outside, usual, x), outside.any(1)


def _explain_failures(chain: Chain, x: Tensor, value: Tensor) -> None:
    """Say why any row's value is not a finite number."""
    if not (failed := ~value.isfinite()).any():
        return
    off = chain.space.off_constants(x[failed.to(x.device)].to(value.device))
    unexplained = ~off.flatten(1).any(1)
    row = int(failed.nonzero()[unexplained.int().argmax()])
    where = f"{int(failed.sum())} of {len(x)} rows, such as row {row}"
    if unexplained.any():
        raise ValueError(
            f"The score overflows or is undefined for {where}. Either those rows lie very far "
            "outside the data that the model was built for (check their units), or its networks "
            "put out NaN (train it again, with a smaller learning rate)."
        )
    cell = cell_name(off[0].nonzero()[0].tolist(), chain.space.columns)
    warnings.warn(
        f"The score is -inf for {where}: {cell} was constant in the training data and has "
        "another value here, which the model can never draw. Drop that column, or build the model "
        "from data in which it varies.",
        stacklevel=5,
    )
