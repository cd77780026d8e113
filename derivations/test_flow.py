"""The properties of flow.md."""

import itertools
import math

import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import integrate, stats

from derivations import oracles
from derivations.cases import claim, diffusions, exact_draws, ordinary_betas, toy
from derivations.compare import close, constant_noise, floats, mean_is, tensor
from derivations.oracles import mp
from probgen import DDPM, Schedule
from probgen.maths.cells import Cells
from probgen.seeding import seeded
from probgen.testing import GaussianMixture
from probgen.testing.strategies import gaussian_mixtures, reals, scales, tensors
from probgen.training.denoising import StepObjective

PREDICTIONS = st.sampled_from(["noise", "data", "velocity"])
SCHEDULE = Schedule.cosine()


@claim("D50")
@given(diffusions(steps=ordinary_betas(3, 6)), reals(3))
@example(toy(betas=(0.1, 0.2, 0.3, 0.4, 0.5)), 1.0)
def test_ddim_noises_the_estimated_data_again_with_the_estimated_noise(case, z):
    oracle, T = case.oracle, case.plain.depth
    with constant_noise(z):
        path = case.model.sample(1, case.context, sampler="ddim", steps=3, trajectory=True)[:, 0, 0]
    steps, x = [T, T - round((T - 1) / 2), 1], [mp.mpf(z)]
    for t, s in itertools.pairwise(steps):
        x_0, noise = oracle.estimates(x[-1], t)
        x.append(oracle.noised(x_0, s, noise))
    close(path, [*x, oracle.p(0, x[-1]).at(z).item()], 1e4)


@claim("D51")
@given(gaussian_mixtures(max_dim=1), reals(2), PREDICTIONS, st.booleans())
def test_the_flow_carries_each_quantile_of_noise_to_that_of_the_data(mixture, z, prediction, whole):
    model = mixture.ddpm(SCHEDULE, prediction=prediction, whole_steps=whole)
    with constant_noise(z):
        x = model.sample(1, steps=150).item()
    parts = stats.norm(floats(mixture.means[:, 0]), floats(mixture.covariances[:, 0, 0]) ** 0.5)
    # The two ends are exact to first order in their angles, 0.0064, on a scale of 0.2 at the least.
    assert abs(floats(mixture.weights) @ parts.cdf(x) - stats.norm.cdf(z)) < (0.0064 / 0.2) ** 2 / 4


@claim("D51")
@given(tensors((4,), reals(2)), st.sampled_from([Schedule.cosine(50), Schedule.linear(20)]))
@example(tensor([1, -2, 2, 1]), Schedule.linear(20))
def test_the_solver_integrates_a_known_velocity_to_fourth_order(coefficients, schedule):
    speed = np.polynomial.Polynomial(floats(coefficients))
    left = np.cumprod(1 - floats(schedule.betas))
    (first, last), angles = np.arccos(np.sqrt(left[[0, -1]])), []

    def network(x_t, t):
        angles.append(float(schedule.alpha_bar(t[0]).sqrt().acos()))
        return 0 * x_t + speed(angles[-1])

    model = DDPM(1, schedule, network=network, prediction="velocity").double()
    with constant_noise(0):
        path = model.sample(1, sampler="ode", steps=20, trajectory=True)[:, 0, 0]
    close([angles[0], angles[-1]], [last, first], 100)
    ends = (math.pi / 2 - last) * speed(last) + first / 2 * speed(first)
    # A cubic is integrated exactly once four velocities are known. The first two stretches have
    # only two and three, so the oracle integrates the polynomials through those.
    early = [
        np.polynomial.Polynomial.fit(angles[:n], speed(np.array(angles[:n])), n - 1) for n in (2, 3)
    ]
    stretches = zip([*early, speed], angles[:3], [*angles[1:3], first], strict=True)
    close(path[-1], sum(integrate.quad(f, a, b)[0] for f, a, b in stretches) - ends, 1000)


@claim("D51")
@given(reals(2), scales(0.3, 3))
def test_with_mean_the_flow_ends_on_the_decoders_mean(mean, variance):
    model = GaussianMixture([1], [[mean]], [[[variance]]]).ddpm(SCHEDULE)
    path = exact_draws(model, mean=True, trajectory=True)[:, :3, 0]
    first_step = oracles.forward_chain(SCHEDULE.betas[:1].tolist(), mean, variance)
    close(path[-1], [first_step.of(0, {1: x}).m for x in path[-2]], 100)


