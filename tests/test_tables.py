"""Mixed tables: their types, their samples and their likelihoods."""

import itertools
import logging

import numpy as np
import pandas as pd
import pytest
import torch
from pyro.infer import Trace_ELBO

import probgen
from probgen.data.table import Table
from tests.helpers import FAMILIES, assert_mean, fit, mixed_frame, small

FRAME = mixed_frame()


def test_types_are_inferred():
    table = Table.infer(FRAME)
    found = {c.name: (c.kind, c.step, [at for at, _ in c.spikes]) for c in table.columns}
    assert found == {
        "change": ("real", 0, []),
        "carat": ("positive", 0.01, []),
        "share": ("bounded", 0, []),
        "visits": ("count", 1, []),
        "grams": ("count", 25, []),
        "claim": ("positive", 0, [0]),
        "member": ("boolean", 1, []),
        "colour": ("categorical", 1, []),
        "grade": ("categorical", 1, []),
        "day": ("date", 1, []),
        "site": ("categorical", 1, []),
    }
    assert table.left_out == {"id": "an identifier", "mail": "an identifier", "note": "free text"}


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_keep_the_columns_types_supports_and_grids(family, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        model = small(family, FRAME, timesteps=300)
    assert "Left out the column 'mail'" in caplog.text
    fit(model, FRAME, steps=30)
    model.save(tmp_path / "model")
    assert not any(
        word in (tmp_path / "model").read_bytes() for word in (b"example.org", b"remark")
    )
    drawn = probgen.load(tmp_path / "model").sample(3000, seed=0)
    pd.testing.assert_frame_equal(drawn, model.sample(3000, seed=0))
    assert drawn.dtypes.equals(FRAME.drop(columns=["id", "mail", "note"]).dtypes)
    assert drawn.notna().all(axis=None)
    assert (drawn.carat > 0).all()
    assert drawn.carat.equals(drawn.carat.round(2))
    assert drawn.share.between(0, 1, inclusive="neither").all()
    assert (drawn[["visits", "claim"]] >= 0).all(axis=None)
    assert (drawn.grams % 25 == 0).all()
    assert (drawn.claim == 0).any()
    assert drawn.day.equals(drawn.day.dt.normalize())
    assert set(drawn.colour) == set(FRAME.colour.dropna())
    assert model.log_likelihood(drawn[:3]).value.isfinite().all()
    assert model.sample(2, mean=True).shape == (2, 11)


def test_a_spike_keeps_its_share_and_no_new_one_appears():
    rng, n = np.random.default_rng(0), 3000
    frame = pd.DataFrame(
        {
            "claim": rng.exponential(size=n) * (rng.random(n) < 0.6),
            "wait": rng.exponential(size=n).round(2),
        }
    )
    model = probgen.DDPM.from_data(frame)
    fit(model, frame, steps=4)
    drawn = model.sample(n)
    for test in (lambda f: f.claim == 0, lambda f: f.wait == 0, lambda f: f.wait < 0.1):
        assert_mean(test(drawn).to_numpy(float) - test(frame).to_numpy(float), 0)


@pytest.mark.parametrize(("family", "steps"), [*((f, 300) for f in FAMILIES), ("DDPM", 10)])
def test_masses_are_the_chances_of_samples(family, steps):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"c": rng.choice([*"abc"], 200), "n": rng.poisson(1, 200)})
    model = small(family, frame, timesteps=steps)
    fit(model, frame, steps=20 if family == "DDPM" else 400)
    cells = pd.DataFrame(itertools.product("abc", range(4)), columns=["c", "n"])
    estimate, n = model.log_likelihood(cells), 40_000
    shares = (
        model.sample(n).value_counts(normalize=True)[list(map(tuple, cells.to_numpy()))].to_numpy()
    )
    gaps = estimate.value.numpy() - np.log(shares)
    error = np.sqrt(estimate.stderr.numpy() ** 2 + 1 / (n * shares))
    assert ((gaps if estimate.method == "bound" else abs(gaps)) < 5 * error).all()


