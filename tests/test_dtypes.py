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
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import probgen
from probgen.data.table import Table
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
    codec = reloaded(small("VAE", frame, **options)).codec
    return codec.schema.write(
        codec.decode(codec.points(codec.schema.read(frame), torch.float64).middle)
    )


@pytest.mark.parametrize("kind", COLUMNS)
@settings(max_examples=10, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data(), family=st.sampled_from(["VAE"] * 5 + ["DDPM"]), gaps=st.booleans())
def test_a_column_of_any_dtype_is_refused_by_name_or_comes_back(kind, data, family, gaps):
    few = data.draw(COLUMNS[kind])
    values = few.iloc[np.arange(max(ROWS, 7 * len(few))) % len(few)].reset_index(
        drop=True
    )  # None is rare.
    frame = beside_numbers(with_gaps(values) if gaps else values)
    types = data.draw(st.sampled_from([None, None, None, {"it": "categorical"}]))
    try:
        model, refusal = small(family, frame, types=types), None
    except ValueError as error:
        refusal = str(error)
    if refusal:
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


STEPS = np.arange(100)
NOON = pd.Timestamp("2024-03-01 12:00:00")
HOURS = pd.Series(NOON + pd.to_timedelta(37 * STEPS, "min"))
BERLIN_DAYS = pd.Series(pd.date_range("2024-03-01", periods=100, tz="Europe/Berlin"))
CENTS = [Decimal(n).scaleb(-2) for n in range(-450, 450, 9)]
EXACT = {
    "large integers": pd.Series(2**60 + STEPS),
    "the top of uint64": pd.Series([2**64 - 1 - n for n in range(100)], dtype="UInt64"),
    "the bottom of int64": pd.Series([n - 2**63 for n in range(100)]),
    "microseconds": pd.Series(NOON + pd.to_timedelta(5 * STEPS, "us")),
    "nanoseconds": pd.Series(NOON + pd.to_timedelta(STEPS, "ns")),
    "cut": pd.Series(pd.cut(STEPS, 3)),
    "Int64 categories": pd.Series([1, 5, 2**60 + 1] * 9, dtype="Int64").astype("category"),
    "ancient categories": pd.Series(["1800-01-01", "2000-01-01"] * 9)
    .astype("datetime64[s, America/New_York]")
    .astype("category"),
    "Arrow timestamps": arrow(HOURS),
    "object datetimes": HOURS.astype(object),
    "decimals": pd.Series(CENTS),
    "Arrow decimals": arrow(CENTS),
    "Arrow dictionary": arrow(pa.array([*"bca"] * 9).dictionary_encode()),
    "Sparse": pd.Series(STEPS * (STEPS % 3 == 0), dtype="Sparse[int64]"),
    "local days": BERLIN_DAYS,
    **{f"zone {i}": HOURS.dt.tz_localize(zone) for i, zone in enumerate(ZONES)},
}


@pytest.mark.parametrize("name", EXACT)
def test_values_are_read_and_written_exactly(name):
    frame = beside_numbers(EXACT[name])
    back = round_trip(frame).it
    assert back.dtype == frame.it.dtype
    assert back.tolist() == frame.it.tolist()


@pytest.mark.parametrize("name", EXACT)
def test_imputing_changes_no_given_cell(name):
    frame = beside_numbers(with_gaps(EXACT[name]))[::-1].set_axis([0] * len(EXACT[name]))
    [filled] = small("VAE", frame).impute(frame, draws=1)
    present = frame.it.notna().to_numpy()
    assert filled.dtypes.equals(frame.dtypes)
    assert filled.it.notna().all()
    assert filled.it[present].tolist() == frame.it[present].tolist()


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (HOURS, with_gaps(arrow(HOURS))),
        (BERLIN_DAYS, with_gaps(BERLIN_DAYS.dt.tz_convert("UTC"))),
        (pd.Series([*"abc"] * 9), pd.Series(["a", None] * 9, dtype="category")),
        (pd.Series([*"abc"] * 9), arrow(pa.array(["a", None] * 9).dictionary_encode())),
        (pd.Series(STEPS % 9), with_gaps(arrow(STEPS % 9, pa.float32()))),
        (pd.Series(STEPS / 7), arrow(pa.array(np.array([1.5, np.nan]), from_pandas=False))),
    ],
)
def test_imputing_keeps_a_dtype_other_than_that_of_training(trained, given):
    [filled] = small("VAE", beside_numbers(trained)).impute(beside_numbers(given), draws=1)
    assert str(filled.it.dtype) == str(given.dtype)
    assert not any(pd.isna(value) for value in filled.it.tolist())
    assert filled.it[0] == given[0]


