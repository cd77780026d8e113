"""Planted rare values are neither in a model's file nor among its samples."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from pyro.infer import Trace_ELBO
from safetensors import safe_open

import probgen
from probgen.data.table import Table
from tests.helpers import fit

FIRST = ["Anna", "Bo", "Chidi", "Dara", "Émile", "Fumiko", "Gus", "Hana", "Ivo", "Jo"]
LAST = ["Abara", "de Wit", "O'Neil", "Kim", "Lund-Berg", "Mori", "Novak", "Ortiz", "Park", "Roy"]
NAMES = np.array([f"{FIRST[(i + i // 10) % 10]} {LAST[i % 10]}" for i in range(100)])


def staff(n=600):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "salary": rng.lognormal(10.8, 0.4, n),
            "balance": rng.normal(0, 100, n),
            "diagnosis": rng.choice(["none", "asthma", "flu"], n),
        }
    )


def stored(model, folder):
    """Return the file's header as text, and the model that it opens as."""
    model.save(folder / "model")
    with safe_open(folder / "model", "pt") as file:
        return file.metadata()["probgen"], probgen.load(folder / "model")


def numbers_in(header):
    return np.array(re.findall(r"-?\d+\.\d+(?:e[-+]?\d+)?", header), float)


def knots(model):
    """Return where the warps bend, in the data's units."""
    if model.codec.warp.is_identity:
        return np.empty((0, *model.shape))
    return model.codec.decode(model.codec.warp.knots[1].T, draws=False).numpy()


def centres(model):
    return model.codec.decode(model.base.means, draws=False).numpy()


@pytest.mark.parametrize("family", ["Mixture", "VAE", "DDPM"])
@pytest.mark.parametrize("dtype", ["str", "category"])
def test_one_persons_label_is_neither_stored_nor_drawn(family, dtype, tmp_path, caplog):
    frame = staff()
    frame.loc[7, "diagnosis"] = "kuru"
    frame = pd.concat([frame, frame.loc[[7] * 5]], ignore_index=True).astype({"diagnosis": dtype})
    model = getattr(probgen, family).from_data(frame)
    assert "Pooled the values of the column 'diagnosis'" in caplog.text
    assert "kuru" not in caplog.text
    fit(model, frame, **{} if family == "Mixture" else {"steps": 5})
    header, model = stored(model, tmp_path)
    assert "kuru" not in header
    assert set(model.sample(2000).diagnosis) == {"none", "asthma", "flu"}
    assert model.impute(frame[7:8].assign(salary=np.nan), draws=1)[0].diagnosis.item() == "kuru"
    assert np.isfinite(Trace_ELBO().loss(model.model, model.guide, frame[6:9]))


def test_a_pool_has_its_share_of_the_mass_and_a_declared_column_has_none(tmp_path):
    labels = ["a"] * 500 + ["b"] * 300 + [f"rare{i // 2}" for i in range(200)]
    frame = pd.DataFrame({"kind": labels})
    fit(model := probgen.Mixture.from_data(frame), frame)
    masses = model.log_likelihood(pd.DataFrame({"kind": ["a", "b", "rare0"]})).value.exp()
    assert masses.tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.02)
    assert "rare7" in stored(probgen.Mixture.from_data(frame, types="categorical"), tmp_path)[0]


def test_a_rare_label_of_a_given_column_is_not_stored(tmp_path):
    frame = staff()
    frame.loc[7, "diagnosis"] = "kuru"
    model = probgen.learn(frame[:300][["salary"]], frame[:300][["diagnosis"]], progress=False)
    assert "kuru" not in stored(model, tmp_path)[0]
    assert model.log_likelihood(frame[7:8], frame[7:8]).value.isfinite().all()


@pytest.mark.parametrize("column", ["salary", "balance"])
def test_the_header_and_the_knots_do_not_follow_the_top_value(column, tmp_path):
    """Its mean and its spread apart, a file is the same for another top value."""
    seen = []
    for top in (9_876_543.21, 11_234_567.89):
        frame = staff()
        frame.loc[3, column] = top
        fit(model := probgen.Mixture.from_data(frame), frame)
        header, model = stored(model, tmp_path)
        values = np.r_[numbers_in(header), knots(model).ravel(), centres(model).ravel()]
        values = np.r_[values, model.codec.standardization.scale * 600**0.5]
        assert not np.isclose(values[:, None], top * np.array([1 / 8, 1, 2, 10]), 1e-3).any()
        seen.append([[c["bend"], c["spikes"]] for c in json.loads(header)["table"]["columns"]])
    assert seen[0] == seen[1]


def test_no_knot_is_a_rows_value():
    x = np.random.default_rng(0).lognormal(size=(2000, 6))
    found = knots(probgen.Mixture.from_data(x))
    assert len(found) > 4
    assert np.abs(found[:, None] - x).min() > 1e-7


@pytest.mark.parametrize("times", [6, 20])
def test_a_person_entered_many_times_is_no_spike_and_no_component(times, tmp_path):
    frame = staff()[["salary", "balance"]]
    frame.loc[: times - 1] = person = [251_234.5678, 512.3456]
    fit(model := probgen.Mixture.from_data(frame), frame)
    header, model = stored(model, tmp_path)
    assert not np.isclose(numbers_in(header)[:, None], person, 1e-4).any()
    assert not np.isclose(centres(model), person, 0.02).all(1).any()
    assert not np.isclose(model.sample(5000), person, 1e-3).all(1).any()


