"""An inferred type is a guess, and a declared one is a law."""

import math

import numpy as np
import pandas as pd
import pytest

import probgen
from tests.helpers import FAMILIES, fit

FAMILIES = [*FAMILIES, "Mixture"]


def people(n=400):
    rng = np.random.default_rng(0)
    age = np.r_[100, rng.integers(18, 101, n - 1)]
    columns = {"age": age, "pressure": age / 10 + rng.normal(size=n) - 5}
    return pd.DataFrame(columns | {"town": rng.choice(["a", "b"], n), "kids": rng.poisson(2, n)})


def trained(family, frame, **options):
    model = getattr(probgen, family).from_data(frame, **options)
    fit(model, frame, **{} if family == "Mixture" else {"steps": 20})
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_new_values_score_low_but_finite_and_stay_as_they_are(family):
    model = trained(family, frame := people())
    rows = frame.iloc[[0] * 5].astype({"kids": float}).reset_index(drop=True)
    rows.loc[1, "age"], rows.loc[2, "age"], rows.loc[3, "town"], rows.loc[4, "kids"] = (
        101,
        900,
        "c",
        2.4,
    )
    with pytest.warns(UserWarning, match="4 of 5 rows .* Row 1 has 101 in the column 'age'"):
        usual, near, far, label, fraction = model.log_likelihood(rows).value.tolist()
    assert -math.inf < far < near < usual - 8
    assert max(label, fraction) < usual - 8
    with pytest.warns(UserWarning, match="unlike any in training"):
        assert probgen.compare({"only": model}, rows).log_likelihood.notna().all()
    with pytest.warns(UserWarning, match="3 of 5 rows"):
        filled = pd.concat(model.impute(rows.assign(pressure=np.nan), draws=100))
    assert filled.drop(columns="pressure")[:5].equals(rows.drop(columns="pressure"))
    assert filled.pressure[1].mean() > 3  # The mean of all ages is 1.
    assert model.sample(2000).age.max() <= 100


def test_the_masses_still_sum_to_one(monkeypatch):
    monkeypatch.setattr("probgen.data.novelty.CHANCE", 0.1)
    model = trained("Mixture", people()[["town"]])
    with pytest.warns(UserWarning, match="a new label"):
        masses = model.log_likelihood(pd.DataFrame({"town": [*"abc"]}), samples=20_000).value.exp()
    assert masses.sum().item() == pytest.approx(1, abs=0.01)
    assert masses[2].item() == pytest.approx(0.1)


def test_a_declared_type_rules_other_values_out():
    model = trained(
        "Mixture", frame := people(), types={"age": "bounded:0:100", "town": "categorical"}
    )
    with pytest.warns(UserWarning, match="never draw"):
        assert model.log_likelihood(frame[:1].assign(age=101)).value.item() == -math.inf
    with pytest.raises(ValueError, match="has not seen"):
        model.log_likelihood(frame[:1].assign(town="c"))
