"""R-hat and effective sample sizes against ArviZ's, and what `converged` demands."""

import os
import signal
import tracemalloc
import warnings

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.signal import lfilter

from probgen.bayes import diagnostics
from probgen.bayes.budget import Budget
from probgen.bayes.mcmc import run as mcmc
from probgen.bayes.smc import mutation
from probgen.bayes.smc import run as smc
from tests.bayes.exact import SCHOOLS, Y, normal, run, schools

CHAINS = {
    "independent": lambda x: x,
    "sticky": lambda x: lfilter([1], [1, -0.95], x, axis=1),
    "antithetic": lambda x: lfilter([1], [1, 0.8], x, axis=1),
    "apart": lambda x: x + np.arange(len(x))[:, None, None],
    "of unequal spread": lambda x: x * np.arange(1, len(x) + 1)[:, None, None],
    "heavy-tailed": lambda x: 1 / x,
    "tied": np.round,
    "copied": lambda x: x.repeat(3, 1),
}


@pytest.mark.parametrize("shape", [(4, 1000), (2, 101), (8, 12)])
@pytest.mark.parametrize("kind", CHAINS)
def test_they_equal_arvizs(kind, shape):
    draws = CHAINS[kind](np.random.default_rng(0).normal(size=(*shape, 5)))
    dataset = az.convert_to_dataset(draws)
    expected = (
        az.rhat(dataset),
        az.ess(dataset, method="bulk"),
        az.ess(dataset, method="tail", prob=(0.05, 0.95)),
    )
    for found, theirs in zip(diagnostics.by_cell(draws), expected, strict=True):
        assert found == pytest.approx(theirs["x"].values, rel=1e-4)


def test_their_memory_is_below_that_of_the_draws():
    draws = torch.randn(4, 2000, 1024)
    tracemalloc.start()
    diagnostics.diagnose({"x": draws})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < draws.nbytes


def test_the_reported_figures_are_arvizs_worst():
    idata = run(schools, *SCHOOLS)
    facts, worst = idata.posterior.attrs, az.summary(idata, round_to="none")
    assert worst["r_hat"].max() - 1e-4 <= facts["r_hat"] <= 1.01
    assert 400 <= facts["ess"] <= worst["ess_bulk"].min() + 1
    assert (
        400
        <= facts["ess_tail"]
        <= az.ess(idata, method="tail", prob=(0.05, 0.95)).to_dataset().min().to_dataarray().min()
        + 1
    )


def unconverged(message, model, *args, **options):
    with pytest.warns(UserWarning, match=f"do not trust.*{message}"):
        idata = run(model, *args, **options)
    assert not idata.posterior.attrs["converged"]
    assert not idata.posterior.attrs["evidence_reliable"]
    return idata


def test_too_few_draws_or_chains_are_not_convergence():
    unconverged("too few.*draws=400", normal, draws=20)
    unconverged("One chain", normal, chains=1)


def test_a_run_that_is_cut_short_says_so():
    idata = unconverged("cut short.*max_seconds", normal, Y.repeat(100), max_seconds=1e-3)
    assert idata.posterior.attrs["ess"] <= len(np.unique(idata.posterior["m"]))
    assert np.isnan(idata.posterior.attrs["log_evidence"])


def test_modes_that_hmc_cannot_cross_are_reported_with_a_remedy(monkeypatch):
    monkeypatch.setattr(mcmc, "MAX_THINNING", 2)

    def model():
        v = pyro.sample("v", dist.Normal(torch.zeros(40), 1).to_event(1))
        pyro.sample("y", dist.Normal(v.sum() ** 2 / 40, 0.05), obs=torch.tensor(4.0))

    idata = unconverged('different places.*method="smc"', model, method="hmc")
    assert np.isnan(idata.posterior.attrs["log_evidence"])


def test_an_improper_posterior_is_blamed_on_its_prior(monkeypatch):
    monkeypatch.setattr(mcmc, "MAX_THINNING", 2)

    def model():
        slope = pyro.sample("slope", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.sample("y", dist.Bernoulli(logits=slope * Y), obs=(Y > 0).float())

    unconverged("'slope'.* proper prior", model, method="hmc")


def test_divergences_are_counted_located_and_fail_the_run(monkeypatch):
    monkeypatch.setattr(mcmc, "MAX_RETRIES", 0)
    monkeypatch.setattr(mcmc, "MAX_THINNING", 2)

    def funnel():  # Written so that it cannot be non-centred.
        log_scale = pyro.sample("log_scale", dist.Normal(0.0, 3.0))
        x = pyro.sample("x", dist.ImproperUniform(dist.constraints.real_vector, (), (5,)))
        pyro.factor("neck", dist.Normal(0.0, log_scale.exp()).log_prob(x).sum())

    idata = unconverged("divergent.*'log_scale' is small", funnel, method="hmc")
    assert idata.posterior.attrs["divergences"] == idata.sample_stats["diverging"].sum() > 0


def test_a_population_that_all_chains_leave_behind_alike_has_not_converged(monkeypatch):
    class Timid(mutation.CrankNicolson):
        def _steps(self, state, jitter):
            return torch.full_like(state.u[:, :1], 0.03)

    run_until_converged = mutation.Mutator.run_until_converged

    def lagging(mutator, density, particles, *args):
        mutator.moves = [Timid(1)]
        mutator.efficiency = dict.fromkeys(mutator.moves, 1.0)
        return run_until_converged(
            mutator, density, density.state(particles.u + lag, particles.codes), *args
        )

    monkeypatch.setattr(mutation.Mutator, "run_until_converged", lagging)
    monkeypatch.setattr(smc, "MAX_ROUNDS", 1)
    lag = 0.0
    with warnings.catch_warnings(action="ignore"):
        assert "drifting" not in run(normal, method="smc").posterior.attrs["convergence_note"]
    lag = 0.5
    unconverged("still drifting", normal, method="smc")


def test_ctrl_c_returns_the_draws_so_far(monkeypatch):
    add = mcmc._ThinnedTrace.add

    def interrupting(history, *args):
        add(history, *args)
        if len(history.kept) == 5:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(mcmc._ThinnedTrace, "add", interrupting)
    idata = unconverged("interrupted", normal)
    assert 5 <= idata.posterior.sizes["draw"] < 1000
    assert idata.posterior["m"].mean() == pytest.approx(float(Y.sum()) / 7, abs=0.1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_deadline_lifts_the_usual_limit_on_work():
    assert not Budget().allows(1e6)
    assert Budget(1e6).allows(1e6)


def test_progress_shows_what_is_left_and_the_method_chosen(capsys):
    run(normal, progress=True)
    shown = capsys.readouterr().err
    assert "posterior, sampling:" in shown
    assert "0/63" in shown
    assert "HMC, since the density has a gradient" in shown
