"""Values come back as they went in, whatever their dtype, or their column is refused by name."""

import datetime as dt
import tempfile
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from dateutil import tz
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

import probgen
from probgen.space.table import Table
from tests.helpers import fit, small

ROWS = 24
INTS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
UNITS = ["s", "ms", "us", "ns"]
ZONES = [
    ZoneInfo("Europe/Berlin"),
    tz.gettz("America/New_York"),
    tz.tzoffset(None, -12_600),
    tz.tzutc(),
    dt.timezone(dt.timedelta(hours=5, minutes=45)),
    dt.UTC,
]
WORDS = st.sampled_from(["red", "Red", "grün", "a, b", "", "=1+1", "x y"])


def series(elements, dtype):
    """A few different values, to be repeated down a column."""
    return st.lists(elements, min_size=1, max_size=10).map(lambda v: pd.Series(v, dtype=dtype))


@st.composite
def integers(draw, low, high):
    """Spread over the whole range, or close together anywhere in it."""
    start = draw(st.sampled_from([low, max(low, 0), high - 99]) | st.integers(low, high - 99))
    ends = st.integers(low, high) | st.sampled_from([low, high])
    return draw(
        st.lists(
            draw(st.sampled_from([ends, st.integers(start, start + 99)])), min_size=2, max_size=10
        )
    )


@st.composite
def numbers(draw):
    dtype = np.dtype(draw(st.sampled_from([*INTS, "float16", "float32", "float64", "bool"])))
    if dtype.kind in "iu":
        return pd.Series(draw(integers(np.iinfo(dtype).min, np.iinfo(dtype).max)), dtype=dtype)
    if dtype.kind == "b":
        return draw(series(st.booleans(), dtype))
    cents = st.integers(-9999, 9999).map(lambda n: n / 100)
    anywhere = st.floats(allow_nan=False, width=8 * dtype.itemsize)
    return draw(series(draw(st.sampled_from([cents, anywhere])), dtype))


@st.composite
def times(draw):
    unit, zone = draw(st.sampled_from(UNITS)), draw(st.sampled_from([None, *ZONES]))
    grid = draw(st.sampled_from(["M", "D", "h", *UNITS[: UNITS.index(unit) + 1]]))
    first = "1678" if unit == "ns" else draw(st.sampled_from(["0001", "1900"]))
    ends = np.array([first, "2262" if unit == "ns" else "9999"], f"M8[{grid}]").astype(np.int64)
    found = np.array(draw(integers(*ends.tolist())), f"M8[{grid}]").astype(f"M8[{unit}]")
    if zone is None or first == "0001":
        return pd.Series(found)
    return pd.Series(found).dt.tz_localize("UTC").dt.tz_convert(zone)


def arrow(values, kind=None):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values, kind)))


def nullable(values):
    return values if values.dtype == np.float16 else pd.Series(pd.array(values.to_numpy()))


def sparse(values, common):
    return values.astype(pd.SparseDtype(values.dtype, values.iloc[0].item() if common else None))


