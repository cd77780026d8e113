"""`posterior` with a latent for each group: draws, evidence and leave-one-group-out."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from probgen.bayes.model import structure
from probgen.testing import LinearGaussian
from tests.bayes.exact import (
    SCHOOLS,
    Subjects,
    Y,
    assert_expectation,
    assert_posterior,
    by_quadrature,
    exact_schools,
    run,
    schools,
)


@pytest.mark.parametrize("n", [12, 300])
def test_subjects_under_a_learned_prior_indexed_outside_their_plate(n):
    data = Subjects.simulate(n)
    idata = run(data.model, LinearGaussian(data.basis, 0, 0.1).vae())
    facts, draws = idata.posterior.attrs, idata.posterior
    assert f"{n} groups in 'subject' with 3 latents each" in facts["method_note"]
    assert draws["curve"].dims[2] == "subject"
    for name, exact in zip(("effect", "noise"), data.exact(), strict=True):
        assert_posterior(idata, name, *exact)
    assert abs(facts["log_evidence"] - exact[2]) < 0.1

    found = idata.group_log_likelihood["y"]
    shared = (draws[name].sel(draw=found.draw).values for name in ("effect", "noise"))
    assert facts["group_log_likelihood_stderr"] < 0.05
    gap = found.values - data.log_likelihoods(*shared)
    assert np.sqrt((gap**2).mean()) < 2 * facts["group_log_likelihood_stderr"]


@pytest.mark.parametrize("centred", [True, False])
def test_eight_schools(centred):
    sigma, y = SCHOOLS
    idata, (mean, variance, evidence) = run(schools, sigma, y, centred), exact_schools(sigma, y)
    idata.posterior["log_tau"] = np.log(idata.posterior["tau"])
    assert_posterior(idata, "log_tau", mean, variance, evidence)
    assert not idata.sample_stats["diverging"].any()


@pytest.mark.parametrize("method", ["auto", "smc"])
def test_a_beta_binomial_funnel_under_a_heavy_tailed_prior(method):
    counts = dist.BetaBinomial(2.4, 14.0, 25).sample((40,))

    def model():
        size = pyro.sample("size", dist.Pareto(1.0, 0.5))
        with pyro.plate("litter", 40):
            rate = pyro.sample("rate", dist.Beta(0.15 * size, 0.85 * size))
            pyro.sample("y", dist.Binomial(25, rate), obs=counts)

    def log_density(log_size):
        law = stats.betabinom(25, *np.exp(log_size) * np.array([0.15, 0.85]))
        return law.logpmf(counts).sum() + stats.expon(0, 2).logpdf(log_size)

    top, idata = log_density(3), run(model, method=method)
    mean, variance, mass = by_quadrature(lambda v: math.exp(log_density(v) - top), 0, 20)
    idata.posterior["log_size"] = np.log(idata.posterior["size"])
    assert_posterior(idata, "log_size", mean, variance, top + mass)


def test_measurement_error_with_a_latent_for_each_observation():
    truth = torch.randn(150)
    x, y = truth + 0.5 * torch.randn(150), 0.8 * truth + 0.3 * torch.randn(150)

    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("row", 150):
            true = pyro.sample("true", dist.Normal(0.0, 1.0))
            pyro.sample("x", dist.Normal(true, 0.5), obs=x)
            pyro.sample("y", dist.Normal(slope * true, 0.3), obs=y)

    def log_density(b):
        pair = stats.multivariate_normal(cov=[[1.25, b], [b, b**2 + 0.09]])
        return pair.logpdf(torch.stack([x, y], 1)).sum() + stats.norm.logpdf(b)

    top = log_density(0.8)
    mean, variance, mass = by_quadrature(lambda b: math.exp(log_density(b) - top), 0.4, 1.3)
    assert_posterior(run(model), "slope", mean, variance, top + mass)


def test_crossed_effects():
    row, column = torch.randint(60, (600,)), torch.randint(15, (600,))
    design = np.hstack([np.ones((600, 1)), np.eye(60)[row], np.eye(15)[column]])
    y = torch.tensor(design).float() @ torch.randn(76) + torch.randn(600)

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("row", 60):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))
        with pyro.plate("column", 15):
            b = pyro.sample("b", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean + a[row] + b[column], 1), obs=y)

    covariance = np.linalg.inv(np.eye(76) + design.T @ design)
    means, variances = covariance @ design.T @ y.numpy(), covariance.diagonal()
    evidence = stats.multivariate_normal(cov=design @ design.T + np.eye(600)).logpdf(y)
    idata = run(model)
    for name, cells in {"mean": 0, "a": slice(1, 61), "b": slice(61, None)}.items():
        assert_posterior(idata, name, means[cells], variances[cells], evidence)


def walk():
    with pyro.plate("time", 6):
        steps = pyro.sample("steps", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(steps.cumsum(0), 1), obs=Y)


def assert_walk(idata):
    sums = np.tri(6)
    covariance = np.linalg.inv(np.eye(6) + sums.T @ sums)
    evidence = stats.multivariate_normal(cov=sums @ sums.T + np.eye(6)).logpdf(Y)
    mean = covariance @ sums.T @ Y.numpy()
    assert_posterior(idata, "steps", mean, covariance.diagonal(), evidence)
    assert "groups in" not in idata.posterior.attrs["method_note"]


def test_a_plate_whose_entries_are_dependent_is_one_block():
    assert_walk(run(walk))


def test_groups_that_the_probes_took_for_independent_are_given_up(monkeypatch):
    def credulous(terms, base, other, members, n):
        return torch.arange(6).repeat(2)

    monkeypatch.setattr(structure, "_owners", credulous)
    idata = run(walk)
    assert_walk(idata)
    assert "proved dependent" in idata.posterior.attrs["method_note"]


def test_groups_in_a_loop_and_one_with_no_data():
    def model():
        m = pyro.sample("m", dist.Normal(0.0, 1.0))
        for i in pyro.plate("unit", 4):
            own = pyro.sample(f"own_{i}", dist.Normal(m, 1.0))
            if i < 3:
                pyro.sample(f"y_{i}", dist.Normal(own, 1.0), obs=Y[i])

    idata, mean = run(model), float(Y[:3].sum()) / 5
    evidence = stats.multivariate_normal(cov=1 + 2 * np.eye(3)).logpdf(Y[:3])
    assert_posterior(idata, "own_3", mean, 1 + 2 / 5, evidence)
    assert_expectation(idata.posterior["m"], mean)