def test_large_integers_in_a_context_stay_apart():
    frame = beside_numbers(2**60 + STEPS)
    contexts = small("VAE", frame[["x"]], frame[["it"]]).contexts
    assert contexts.read(frame, 100).flatten().diff().tolist() == [1] * 99


def test_only_a_spike_has_its_mass():
    spike = 1_700_000_000
    frame = pd.DataFrame({"it": np.r_[[spike] * 100, spike + np.arange(-100, 100)]})
    codes = small("VAE", frame).codec.codes
    lower, _, upper = codes.bounds(spike + torch.arange(-70.0, 71, dtype=torch.float64)[:, None])
    widths = (upper - lower).flatten()
    assert (widths > 2).nonzero().flatten().tolist() == [70]
    assert torch.allclose(lower[1:], upper[:-1], rtol=0, atol=1e-5)  # 1.7e9 has 2e-7 to a step.


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York"])
def test_days_at_local_midnight_have_a_daily_grid(zone):
    frame = beside_numbers(pd.date_range("2024-01-01", periods=365, tz=zone))
    model = reloaded(small("VAE", frame))
    assert str(model.types.columns[0]) == "date, to 1 day"
    assert set(model.sample(500).it.dt.time) == {dt.time(0)}
    elsewhere = frame.assign(it=frame.it.dt.tz_convert("Asia/Tokyo"))
    assert torch.equal(model.schema.read(elsewhere), model.schema.read(frame))


def test_arrows_float32_keeps_its_grid():
    assert Table.infer(beside_numbers(arrow(STEPS * 0.37, pa.float32()))).columns[0].step == 0.37


def test_a_draw_beyond_its_dtype_stays_on_the_grid():
    [column] = Table.infer(pd.DataFrame({"it": np.arange(0, 251, 25, dtype=np.uint8)})).columns
    assert column.values(np.array([25.0, 300.0])).tolist() == [25, 250]


@pytest.mark.parametrize("as_text", [False, True])
def test_mixed_offsets_are_read_as_instants(as_text):
    text = ["2024-03-30T12:00:00+01:00", "2024-03-31T12:00:00+02:00", "2024-04-01T12:00:00Z"]
    instants = list(map(dt.datetime.fromisoformat, text))
    back = round_trip(beside_numbers(pd.Series(text if as_text else instants, dtype=object)))
    assert list(map(pd.Timestamp, back.it)) == instants


@pytest.mark.parametrize(
    "names",
    [
        [0.5, 1.0],
        [1, 2.5],
        pd.date_range("2024-01-01", periods=2),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2)]),
    ],
)
def test_column_names_keep_their_types(names):
    frame = beside_numbers([1.5, None, 2.25] * 9).set_axis(pd.Index(names, dtype=object), axis=1)
    model = reloaded(small("VAE", frame, types={names[0]: "real"}))
    assert list(model.sample(2)) == list(model.impute(frame, draws=1)[0]) == list(names)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (pd.Series([0, 2**60, 2**60 + 1]), "past the 16 digits"),
        (pd.Series([Decimal(1), 1 + Decimal("1e-20")]), "past the 16 digits"),
        (pd.Series([0, 1e300]), "too near the limits of float64"),
        (pd.Series([NOON, NOON.tz_localize("UTC")], dtype=object), "with a time zone"),
        (pd.Series([NOON, pd.Timestamp.max]), "must lie from"),
        (pd.Series([NOON + pd.Timedelta(n) for n in range(9)] + [NOON.replace(1970)]), "too close"),
        (arrow([[1], [2]]), "holds lists"),
        (pd.Series([frozenset("a"), frozenset("b")] * 9), "cannot hold its values exactly"),
    ],
)
def test_what_cannot_be_held_is_refused_by_name_and_can_be_ignored(values, message):
    with pytest.raises(ValueError, match=f"The column 'it'.*{message}"):
        Table.infer(beside_numbers(values))
    assert Table.infer(beside_numbers(values), {"it": "ignore"}).names == ["x"]