@claim("D52")
@given(gaussian_mixtures())
def test_the_integrated_divergence_gives_the_datas_density(mixture):
    x = mixture.sample(2, seed=0)
    laws = zip(floats(mixture.means), floats(mixture.covariances), strict=True)
    density = floats(mixture.weights) @ [stats.multivariate_normal(*law).pdf(x) for law in laws]
    estimate = mixture.ddpm(SCHEDULE).log_likelihood(x)
    assert (np.abs(floats(estimate.value) - np.log(density)) <= 6 * floats(estimate.stderr)).all()
    assert (estimate.stderr < 0.03).all()


@claim("D52")
def test_random_probes_are_unbiased_for_the_divergence():
    covariance = 0.5 * np.eye(3) + 0.4
    model, x = GaussianMixture([1], [[0, 1, 2]], [covariance]).ddpm(SCHEDULE), torch.ones(2000, 3)
    estimate = model.log_likelihood(x, samples=2, seed=0)
    error = estimate.value - stats.multivariate_normal([0, 1, 2], covariance).logpdf(x[0])
    mean_is(error, 0)
    mean_is(error**2 - estimate.stderr**2, 0)


@claim("D52")
@given(reals(1), st.sampled_from([Schedule.cosine(), Schedule.linear(200)]), st.booleans())
@example(1.0, Schedule.linear(200), True)
@example(1e-200, Schedule.linear(200), False)
def test_a_constant_divergence_is_integrated_over_the_whole_flow(rate, schedule, whole):
    options = {"network": lambda x, t: rate * x, "prediction": "velocity", "whole_steps": whole}
    estimate = DDPM(1, schedule, **options).double().log_likelihood(tensor([[0], [1]]))
    # Below the first step the velocity fades in proportion to the angle, so half of that counts.
    length = math.pi / 2 - math.asin(math.sqrt(schedule.betas[0])) / 2
    exact = stats.norm.logpdf([0, 1], scale=math.exp(-rate * length))
    close(estimate.value[0], exact[0], 100)
    assert abs(estimate.value[1] - exact[1]) <= estimate.stderr[1]


@claim("D51")
@given(st.integers(1, 30), st.booleans())
@example(2, False)
@example(1, False)
def test_a_constant_velocity_is_exact_at_any_number_of_calls(calls, mean):
    model = DDPM(1, SCHEDULE, network=lambda x, t: 0 * x + 1, prediction="velocity").double()
    with constant_noise(0):
        path = model.sample(1, steps=calls, mean=mean, trajectory=True)[:, 0, 0]
    first = math.asin(math.sqrt(SCHEDULE.betas[0]))
    assert len(path) == calls + 1
    if calls == 1:  # A single call can only estimate x_0.
        close(path[-1], -math.sqrt(1 - np.prod(1 - floats(SCHEDULE.betas))))
    else:
        close(path[-2], first - math.pi / 2, 100)


@claim("D53")
@given(reals(2), st.sampled_from([0, 1, 2]) | scales())
@example(1.0, 0)
@example(1.0, 2)
def test_guidance_tilts_the_law_by_the_contexts_likelihood(mean, power):
    given, alone = (GaussianMixture([1], [[m]], [[[1]]]).denoiser(SCHEDULE) for m in (mean, 0))

    def network(x_t, t, label):
        return torch.where(label > 0, given(x_t, t), alone(x_t, t))

    model = DDPM(1, SCHEDULE, network=network, classes=1, guidable=True).double()
    with seeded(0):  # One batch of training, which withholds some labels.
        ones = torch.ones(4, 1).double()
        StepObjective(model, "noise", 1).training_cost(Cells.points(ones), ones)

    def tilted(x):
        return np.exp((1 - power) * stats.norm.logpdf(x) + power * stats.norm.logpdf(x, mean))

    grid = {"centres": 0, "scales": 3}
    expected = oracles.integrate(lambda x: x * tilted(x), **grid) / oracles.integrate(
        tilted, **grid
    )
    # The solver's error, at 24 calls on a velocity that is a sine of the angle.
    assert (
        abs(exact_draws(model, 0, guidance=power).mean() - expected) <= 2e-4 * abs(expected) + 1e-9
    )
