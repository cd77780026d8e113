"""Copies, groups and weights: what `fit` holds out, and the population that it learns."""

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from torch.utils.data import DataLoader

import probgen
from probgen.cli.commands import main
from probgen.tabular import em
from probgen.tabular.sample import Sample
from probgen.training.sources import ArraySource, LoaderSource
from tests.helpers import FAMILIES, fit, weights


def sides(data, context=None, **design):
    """Return the distinct rows that are trained on, and those that are held out."""
    source = ArraySource(
        probgen.VAE.from_data(data, context), data, context, None, "data", **design
    )
    return [set(map(str, side.gather()[0].tolist())) for side in source.split(None)]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.integers(20, 300), st.integers(2, 6), st.sampled_from([2, 15]))
def test_copies_never_straddle_the_hold_out(seed, n, dim, decimals):
    rng = np.random.default_rng(seed)
    rows = (100 * rng.normal(size=(n, dim))).round(decimals)
    rows[0, 0] = np.nan
    train, held = sides(rng.permutation(rows.repeat(rng.integers(1, 6, n), 0)))
    assert not train & held
    assert (len(train), len(held)) == (n - n // 10, n // 10)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.integers(4, 100))
def test_groups_never_straddle_it_even_when_they_share_a_copy(seed, count):
    rng = np.random.default_rng(seed)
    rows, groups = rng.normal(size=(300, 2)), rng.integers(count, size=300)
    rows[0] = rows[1]
    train, held = sides(rows, groups=pd.Series(groups).map("patient {}".format))
    found = [
        {g for g, row in zip(groups, rows.tolist(), strict=True) if str(row) in side}
        for side in (train, held)
    ]
    assert not found[0] & found[1]
    assert 29 <= len(held) < len(train)


def test_a_regression_of_one_column_has_copies_too():
    y, covariates = torch.randn(50, 1), torch.randn(50, 3)
    train, held = sides(y.repeat(3, 1), covariates.repeat(3, 1))
    assert (len(train), len(held), len(train | held)) == (45, 5, 50)


def towns(rng):
    town = rng.integers(200, size=3000)
    return pd.DataFrame({"town": pd.Categorical(town), "code": pd.Categorical(1000 - town)})


BY_CHANCE = {
    "answers": lambda rng: pd.DataFrame(rng.integers(4, size=(3000, 3))),
    "one count": lambda rng: pd.DataFrame(rng.binomial(15, 0.5, 3000).clip(3, 12)),
    "a few patterns": lambda rng: rng.normal(size=(8, 30))[rng.integers(8, size=3000)],
    "towns with their codes": towns,
}


@pytest.mark.parametrize("case", BY_CHANCE)
def test_rows_that_are_equal_by_chance_are_all_trained_on(case):
    train, held = sides(BY_CHANCE[case](np.random.default_rng(0)))
    assert held
    assert held <= train


def test_a_spike_of_equal_rows_is_on_both_sides():
    train, held = sides(torch.cat([torch.randn(300, 5), torch.zeros(200, 5)]))
    assert train & held == {str([0.0] * 5)}


@pytest.mark.parametrize("family", FAMILIES)
def test_repeating_every_row_changes_nothing(family):
    x, found = torch.randn(100, 4).cumsum(1), []
    for rows in (x, x.repeat(3, 1)):
        found.append(getattr(probgen, family).from_data(rows, seed=0))
        fit(found[-1], rows, steps=30, seed=0)
    assert torch.equal(*map(weights, found))
    assert found[0].history.validation_loss == found[1].history.validation_loss


def test_groups_keep_a_model_from_learning_its_patients_by_heart():
    patient = np.arange(60).repeat(10)
    x = torch.randn(60, 4)[patient] + 0.02 * torch.randn(600, 4)
    fresh, scores = torch.randn(200, 4), []
    for groups in (patient, None):
        fit(ddpm := probgen.DDPM((4,)), x, groups=groups, steps=100)
        scores.append(ddpm.log_likelihood(fresh).value.mean())
    truth = stats.norm.logpdf(fresh).sum(1).mean()
    assert scores[0] > truth - 0.5
    assert scores[1] < truth - 2


@pytest.mark.parametrize("family", ["VAE", "DDPM"])
def test_weights_give_the_population_behind_a_biased_sample(family):
    """N(0.7, 1) is tilted to N(0, 1) by exp(-0.7 x)."""
    a = 0.7 + torch.randn(6000)
    x = torch.stack([a, a + torch.randn(6000)], 1)
    x[::10, 1] = torch.nan
    model = getattr(probgen, family).from_data(x)
    history = fit(model, x, weights=(-0.7 * a).exp(), steps=600)
    drawn, covariance = model.sample(4000), torch.tensor([[1.0, 1.0], [1.0, 2.0]])
    assert drawn.mean(0).abs().max() < 0.12
    assert (drawn.T.cov() - covariance).abs().max() < 0.25
    assert history.best_loss == pytest.approx(2 * stats.norm.entropy(), abs=0.35)


def test_a_row_of_no_weight_is_as_if_it_were_not_there():
    x, found = torch.randn(200, 2), []
    for rows, w in ((x[:150], None), (torch.cat([x[:150], 50 + x[150:]]), [3] * 150 + [0] * 50)):
        found.append(probgen.DDPM((2,), seed=0))
        fit(found[-1], rows, weights=w, steps=10, seed=0)
    assert torch.equal(*(model.sample(5, seed=0) for model in found))


FRAME = pd.DataFrame({"a": np.sin(np.arange(40)).round(4), "w": np.arange(1.0, 41)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": np.ones(39)}, "each of the 40 rows"),
        ({"weights": "w"}, r"frame\['column'\]"),
        ({"weights": -FRAME.w}, "holds -1 for row 0"),
        ({"weights": FRAME.w.where(FRAME.w != 3).astype("Float64")}, "holds nan for row 2"),
        ({"weights": 0 * FRAME.w}, "fewer than two"),
        ({"weights": FRAME.w[::-1]}, "another order"),
        ({"groups": FRAME.w[::-1]}, "another order"),
        ({"groups": ["one"] * 40}, "all of one group"),
        ({"groups": np.ones(40), "data": DataLoader(torch.randn(40, 1))}, "rows in memory"),
    ],
)
def test_weights_and_groups_that_cannot_be_right_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(probgen.VAE((1,)), **{"data": FRAME[["a"]]} | options)


def test_a_checkpoint_knows_its_weights_and_groups(tmp_path):
    fit(probgen.VAE((1,)), FRAME[["a"]], steps=2, checkpoint=tmp_path)
    for options in ({"weights": FRAME.w}, {"groups": FRAME.w // 2}):
        with pytest.raises(ValueError, match="differing in: data"):
            fit(probgen.VAE((1,)), FRAME[["a"]], steps=4, checkpoint=tmp_path, **options)


def test_the_command_takes_them_from_columns_and_does_not_model_those(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.assign(home=list("ABCDEFGH") * 5).to_csv("in.csv", index=False)
    frame = pd.read_csv("in.csv")
    line = "fit in.csv --out model --weights w --group home --steps 5 --seed 0 --device cpu"
    assert CliRunner().invoke(main, line, catch_exceptions=False).exit_code == 0
    ddpm = probgen.DDPM.from_data(frame[["a"]], seed=0)
    fit(ddpm, frame, weights=frame.w, groups=frame.home, steps=5, seed=0)
    assert probgen.load("model").sample(5, seed=0).equals(ddpm.sample(5, seed=0))


def mostly_missing(n):
    """b = a + noise, and is missing with chance 0.82 where a > 0, and else 0.98."""
    a = torch.randn(n, dtype=torch.float64)
    hidden = torch.rand(n) < torch.where(a > 0, 0.82, 0.98)
    return torch.stack([a, (a + torch.randn(n)).masked_fill(hidden, torch.nan)], 1)


def test_a_ddpm_learns_a_column_that_is_mostly_missing_at_random():
    x = mostly_missing(3000)
    fit(ddpm := probgen.DDPM.from_data(x), x, steps=50)
    # With one pattern of gaps, least squares on the whole rows is maximum likelihood.
    line, drawn = stats.linregress(*x[~x.isnan().any(1)].T), ddpm.sample(4000)
    assert stats.linregress(*drawn.T).slope == pytest.approx(line.slope, abs=0.15)
    assert drawn[:, 1].mean() == pytest.approx(
        line.intercept + line.slope * x[:, 0].mean().item(), abs=0.15
    )


def test_em_finds_the_maximum_of_the_penalised_weighted_likelihood_of_rows_with_gaps():
    x = torch.randn(400, 3, dtype=torch.float64).cumsum(1) / 1.5
    x, w = x.masked_fill(torch.rand(400, 3) < 0.5, torch.nan), 0.5 + torch.rand(400).double()
    patterns = [p.numpy() for p in (~x.isnan()).unique(dim=0) if p.any()]

    def moments(theta):
        root = np.zeros((3, 3))
        root[np.tril_indices(3)] = theta[3:]
        return theta[:3], root @ root.T

    def cost(theta):
        (mean, covariance), total = moments(theta), 0
        for seen in patterns:
            rows = (~np.isnan(x.numpy()) == seen).all(1)
            law = stats.multivariate_normal(mean[seen], covariance[seen][:, seen])
            total -= w.numpy()[rows] @ law.logpdf(x.numpy()[rows][:, seen])
        # The weights add up to their effective size, and the penalty is worth 3 / 2 rows.
        return total * float(w.sum() / w.square().sum()) - 0.75 * np.linalg.slogdet(covariance)[1]

    mean, covariance = moments(optimize.minimize(cost, [0, 0, 0, 1, 0, 1, 0, 0, 1]).x)
    found = em.gaussian(Sample.of(x)._replace(weights=w))
    assert found.means[0].numpy() == pytest.approx(mean, abs=1e-3)
    assert found.covariances[0].numpy() == pytest.approx(covariance, abs=1e-3)


def test_copies_in_a_dataloader_do_not_straddle_the_hold_out():
    x = torch.randn(100, 3).repeat(3, 1)
    loader = torch.utils.data.DataLoader(x, batch_size=32, shuffle=True)
    train, held = LoaderSource(probgen.VAE((3,)), loader, None, "data").split(None)
    assert held.rows == 30
    assert torch.cdist(train.gather()[0], held.gather()[0]).min() > 0.01
