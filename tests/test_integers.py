"""An array of integers has masses, and its samples are integers that can occur."""

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from pyro.infer import Trace_ELBO
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

import probgen
from probgen.cli.commands import main
from tests.helpers import fit


def counts(n):
    return np.random.default_rng(n).poisson([0.3, 4], (n, 2))


@pytest.mark.parametrize("family", ["Mixture", "VAE", "DDPM"])
@pytest.mark.parametrize("built", ["from data", "from a shape"])
def test_counts_are_scored_by_their_mass(family, built, tmp_path):
    x, fresh, kind = counts(2000), counts(100), getattr(probgen, family)
    model = kind.from_data(x) if built == "from data" else kind((2,))
    fit(model, x, **{} if family == "Mixture" else {"steps": 300})
    model.save(tmp_path / "model")
    model = probgen.load(tmp_path / "model")
    truth = stats.poisson.logpmf(fresh, [0.3, 4]).sum(1).mean()
    assert model.log_likelihood(fresh).value.mean().item() == pytest.approx(truth, abs=0.15)
    drawn = torch.cat([model.sample(2000), model.impute([[np.nan, 3]], draws=20)[:, 0]])
    assert torch.equal(drawn, drawn.round().abs())
    assert (drawn[:, 0] == 0).double().mean().item() == pytest.approx(np.exp(-0.3), abs=0.06)


def test_no_column_of_an_array_is_taken_for_an_identifier_or_a_label():
    x = np.c_[np.arange(50), np.ones(50, int), 5 + 2 * (np.arange(50) % 2)]
    drawn = probgen.learn(x, progress=False).sample(200)
    assert set(drawn[:, 1].tolist()) == {1}
    assert set(drawn[:, 2].tolist()) == {5, 7}


def test_integer_images_are_discretized_and_floats_are_not():
    images = torch.randint(256, (8, 1, 4, 4), dtype=torch.uint8)
    model = probgen.VAE.from_data(images)
    assert (model.elbo(images).value < 0).all()
    assert set(model.sample(20).unique().tolist()) <= set(range(256))
    assert probgen.VAE.from_data(images.float()).sample(2).frac().any()


def test_masked_integers_and_binary_images_keep_to_their_values():
    x = np.ma.masked_array(counts(300), np.random.default_rng(0).random((300, 2)) < 0.1)
    fit(model := probgen.Mixture.from_data(x), x)
    drawn = model.sample(500)
    assert torch.equal(drawn, drawn.round().abs())
    images = torch.randint(2, (8, 1, 4, 4), dtype=torch.uint8)
    assert set(probgen.VAE.from_data(images).sample(20).unique().tolist()) == {0, 1}


@pytest.mark.parametrize("family", ["Mixture", "VAE", "DDPM"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_loaders_counts_have_masses_too(family, drop_last):
    loader = DataLoader(TensorDataset(torch.tensor(counts(2000))), 128, True, drop_last=drop_last)
    model, fresh = getattr(probgen, family)((2,)), counts(100)
    fit(model, loader, **{} if family == "Mixture" else {"steps": 300})
    truth = stats.poisson.logpmf(fresh, [0.3, 4]).sum(1).mean()
    assert model.log_likelihood(fresh).value.mean().item() == pytest.approx(truth, abs=0.15)
    drawn = model.sample(500)
    assert torch.equal(drawn, drawn.round().abs())


@pytest.mark.parametrize("family", ["VAE", "DDPM"])
@pytest.mark.parametrize("shape", [(2, 3), (1, 4, 4), (1030,)])
@pytest.mark.parametrize("built", ["from data", "from a shape"])
def test_integers_in_rows_that_are_no_table_have_masses(family, shape, built, tmp_path):
    x, kind = np.random.default_rng(0).binomial(4, 0.5, (300, *shape)), getattr(probgen, family)
    x, options = x + 1000 * (built == "from data"), {"width": 8, "depth": 1}
    model = kind.from_data(x, **options) if built == "from data" else kind(shape, **options)
    fit(model, x, steps=5)
    model.save(tmp_path / "model")
    model = probgen.load(tmp_path / "model")
    drawn = model.sample(3)
    assert torch.equal(drawn, drawn.round().abs())
    assert model.log_likelihood(x[:2], samples=16).value.lt(0).all()
    assert np.isfinite(Trace_ELBO().loss(model.model, model.guide, torch.tensor(x[:2])))
    with pytest.warns(UserWarning, match="holds -1 in"):
        assert model.elbo(-np.ones_like(x[:1]), samples=16).value.item() == -np.inf


def test_the_masses_of_all_binary_grids_add_up_to_one_and_match_the_draws():
    x = torch.rand(500, 2, 2) < torch.tensor([0.2, 0.7])
    fit(model := probgen.VAE((2, 2)), x, steps=200)
    grids = torch.cartesian_prod(*[torch.arange(2)] * 4).view(16, 2, 2)
    masses = model.log_likelihood(grids, samples=4096).value.exp()
    shares = (model.sample(20_000)[:, None] == grids).all((2, 3)).float().mean(0)
    assert masses.sum().item() == pytest.approx(1, abs=0.02)
    assert masses.tolist() == pytest.approx(shares.tolist(), abs=0.015)


def test_the_command_gives_an_array_of_integers_masses_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("counts.npy", counts(300))
    for line in ("fit counts.npy --out model", "sample model -n 200 --out drawn.npy"):
        assert CliRunner().invoke(main, line, catch_exceptions=False).exit_code == 0
    drawn = np.load("drawn.npy")
    assert np.array_equal(drawn, np.abs(drawn.round()))
