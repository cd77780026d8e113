"""Discrete latents, against sums over all their values."""

import itertools
import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, TraceEnum_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import special, stats

import probgen
from probgen.testing import LinearGaussian
from tests.bayes.exact import (
    Y,
    assert_chance,
    assert_evidence,
    assert_expectation,
    assert_posterior,
    on_grid,
    run,
)


def labelled(y, **infer):
    shift = pyro.sample("shift", dist.Normal(2.0, 1.0))
    with pyro.plate("row", len(y)):
        label = pyro.sample("label", dist.Bernoulli(0.3), infer=infer)
        pyro.sample("y", dist.Normal(label * shift, 1.0), obs=y)


def exact_labelled(y):
    """Return the shift's mean, variance and log evidence, and each label's chance."""
    shift, step = np.linspace(-4, 8, 1201, retstep=True)
    one = 0.3 * stats.norm.pdf(y.numpy(), shift[:, None])
    both = one + 0.7 * stats.norm.pdf(y.numpy())
    log_mass = np.log(both).sum(1) + stats.norm(2).logpdf(shift) + math.log(step)
    return on_grid(shift, log_mass), special.softmax(log_mass) @ (one / both)


def rows(n):
    return torch.randn(n) + 2.5 * (torch.rand(n) < 0.3)


@pytest.mark.parametrize("infer", [{}, {"enumerate": "parallel"}])
def test_a_label_for_each_row(infer):
    y = rows(200)
    idata, (shift, chances) = run(labelled, y, model_kwargs=infer), exact_labelled(y)
    assert_posterior(idata, "shift", *shift)
    assert_chance(idata.posterior["label"], chances)
    drawn = idata.posterior["shift"].values[..., None]
    marginal = np.log(0.3 * stats.norm.pdf(y, drawn) + 0.7 * stats.norm.pdf(y))
    assert idata.log_likelihood["y"].values == pytest.approx(marginal, abs=1e-4)


@pytest.mark.parametrize("fit", ["nuts", "svi"])
def test_to_arviz_draws_what_a_fit_enumerated(fit):
    y = rows(30)

    def model():
        labelled(y, enumerate="parallel")

    if fit == "nuts":
        fitted = MCMC(NUTS(model), 300, 50, disable_progbar=True)
        fitted.run()
    else:
        fitted = AutoNormal(pyro.poutine.block(model, hide=["label"]), init_scale=0.3)
        svi = SVI(model, fitted, pyro.optim.Adam({"lr": 0.01}), TraceEnum_ELBO(max_plate_nesting=1))
        for _ in range(300):
            svi.step()
    found = probgen.to_arviz(model, fitted, draws=300, seed=0).posterior
    one = 0.3 * stats.norm.pdf(y, found["shift"].values[..., None])
    assert found["label"].dims == ("chain", "draw", "row")
    chance = one / (one + 0.7 * stats.norm.pdf(y))
    surprise = (found["label"].values - chance).sum((0, 1))
    assert (abs(surprise) < 5 * np.sqrt((chance * (1 - chance)).sum((0, 1))) + 2).all()


def test_a_change_point():
    counts = torch.poisson(torch.where(torch.arange(100) < 40, 3.0, 1.5))

    def model():
        when = pyro.sample("when", dist.Categorical(torch.ones(100)))
        early, late = (pyro.sample(name, dist.Exponential(0.5)) for name in ("early", "late"))
        with pyro.plate("year", 100) as year:
            pyro.sample("counts", dist.Poisson(torch.where(year < when, early, late)), obs=counts)

    def marginal(some):  # The gamma integral.
        total, n = float(some.sum()), len(some)
        constant = math.log(0.5) - float((some + 1).lgamma().sum())
        return constant + math.lgamma(1 + total) - (1 + total) * math.log(0.5 + n)

    log_mass = np.array([marginal(counts[:k]) + marginal(counts[k:]) for k in range(100)])
    idata = run(model)
    assert_evidence(idata, special.logsumexp(log_mass) - math.log(100))
    assert_chance(
        idata.posterior["when"].values[..., None] == range(100), special.softmax(log_mass)
    )


@pytest.mark.parametrize(
    ("way", "centre", "y"), [("where", 1.0, 0.7), ("branch", 1.0, 0.7), ("threshold", 5.0, 5.0)]
)
def test_a_choice_between_two_learned_priors(way, centre, y):
    a, b = (LinearGaussian(torch.ones(1, 1), sign * centre, 1.0).vae() for sign in (-1, 1))

    def model():
        if way == "threshold":
            second = pyro.sample("s", dist.Normal(0.0, 1.0)) > 0
        else:
            second = pyro.sample("s", dist.Bernoulli(0.5)) > 0
        if way == "where":
            x = torch.where(second, b.prior("b"), a.prior("a"))
        else:
            x = (b if second else a).prior("x")
        pyro.sample("y", dist.Normal(x[0], 1.0), obs=torch.tensor(y))

    idata, each = run(model, draws=400), stats.norm([-centre, centre], 3**0.5).pdf(y)
    assert_chance(idata.posterior["s"] > 0, each[1] / each.sum())
    assert_evidence(idata, math.log(each.mean()))


def test_a_count_with_no_upper_limit():
    def model():
        n = pyro.sample("n", dist.Poisson(20.0))
        pyro.sample("seen", dist.Binomial(n, 0.3), obs=torch.tensor(9.0))

    # The unseen part of a thinned Poisson count is independent of the seen one.
    assert_posterior(run(model), "n", 9 + 14, 14, stats.poisson(6).logpmf(9))


def test_labels_too_entangled_to_sum_out():
    x = torch.randn(40, 12)
    y = x[:, :3].sum(1) / 2 + torch.randn(40)

    def model():
        with pyro.plate("covariate", 12):
            used = pyro.sample("used", dist.Bernoulli(0.3))
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(slope * x @ used, 1.0), obs=y)

    every = np.array(list(itertools.product([0, 1], repeat=12)))
    sums, seen = every @ x.double().numpy().T, y.double().numpy()
    precision, pull = 1 + (sums**2).sum(1), sums @ seen
    log_mass = stats.bernoulli(0.3).logpmf(every).sum(1) + stats.norm.logpdf(seen).sum()
    log_mass += (pull**2 / precision - np.log(precision)) / 2
    idata, weights = run(model), special.softmax(log_mass)
    assert "Gibbs" in idata.posterior.attrs["method_note"]
    assert_chance(idata.posterior["used"], weights @ every)
    assert_expectation(idata.posterior["slope"], weights @ (pull / precision))
    assert_evidence(idata, special.logsumexp(log_mass))


def test_only_discrete_latents_give_an_exact_evidence():
    def model():
        k = pyro.sample("k", dist.Categorical(torch.tensor([0.2, 0.3, 0.5])))
        pyro.sample("y", dist.Normal(torch.tensor([0.0, 1, 2])[k], 1), obs=Y)

    mass = [0.2, 0.3, 0.5] * stats.norm.pdf(Y[:, None], [0, 1, 2]).prod(0)
    idata = run(model)
    assert_chance(idata.posterior["k"].values[..., None] == range(3), mass / mass.sum())
    assert idata.posterior.attrs["log_evidence"] == pytest.approx(math.log(mass.sum()))
