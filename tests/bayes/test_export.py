"""ArviZ's container."""

import warnings
from contextlib import nullcontext

import arviz as az
import matplotlib
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import AutoDelta, AutoNormalMessenger, init_to_value
from scipy import special, stats

import probgen
from tests.bayes.exact import SCHOOLS, Subjects, exact_schools, schools
from tests.helpers import assert_mean, small

matplotlib.use("agg")
X, Y = torch.linspace(-1, 1, 6), torch.tensor([-0.9, -0.2, -0.4, 0.5, 0.3, 1.1])
PRECISION = 1 + float(X @ X)
MEAN = float(X @ Y) / PRECISION


def line(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0, 1))
    with pyro.plate("point", len(x)):
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", slope * x), 1), obs=y)


def run(model, *args, **options):
    return probgen.posterior(model, *args, progress=False, **options)


def pointwise_loo(idata):
    loo = az.loo(idata, pointwise=True)
    return loo.elpd_i.values


def guide_with(scale):
    return lambda *args: pyro.sample("slope", dist.Normal(MEAN, scale / PRECISION**0.5))


def test_every_group_is_there_and_the_log_likelihood_is_right():
    idata = run(line, X, Y, coords={"point": list("abcdef")})
    slope = idata.posterior["slope"].values
    expected = stats.norm(slope[..., None] * X.numpy()).logpdf(Y)
    assert idata.log_likelihood["y"].values == pytest.approx(expected, abs=1e-5)
    for group, name in [
        ("posterior", "mean"),
        ("posterior_predictive", "y"),
        ("prior_predictive", "y"),
    ]:
        assert idata[group][name].dims == ("chain", "draw", "point")
    assert idata.observed_data["y"].sel(point="b") == Y[1].item()
    assert idata.sample_stats["log_marginal_likelihood"].shape == (4,)
    assert_mean(idata.prior["slope"].values[0] ** 2, 1)


def test_arviz_summarises_compares_plots_and_stores_it(tmp_path):
    fits = {"line": run(line, X, Y), "flat": run(line, 0 * X, Y)}
    idata = fits["line"]
    assert az.summary(idata).loc["slope", "r_hat"] == pytest.approx(1, abs=0.02)
    covariance = np.outer(X, X) + np.eye(6)
    others = [np.delete(np.arange(6), i) for i in range(6)]
    rest = sum(stats.multivariate_normal(cov=covariance[np.ix_(i, i)]).logpdf(Y[i]) for i in others)
    exact, loo = 6 * stats.multivariate_normal(cov=covariance).logpdf(Y) - rest, az.loo(idata)
    assert loo.elpd == pytest.approx(exact, abs=0.15)
    assert az.compare({"line": idata, "other": run(line, -(X.flip(0) ** 2), Y)}).index[0] == "line"
    az.plot_ppc_dist(idata, num_samples=5)
    idata.to_netcdf(tmp_path / "fit.nc")
    back = az.from_netcdf(tmp_path / "fit.nc")
    assert back.posterior["mean"].equals(idata.posterior["mean"])
    assert back.posterior.attrs["converged"] == 1


def test_dims_follow_plates_and_columns_and_keep_real_axes_of_one():
    prior = small(
        "VAE", pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=[*"abc"])
    )

    def model():
        prior.prior("one")
        pyro.sample("lone", dist.Normal(torch.zeros(1), 1).to_event(1))
        days, single = pyro.plate("day", 3, dim=-2), pyro.plate("single", 1, dim=-1)
        with days:
            x = prior.prior("x")
        with days, single:
            pyro.sample("y", dist.Normal(x, 9).to_event(1), obs=torch.zeros(3, 1, 3))

    idata = run(model, dims={"lone": ["mine"]})
    found = idata.posterior
    assert found["x"].dims[2:] == ("day", "x_column")
    assert found["one"].sel(one_column="b").shape == (4, 1000)
    assert (found["lone"].dims[2:], found["lone"].shape) == (("mine",), (4, 1000, 1))
    assert idata.posterior_predictive["y"].dims[2:4] == ("day", "single")


