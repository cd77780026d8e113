"""The properties of sampling.md."""

import math
from dataclasses import replace

import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import special

from derivations import oracles
from derivations.cases import (
    Diffusion,
    claim,
    diffusions,
    exact_draws,
    factor_models,
    fixed_decoder,
    ladders,
    ordinary_betas,
    toy,
    unit_vae,
    unmet,
)
from derivations.compare import (
    DRAWS,
    apart,
    close,
    constant_noise,
    floats,
    mean_is,
    moments_are,
    tensor,
)
from derivations.oracles import mp
from probgen import DDPM, Schedule
from probgen.seeding import seeded
from probgen.testing import GaussianMixture
from probgen.testing.strategies import (
    betas,
    gaussian_mixtures,
    quiet_schedule,
    reals,
    scales,
    tensors,
)


def same_moments(draws, law, size):
    """Draws have the law's mean and covariance. `size` bounds the terms that make a draw."""
    spread = np.sqrt(floats(law.cov.diagonal()))
    close(draws.mean(0), law.mean, size)
    reach = np.outer(size + 0 * spread, spread + 1e-14 * size)
    close(np.cov(draws.T, ddof=0), law.cov, reach + reach.T)


@claim("V13")
@given(factor_models())
def test_decoding_a_prior_draw_gives_the_models_law(case):
    model, law = case.build(), case.oracle.joint[case.oracle.x]
    same_moments(exact_draws(model), law, 20)
    moments_are(model.sample(DRAWS // 10, seed=0), law.mean, law.cov.diagonal())


@claim("V13")
@given(ladders(min_depth=2))
def test_so_does_walking_down_a_hierarchy(case):
    same_moments(exact_draws(case.model, case.context)[:, :1], case.oracle.joint[0], 100)


@claim("V13")
@given(tensors((2,), reals(3)))
@example(tensor([0, 40]))
def test_a_bernoulli_decoder_draws_its_probabilities(logits):
    with seeded(0):
        mean_is(fixed_decoder(logits, "bernoulli").sample((DRAWS,)), special.expit(floats(logits)))


@unmet("V13")
def test_without_the_decoders_noise_the_spread_is_too_small():
    case = unit_vae()
    apart(exact_draws(case.model, mean=True).var(), case.oracle.joint[0].v, 0.99)


def growth(case):
    """A bound on the terms that make a state: each step can multiply by 3 / sqrt(alpha)."""
    return 10 * np.prod(3 / np.sqrt(1 - np.array(case.plain.betas)))


@claim("D45")
@given(diffusions())
def test_the_sampler_walks_the_models_own_chain(case):
    path = exact_draws(case.model, case.context, trajectory=True)[::-1, :, 0].T
    same_moments(path, case.oracle.joint, growth(case))


@claim("D45")
@given(diffusions(steps=ordinary_betas(3, 6)), st.integers(1, 3))
@example(toy(betas=(0.1, 0.2, 0.3, 0.4, 0.5)), 3)
def test_a_short_sampler_takes_the_same_step_across_a_stride(case, steps):
    T = case.plain.depth
    visited = {1: [0, T], 2: [0, 1, T], 3: [0, 1, T - round((T - 1) / 2), T]}[steps]
    law = oracles.top_down(
        oracles.normal(0, 1), lambda i, x: case.oracle.move(x, visited[i + 1], visited[i]), steps
    )
    path = exact_draws(case.model, case.context, steps=steps, trajectory=True)[::-1, :, 0].T
    same_moments(path, law, growth(case))


@claim("D45")
@given(reals(3), scales(0.3, 3), st.sampled_from(["beta", "posterior"]))
def test_with_the_best_denoiser_a_long_chain_draws_the_data(mean, variance, kind):
    schedule = Schedule.cosine(60)
    draws = exact_draws(
        GaussianMixture([1], [[mean]], [[[variance]]]).ddpm(schedule, variance=kind),
        sampler="ancestral",
    )
    # Starting at N(0, 1) pulls the mean in by a share of about alpha-bar * variance. A step's true
    # variance lies between the two choices for narrower data, and misses both by O(1 / T).
    assert abs(draws.mean() - mean) <= 1e-4 * variance * abs(mean) + 1e-9
    assert abs(math.log(draws.var() / variance)) < 8 / 60


@claim("D45")
@given(ordinary_betas(), reals(2), scales(), st.sampled_from(["beta", "posterior"]))
def test_real_noise_gives_the_same_moments(betas, mean, variance, kind):
    oracle = replace(oracles.best_diffusion(betas, mean, variance), variance=kind)
    draws = Diffusion(oracle, torch.zeros(1, 1)).model.sample(DRAWS // 5, seed=0)
    moments_are(draws, oracle.joint[0].m, oracle.joint[0].v)


@unmet("D45")
def test_a_chain_that_stops_short_of_noise_draws_other_data():
    apart(exact_draws(toy(mean=3).model).mean(), 3, 1)


@claim("D46")
@given(betas(max_steps=1), reals(1000), reals(4))
def test_the_true_noise_undoes_the_first_step(betas, x_0, noise):
    kernel, schedule = oracles.forward_chain(betas).of(1, {0: x_0}), quiet_schedule(betas)

    def network(x_1, t):  # The noise that took x_0 to x_1, wherever x_1 is.
        return (x_1 - float(kernel.m)) / float(mp.sqrt(kernel.v))

    model, size = (
        DDPM(1, schedule, network=network).double(),
        (5 + abs(x_0)) / math.sqrt(1 - betas[0]),
    )
    close(model.reverse(tensor([kernel.at(noise)]), 1).mean, x_0, size)
    close(exact_draws(model, mean=True), x_0, size)


@claim("D46")
@given(reals(3), st.sampled_from(["noise", "data", "velocity"]))
@example(0.9999, "data")
def test_clipping_keeps_the_estimate_of_the_data_in_range(x_0, prediction):
    point = GaussianMixture([1], [[x_0]], [[[1e-30]]])
    options = {"likelihood": "discretized", "levels": 201, "clip": True, "prediction": prediction}
    model = point.ddpm(quiet_schedule([1e-12, 0.5, 0.5]), **options)
    level = round(100 * (np.clip(x_0, -1, 1) + 1))
    assert np.abs(exact_draws(model) - 100 * (np.clip(x_0, -1, 1) + 1)).max() <= 0.501
    path = exact_draws(model, trajectory=True)[:, :, 0] / 100 - 1
    clipped = oracles.forward_chain([1e-12, 0.5, 0.5]).of(2, {0: np.clip(x_0, -1, 1), 3: 0})
    close(path[1].mean(), clipped.m, 100)
    assert abs(path[-1].mean() * 100 + 100 - level) <= 1


@claim("V13")
@given(gaussian_mixtures(max_parts=1), gaussian_mixtures())
def test_a_mixture_draws_a_part_and_then_a_gaussian(single, mixture):
    law = oracles.Gaussian(oracles.exact(single.means[0]), oracles.exact(single.covariances[0]))
    same_moments(exact_draws(single), law, 20)
    mean_is(mixture.sample(DRAWS // 10, seed=0), mixture.weights @ mixture.means)
    with constant_noise(2):  # Two standard deviations along every axis.
        close(law.logpdf(single.sample(1)), law.logpdf(law.mean) - 2 * single.dim, 1e4)


@claim("V13")
def test_many_rows_are_drawn_in_chunks_each_with_its_context():
    case = toy(context=0.0)
    context = torch.linspace(0, 1, 5000, dtype=torch.float64)
    with constant_noise(0):
        drawn = case.model.sample(5000, context)
    close(drawn[:, 0], context * float(toy(context=1.0).oracle.joint[0].m), 10)
