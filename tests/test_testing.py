"""`probgen.testing` passes what is right, and shows a small counter-example for what is not."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from scipy import stats

import probgen
from probgen.testing import (
    GaussianMixture,
    LinearGaussian,
    check_likelihood,
    check_pair,
    check_schedule,
    strategies,
)
from tests.helpers import assert_moments, small

LINEAR = LinearGaussian([[1.0, 0.5], [-1.0, 2.0], [0.0, 1.0]], [1.0, 2.0, 3.0], 0.7)
QUICK = {"draws": 50, "examples": 3}


@settings(max_examples=20, derandomize=True, deadline=None)
@given(strategies.schedules(50), strategies.gaussian_mixtures())
def test_generated_schedules_and_mixtures_make_working_models(schedule, mixture):
    assert mixture.ddpm(schedule).elbo(mixture.sample(2, seed=0), seed=0).value.isfinite().all()


@pytest.mark.parametrize("name", ["linear", "cosine", "geometric"])
def test_named_schedules_pass(name):
    make = getattr(probgen.Schedule, name)
    check_schedule(make, examples=10)
    check_schedule(make(7))
    check_schedule(make(7).betas.numpy())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda T: np.linspace(1e-4, 0.02, T), r"stops short(.|\n)*timesteps = 1$"),
        (
            lambda T: np.linspace(0.1 / T, 20 / T, T + 1)[1:],
            r"between 0 and 1(.|\n)*timesteps = 1$",
        ),
        (lambda T: probgen.Schedule.cosine(min(T, 300)), r"has 300(.|\n)*timesteps = 301$"),
        (np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)), "alpha-bars"),
        ([1e-100, 0.99999], r"float32 loses step 1"),
    ],
)
def test_a_faulty_schedule_is_shrunk(make, message):
    with pytest.raises(AssertionError, match=message):
        check_schedule(make)


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda out: dist.Normal(1000 * out, 1e-3),
        lambda out: dist.Laplace(out, 2),
        lambda out: dist.Cauchy(out, 1),
        lambda out: dist.StudentT(2.0, out, 1),
        lambda out: dist.LogNormal(out, 2),
        lambda out: dist.Gamma(out.new_tensor(0.5), out.exp()),
        lambda out: dist.Beta(1 + out.exp(), 2),
        lambda out: dist.Gamma(out.exp(), 1.0),
        lambda out: dist.Beta(2.0, out.exp()),
        lambda out: dist.Bernoulli(logits=4 * out),
        lambda out: dist.Poisson(out.exp()),
        lambda out: dist.Binomial(10, logits=out),
        lambda out: dist.NegativeBinomial(2, logits=out),
        lambda out: dist.Categorical(logits=out * torch.arange(3)),
        lambda out: (
            probgen.VAE(1, 1, likelihood="continuous_bernoulli", decoder=lambda z: z)
            .double()
            .decode(out[None])
        ),
    ],
)
def test_true_likelihoods_pass(likelihood):
    check_likelihood(likelihood, examples=8)


def test_a_likelihood_may_take_several_outputs():
    check_likelihood(dist.Normal, st.tuples(strategies.reals(), strategies.scales()), examples=5)


class NoConstant(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + math.log(1.001)


class VarianceAsScale(dist.Normal):
    def sample(self, shape=()):
        return dist.Normal(self.loc, self.variance).sample(shape)


class WrongMean(dist.LogNormal):
    mean = property(lambda self: self.loc.exp())


class Grey(dist.Bernoulli):
    support = dist.constraints.unit_interval


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        (lambda out: NoConstant(out, 1), r"mass 1.001,(.|\n)*output = 0.0$"),
        (lambda out: VarianceAsScale(out, 1.2), "sample and log_prob disagree"),
        (lambda out: WrongMean(out, 0.4), "stated mean"),
        (lambda out: Grey(logits=out), r"mass 0.5,(.|\n)*output = 0.0$"),
        (lambda out: dist.Normal(out.detach(), 1), "no gradient"),
        (lambda out: dist.Normal(out.abs().sqrt(), 1), "gradient of log_prob is NaN"),
        (lambda out: dist.Poisson(out + 2), r"output = -2.0$"),
    ],
)
def test_a_faulty_likelihood_is_shrunk(likelihood, message):
    with pytest.raises(AssertionError, match=message):
        check_likelihood(likelihood)


def test_an_exact_pair_passes():
    rows = strategies.rows((3,))
    check_pair(LINEAR.model, LINEAR.guide, rows, log_evidence=LINEAR.log_prob, exact=True, **QUICK)


@pytest.mark.parametrize("family", ["VAE", "HierarchicalVAE", "DDPM"])
def test_our_own_pairs_pass(family):
    x, labels = torch.randn(4, 2), torch.tensor([0, 1, 0, 1])
    model = small(family, x, labels, timesteps=3)
    check_pair(model.model, model.guide, (x, labels), **QUICK)


@pytest.mark.parametrize("auto", [AutoNormal, AutoMultivariateNormal])
def test_an_autoguide_passes_and_the_store_is_left_alone(auto):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(pyro.param("centre", torch.zeros(())), 1))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mean, 1), obs=y)

    pyro.param("mine", torch.ones(()))
    check_pair(model, auto(model), strategies.rows((), dtype=torch.float32), **QUICK)
    assert list(pyro.get_param_store()) == ["mine"]


def two_levels(y):
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    b = pyro.sample("b", dist.Normal(a, 1.0))
    pyro.sample("y", dist.Normal(b, 1.0), obs=torch.tensor(y))


def backwards(y):
    b = pyro.sample("b", dist.Normal(0.0, 3.0))
    pyro.sample("a", dist.Normal(b, 0.1))


def summed(y):
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(z.sum(), 1.0), obs=torch.tensor(y))


def one_site(y):
    pyro.sample("z", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    ("model", "guide", "message"),
    [
        (two_levels, one_site, r"latent sites are \['a', 'b'\]"),
        (two_levels, backwards, "TraceMeanField_ELBO gives"),
        (summed, one_site, "for the same one by one"),
        (summed, lambda y: pyro.sample("z", dist.Normal(torch.zeros(2), 1)), "shapes"),
    ],
)
def test_a_faulty_pair_is_shrunk(model, guide, message):
    with pytest.raises(AssertionError, match=message + r"(.|\n)*data = 0.0$"):
        check_pair(model, guide, strategies.reals(), examples=3)


def test_a_bound_must_lie_below_the_evidence_and_an_exact_one_on_it():
    x, vae = LINEAR.sample(2, seed=0), LINEAR.vae()
    check_pair(vae.model, vae.guide, x, log_evidence=LINEAR.log_prob, **QUICK)
    with pytest.raises(AssertionError, match="not the posterior"):
        check_pair(vae.model, vae.guide, x, log_evidence=LINEAR.log_prob, exact=True, **QUICK)
    with pytest.raises(AssertionError, match="no lower bound"):
        check_pair(LINEAR.model, LINEAR.guide, x, log_evidence=lambda x: LINEAR.log_prob(x) - 0.01)


def test_the_mixture_is_what_scipy_says():
    means, covariances = [[0.0, 1.0], [3.0, -1.0]], [[[1, 0.5], [0.5, 1]], [[0.2, 0], [0, 2]]]
    mixture = GaussianMixture([1, 3], means, covariances)
    x = mixture.sample(100_000, seed=0)
    parts = [
        stats.multivariate_normal(*part).pdf(x) for part in zip(means, covariances, strict=True)
    ]
    assert np.allclose(mixture.log_prob(x), np.log(0.25 * parts[0] + 0.75 * parts[1]))
    assert_moments(x, [2.25, -0.5], [0.4 + 9 * 3 / 16, 1.75 + 4 * 3 / 16])


@pytest.mark.parametrize(
    "build",
    [
        lambda: GaussianMixture([1], [0.0], [1.0]),
        lambda: GaussianMixture([1], [[0.0]], [[[-1.0]]]),
        lambda: LinearGaussian([1.0, 2.0]),
        lambda: LINEAR.log_prob(torch.zeros(3)),
    ],
)
def test_exact_models_refuse_bad_arguments(build):
    with pytest.raises(ValueError, match=r"shape|positive definite"):
        build()
