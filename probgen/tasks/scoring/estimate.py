"""A number for each row with its error."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

# Above this Pareto k, a few weights dominate and the standard error is too small.
BAD_K = 0.7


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
