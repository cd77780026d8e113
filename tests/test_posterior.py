"""`posterior` against exact answers, on models written with no thought of batching."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats

import probgen
from probgen.bayes import calibration, diagnostics
from probgen.testing import GaussianMixture, LinearGaussian
from tests.helpers import fit, linear_vae

Y = torch.tensor([0.3, 1.2, -0.4, 2.0, 0.9, 1.1])


def run(model, *args, **options):
    return probgen.posterior(model, *args, **{"draws": 250, "progress": False, "seed": 0} | options)


def assert_posterior(idata, name, mean, variance, evidence=None):
    """Within five standard errors, going by the result's own effective sample size."""
    facts, draws = idata.posterior.attrs, idata.posterior[name].values
    draws = draws.reshape(-1, *draws.shape[2:])
    assert facts["converged"]
    for found, expected in ((draws, mean), ((draws - np.asarray(mean)) ** 2, variance)):
        assert (
            abs(found.mean(0) - np.asarray(expected)) < 5 * found.std(0) / facts["ess"] ** 0.5
        ).all()
    if evidence is not None:
        assert abs(facts["log_evidence"] - evidence) < 5 * facts["log_evidence_stderr"] + 1e-6


def by_quadrature(density, low, high):
    mass, first, second = (
        integrate.quad(lambda v, k=k: v**k * density(v), low, high, epsabs=0)[0] for k in range(3)
    )
    return first / mass, second / mass - (first / mass) ** 2, math.log(mass)


def test_a_multimodal_posterior_and_its_evidence():
    means = torch.tensor([[-1.0, 1, 0], [1, -1, 1], [0.5, 0, -1], [2, 2, 0]]).double()
    shares, a = torch.tensor([0.1, 0.4, 0.2, 0.3]).double(), torch.tensor([1.0, 1, 0]).double()
    prior = GaussianMixture(shares, means, 0.09 * torch.eye(3).expand(4, 3, 3)).ddpm(
        prediction="velocity"
    )

    def model():
        pyro.sample("y", dist.Normal(a.float() @ prior.prior("x"), 0.2), obs=torch.tensor(0.1))

    spread = 0.09 * 2 + 0.04
    joint = shares * dist.Normal(means @ a, spread**0.5).log_prob(torch.tensor(0.1)).exp()
    centres, shares = means + 0.09 / spread * (0.1 - means @ a)[:, None] * a, joint / joint.sum()
    variance = shares @ centres**2 - (shares @ centres) ** 2 + 0.09 - 0.09**2 * a**2 / spread
    assert_posterior(run(model), "x", shares @ centres, variance, joint.sum().log().item())


def test_a_hierarchy_with_a_shared_scale_and_indexed_readings(monkeypatch):
    for budget in ("POLISH_WORK", "ROUGH_WORK"):  # Stop as soon as the chains agree.
        monkeypatch.setattr(effort, budget, 0)
    curves = LinearGaussian(torch.linspace(0, 3, 48)[:, None].mul(torch.arange(3)).cos(), 0, 0.1)
    prior, days = curves.vae(), 30
    day, slot = torch.arange(days).repeat_interleave(4), torch.randint(48, (4 * days,))
    y = curves.sample(days)[day, slot].float() + 0.5 * torch.randn(4 * days)

    def model(y):
        scale = pyro.sample("scale", dist.LogNormal(-1.0, 1.0))
        with pyro.plate("day", days):
            x = prior.prior("x", mean=True)
        with pyro.plate("reading", len(y)):
            pyro.sample("y", dist.Normal(x[day, slot], scale), obs=y)

    shared = ((curves.weight @ curves.weight.T)[slot][:, slot] * (day[:, None] == day)).numpy()

    def density(scale):
        covariance = shared + scale**2 * np.eye(len(y))
        return stats.multivariate_normal(cov=covariance).pdf(y) * stats.lognorm(
            1, 0, 1 / math.e
        ).pdf(scale)

    idata = run(model, y, draws=100)
    assert idata.posterior["x"].dims[2] == "day"
    assert_posterior(idata, "scale", *by_quadrature(density, 0.1, 1.5))


def summed(m):
    return (m * torch.ones(4)).sum() / 4


def written(m):
    cells = torch.zeros(2)
    cells[1] = m
    return cells[1]


def branched(m):
    return m if m > 0 else -m.abs()


def through_numpy(m):
    return torch.tensor(m.numpy() + 0)


@pytest.mark.parametrize(
    ("identity", "batched"), [(summed, 1), (written, 1), (branched, 0), (through_numpy, 0)]
)
def test_any_way_of_writing_a_model_gives_its_answer(identity, batched):
    prior = linear_vae()

    def model():
        pyro.sample("y", dist.Normal(identity(prior.prior("x")[0]), 1), obs=torch.tensor(3.0))

    idata = run(model, draws=60, chains=2)
    assert idata.posterior.attrs["batched"] == batched
    assert_posterior(idata, "x", 2, 2 / 3, stats.norm(0, 3**0.5).logpdf(3))


