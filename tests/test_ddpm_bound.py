import numpy as np
import pytest
import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from scipy import stats
from torch.distributions import kl_divergence

import probgen
from probgen import DDPM, Schedule
from tests.helpers import Slope, assert_mean, exact_denoiser, small
from tests.oracles import linear_chain_elbo, linear_reverse

BETAS = np.array([0.2, 0.5, 0.3, 0.9, 0.97])
PREDICTIONS = ["noise", "data", "velocity"]


def traced(elbo, model, guide):
    def road(ddpm, x):
        return -elbo.differentiable_loss(getattr(ddpm, model), getattr(ddpm, guide), x) / len(x)

    return road


ROADS = {
    "bridge": traced(Trace_ELBO(), "model", "guide"),
    "bridge, mean field": traced(TraceMeanField_ELBO(), "model", "guide"),
    "forward": traced(Trace_ELBO(), "model", "forward_guide"),
    "one step": traced(Trace_ELBO(), "step_model", "step_guide"),
    "one step, mean field": traced(TraceMeanField_ELBO(), "step_model", "step_guide"),
    "closed form": lambda ddpm, x: -ddpm.cost(ddpm.cells(x), None).mean(),
}


def exact_bound(slope, variance, x_0, betas=BETAS):
    return linear_chain_elbo(betas, *linear_reverse(betas, slope, variance), x_0)


@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("variance", ["beta", "posterior"])
def test_every_road_gives_the_exact_bound_and_its_gradient(road, variance):
    ddpm = DDPM((1,), Schedule(BETAS), network=Slope(0.8), variance=variance)
    x, draws = torch.full((20_000, 1), 1.5, dtype=torch.float64), []
    for _ in range(25):
        bound = ROADS[road](ddpm, x)
        draws.append([bound.item(), torch.autograd.grad(bound, ddpm.network.slope)[0].item()])
    below, at, above = (exact_bound(0.8 + h, variance, 1.5) for h in (-1e-4, 0, 1e-4))
    assert_mean(draws, [at, (above - below) / 2e-4])


def test_the_forward_guide_is_never_wrong_under_the_mean_field_elbo():
    ddpm = DDPM((1,), Schedule(BETAS), network=Slope(0.8))
    road = traced(TraceMeanField_ELBO(), "model", "forward_guide")
    x = torch.full((5000, 1), 1.5, dtype=torch.float64)
    with pytest.warns(UserWarning, match="mean field restriction"):
        draws = [road(ddpm, x).item() for _ in range(25)]
    assert_mean(draws, exact_bound(0.8, "beta", 1.5))


@pytest.mark.parametrize("guide", ["guide", "forward_guide"])
@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("T", [1, 2, 50])
def test_with_the_exact_denoiser_one_trace_gives_the_evidence(guide, prediction, T):
    schedule, x = Schedule.linear(T), torch.randn(3, 2, dtype=torch.float64)
    network = exact_denoiser(schedule, prediction=prediction)
    ddpm = DDPM((2,), schedule, network=network, prediction=prediction).double()
    bound = -Trace_ELBO().loss(ddpm.model, getattr(ddpm, guide), x)
    assert bound == pytest.approx(stats.norm.logpdf(x).sum(), abs=1e-8)


@pytest.mark.parametrize(
    ("schedule", "samples"),
    [
        (Schedule.cosine(1), None),
        (Schedule.cosine(2), 2),
        (Schedule.linear(1000), None),
        (Schedule.cosine(1000), 1000),
        (Schedule.cosine(1000), 41),
        (Schedule([0.001, 0.3] * 40), None),
    ],
)
def test_elbo_is_unbiased_and_its_stderr_is_its_spread(schedule, samples):
    x = torch.randn(1500, 2)
    estimate = DDPM((2,), schedule, network=exact_denoiser(schedule)).elbo(x, samples=samples)
    gaps = estimate.value - torch.tensor(stats.norm.logpdf(x).sum(-1))
    assert_mean(gaps, 0)
    assert_mean(gaps**2 - estimate.stderr**2, 0)


@pytest.mark.parametrize("samples", [None, 4])
def test_the_terms_are_each_steps_own_and_add_up(samples):
    ddpm = DDPM((1,), Schedule(BETAS), network=Slope(0.8))
    x = torch.full((4000, 1), 1.5, dtype=torch.float64)
    estimate = ddpm.elbo(x, samples=samples)
    terms = estimate.terms
    total = terms["reconstruction"] - terms["prior"] - terms["levels"].sum(-1)
    torch.testing.assert_close(estimate.value, total)
    assert_mean(estimate.value, exact_bound(0.8, "beta", 1.5))
    for t in range(2, 6):
        x_t = ddpm.schedule.transition(x, 0, t).sample()
        kl = kl_divergence(ddpm.schedule.bridge(x_t, x, t - 1, t), ddpm.reverse(x_t, t))
        assert_mean(terms["levels"][:, t - 2] - kl.detach(), 0)


