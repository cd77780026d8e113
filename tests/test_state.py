"""Results depend on the model and the call, and on nothing hidden."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyro
import pytest
import torch
from pyro.infer import Trace_ELBO

import probgen
from tests.helpers import FAMILIES, assert_mean, fit, mixed_frame, small, weights


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_was_never_trained_says_so_once(family, caplog):
    x = torch.randn(30, 2)
    trained, untrained = (getattr(probgen, family).from_data(x) for _ in range(2))
    fit(trained, x, steps=1)
    for model in (trained, untrained, untrained):
        model.sample()
    assert caplog.text.count("has not been trained") == 1


def test_a_rows_bound_does_not_depend_on_the_gaps_of_others():
    frame = mixed_frame(200)[["carat", "colour", "member"]].dropna()
    fit(ddpm := probgen.DDPM.from_data(frame), frame, steps=2)
    beside = pd.concat([frame[:1].assign(carat=None), frame[:100]])
    assert_mean(ddpm.elbo(beside).value[1:] - ddpm.elbo(frame[:100]).value, 0)


def test_a_checkpoint_does_not_turn_one_model_into_another(tmp_path):
    x, (a, b) = torch.randn(50, 2), (probgen.VAE((2,), seed=seed) for seed in (0, 1))
    for model in (a, b):
        fit(model, x, steps=5, learn_units=False)
    fit(a, x, steps=10, checkpoint=tmp_path, seed=0)
    before = weights(b)
    with pytest.raises(ValueError, match="from other weights"):
        fit(b, x, steps=20, checkpoint=tmp_path, seed=0)
    assert torch.equal(weights(b), before)
    assert fit(a, x, steps=20, checkpoint=tmp_path, seed=0).steps == 20


def test_seeds_hold_across_threads():
    models = [small("DDPM", torch.randn(20, 2), timesteps=20) for _ in range(2)]
    expected = [model.sample(5, seed=0) for model in models]
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda model: [model.sample(5, seed=0) for _ in range(100)], models)
    for draws, first in zip(found, expected, strict=True):
        assert all(torch.equal(first, rows) for rows in draws)


def test_pyros_store_does_not_keep_dead_models():
    x, sizes = torch.randn(10, 2), []
    for _ in range(4):
        model = probgen.VAE((2,))
        gc.collect()
        Trace_ELBO().loss(model.model, model.guide, x)
        sizes.append(len(pyro.get_param_store()))
    assert len(set(sizes)) == 1


@pytest.mark.parametrize("kind", ["gaussian", "bernoulli", "continuous_bernoulli", "table"])
def test_a_decoders_variance_is_that_of_its_draws(kind):
    x = torch.rand(200, 2).double()
    data = {"bernoulli": x.round(), "table": pd.DataFrame((5 * x).exp().numpy())}.get(kind, x)
    vae = small("VAE", data, likelihood="gaussian" if kind == "table" else kind)
    decoder = vae.decode(torch.randn(3, 2))
    draws = decoder.sample((100_000,))
    assert decoder.stddev.numpy(force=True) == pytest.approx(draws.std(0).numpy(), rel=0.02)


def test_weights_set_by_hand_do_not_cost_a_ddpm_its_mixture():
    x = torch.randn(300, 2) + 8 * (torch.rand(300, 1) < 0.5)
    model = probgen.DDPM.from_data(x)
    model.network.load_state_dict(probgen.DDPM.from_data(x).network.state_dict())
    Trace_ELBO().loss(model.step_model, model.step_guide, x)  # Which trains nothing.
    fit(model, x, steps=1)
    between = (model.sample(2000).mean(1) - 4).abs() < 1
    assert between.float().mean() < 0.02


def test_a_codec_is_replaced_and_never_changed():
    model = probgen.DDPM((2,))
    first = model.codec
    before = copy.deepcopy(first.state_dict())
    fit(model, pd.DataFrame(5 + torch.randn(50, 2).exp().numpy(), columns=["a", "b"]), steps=1)
    assert model.codec.fitted
    assert first.schema.columns is None
    assert all(torch.equal(v, before[name]) for name, v in first.state_dict().items())


def test_two_runs_cannot_share_a_checkpoint_folder(tmp_path):
    x, refusals = torch.randn(50, 2), []

    def run(**options):
        return fit(probgen.VAE((2,), seed=0), x, steps=4, checkpoint=tmp_path, seed=0, **options)

    def another_run(history):
        with pytest.raises(ValueError, match="Another run is using") as caught:
            run()
        refusals.append(caught)

    run(stop=another_run)
    assert refusals
    assert run().steps == 4