def test_a_batched_density_that_is_wrong_is_not_used(monkeypatch):
    mapped = batching.Batcher._mapped

    def wrong(*args):
        return {k: 2 * v if k == "likelihood" else v for k, v in mapped(*args).items()}

    def model():
        pyro.sample("y", dist.Normal(pyro.sample("m", dist.Normal(0, 1)), 1), obs=torch.tensor(2.0))

    monkeypatch.setattr(batching.Batcher, "_mapped", wrong)
    idata = run(model, draws=60, chains=2)
    assert not idata.posterior.attrs["batched"]
    assert_posterior(idata, "m", 1, 0.5)


def test_a_simplex():
    counts = torch.tensor([3.0, 0, 7])

    def model():
        shares = pyro.sample("p", dist.Dirichlet(torch.ones(3)))
        pyro.sample("y", dist.Multinomial(10, shares), obs=counts)

    exact = dist.Dirichlet(1 + counts)
    assert_posterior(run(model), "p", exact.mean, exact.variance, -math.log(66))


@pytest.mark.parametrize(
    ("family", "tiny"), [("Beta", 0.01), ("Gamma", 0.001), ("InverseGamma", 0.001)]
)
def test_vague_priors_with_mass_beyond_a_floats_reach(family, tiny):
    def model():
        v = pyro.sample("v", getattr(dist, family)(tiny, tiny))
        if family == "Beta":
            pyro.sample("k", dist.Binomial(10, v), obs=torch.tensor(10.0))
        else:
            pyro.sample("y", dist.Normal(0, v ** (-0.5 if family == "Gamma" else 0.5)), obs=Y)

    if family == "Beta":
        exact, evidence = stats.beta(10 + tiny, tiny), stats.betabinom(10, tiny, tiny).logpmf(10)
    else:
        a, b = tiny + 3, tiny + float(Y @ Y) / 2
        exact = stats.gamma(a, 0, 1 / b) if family == "Gamma" else stats.invgamma(a, 0, b)
        evidence = stats.multivariate_t(shape=np.eye(6), df=2 * tiny).logpdf(Y)
    idata = run(model)
    facts, low = idata.posterior.attrs, exact.ppf(0.05)
    assert abs((idata.posterior["v"] < low).mean() - 0.05) < 5 * math.sqrt(0.05 / facts["ess"])
    assert abs(facts["log_evidence"] - evidence) < 5 * facts["log_evidence_stderr"]


@pytest.mark.parametrize(
    "law",
    [
        lambda p: dist.Binomial(7, p),
        lambda p: dist.Binomial(7, 0.3),
        lambda p: dist.Poisson(3.0),
        lambda p: dist.Bernoulli(0.3),
        lambda p: dist.Beta(2.0, 3.0),
        lambda p: dist.StudentT(9.0, p),
        lambda p: dist.NegativeBinomial(3.0, p / 2),
        lambda p: dist.Exponential(2.0),
    ],
)
def test_batched_replicates_have_their_law(law):
    def model():
        pyro.sample(
            "y",
            law(pyro.sample("p", dist.Beta(2.0, 2.0))),
            obs=torch.full((2,), 1.0) / (1 + isinstance(law(0.5), dist.Beta)),
        )

    drawn = run(model).prior_predictive["y"].values[0]
    plain = law(dist.Beta(2.0, 2.0).sample((20_000, 1))).expand((20_000, 2)).sample()
    assert stats.ks_2samp(drawn.sum(1), plain.sum(1), method="asymp").pvalue > 1e-5


def test_supports_that_depend_on_latents():
    def model():
        top = pyro.sample("top", dist.Exponential(1.0))
        pyro.sample("inner", dist.Uniform(0, top))
        pyro.sample("y", dist.Uniform(0, top), obs=Y.abs())
        pyro.sample(
            "z", dist.Pareto(top, 1.0), obs=torch.tensor(3.0)
        )  # Finite outside its support.

    assert_posterior(run(model), "top", *by_quadrature(lambda v: math.exp(-v) / v**5 / 9, 2, 3))


def test_masks_scales_and_factors():
    y = torch.tensor([1.0, math.nan, 2.0])

    def model():
        with pyro.poutine.scale(scale=2.0):
            m = pyro.sample("m", dist.Normal(0, 1))
        pyro.factor("pull", -(m**2) / 2)
        pyro.sample("y", dist.Normal(m.expand(3), 1).mask(~y.isnan()).to_event(1), obs=y)

    assert_posterior(run(model), "m", 3 / 5, 1 / 5)


def test_a_latent_context():
    prior = probgen.VAE((1,), 1, context_dim=1, scale=1.0, decoder=lambda z, c: z + c)

    def model():
        x = prior.prior("x", pyro.sample("c", dist.Normal(0, 1)))
        pyro.sample("y", dist.Normal(x[0], 1), obs=torch.tensor(2.0))

    assert_posterior(run(model), "c", 0.5, 0.75, stats.norm(0, 2).logpdf(2))


