"""A column of dates as counts of months, days or parts of a second, and back."""

import numpy as np
import pandas as pd

from probgen.data import dtypes, parsing, supports
from probgen.data.columns import Column

# A span of more micro- or nanoseconds than this is counted in a coarser unit.
MAX_SPAN = 2**40


def describe(column: Column, values: pd.Series, spelling: str | None) -> None:
    """Fill in a date column's zone and grid from its values."""
    if not parsing.holds_dates(values):
        column.spelling = parsing.spelling(values, spelling)
        if values.dtype.kind in "iuf":
            column.dtype, column.storage = "object", None
    elif values.dtype == object and not parsing.holds_days(values):
        column.reader = "Timestamp"
    parsed = parsing.times(values, column.spelling)
    column.zone = parsed.dt.tz and dtypes.zone_name(parsed.dt.tz)
    first, last = _limits(column)
    seconds = _naive_times(column, parsed).astype("M8[s]")
    if (bad := (seconds < first) | (seconds > last)).any():
        raise ValueError(
            f"The column {column.name!r} holds {seconds[bad][0]}, but its dates must lie from "
            f"{first} to {last}. Correct it or make it missing."
        )
    if column.zone and (seconds != seconds.astype("M8[D]")).any():
        column.wall_clock = parsed.dt.time.nunique() == 1  # Such days are not all 24 hours apart.
    times = _naive_times(column, parsed)
    days = times.astype("M8[D]")
    next_days = days + np.timedelta64(1, "D")
    column.month_end = bool(((days == times) & (next_days.astype("M8[M]") == next_days)).all())
    column.unit = "M" if column.month_end else _unit(times)
    counts = times.astype(f"M8[{column.unit}]").astype(np.int64)
    if 2 * len(np.unique(counts)) < len(np.unique(times)):
        raise ValueError(
            f"The column {column.name!r} has times too close together to tell apart over its whole "
            "span. Round them, or make the far ones missing."
        )
    column.step = supports.common_divisor(counts - counts[0])
    fine = column.unit in ("us", "ns")  # float64 cannot count those from 1970.
    column.origin = supports.grid_centre(counts) if fine else float(counts[0] % column.step)


def numbers(column: Column, values: pd.Series) -> np.ndarray:
    """Return dates, none missing, as counts of the column's unit from its origin."""
    times = _naive_times(column, parsing.times(values, column.spelling))
    return column.from_origin(times.astype(f"M8[{column.unit}]").astype(np.int64))


def values(column: Column, numbers: np.ndarray) -> pd.Series:
    """Undo `numbers`."""
    unit = f"M8[{column.unit}]"
    first, last = _limits(column).astype(unit).astype(np.int64).tolist()
    times = pd.Series(column.integers(numbers, first, last, np.dtype(np.int64)).astype(unit))
    times = times + pd.offsets.MonthEnd(0) if column.month_end else times
    if column.zone:
        zone = dtypes.zone(column.zone)
        times = _localized(times, zone if column.wall_clock else "UTC").dt.tz_convert(zone)
    if column.spelling:
        times = times.astype(str)
    elif column.dtype == "object" and not column.reader:
        times = times.dt.date
    return times.astype(dtypes.parse(column.dtype))


def _naive_times(column: Column, times: pd.Series) -> np.ndarray:
    """Return times with no zone: in UTC if they had one, unless the wall clock is what counts."""
    zone = dtypes.zone(column.zone) if column.zone else None
    if times.dt.tz is None and zone and not column.wall_clock:
        times = _localized(times, zone)
    if times.dt.tz is not None:
        times = times.dt.tz_convert(zone if column.wall_clock else None).dt.tz_localize(None)
    return times.to_numpy()


def _localized(times: pd.Series, zone: str) -> pd.Series:
    """A time that the clocks skip moves forward, and one that they repeat is the first."""
    first = np.ones(len(times), bool)
    return times.dt.tz_localize(zone, ambiguous=first, nonexistent="shift_forward")


def _unit(times: np.ndarray) -> str:
    """Return the coarsest unit that holds the times exactly, or the finest that can span them."""
    span = int(np.ptp(times.astype("M8[ms]").astype(np.int64)))
    units = [
        "M",
        "D",
        "s",
        "ms",
        *(u for u, n in (("us", 1e3), ("ns", 1e6)) if span * n < MAX_SPAN),
    ]
    return next((unit for unit in units if (times.astype(f"M8[{unit}]") == times).all()), units[-1])


def _limits(column: Column) -> np.ndarray:
    """Return the first and the last second that the column's dtype can hold, and read back."""
    parsed = not column.dtype.startswith("datetime") and pd.to_datetime(["2000"]).unit == "ns"
    if parsed or "[ns" in column.dtype or column.unit == "ns":
        first, last = "1677-10-01", "2262-03-31"
    else:
        first, last = "0001-01-01", "9999-12-31"
        if column.zone not in (None, "UTC"):  # Local time must stay within them too.
            first, last = "0001-02-01", "9999-11-30"
        first = "1000-01-01" if column.spelling else first
    return np.array([first, f"{last}T23:59:59"], "M8[s]")