@pytest.mark.parametrize("name", ["linear", "cosine", "geometric"])
@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("variance", ["beta", "posterior"])
def test_step_kl_keeps_its_digits_in_float32_at_every_step(name, prediction, variance):
    schedule, t = getattr(Schedule, name)(4000), torch.arange(2, 4001)
    x, noise = torch.randn(2, len(t), 8)
    options = {"network": lambda x_t, t: x_t.sin(), "prediction": prediction, "variance": variance}
    single, double = DDPM((8,), schedule, **options), DDPM((8,), schedule, **options).double()

    # The oracle is torch's KL of the two distributions, in float64.
    kernel = schedule.transition(x.double(), 0, t)
    x_t = kernel.mean + kernel.stddev * noise
    q, p = schedule.bridge(x_t, x.double(), t - 1, t), double.reverse(x_t, t)
    kl = kl_divergence(q, p)
    constant = kl_divergence(q, type(p)(type(p.base_dist)(q.mean, p.stddev), 1))
    error = (noise - double.predict_noise(x_t, t)).square().sum(-1)

    def close(actual, expected):
        assert actual.dtype == torch.float32
        torch.testing.assert_close(actual.double(), expected, rtol=1e-3, atol=0)

    close(single.step_kl(x, t, noise), kl)
    close(single.noise_loss(x, t, noise), error)
    close(single.loss_weight(t) * single.noise_loss(x, t, noise), kl - constant)
    assert (constant.max() < 1e-12) == (variance == "posterior")


@pytest.mark.parametrize("variance", ["beta", "posterior"])
@pytest.mark.parametrize("T", [1, 2, 1000])
def test_the_decoder_has_variance_beta_1(variance, T):
    schedule = Schedule.linear(T)
    ddpm = DDPM((1,), schedule, variance=variance, network=lambda x, t: 0 * x, prediction="data")
    beta_1 = schedule.betas[0].item()
    assert ddpm.reverse(torch.ones(1, 1), 1).variance.item() == pytest.approx(beta_1)
    scored = ddpm.elbo(torch.zeros(1, 1)).terms["reconstruction"].item()
    assert scored == pytest.approx(stats.norm(0, beta_1**0.5).logpdf(0), rel=1e-5)
    assert_mean(ddpm.sample(5000, sampler="ancestral") ** 2, beta_1)


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_on_integers_the_roads_agree_and_stay_under_the_mass(clip, prediction):
    options = {"likelihood": "discretized", "levels": 3, "prediction": prediction, "clip": clip}
    ddpm = DDPM((1,), Schedule(BETAS), network=Slope(0.8), **options)
    draws = ddpm.sample(200_000)
    for level in range(3):
        x = torch.full((2000, 1), float(level), dtype=torch.float64)
        estimate = ddpm.elbo(x, samples=50).value
        assert estimate.mean().exp() < (draws == level).double().mean()
        for road in ("bridge", "one step"):
            values = [ROADS[road](ddpm, x).item() for _ in range(25)]
            assert_mean(values, estimate.mean(), slack=5 * estimate.std() / len(x) ** 0.5)


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_clipping_is_the_bridge_to_a_clamped_estimate(prediction):
    schedule, x_t = Schedule(BETAS), torch.linspace(-9, 9, 50, dtype=torch.float64)[:, None]
    network = exact_denoiser(schedule, prediction=prediction)
    options = {"likelihood": "discretized", "prediction": prediction, "clip": True}
    ddpm = DDPM((1,), schedule, network=network, **options).double()
    estimate = exact_denoiser(schedule, prediction="data")(x_t, torch.tensor([3]))
    expected = schedule.bridge(x_t, estimate.clamp(-1, 1), 2, 3).mean
    torch.testing.assert_close(ddpm.reverse(x_t, 3).mean, expected)


def test_annealing_weights_the_same_terms_in_both_pairs():
    ddpm = DDPM((1,), Schedule(BETAS), network=Slope(0.8))
    x = torch.full((5000, 1), 1.5, dtype=torch.float64)

    def loss(*pair):
        return Trace_ELBO().loss(*pair, x, beta=0.3) / len(x)

    pairs = (ddpm.model, ddpm.guide), (ddpm.step_model, ddpm.step_guide)
    assert_mean([loss(*pairs[0]) - loss(*pairs[1]) for _ in range(25)], 0)


def test_a_network_gets_float_steps_unless_it_needs_whole_ones():
    seen = []

    def network(x_t, t):
        seen.append((t.dtype, t.tolist()))
        return x_t

    x = torch.zeros(2, 1)
    DDPM((1,), network=network).predict_noise(x, 2.5)
    whole = DDPM((1,), network=network, whole_steps=True)
    whole.predict_noise(x, torch.tensor([1, 1000]))
    assert seen == [(torch.float32, [2.5, 2.5]), (torch.long, [1, 1000])]
    with pytest.raises(ValueError, match="whole steps"):
        whole.predict_noise(x, 2.5)


def test_step_kl_refuses_the_decoders_step():
    x = torch.randn(3, 2)
    with pytest.raises(ValueError, match="steps from 2 to 6"):
        small("DDPM", x).step_kl(x, 1, x)


def test_a_schedule_with_no_signal_left_is_refused_only_where_it_must_be():
    schedule, x = Schedule([0.5] * 4000), torch.randn(2, 2)
    assert probgen.DDPM((2,), schedule).elbo(x).value.isfinite().all()
    with pytest.raises(ValueError, match="loses the signal"):
        probgen.DDPM((2,), schedule, prediction="noise")