def test_with_no_observations_it_is_the_prior():
    assert_posterior(run(lambda: pyro.sample("g", dist.Gamma(3.0, 2.0))), "g", 1.5, 0.75, 0)


def normal(y=Y, shape=(), **plate):
    m = pyro.sample("m", dist.Normal(0, 1))
    with pyro.plate("rows", len(y), **plate) as rows:
        pyro.sample("y", dist.Normal(m.expand(shape), 1), obs=y[rows])


def test_a_seed_repeats_and_leaves_the_generator_alone():
    state = torch.get_rng_state()
    assert run(normal).posterior["m"].equals(run(normal).posterior["m"])
    assert torch.equal(state, torch.get_rng_state())


def forked():
    if pyro.sample("a", dist.Normal(0, 1)) > 0:
        pyro.sample("extra", dist.Normal(0, 1))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: pyro.sample("k", dist.Poisson(2.0)), "'k' is discrete"),
        (lambda: normal(torch.tensor([1, math.nan])), "'y' hold NaN"),
        (lambda: normal(Y[:, None]), "'y' has a distribution of shape"),
        (lambda: normal(shape=(6, 1)), "'y' has a distribution of shape"),
        (
            lambda: pyro.sample(
                "b", dist.Bernoulli(logits=pyro.sample("m", dist.Normal(0, 1))), obs=torch.tensor(1)
            ),
            "At the site 'b'",
        ),
        (lambda: normal(subsample_size=2), "'rows' subsamples"),
        (lambda: normal(Y + torch.randn(6)), "differs between two runs"),
        (lambda: (normal(), pyro.sample("n", dist.Poisson(1.0), obs=-Y[3])), "'n' is zero"),
        (lambda: pyro.sample("f", dist.Normal(0, 1).mask(False)), "'f' has a masked"),
        (lambda: pyro.sample("y", dist.Normal(0, 1), obs=Y), "no latent"),
        (lambda: pyro.sample("a/b", dist.Normal(0, 1)), "cannot store the site 'a/b'"),
        (forked, "'extra' comes, goes"),
        (linear_vae(), "must be a Pyro model"),
    ],
)
def test_what_cannot_be_done_is_named(model, message):
    with pytest.raises(ValueError, match=message):
        run(model)


def test_a_run_that_is_cut_short_says_so():
    with pytest.warns(UserWarning, match="do not trust.*cut short"):
        idata = run(lambda: normal(Y.repeat(100)), max_seconds=1e-3)
    facts = idata.posterior.attrs
    assert not facts["converged"]
    assert facts["ess"] <= len(np.unique(idata.posterior["m"]))


def test_copies_and_stuck_chains_show_in_the_diagnostics():
    draws = torch.randn(4, 100, 1)
    assert diagnostics.agreement({"x": draws.repeat_interleave(10, 1)}).ess < 1.3 * 400
    assert diagnostics.agreement({"x": draws + torch.arange(4).view(4, 1, 1)}).r_hat > 1.3


@pytest.mark.parametrize(
    ("y", "noise", "message"), [(9.0, 0.5, "pulled"), (500.0, 100.0, "replicate")]
)
def test_data_far_outside_the_prior_are_reported(y, noise, message):
    prior = linear_vae()

    def model():
        pyro.sample("y", dist.Normal(prior.prior("x")[0], noise), obs=torch.tensor(y))

    with pytest.warns(UserWarning, match=f"far outside.*{message}"):
        assert message in run(model).posterior.attrs["prior_conflict"]


def test_calibration_with_a_trained_prior_a_bent_likelihood_and_unknown_noise():
    angle = torch.rand(1000) * math.pi
    rows = torch.stack([angle.cos(), angle.sin()], 1) + 0.1 * torch.randn(1000, 2)
    prior = probgen.VAE.from_data(rows)
    fit(prior, rows, steps=300)

    def model(y):
        x, noise = prior.prior("x"), pyro.sample("noise", dist.LogNormal(-1.5, 0.5))
        pyro.sample("y", dist.Normal(x[0] ** 2 + x[1] * torch.arange(3), noise).to_event(1), obs=y)

    found = probgen.check_calibration(
        model, torch.zeros(3), simulations=60, draws=40, progress=False
    )
    assert found.passed, found
    assert found.ranks["x"].shape == (60, 2)


def test_calibration_fails_a_posterior_that_ignores_the_data(monkeypatch):
    settle = calibration.settle

    def lazy(density, *args, **options):
        result = settle(density, *args, **options)
        u = density.draw(result.runs.likelihood.numel())
        runs = result.runs._replace(likelihood=density.evaluate(u).likelihood.view(2, -1))
        return result._replace(runs=runs, values={"m": u.view(2, -1)})

    monkeypatch.setattr(calibration, "settle", lazy)
    assert not probgen.check_calibration(normal, simulations=40, draws=20, progress=False)