def test_observations_outside_a_plate_are_each_scored_and_drawn():
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("m", dist.Normal(0, 1)), 1), obs=Y)
        pyro.sample("z", dist.Normal(torch.zeros(6), 1).to_event(1), obs=Y)

    idata = run(model)
    for group in (idata.log_likelihood, idata.posterior_predictive):
        assert group["y"].shape == group["z"].shape == (4, 1000, 6)
    assert len(np.unique(idata.posterior_predictive["z"])) > 23_900


@pytest.mark.filterwarnings("ignore:The guide is far")
def test_a_latent_for_each_row_leaves_the_log_likelihood_out():
    rows = torch.randn(5, 2)
    vae = small("VAE", rows)
    idata = probgen.to_arviz(vae.model, vae.guide, rows, draws=50)
    assert not hasattr(idata, "log_likelihood")
    assert "harmonic" in idata.posterior.attrs["log_likelihood_note"]
    assert idata.posterior_predictive["x"].shape == (1, 50, 5, 2)


def test_own_latents_are_found_in_any_plate_and_masked_cells_are_left_out():
    def model():
        m = pyro.sample("m", dist.Normal(0, 1))
        with pyro.plate("units", 6):
            own = pyro.sample("own", dist.Normal(0, 1))
        with pyro.plate("point", 6):
            pyro.sample("local", dist.Normal(own, 1), obs=Y)
            pyro.sample("pooled", dist.Normal(own.mean(), 1), obs=Y)
            pyro.sample("y", dist.Normal(m, 1), obs=Y, obs_mask=Y > 0)

    found = run(model).log_likelihood
    assert {name: v.shape[2] for name, v in found.data_vars.items()} == {
        "pooled": 6,
        "y_observed": 3,
    }


def test_masked_cells_leave_every_group():
    def model():
        m = pyro.sample("m", dist.Normal(0, 1))
        with pyro.plate("point", 6), pyro.poutine.mask(mask=Y > -0.3):
            pyro.sample("y", dist.Normal(m, 1), obs=Y)

    idata = run(model)
    for group in ("log_likelihood", "posterior_predictive", "prior_predictive", "observed_data"):
        assert list(idata[group]["y"]["y_unmasked"]) == [1, 3, 4, 5]
    assert np.size(az.loo_pit(idata)["y"]) == 4


def test_the_prior_groups_are_right_or_absent():
    def tilted():
        pyro.factor("tilt", pyro.sample("m", dist.Normal(0, 1)))

    def vague():
        pyro.sample(
            "y", dist.Poisson(pyro.sample("m", dist.Normal(0, 100)).exp()), obs=Y[5].floor()
        )

    idata = run(tilted)
    assert not hasattr(idata, "prior")
    assert "'tilt'" in idata.posterior.attrs["prior_note"]
    idata = run(vague)
    m, counts = idata.prior["m"].values, idata.prior_predictive["y"].values
    assert counts.min() >= 0
    assert np.log(counts[m > 20]) == pytest.approx(m[m > 20], abs=1e-3)


@pytest.mark.parametrize("centred", [True, False])
def test_loo_on_eight_schools_leaves_out_whole_schools(centred):
    sigma, y = SCHOOLS
    others = [torch.arange(8) != i for i in range(8)]
    exact = [exact_schools(sigma, y)[2] - exact_schools(sigma[i], y[i])[2] for i in others]
    assert pointwise_loo(run(schools, sigma, y, centred)) == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize("plated", [True, False])
def test_loo_counts_censored_rows_that_a_factor_holds(plated):
    time = torch.empty(100).exponential_()
    seen, time = time < 0.7, time.clamp(max=0.7)

    def model():
        rate = pyro.sample("rate", dist.Gamma(1.0, 1.0))
        with pyro.plate("row", 100) if plated else nullcontext():
            pyro.sample("time", dist.Exponential(rate).mask(seen), obs=time)
            pyro.factor("censored", torch.where(seen, 0, -rate * time))

    others = stats.lomax(1 + seen.sum() - seen.int(), 0, 1 + time.sum() - time)
    exact = np.where(seen, others.logpdf(time), others.logsf(time))
    assert pointwise_loo(run(model)) == pytest.approx(exact, abs=0.02)


