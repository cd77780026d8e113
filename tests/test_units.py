import copy
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO, TraceMeanField_ELBO
from pyro.optim import Adam

import probgen
from tests.helpers import FAMILIES, assert_mean, fit, small

CENTRES = np.array([1.7e9, 0.0, -5.0, 50.0, 1.0])
SPREADS = np.array([1.0, 1e-6, 1.0, 10.0, 1e-9])


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_come_back_in_the_datas_units(family):
    n = 4000
    free = CENTRES + SPREADS * np.random.default_rng(0).normal(size=(n, 5))
    model = getattr(probgen, family)((7,), width=32)
    fit(model, np.c_[free, np.full(n, 7.0), np.full(n, 0.1)], steps=1500)
    draws = model.sample(n).numpy()
    assert draws.dtype == np.float64
    assert (draws[:, 5:] == [7.0, 0.1]).all()
    # Both the data and the draws are samples of n, each with these standard errors.
    standard = (draws[:, :5] - CENTRES) / SPREADS
    assert np.abs(standard.mean(0)).max() < 5 * math.sqrt(2 / n)
    assert np.abs(standard.var(0) - 1).max() < 5 * math.sqrt(4 / n)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_density_includes_the_jacobian(family):
    x = torch.randn(50, 2, dtype=torch.float64)
    moved = x * torch.tensor([1e-6, 300]) + torch.tensor([0, 1.7e9], dtype=torch.float64)

    def bounds(data):
        torch.manual_seed(1)
        model = small(family, data)
        pairs = [(model.model, model.guide)]
        pairs += [(model.step_model, model.step_guide)] if family == "DDPM" else []
        found = [-Trace_ELBO().loss(*pair, data) / len(data) for pair in pairs]
        found.append(model.elbo(data).value.mean().item())
        return np.array([*found, -fit(model, data, steps=1).best_loss])

    assert bounds(moved) - bounds(x) == pytest.approx(-math.log(3e-4), abs=1e-3)


@pytest.mark.parametrize("elbo", [Trace_ELBO(), TraceMeanField_ELBO()])
def test_a_constant_column_adds_nothing_to_the_density(elbo):
    x = torch.randn(2000, 1)
    padded = torch.cat([x, torch.full_like(x, 0.1)], 1)
    options = {"schedule": probgen.Schedule.cosine(4), "network": lambda x_t, t: 0.9 * x_t}
    plain, model = (probgen.DDPM.from_data(data, **options) for data in (x, padded))
    expected, estimate = plain.elbo(x), model.elbo(padded)
    assert_mean(estimate.value - expected.value, 0)
    assert_mean(estimate.bits_per_dim - expected.bits_per_dim, 0)
    traced = [-elbo.loss(model.model, model.guide, padded) / len(x) for _ in range(25)]
    assert_mean(traced, expected.value.mean(), slack=5 * expected.stderr.norm() / len(x))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_that_breaks_a_constant_is_impossible(family):
    frame = pd.DataFrame({"a": np.arange(20.0), "year": 2007.1})
    model = small(family, frame, types={"year": "real"})
    assert model.elbo(frame.astype(np.float32)).value.isfinite().all()
    frame.loc[3, "year"] = 2008
    with pytest.warns(UserWarning, match="row 3: column 'year' was constant"):
        value = model.elbo(frame).value
    assert value.isinf().nonzero().tolist() == [[3]]


def test_units_never_change_once_the_weights_mean_something(tmp_path):
    x = 100 + torch.randn(50, 2)

    def by_fit(model):
        fit(model, x - 100, steps=1)

    def by_svi(model):
        SVI(model.model, model.guide, Adam({}), Trace_ELBO()).step(x - 100)

    def by_own_loop(model):
        torch.autograd.grad(model.decode(torch.zeros(1, 2)).log_prob(x).sum(), model.log_scale)

    def by_svi_of_a_copy(model):
        by_svi(copied := pickle.loads(pickle.dumps(copy.deepcopy(model))))
        assert not model.trained
        return copied

    def by_loading(model):
        model.save(tmp_path / "model")
        return probgen.load(tmp_path / "model")

    def by_asking(model):
        fit(model, x, steps=1, learn_units=False)

    for touch in (by_fit, by_svi, by_own_loop, by_svi_of_a_copy, by_loading, by_asking):
        model = probgen.VAE((2,))
        model = touch(model) or model
        fit(model, x, steps=1)
        assert model.sample(100).abs().max() < 10, touch.__name__


