"""What one row of data is: its shape, its columns, its likelihood and its units."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from torch import Tensor, nn

from probgen.checks import whole
from probgen.maths.likelihoods import Likelihood
from probgen.maths.tensors import sum_cells
from probgen.space.arrays import Data, as_tensor, check_finite
from probgen.space.units import Units


class RowSpace(nn.Module):
    """Reads users' rows, and writes results as they gave them."""

    def __init__(self, shape: int | Sequence[int], likelihood: Likelihood) -> None:
        super().__init__()
        sizes = shape if isinstance(shape, Sequence) else [shape]
        if len(sizes) == 0 or not all(isinstance(size, Real) for size in sizes):
            raise ValueError(
                "The first argument is the shape of one row, such as (8,) or (1, 28, 28). "
                "To build a model from data, call from_data(data) on its class."
            )
        self.shape = tuple(whole("Each size in shape", size) for size in sizes)
        self.likelihood = likelihood
        self.units = Units(self.shape, likelihood.units)
        self.columns: list[str | int] | None = None

    def read(self, data: Any, what: str = "x") -> Tensor:
        """Return data as a tensor of shape (N, *shape), in its own units."""
        x = as_tensor(data, what, self.columns)
        if x.ndim == 1 and self.shape == (1,):
            x = x[:, None]
        if x.shape[1:] != self.shape:
            hint = (
                "For a single row, add a first dim: x[None]."
                if x.shape == self.shape
                else "Reshape it, or build the model for these rows with from_data(data)."
            )
            raise ValueError(
                f"{what} has shape {tuple(x.shape)}, but the model needs rows first: "
                f"(N, {', '.join(map(str, self.shape))}). {hint}"
            )
        if len(x) == 0:
            raise ValueError(f"{what} has no rows. Pass at least one.")
        return x

    def check(self, x: Tensor, what: str = "x", *, training: bool) -> None:
        """Raise ValueError unless every value is finite and one that the likelihood takes."""
        check_finite(x, what, self.columns)
        self.likelihood.check(x, training=training)

    def learn(self, batches: Iterable[Tensor], columns: list[str | int] | None) -> None:
        """Set the units and the column names from checked rows."""
        units = Units(self.shape, self.likelihood.units).to(self.units.shift.device)
        units.learn(batches)
        if units.dim == 0:
            raise ValueError(
                "Every column of the data is constant, so there is nothing to model. "
                "Pass at least two different rows."
            )
        self.units.load_state_dict(units.state_dict())
        self.columns = columns

    def to_data(self, internal: Tensor, *, draws: bool = True) -> Tensor:
        """Map to the data's units. Draws of whole numbers come back exactly whole."""
        x = self.units.to_data(internal)
        return x.round() if draws and self.likelihood.levels else x

    def to_data_density(self, log_prob: Tensor, x: Tensor) -> Tensor:
        """Turn the internal log density of rows x, or a bound on it, into the data's units.

        A row that breaks a constant column is one that the model can never draw.
        """
        log_prob = (log_prob + self.units.log_jacobian_at(x)).to(log_prob.dtype)
        if self.units.free is None:
            return log_prob
        broken = sum_cells(self.units.off_constants(x), len(self.shape)) > 0
        return log_prob.masked_fill(broken, -math.inf)

    def write(self, x: Tensor) -> Data:
        """Return rows as a DataFrame if the model was built from one."""
        if self.columns is None:
            return x
        from pandas import DataFrame

        return DataFrame(x.cpu().numpy(), columns=self.columns)