@pytest.mark.parametrize("family", ["VAE", "DDPM"])
def test_classes_and_a_bent_density_add_up_to_one(family):
    rng = np.random.default_rng(0)
    label = rng.integers(3, size=300)
    frame = pd.DataFrame(
        {"c": np.array([*"abc"])[label], "x": np.exp(label / 3 + rng.normal(size=300) / 2)}
    )
    model = small(family, frame, timesteps=300)
    fit(model, frame, steps=100)
    log_x = np.linspace(-5, 5, 101)
    grid = pd.DataFrame(itertools.product("abc", np.exp(log_x)), columns=["c", "x"])
    estimate, volume = model.log_likelihood(grid), torch.tensor(grid.x.to_numpy()) * 0.1
    mass = estimate.value.exp() * volume
    # The 2% is for the quadrature, over a density with kinks.
    assert mass.sum().item() == pytest.approx(
        1, abs=0.02 + 5 * (mass * estimate.stderr).norm().item()
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_pyro_gives_the_same_bound(family):
    frame = FRAME[["carat", "visits", "grade", "claim", "share"]]
    model = small(family, frame)
    bound = model.elbo(frame, samples=400)
    pairs = [(model.model, model.guide)]
    pairs += [(model.step_model, model.step_guide)] if family == "DDPM" else []
    for pair in pairs:
        elbo = Trace_ELBO(num_particles=4, vectorize_particles=True, max_plate_nesting=1)
        found = [-elbo.loss(*pair, frame) / len(frame) for _ in range(15)]
        assert_mean(found, bound.value.mean(), slack=5 * bound.stderr.norm() / len(frame))


def test_types_can_be_overridden():
    frame = FRAME[["id", "visits", "carat", "share", "colour"]]
    types = {
        "id": "count",
        "visits": "categorical",
        "carat": (0, 50),
        "share": "real",
        "colour": "ignore",
    }
    model = probgen.VAE.from_data(frame, types=types)
    assert [c.kind for c in model.types.columns] == ["count", "categorical", "bounded", "real"]
    assert set(model.sample(200).visits) <= set(frame.visits)
    assert (
        probgen.VAE.from_data(frame[["visits"]], types="continuous").sample(9).visits.nunique() == 9
    )
    with pytest.raises(ValueError, match="differ in which columns have a mass"):
        probgen.compare(
            {t: probgen.VAE.from_data(frame[["visits"]], types=t) for t in ("count", "continuous")},
            frame,
        )


@pytest.mark.parametrize(
    "days",
    [
        ["2024-01-31", "2024-02-13"],
        ["31/01/2024", "13/02/2024"],
        ["1/31/2024", "2/13/2024"],
        ["31.01.24", "13.02.24"],
        ["Jan 31, 2024", "Feb 13, 2024"],
        ["31-Jan-2024", " 13-Feb-2024"],
        ["2024-01-31 00:00:00", "2024-02-13"],
    ],
)
def test_dates_read_alike_however_they_are_written(days):
    frame = pd.DataFrame({"day": days})
    assert Table.infer(frame).numbers(frame, "x")[:, 0].tolist() == [19753, 19766]


@pytest.mark.parametrize(
    "values",
    [
        pd.date_range("2020-01-01", periods=30, freq="MS"),
        pd.date_range("2020-03-20", periods=30, freq="15min", tz="Europe/Berlin"),
        pd.date_range("2020-01-01", periods=30).date,
        pd.date_range("2020-01-31", periods=30, freq="ME"),
        pd.date_range("2020-01-06", periods=30, freq="7D"),
        [1.25] * 25 + [3.5] * 5,
        pd.array([1, None, 250] * 10, "UInt8"),
        pd.array([True, None, False] * 10, "boolean"),
        np.linspace(0.5, 15, 30, dtype=np.float32),
        ["007", "010", "123"] * 10,
        pd.Categorical([3, 1, 2] * 10, [3, 2, 1, 0], ordered=True),
    ],
)
def test_a_column_survives_the_round_trip(values):
    frame = pd.DataFrame({"a": values})
    codec = probgen.VAE.from_data(frame).codec
    whole = frame.dropna().reset_index(drop=True)
    back = codec.decode(codec.points(codec.schema.read(whole), torch.float64).middle)
    pd.testing.assert_frame_equal(codec.schema.write(back), whole)


@pytest.mark.parametrize(
    ("values", "types", "message"),
    [
        (["01/02/2024", "03/04/2024"], None, "day or its month first"),
        ([*map(str, range(20)), "oops"], None, "'oops' in row 20"),
        ([1.0, np.inf], None, "infinity"),
        ([-1, 2], {"a": "count"}, "holds -1"),
        ([1, 2], {"b": "real"}, "given for 'b'"),
        ([1, 2], {"a": "bounded:3"}, "two rising bounds"),
        ([*"abcdef"], None, "No column is left"),
        (np.arange(10_001), "categorical", "10001 different values"),
    ],
)
def test_a_bad_column_is_named(values, types, message):
    with pytest.raises(ValueError, match=message):
        probgen.VAE.from_data(pd.DataFrame({"a": values}), types=types)


def test_repeated_notes_names_and_numbers_are_left_out_too():
    who = np.arange(200) % 40
    columns = {"patient": [f"P {i}" for i in who], "phone": 447_700_900_000 + 37 * who, "x": who}
    frame = pd.DataFrame(columns | {"said": [f"number {i} told me of his debts" for i in who]})
    assert Table.infer(frame).names == ["x"]


def test_years_and_words_that_only_look_personal_are_no_identifiers():
    who = np.arange(120) % 24
    frame = pd.DataFrame(
        {
            "year": np.arange(1900, 2020),
            "tournament": [f"cup {i}" for i in who],
            "TOURNAMENT": [f"cup {i}" for i in who],
            "personal_income": 2_000_000 + 37 * who,
            "customer_income": 2_000_000 + 37 * who,
        }
    )
    names = ["surname", "firstName", "NAME", "Customer No", "phonenumber", "nameFirst", "user_2"]
    private = dict.fromkeys(names, frame.tournament) | {"row": np.arange(120)}
    assert Table.infer(frame.assign(**private), groups=frame.year).names == list(frame)
    assert Table.infer(pd.DataFrame({"year": range(1960, 2020)})).names == ["year"]


def test_a_given_run_of_integers_is_kept():
    given = pd.DataFrame({"week": range(1, 121), "colour": FRAME.colour})
    assert small("VAE", FRAME[["carat"]], given).contexts.columns == ["week", "colour"]


def test_a_type_goes_to_the_column_of_exactly_that_name():
    frame = pd.DataFrame({"T": FRAME.carat, "t": FRAME.share, "Up": FRAME.claim})
    assert Table.infer(frame, {"T": "ignore", "up": "ignore"}).names == ["t"]
    with pytest.raises(ValueError, match="given for 't '"):
        Table.infer(frame, {"t ": "ignore"})


CLOSED = {
    "scale": [1, 2, 3, 4, 5, 6, 7],
    "region": [1, 2, 7, 9],
    "dose": [10, 20, 30, 40, 50],
    "item": [-99, 1, 2, 3, 4, 5],
    "strength": [0.1, 0.2, 0.4, 0.8],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_scales_codes_and_doses_are_drawn_only_as_values_that_occur(family, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.choice(values, 300) for name, values in CLOSED.items()})
    frame = frame.astype({"strength": np.float32, "scale": "Int8"})
    model = getattr(probgen, family).from_data(frame, width=16, depth=1)
    fit(model, frame, steps=5)
    model.save(tmp_path / "model")
    model = probgen.load(tmp_path / "model")
    assert {column.kind for column in model.types.columns} == {"ordinal"}
    [filled] = model.impute(frame.mask(rng.random(frame.shape) < 0.3)[:60], draws=1)
    for rows in (model.sample(2000), filled, model.sample(50, mean=True)):
        assert all(set(rows[name]) <= set(frame[name]) for name in frame)
    assert model.sample(2).dtypes.equals(frame.dtypes)
    new = frame[:3].assign(dose=[10, 23, 60], strength=0.1)
    usual = model.elbo(new.assign(dose=np.nan)).value
    with pytest.warns(UserWarning, match="has 23 in the column 'dose', which is ordinal"):
        found = model.elbo(new).value
    assert found.isfinite().all()
    assert (found < usual - 10)[1:].all()


def test_an_ordinal_columns_masses_are_the_chances_of_its_samples():
    frame = pd.DataFrame({"item": [-99, 1, 2, 2, 5, 5, 5] * 9})
    model = small("VAE", frame, types={"item": "ordinal"})
    fit(model, frame, steps=100)
    estimate = model.log_likelihood(pd.DataFrame({"item": [-99, 1, 2, 5]}))
    mass = estimate.value.exp()
    drawn = model.sample(20_000).to_numpy() == [-99, 1, 2, 5]
    assert_mean(drawn, mass, slack=5 * mass * estimate.stderr)


def test_declared_ordinal_labels_keep_their_order():
    frame = FRAME[["grade", "carat"]].assign(grade=FRAME.grade.cat.as_unordered())
    assert Table.infer(frame, {"grade": "ordinal"}).columns[0].labels == ["poor", "fair", "good"]
    with pytest.raises(ValueError, match="'colour' is to be ordinal, but its values have no order"):
        Table.infer(FRAME, {"colour": "ordinal"})


@pytest.mark.parametrize("n", [8, 30, 100, 300, 3000])
def test_open_sets_of_values_are_not_taken_for_ordinal(n):
    rng = np.random.default_rng(0)
    columns = [rng.poisson(rate, n) for rate in np.geomspace(0.05, 12, 100)]
    columns += [np.where(rng.random(n) < 0.1, -99, counts) for counts in columns]
    columns += [rng.normal(5, scale, n).round() for scale in np.geomspace(1, 5, 50)]
    columns += [np.resize(rng.normal(70, 10, 5).round(1), n), np.resize([2019, 2020, 2021], n)]
    table = Table.infer(pd.DataFrame(dict(enumerate(columns))))
    # The test of closure has a level, so a column may pass by chance: one in a hundred at most.
    # A single level is a constant whose few exceptions are pooled.
    assert sum(len(column.levels) > 1 for column in table.columns) <= len(columns) / 100


def test_a_model_built_from_a_shape_keeps_every_column():
    model = probgen.VAE((2,))
    fit(model, FRAME[["id", "colour"]], steps=1)
    assert list(model.sample(2)) == ["id", "colour"]


def test_a_very_wide_table_with_labels_gets_only_a_bound():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(10, 1024))).assign(c=[*"ab"] * 5)
    model = small("DDPM", frame, timesteps=200)
    assert model.log_likelihood(frame[:1]).method == "bound"
    with pytest.raises(ValueError, match="cannot score labels"):
        model.log_likelihood(frame[:1], method="flow")