TEXT = st.sampled_from([str, object, "string[python]", "string[pyarrow]"]).flatmap(
    lambda dtype: series(WORDS, dtype)
)
DAYS = series(st.dates(dt.date(1700, 1, 1), dt.date(2200, 1, 1)), object)
DECIMALS = series(st.decimals(Decimal("-999.99"), Decimal("999.99"), places=2), object)
SMALL = series(st.integers(0, 99), "int64")
DURATIONS = SMALL.map(lambda v: pd.to_timedelta(v, "min"))
PERIODS = SMALL.map(lambda v: pd.Series(pd.PeriodIndex.from_ordinals(v, freq="M")))
INTERVALS = st.builds(
    lambda v, breaks, closed: pd.Series(pd.IntervalIndex.from_breaks(breaks, closed)[v % 3]),
    SMALL,
    st.sampled_from([[0, 1, 5, 9], [-np.inf, 0.1, 1 / 3, 2], pd.date_range("2024", periods=4)]),
    st.sampled_from(["left", "right"]),
)
CLOCKS = series(st.times(), object)
CATEGORIES = st.one_of(
    numbers().filter(lambda v: v.dtype != np.float16),  # pandas has no such index.
    SMALL.map(nullable),
    *(TEXT, times(), DAYS, DECIMALS, DURATIONS, PERIODS, INTERVALS, CLOCKS),
)
ARROW_LABELS = TEXT | SMALL | DAYS | times()
COLUMNS = {
    "numpy": numbers(),
    "nullable": numbers().map(nullable),
    "sparse": st.builds(sparse, numbers(), st.booleans()),
    "categorical": st.builds(
        lambda v, ordered: pd.Series(pd.Categorical(v, ordered=ordered)), CATEGORIES, st.booleans()
    ),
    "text": TEXT,
    "datetime": times(),
    "object": st.one_of(numbers(), times(), DAYS, DECIMALS).map(lambda v: v.astype(object)),
    "arrow": st.one_of(
        st.one_of(numbers(), TEXT, times(), DAYS).map(arrow),
        st.builds(arrow, DECIMALS, st.sampled_from([pa.decimal128(5, 2), pa.decimal256(50, 9)])),
        st.builds(arrow, DAYS, st.just(pa.date64())),
    ),
    "dictionary": ARROW_LABELS.map(lambda v: arrow(pa.array(v).dictionary_encode())),
    "other": st.one_of(
        *(DURATIONS, PERIODS, INTERVALS, CLOCKS),
        st.one_of(DURATIONS, CLOCKS, series(st.binary(), object)).map(arrow),
        SMALL.map(lambda v: arrow([[n] for n in v])),
        SMALL.map(lambda v: arrow([{"n": n} for n in v])),
    ),
}


def reloaded(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder) / "model")
        return probgen.load(Path(folder) / "model")


def with_gaps(values):
    """Make every fifth cell missing, if the dtype has a missing value."""
    places = np.where(np.arange(len(values)) % 5 == 4, -1, np.arange(len(values)))
    holed = values.reindex(places).reset_index(drop=True)
    return holed if holed.dtype == values.dtype else values


def beside_numbers(values):
    return pd.DataFrame({"it": values}).assign(x=np.sin(np.arange(len(values))))


def round_trip(frame, **options):
    """Return a frame as a saved model reads it and writes it again."""
    space = reloaded(small("VAE", frame, **options)).space
    return space.write(
        space.to_data(space.units.to_internal(space.coded(space.read(frame)), torch.float64))
    )


@pytest.mark.parametrize("kind", COLUMNS)
@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data(), family=st.sampled_from(["VAE"] * 5 + ["DDPM"]), gaps=st.booleans())
def test_a_column_of_any_dtype_is_refused_by_name_or_comes_back(kind, data, family, gaps):
    few = data.draw(COLUMNS[kind])
    values = few.iloc[np.arange(ROWS) % len(few)].reset_index(drop=True)
    frame = beside_numbers(with_gaps(values) if gaps else values)
    types = data.draw(st.sampled_from([None, None, None, {"it": "categorical"}]))
    try:
        model, refusal = small(family, frame, types=types), None
    except ValueError as error:
        refusal = str(error)
    if refusal:
        event(f"refused: {frame.it.dtype} {refusal[-150:]}")
        assert "'it'" in refusal
        assert kind not in ("text", "categorical", "dictionary")
        return
    fit(model, frame, steps=2)
    model = reloaded(model)
    drawn = model.sample(20, seed=0)
    assert drawn.dtypes.to_dict() == frame.dtypes.to_dict()
    assert drawn.notna().all(axis=None)
    if model.types.columns[0].labels:
        assert set(drawn.it.tolist()) <= set(values.tolist())
    assert model.elbo(frame, seed=0).value.isfinite().all()
    [filled] = model.impute(frame, draws=1, seed=0)
    assert filled.dtypes.to_dict() == frame.dtypes.to_dict()
    assert filled.notna().all(axis=None)
    present = np.flatnonzero(frame.it.notna())
    assert filled.it.iloc[present].tolist() == frame.it.iloc[present].tolist()
