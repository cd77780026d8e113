import numpy as np
import pytest
import torch

import probgen
from probgen import DDPM, Schedule
from tests.helpers import (
    FAMILIES,
    assert_mean,
    assert_moments,
    exact_denoiser,
    fit,
    linear_vae,
    small,
)
from tests.oracles import chain_covariance, regress


@pytest.mark.parametrize(
    ("steps", "visited"), [(5, [100, 75, 50, 26, 1]), (1, [100]), (None, list(range(100, 0, -1)))]
)
def test_a_short_sampler_walks_the_forward_chain_backwards(steps, visited):
    schedule, seen = Schedule.linear(100), []

    def network(x_t, t):
        seen.append(int(t[0]))
        return exact_denoiser(schedule)(x_t, t)

    path = DDPM((1,), schedule, network=network).sample(20_000, steps=steps, trajectory=True)
    assert seen[: len(visited)] == visited
    # The model is exact, so successive states covary as those of the forward chain do.
    covariance, at = chain_covariance(schedule.betas), [*visited, 0]
    states = path[..., 0].T
    assert_moments(states, 0, 1)
    assert_mean(states[:, :-1] * states[:, 1:], covariance[at[:-1], at[1:]])


@pytest.mark.parametrize("variance", ["beta", "posterior"])
@pytest.mark.parametrize("steps", [3, 10])
def test_reverse_draws_have_the_variance_of_their_stride(variance, steps):
    schedule = Schedule.cosine(10)
    ddpm = DDPM((1,), schedule, network=lambda x, t: 0 * x, prediction="data", variance=variance)
    x_t, x_s = ddpm.sample(100_000, steps=steps, trajectory=True)[:2]
    s, covariance = {3: 6, 10: 9}[steps], chain_covariance(schedule.betas)
    gain, bridge = regress(covariance, [s], [10, 0])
    expected = (bridge if variance == "posterior" else regress(covariance, [10], [s])[1]).item()
    assert_moments(x_s - gain[0, 0] * x_t, 0, expected)
    if steps == 10:
        assert ddpm.reverse(x_t[:1], 10).variance.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("prediction", ["noise", "data", "velocity"])
def test_an_exact_denoiser_gives_its_data_back_unclipped(prediction):
    schedule = Schedule.linear()
    network = exact_denoiser(schedule, mean=3.0, prediction=prediction)
    draws = DDPM((2,), schedule, network=network, prediction=prediction).sample(4000)
    assert_moments(draws, 3, 1)


def test_draws_include_the_decoders_noise_unless_the_mean_is_asked_for():
    assert_moments(linear_vae().sample(50_000), 0, 2)
    assert_moments(linear_vae().sample(50_000, mean=True), 0, 1)
    schedule = Schedule([0.36, 0.9999])
    ddpm = DDPM((1,), schedule, network=exact_denoiser(schedule))
    assert_moments(ddpm.sample(50_000, mean=True), 0, 0.64)


@pytest.mark.parametrize("prediction", ["noise", "velocity"])
def test_a_trained_cosine_model_stays_on_the_datas_scale(prediction):
    x = torch.randn(2000, 2).sign() + 0.2 * torch.randn(2000, 2)
    ddpm = DDPM.from_data(x, schedule=Schedule.cosine(1000), prediction=prediction, width=32)
    fit(ddpm, x, steps=800)
    assert ddpm.sample(2000).abs().max() < 2 * x.abs().max()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_repeats_a_call_and_leaves_the_global_generator_alone(family, tmp_path):
    x, kind = torch.randn(40, 2), getattr(probgen, family)
    state = torch.get_rng_state()

    def results(seed):
        model = kind.from_data(x, width=8, seed=seed)
        fit(model, x, steps=5, seed=seed)
        model.save(tmp_path / "model")
        model = probgen.load(tmp_path / "model")
        return torch.cat([model.sample(3, seed=seed).flatten(), model.elbo(x, seed=seed).value])

    assert torch.equal(results(1), results(1))
    assert not torch.equal(results(1), results(2))
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(*(probgen.load(tmp_path / "model").sample(3) for _ in range(2)))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", [(5,), (2, 3), (1, 1, 1), (3, 9, 17), (1, 28, 28)])
def test_rows_of_any_shape_come_back_in_it_as_whole_numbers(family, shape):
    x = np.random.default_rng(0).integers(256, size=(6, *shape), dtype=np.uint8)
    model = small(family, x, likelihood="discretized", width=4)
    draws = model.sample(3)
    assert draws.shape == (3, *shape)
    assert torch.equal(draws, draws.round().clamp(0, 255))
    assert (model.elbo(draws, samples=4).value < 0).all()
