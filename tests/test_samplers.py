"""The quick samplers, and guidance."""

import pytest
import torch

from probgen import DDPM, Schedule
from probgen.testing import GaussianMixture
from tests.helpers import assert_mean, assert_moments, fit, random_mixture, small


def counted(model):
    """Return a list in which the model's network will now note its steps."""
    seen, network = [], model.network
    model.network = lambda x, t, *context: seen.append(t[0].item()) or network(x, t, *context)
    return seen


@pytest.mark.parametrize("dim", [2, 10])
@pytest.mark.parametrize(
    "schedule", [Schedule.linear(), Schedule.cosine()], ids=["linear", "cosine"]
)
def test_the_default_draws_a_mixture_in_24_calls(dim, schedule):
    mixture = random_mixture(dim, parts=6)
    model = mixture.ddpm(schedule).float()
    seen = counted(model)
    model.sample(1)
    assert len(seen) == 24
    drawn, exact = model.sample(10_000).double(), mixture.sample(10_000)
    for statistic in (lambda x: x, torch.square, mixture.log_prob):
        assert_mean(statistic(drawn) - statistic(exact), 0)


@pytest.mark.parametrize("sampler", ["ancestral", "ddim", "ode"])
@pytest.mark.parametrize("steps", [1, 2, 5, 100])
@pytest.mark.parametrize("whole_steps", [False, True])
def test_a_sampler_goes_from_the_last_step_to_the_first(sampler, steps, whole_steps):
    model = random_mixture(2, parts=2).ddpm(Schedule.cosine(100), whole_steps=whole_steps)
    seen = counted(model)
    path = model.sample(3, sampler=sampler, steps=steps, trajectory=True, seed=0)
    assert len(seen) == steps or (whole_steps and sampler == "ode" and len(seen) < steps)
    assert seen == sorted(set(seen), reverse=True)
    assert (seen[0], seen[-1]) == pytest.approx((100, 100 if steps == 1 else 1))
    assert all(isinstance(t, int) for t in seen) == whole_steps
    assert len(path) == len(seen) + 1
    assert torch.equal(path[-1], model.sample(3, sampler=sampler, steps=steps, seed=0))


@pytest.mark.parametrize("sampler", ["ancestral", "ddim", "ode"])
@pytest.mark.parametrize("variance", ["beta", "learned"])
def test_every_sampler_gives_whole_numbers_for_discretized_data(sampler, variance):
    x = torch.randint(5, (10, 1, 4, 4))
    options = {"likelihood": "discretized", "levels": 5, "clip": True, "variance": variance}
    drawn = small("DDPM", x, width=4, **options).sample(20, sampler=sampler, steps=4)
    assert set(drawn.unique().tolist()) <= {0, 1, 2, 3, 4}


def test_a_noise_predictor_that_is_poor_in_the_tails_cannot_run_away():
    schedule, x = Schedule.cosine(), torch.randn(1000, 2)

    def network(x_t, t):  # Exact for these rows, until it saturates.
        return (1 - schedule.alpha_bar(t)).sqrt().to(x_t)[:, None] * x_t.clamp(-2.5, 2.5)

    drawn = DDPM.from_data(x, network=network).sample(5000)
    assert drawn.abs().max() < 4 * x.abs().max()
    assert DDPM(2, network=network).sample(5000).abs().max() > 40 * x.abs().max()


@pytest.mark.parametrize("guidance", [0, 1, 3])
def test_guidance_extrapolates_from_the_unconditional_model(guidance):
    schedule = Schedule.cosine()
    given, alone = (GaussianMixture([1], [[m]], [[[1]]]).denoiser(schedule) for m in (1.0, 0.0))

    def network(x_t, t, label):
        return torch.where(label > 0, given(x_t, t), alone(x_t, t))

    model = DDPM(1, schedule, network=network, classes=1, guidable=True)
    model.saw_no_context.fill_(True)
    assert_moments(model.sample(10_000, 0, guidance=guidance), guidance, 1)


@pytest.mark.parametrize("kind", ["labels", "covariates"])
def test_fit_teaches_a_model_to_do_without_its_context(kind):
    labels = torch.arange(2000) % 2
    x, context = (
        torch.randn(2000, 1) + 2 * labels[:, None] - 1,
        labels if kind == "labels" else 1.0 * labels,
    )
    model = DDPM.from_data(x, context, width=32, depth=1)
    with pytest.raises(ValueError, match="without its context"):
        model.sample(1, 1, guidance=2)
    fit(model, x, context, steps=600)
    ignored, plain, guided = (model.sample(4000, 1, guidance=g).mean() for g in (0, 1, 3))
    assert abs(ignored) < 0.25 < 0.75 < plain < 1.25 < 1.5 < guided