def test_looking_at_an_untrained_model_does_not_fix_its_units():
    x, model = 100 + torch.randn(50, 2), probgen.VAE((2,))
    Trace_ELBO().loss(model.model, model.guide, x)
    model.sample(2)
    model = copy.deepcopy(model).double()
    fit(model, x, steps=1)
    assert (model.sample(100) - 100).abs().max() < 10


def test_units_keep_float64_through_casts_and_state_dicts():
    x = 1.7e9 + torch.randn(50, 2, dtype=torch.float64)
    model, other = probgen.VAE.from_data(x), probgen.VAE((2,))
    other.load_state_dict(model.double().float().state_dict())
    assert torch.equal(other.sample(5, seed=0), model.sample(5, seed=0))
    assert (other.sample(100) - 1.7e9).abs().max() < 10


def test_results_keep_the_datas_precision():
    for dtype in (torch.float32, torch.float64):
        x = torch.randn(20, 2, dtype=dtype)
        model = small("VAE", x)
        assert model.sample(2).dtype == model.elbo(x).value.dtype == dtype
    seconds = 1_700_000_000 + np.arange(20)
    assert (small("VAE", seconds).sample(100) - 1.7e9).std() > 0.1


def test_an_images_pixels_share_their_channels_units():
    images = torch.randn(30, 2, 4, 4) * torch.tensor([1.0, 1000.0]).view(2, 1, 1)
    images[:, :, 0, 0] = 0
    model = small("DDPM", images)
    assert model.elbo(images + 1).value.isfinite().all()
    spread = model.sample(200).std((0, 2, 3))
    assert (spread[1] / spread[0]).item() == pytest.approx(1000, rel=0.2)


def test_a_frame_is_matched_by_name_and_comes_back_as_one():
    frame = pd.DataFrame({"a": np.arange(20.0), "b": np.arange(20) ** 2})
    model = probgen.VAE((2,))
    fit(model, frame, validation=frame[["b", "a"]], steps=1)
    assert list(model.sample(3).columns) == ["a", "b"]
    shuffled = frame[["b", "a"]].assign(note="text")
    assert torch.equal(model.elbo(shuffled, seed=0).value, model.elbo(frame, seed=0).value)
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        model.elbo(frame[["a"]])

    in_order = probgen.VAE((2,), seed=0), probgen.VAE((2,), seed=0)
    losses = [
        fit(model, frame, validation=held, steps=1, seed=0).best_loss
        for model, held in zip(in_order, (frame, shuffled), strict=True)
    ]
    assert losses[0] == losses[1]


def test_a_series_is_one_row_matched_by_name():
    frame = pd.DataFrame({"a": [1.0, 2.0, 4.0], "b": [50.0, 70.0, 60.0]})
    model = small("VAE", frame, frame)
    row, turned = frame.iloc[0], frame.iloc[0][::-1]
    expected = model.elbo(frame[:1], frame[:1], seed=0).value
    assert torch.equal(model.elbo(turned, turned, seed=0).value, expected)
    assert len(small("VAE", frame, frame[["b", "a"]]).sample(2, row)) == 2
    with pytest.raises(ValueError, match="lacks the columns"):
        model.sample(2, row.rename({"a": "c"}))


def test_whole_numbers_far_from_zero_are_not_taken_for_labels():
    with pytest.raises(ValueError, match="context_dim=1"):
        probgen.VAE.from_data(torch.randn(54, 1), context=torch.arange(43, 97))


def test_a_large_constant_is_told_from_its_neighbours():
    x = torch.stack([torch.randn(30).double(), torch.full((30,), 1.7e9).double()], 1)
    model, near = probgen.VAE.from_data(x), x[:2] + torch.tensor([[0, 0], [0, 1]])
    with pytest.warns(UserWarning, match="was constant"):
        assert model.elbo(near).value.isneginf().tolist() == [False, True]