def test_loo_of_a_visit_allows_for_a_site_that_is_empty():
    found = ((torch.rand(60, 1) < 0.6) & (torch.rand(60, 4) < 0.3)).float()

    def model():
        share, chance = (pyro.sample(name, dist.Beta(1.0, 1.0)) for name in ("share", "chance"))
        with pyro.plate("site", 60, dim=-2):
            occupied = pyro.sample("occupied", dist.Bernoulli(share))
            with pyro.plate("visit", 4, dim=-1):
                pyro.sample("found", dist.Bernoulli(occupied * chance), obs=found)

    share, chance = (v.reshape(-1, 1, 1) for v in np.meshgrid(*[np.arange(0.005, 1, 0.01)] * 2))
    total = found.sum(1, keepdim=True).numpy()

    def site(k, n):
        return np.log(share * chance**k * (1 - chance) ** (n - k) + (1 - share) * (k == 0))

    whole = site(total, 4).sum((1, 2), keepdims=True)
    without = whole - site(total, 4) + site(total - found.numpy(), 3)
    exact = special.logsumexp(whole) - special.logsumexp(without, 0)
    assert pointwise_loo(run(model)) == pytest.approx(exact, abs=0.03)


def test_compare_on_eight_schools():
    def pooled(sigma, y):
        mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        with pyro.plate("school", len(y)):
            pyro.sample("y", dist.Normal(mu, sigma), obs=y)

    sigma, y = SCHOOLS
    fits = {"partial": run(schools, sigma / 3, y), "full": run(pooled, sigma / 3, y)}
    with warnings.catch_warnings(action="ignore"):  # The pooled model fits too badly for PSIS.
        assert list(az.compare(fits).index) == ["partial", "full"]


def test_loo_by_subject_where_each_has_several_readings():
    data = Subjects.simulate(30)
    idata = run(data.model)
    idata["log_likelihood"] = idata["group_log_likelihood"]
    exact = data.log_mass()
    each = data.log_likelihoods(*data.grid())
    expected = special.logsumexp(exact) - special.logsumexp(exact[..., None] - each, (0, 1))
    assert pointwise_loo(idata) == pytest.approx(expected, abs=0.15)


def test_a_variational_fit_is_marked_and_carries_its_pareto_k():
    good = probgen.to_arviz(line, guide_with(1.1), X, Y, draws=500).posterior
    assert good["slope"].shape == (1, 500)
    assert good.attrs["inference_method"] == "variational"
    assert good.attrs["pareto_k"] < 0.5

    # In many dimensions, a narrow guide's weights have a very heavy tail.
    def wide(scale=1.0):
        pyro.sample("v", dist.Normal(torch.zeros(30), scale).to_event(1))

    for model, guide in ((wide, lambda: wide(0.3)), (wide, AutoDelta(wide))):
        with pytest.warns(UserWarning, match="far from the posterior"):
            assert probgen.to_arviz(model, guide, draws=500).posterior.attrs["pareto_k"] > 0.7


def test_a_messenger_guide_is_weighed_without_the_observations():
    guide = AutoNormalMessenger(
        line, init_loc_fn=init_to_value(values={"slope": torch.tensor(MEAN)}), init_scale=0.6
    )
    assert probgen.to_arviz(line, guide, X, Y, draws=500).posterior.attrs["pareto_k"] < 0.5


def test_an_mcmc_run():
    mcmc = MCMC(NUTS(line), 50, 50, disable_progbar=True)
    with pytest.raises(ValueError, match="has not run"):
        probgen.to_arviz(line, mcmc, X, Y)
    mcmc.run(X, Y)
    idata = probgen.to_arviz(line, mcmc, X, Y)
    assert np.array_equal(idata.posterior["mean"][0], mcmc.get_samples()["slope"][:, None] * X)
    assert idata.sample_stats["diverging"].shape == (1, 50)


def test_predict_at_new_inputs():
    idata, new = run(line, X, Y), torch.tensor([10.0, -3.0])
    found = probgen.predict(line, idata, new).posterior_predictive
    assert np.allclose(found["mean"], idata.posterior["slope"].values[..., None] * new.numpy())
    noise = (found["y"] - found["mean"]).values.reshape(-1, 2)
    assert_mean(noise, 0)
    assert_mean(noise**2, 1)


def test_predict_names_a_latent_whose_plate_has_changed():
    def model(n):
        with pyro.plate("rows", n):
            pyro.sample("own", dist.Normal(0, 1))

    with pytest.raises(ValueError, match=r"'own' have shape \(3,\)"):
        probgen.predict(model, run(model, 3), 4)
