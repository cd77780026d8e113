"""An array of integers has masses, and its samples are integers that can occur."""

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from scipy import stats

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


def test_integers_that_get_a_density_are_pointed_out(caplog):
    fit(probgen.VAE((1, 4, 4)), torch.randint(999, (20, 1, 4, 4)), steps=1)
    assert "modelled as real numbers" in caplog.text


def test_the_command_gives_an_array_of_integers_masses_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("counts.npy", counts(300))
    for line in ("fit counts.npy --out model", "sample model -n 200 --out drawn.npy"):
        assert CliRunner().invoke(main, line, catch_exceptions=False).exit_code == 0
    drawn = np.load("drawn.npy")
    assert np.array_equal(drawn, np.abs(drawn.round()))