def test_a_column_that_hardly_anyone_departs_from_or_has_is_not_given_away(tmp_path):
    frame = staff().assign(bonus=0.0, dose=np.nan)
    frame.loc[3, ["bonus", "dose"]] = 73_210.5, 41.75
    fit(model := probgen.Mixture.from_data(frame), frame)
    _, model = stored(model, tmp_path)
    assert "dose" in model.types.left_out
    assert model.codec.standardization.scale[-1] == 0
    assert set(model.sample(3000).bonus) == {0}
    assert model.log_likelihood(frame[2:4]).value.isfinite().all()


@pytest.mark.parametrize(
    "values",
    [
        NAMES,
        NAMES[:12],
        pd.Categorical(NAMES[:12]),
        np.array([name.upper() for name in NAMES[:30]]),
        np.array([f"{name} de la Cruz" for name in NAMES[:25] if "de " not in name]),
        np.array(
            [f"{a}.{b}" for a in ("anna", "bo", "gus") for b in ("kim", "mori", "park", "roy")]
        ),
        np.array([f"DE89 3704 0044 {i * 379 + 1000} 5678 00" for i in range(20)]),
        np.array([f"user{i}x" for i in range(100)]),
        np.array([f"AC-{i * 7919 % 900_000 + 100_001}" for i in range(20)]),
        np.random.default_rng(0).integers(10**7, 10**8, 100),
    ],
)
def test_an_identifier_is_known_by_its_values_and_gives_the_groups(values):
    table = Table.infer(staff().assign(v=values[np.arange(600) % len(values)]))
    assert (table.names, table.group) == (["salary", "balance", "diagnosis"], "v")


@pytest.mark.parametrize(
    "values",
    [
        ["New York", "Boston", "Los Angeles", "Chicago", "San Diego", "Miami", "Dallas", "Reno"],
        [f"{i}0000-{i}9999" for i in range(1, 10)],
        [f"{year}/{year + 1}" for year in range(2005, 2020)],
        [f"grade {i}" for i in range(25)],
        [f"0{i}" for i in range(1001, 1013)],
        np.arange(1, 31) * 2500 + 100_000,
    ],
)
def test_ordinary_labels_and_amounts_are_kept(values):
    frame = staff().assign(v=np.array(values)[np.arange(600) % len(values)])
    assert Table.infer(frame).names == list(frame)


def test_rows_with_one_context_are_not_one_person():
    town = np.arange(600) % 20
    given = pd.DataFrame({"town": [f"t{i}" for i in town], "height": np.sin(town)})
    for data in (staff(), staff()[["salary"]].to_numpy()):
        assert len(probgen.Mixture.from_data(data, given).contexts.table.columns[0].labels) == 20


def test_numbers_are_known_by_a_name_that_only_a_key_has():
    who, long = np.arange(600) // 24, np.random.default_rng(0).integers(10**9, 10**10, 600)
    table = Table.infer(staff().assign(patient=who, patients=who, acct=long, revenue=long))
    assert (list(table.left_out), table.group) == (["patient", "acct"], "patient")


def test_dates_on_a_timetable_give_no_groups():
    for every in ("D", "W", "ME", "YS", "B"):
        days = pd.date_range("1950-01-01", periods=60, freq=every).repeat(10)
        assert Table.infer(staff().assign(day=days)).group is None


def visits(key):
    rng, who = np.random.default_rng(0), np.arange(480) // 8
    born = pd.Timestamp("1940-01-01") + pd.to_timedelta(rng.integers(22_000, size=60), "D")
    diagnosis = np.r_[["kuru"], rng.choice(["none", "flu"], 59)]
    frame = pd.DataFrame({"born": born[who], "diagnosis": diagnosis[who]})
    return frame.assign(pulse=rng.normal(70, 9, 480), v=key(who))


@pytest.mark.parametrize(
    "key",
    [NAMES.__getitem__, lambda who: who + 1, lambda who: 7 * who + 1003, lambda _: 1],
    ids=["name", "number", "sparse number", "none"],
)
def test_repeated_visits_give_no_birthday_or_diagnosis_away(key, tmp_path):
    frame = visits(key)
    header, model = stored(probgen.learn(frame, progress=False), tmp_path)
    assert "kuru" not in header
    # By chance, 60 days of 22,000 are drawn 0.3% of the time.
    assert model.sample(5000).born.isin(frame.born).mean() < 0.01


def test_groups_that_only_fit_is_given_count_too(tmp_path):
    frame = visits(lambda who: who)
    groups = frame.pop("v")
    model = probgen.Mixture.from_data(frame)
    fit(model, frame, groups=groups)
    assert "kuru" not in stored(model, tmp_path)[0]
    assert model.sample(5000).born.isin(frame.born).mean() < 0.01

    x, given = frame[["pulse"]], frame[["diagnosis"]]
    with pytest.raises(ValueError, match="from_data"):
        fit(probgen.Mixture.from_data(x, given), x, given, groups=groups)
    fit(model := probgen.Mixture.from_data(x, given, groups=groups), x, given, groups=groups)
    assert "kuru" not in stored(model, tmp_path)[0]


def test_one_groups_cluster_is_no_component():
    x, groups = torch.randn(800, 2).double().numpy(), np.arange(800) // 20
    x[:20] = 6 + x[:20] / 10
    fit(model := probgen.Mixture((2,)), x, groups=groups)
    assert np.abs(centres(model) - x[:20].mean(0)).max(1).min() > 0.5


def test_large_integers_and_fine_times_are_not_counted_from_someones_value():
    offsets = np.random.default_rng(0).integers(10**6, size=200)
    frame = pd.DataFrame({"big": 2**60 + offsets, "time": pd.to_datetime(10**18 + offsets)})
    big, time = Table.infer(frame).columns
    assert not np.isin([big.origin - 2**60, time.origin - 10**18], offsets).any()
