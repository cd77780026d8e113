"""An array of integers has masses, and its samples are integers that can occur."""

import numpy as np
import pytest
import torch
from scipy import stats

import probgen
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