def test_what_the_model_cannot_draw_is_named():
    model = small("VAE", FRAME, types={"colour": "categorical", "visits": "count"})
    with pytest.raises(ValueError, match="'colour' holds 'mauve'"):
        model.elbo(FRAME.assign(colour="mauve"))
    with pytest.raises(ValueError, match=r"lacks the columns \['grade'\]"):
        model.elbo(FRAME.drop(columns="grade"))
    with pytest.warns(UserWarning, match="Row 1 holds -2 in column 'visits'"):
        assert model.elbo(FRAME[:2].assign(visits=[1, -2])).value.isinf().tolist() == [False, True]
    with pytest.raises(ValueError, match="holds -2 in column 'visits'"):
        fit(model, FRAME.assign(visits=-2), steps=1)
    shouted = FRAME.rename(columns=str.upper).assign(COLOUR=FRAME.colour.str.upper())
    assert torch.equal(model.elbo(shouted, seed=0).value, model.elbo(FRAME, seed=0).value)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_given_labels_follows_them(family, tmp_path):
    frame = pd.DataFrame({"kind": ["low", "high", None] * 100, "dose": [1.5, np.nan] * 150})
    frame["y"] = (
        frame.kind.map({"low": -5.0, "high": 5.0}).fillna(0)
        + np.random.default_rng(0).normal(size=300) / 2
    )
    model = getattr(probgen, family).from_data(frame[["y"]], frame[["kind", "dose"]], width=32)
    fit(model, frame, frame, steps=500)
    model.save(tmp_path / "model")
    model = probgen.load(tmp_path / "model")
    for kind, centre in (("low", -5), ("high", 5), (None, 0)):
        assert abs(model.sample(200, {"kind": kind, "dose": 1.5}).y.median() - centre) < 2.5
    assert small(family, frame[["y"]], frame.kind).sample(2, "low").shape == (2, 1)
