"""Inferring a numeric column's support: its bounds, its grid and its point masses (spikes)."""

from typing import Any

import numpy as np

from probgen.data import ordinals
from probgen.data.columns import Column
from probgen.data.persons import MIN_PERSONS, Persons

MAX_DECIMALS = 6
MAX_SPIKES = 3
MAX_ROWS = 100_000
# Up to here, float64 holds a whole number with digits to spare for the interval around it.
MAX_INTEGER = 2**44


def kind(x: np.ndarray) -> str:
    """Return the narrowest type that these values give reason to believe in."""
    low, high = x.min(), x.max()
    if low < 0 or low == high:
        return "real"
    # Proportions and percentages, if they come near their upper end.
    if (0.9 <= high <= 1 and low < 0.6) or (high == 100 and low < 60):
        return "bounded"
    return "count" if (x == x.round()).all() else "positive"


def describe(
    column: Column,
    exact: np.ndarray,
    details: Any,
    persons: Persons,
    *,
    may_be_ordinal: bool,
    pools: bool,
) -> None:
    """Fill in a numeric column's support from its values.

    Args:
        may_be_ordinal: Whether it becomes ordinal if there is evidence that no other values occur.
        pools: Whether it may then lose the values that few persons have.
    """
    x, precision = exact.astype(np.float64), np.float32 if exact.dtype == np.float32 else np.float64
    _check_magnitude(column, x, precision)
    if column.kind == "bounded":
        column.low, column.high = details or (0.0, 1.0 if x.max() <= 1 else 100.0)
    elif column.kind not in ("real", "ordinal"):
        column.low = 0.0
    low, high = (-np.inf if column.low is None else column.low), column.high
    bad = (x < low) | (x > (np.inf if high is None else high))
    if (bad := bad | ((x != x.round()) & (column.kind == "count"))).any():
        raise ValueError(
            f"The column {column.name!r} holds {x[bad][0]:g}, which a {column.kind} column cannot. "
            "Correct it, or give the column another type."
        )
    if details == "continuous":
        if exact.dtype.kind != "f":
            column.dtype, column.storage = "float64", None
        return
    if exact.dtype.kind in "iu" and column.kind != "bounded" and _is_far_from_zero(x):
        column.origin, column.low = grid_centre(exact), None
        x = column.from_origin(exact)
    if x.min() == x.max():
        column.low = column.high = None
        column.kind = "real"
        return
    column.step = _grid(x, precision)
    values, codes = np.unique(x, return_inverse=True)
    holders, levels = persons.holding(codes), values if column.kind == "ordinal" else None
    if may_be_ordinal and not column.origin:
        levels = ordinals.levels(values, holders, column.step, persons.least)
        # The mean and the spread of a nearly constant column would give its other values away.
        # A step or two from the usual value, as in a rare count, there is nothing to give.
        usual = values[holders.argmax()]
        telling = np.abs(values - usual).max() > 3 * column.step
        if telling and holders.max() >= persons.least and persons.take(x != usual).are_few:
            levels = np.array([usual])
        if levels is not None and len(levels) < len(values) and not pools:
            levels = None
    if levels is not None:
        column.kind, column.levels = "ordinal", levels.tolist()
        column.pooled = float(1 - np.isin(x, levels).mean())
        column.step, column.low, column.high = column.step or 1.0, None, None
        return
    if column.kind == "positive" and column.step and x.min() > 0:
        column.low = column.step
    some = slice(None, None, len(x) // MAX_ROWS + 1 if column.step else 1)
    x, persons = x[some], persons.take(some)
    column.spikes = _spikes(x, persons, column)
    if column.low is not None and column.high is None:
        stretched = x + sum(width * ((x > at) + (x == at) / 2) for at, width in column.spikes)
        column.bend = _rounded(_bend(stretched - (column.low - column.step / 2), persons))


def common_divisor(integers: np.ndarray) -> float:
    """Return the GCD of integers. A few may share a divisor by chance, so they get 1."""
    distinct = np.unique(integers)
    usable = len(distinct) >= 10 and np.abs(distinct).max() < 2**53
    return float(np.gcd.reduce(distinct.astype(np.int64))) if usable else 1.0


def grid_centre(integers: np.ndarray) -> int:
    """Return the point of their grid that is nearest to their mean."""
    offsets = integers - (least := integers.min())
    step = int(common_divisor(offsets))
    return int(least) + step * round(float(offsets.mean()) / step)


def _rounded(scale: float) -> float:
    """Return the nearest power of two, which says little about the value behind it."""
    return float(2 ** np.log2(scale).round())


def _check_magnitude(column: Column, x: np.ndarray, precision: type[np.floating]) -> None:
    """Refuse values whose variance, or whose draws, would leave the range of a float."""
    size = np.abs(x).max()
    if size > min(1e150, float(np.finfo(precision).max) / 1e4) or 0 < np.ptp(x) < 1e-150:
        raise ValueError(
            f"The column {column.name!r} holds numbers of size {size:g}, too near the limits of "
            f"{precision.__name__} to be modelled. Rescale them, or make them missing."
        )


def _is_far_from_zero(x: np.ndarray) -> bool:
    return bool(np.abs(x).max() > MAX_INTEGER and np.abs(x).min() > 8 * np.ptp(x))


def _grid(x: np.ndarray, precision: type[np.floating]) -> float:
    """Return the coarsest step on which all the values lie, or else nearly all, or else 0."""
    tolerance, approximate_step = 4 * float(np.finfo(precision).eps), 0.0
    if (x == x.round()).all() and np.abs(x).max() < min(MAX_INTEGER, 1 / tolerance):
        return common_divisor(x)
    for decimals in range(MAX_DECIMALS + 1):
        scaled = x * 10**decimals
        if tolerance * np.abs(scaled).max() > 0.02:  # Any number would seem to lie on this grid.
            break
        on_grid = np.abs(scaled - scaled.round()) <= tolerance * np.abs(scaled)
        if on_grid.all():
            return common_divisor(scaled.round()) / 10**decimals
        # Counted over different values too, since a spike may be nearly all of the rows.
        if (
            not approximate_step
            and on_grid.mean() >= 0.98
            and len(np.unique(x[on_grid])) > 3 * len(np.unique(x[~on_grid]))
        ):
            approximate_step = 10.0**-decimals
    return approximate_step


def _spikes(x: np.ndarray, persons: Persons, column: Column) -> list[list[float]]:
    """Return the point masses: values far more common than the rest, each with its code's width."""
    values, codes, counts = np.unique(x, return_inverse=True, return_counts=True)
    top = np.argsort(-counts, kind="stable")[: MAX_SPIKES + 1]
    chosen = np.zeros(len(values), bool)
    if len(values) > 10:
        chosen[top] = counts[top] >= max(5, 0.02 * len(x), 5 * int(counts[top[-1]]))
    elif np.ptp(x) > 20 * len(values) * column.step:  # A few values, far apart on their grid.
        chosen[top[:MAX_SPIKES]] = counts[top[:MAX_SPIKES]] >= 5
    chosen &= persons.holding(codes) >= MIN_PERSONS
    if not column.step:  # An end of the range has no density, so a value there needs a mass.
        chosen |= np.isin(values, [end for end in (column.low, column.high) if end is not None])
    rest = x[~np.isin(x, values[chosen])]
    if len(rest) == 0:
        return [[float(value), _rounded(np.ptp(x))] for value in values]
    scale = _rounded(2 * np.subtract(*np.quantile(rest, [0.75, 0.25])) or np.ptp(x))
    widths = scale * np.minimum(counts[chosen] / len(rest), 2)
    return [[float(at), float(width)] for at, width in zip(values[chosen], widths, strict=True)]


def _bend(distance: np.ndarray, persons: Persons) -> float:
    """Return the scale of the softplus whose inverse makes these distances most nearly normal."""
    inner = persons.winsorized(distance)
    if distance.min() >= distance.std():  # The bound is far from the data, so the code is linear.
        return float(inner.min() / 12)

    def log_likelihood(bend: float) -> float:
        log_jacobian = np.log(-np.expm1(-distance / bend))
        return -np.log(np.std(distance + bend * log_jacobian)) - log_jacobian.mean()

    return float(
        max([*np.quantile(inner, [0.01, 0.1, 0.5, 0.9]), 16 * inner.max()], key=log_likelihood)
    )
