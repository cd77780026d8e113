"""`posterior` against exact answers, on models written with no thought of batching."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import probgen
from probgen.bayes.model.batching import Batcher, dummy_input
from probgen.testing import GaussianMixture
from tests.bayes.exact import (
    Y,
    assert_chance,
    assert_evidence,
    assert_posterior,
    by_quadrature,
    normal,
    on_grid,
    run,
)
from tests.helpers import linear_vae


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


@pytest.mark.parametrize("size", [1, 40])
def test_modes_far_apart_get_their_weights_from_smc(size):
    def model():
        v = pyro.sample("v", dist.Normal(torch.full((size,), 0.2 / size**0.5), 1).to_event(1))
        pyro.sample("y", dist.Normal(v.sum() ** 2 / size, 0.05), obs=torch.tensor(4.0))

    grid, step = np.linspace(-3, 3, 6001, retstep=True)
    mass = stats.norm(0.2).pdf(grid) * stats.norm(grid**2, 0.05).pdf(4) * step
    idata = run(model)
    assert idata.posterior.attrs["method_note"].startswith("SMC, since HMC's walkers stayed apart")
    assert_chance(idata.posterior["v"].values.sum(2) > 0, mass[grid > 0].sum() / mass.sum())
    assert_evidence(idata, math.log(mass.sum()))


def test_a_mixture_whose_labels_can_swap_gives_each_order_half():
    y = torch.cat([2 + 0.25 * torch.randn(97), 4.3 + 0.4 * torch.randn(175)])

    def model():
        means = pyro.sample("means", dist.Normal(torch.full((2,), 3.0), 2).to_event(1))
        sds = pyro.sample("sds", dist.LogNormal(torch.zeros(2), 1).to_event(1))
        shares = dist.Categorical(pyro.sample("shares", dist.Dirichlet(torch.ones(2))))
        pyro.sample("y", dist.MixtureSameFamily(shares, dist.Normal(means, sds)), obs=y)

    idata = run(model)
    assert idata.posterior.attrs["converged"]
    assert_chance(idata.posterior["means"][..., 0] < 3, 0.5)


@pytest.mark.parametrize("method", ["hmc", "smc"])
def test_priors_a_thousand_times_wider_than_the_posterior(method):
    x = torch.randn(100, 5)
    y = x @ torch.randn(5) + torch.randn(100)

    def model():
        slopes = pyro.sample("slopes", dist.Normal(torch.zeros(5), 100).to_event(1))
        pyro.sample("y", dist.Normal(x @ slopes, 1), obs=y)

    design = x.double().numpy()
    covariance = np.linalg.inv(design.T @ design + np.eye(5) / 1e4)
    evidence = stats.multivariate_normal(cov=1e4 * design @ design.T + np.eye(100)).logpdf(y)
    idata, mean = run(model, method=method), covariance @ design.T @ y.numpy()
    assert idata.posterior.attrs["inference_method"] == method
    assert_posterior(idata, "slopes", mean, covariance.diagonal(), evidence)


def test_a_gaussian_process_whose_kernel_is_singular_at_some_draws():
    x = torch.linspace(0, 5, 20)
    y = x.sin() + 0.01 * torch.randn(20)
    squares = (x[:, None] - x) ** 2

    def model():
        length = pyro.sample("length", dist.LogNormal(0.0, 1.0))
        height = pyro.sample("height", dist.LogNormal(0.0, 2.0))
        kernel = height**2 * (-squares / (2 * length**2)).exp() + 1e-4 * torch.eye(20)
        pyro.sample("y", dist.MultivariateNormal(torch.zeros(20), kernel), obs=y)

    a, b = np.meshgrid(np.linspace(-0.5, 2.5, 91), np.linspace(-3, 7, 101))
    shapes = np.exp(
        -(np.subtract.outer(x.double().numpy(), x.double().numpy()) ** 2)
        / 2
        * np.exp(-2 * a)[..., None, None]
    )
    spectrum, axes = np.linalg.eigh(shapes)
    sds = np.sqrt(np.exp(2 * b)[..., None] * spectrum + 1e-4)
    log_mass = stats.norm.logpdf(y.numpy() @ axes, 0, sds).sum(-1) + math.log(0.1 / 30)
    log_mass += stats.norm.logpdf(a) + stats.norm.logpdf(b, 0, 2)
    assert_posterior(run(model), "length", *on_grid(np.exp(a), log_mass))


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
    ("identity", "batched"), [(summed, 1), (written, 1), (branched, 1), (through_numpy, 0)]
)
def test_any_way_of_writing_a_model_gives_its_answer(identity, batched, recwarn):
    def model():
        m = pyro.sample("m", dist.Normal(0, 2**0.5))
        pyro.sample("y", dist.Normal(identity(m), 1), obs=torch.tensor(3.0))

    idata = run(model, draws=1000 if batched else 300)
    assert idata.posterior.attrs["batched"] == batched
    assert any("one draw at a time" in str(w.message) for w in recwarn) != batched
    assert_posterior(idata, "m", 2, 2 / 3, stats.norm(0, 3**0.5).logpdf(3))


def test_a_batched_density_that_is_wrong_is_not_used():
    def model():
        m = pyro.sample("m", dist.Normal(0, 1))
        wrong = torch._C._functorch.is_batchedtensor(m)
        pyro.sample("y", dist.Normal(m + wrong, 1), obs=torch.tensor(2.0))

    with pytest.warns(UserWarning, match="one draw at a time.*differs"):
        assert_posterior(run(model, draws=300), "m", 1, 0.5)


def test_branches_are_batched_until_nearly_every_draw_has_its_own():
    def function(row):
        total = torch.zeros(())
        for cell in row["x"]:
            total = total + (cell if cell > 0 else [-2, -3][int(cell < -1)] * cell)
        return {"total": total}

    for cells, strategy in ((1, "forked"), (12, "looped")):
        batcher, x = Batcher(), torch.randn(100, cells, dtype=torch.float64, requires_grad=True)
        batcher.choose(function, {"x": x[:2]})
        slopes = torch.where(x > 0, 1, torch.where(x < -1, -3, -2)).double()
        total = batcher.run_batch(function, {"x": x})["total"]
        assert torch.allclose(total, (slopes * x).sum(1))
        assert torch.equal(torch.autograd.grad(total.sum(), x)[0], slopes)
        assert batcher.strategy == strategy


def test_a_branch_on_a_random_number_does_not_bias_it():
    def function(_):
        v = torch.rand(())
        return {"v": v if v < 0.8 else -v}

    batcher = Batcher()
    batcher.strategy, batcher.chunk = "forked", 4
    assert_chance(batcher(function, dummy_input(2000), random=True)["v"][None] < 0, 0.2)


def test_lack_of_memory_is_raised_and_not_taken_for_a_model_that_cannot_be_batched(monkeypatch):
    run_batch = Batcher.run_batch

    def failing(batcher, *args, **options):
        if not batcher.looped:
            raise torch.OutOfMemoryError
        return run_batch(batcher, *args, **options)

    monkeypatch.setattr(Batcher, "run_batch", failing)
    with pytest.raises(torch.OutOfMemoryError):
        run(normal)


def test_a_decoders_own_density_is_batched():
    vae = linear_vae()

    def model():
        z = pyro.sample("z", dist.Normal(torch.zeros(1), 1).to_event(1))
        pyro.factor("x", vae.decode(z).log_prob(torch.tensor([2.0])))

    assert_posterior(run(model), "z", 1, 0.5, stats.norm(0, 2**0.5).logpdf(2))


def shifted(law, by):
    return dist.TransformedDistribution(law, dist.transforms.AffineTransform(by, 1.0))


def test_a_transformed_prior_keeps_to_its_support():
    def model():
        v = pyro.sample("v", shifted(dist.Exponential(1.0), 1.0))
        pyro.sample("y", dist.Normal(v, 0.5), obs=torch.tensor(1.2))

    idata = run(model)
    assert idata.posterior["v"].min() >= 1
    exact = by_quadrature(lambda v: math.exp(1 - v) * stats.norm(v, 0.5).pdf(1.2), 1, 9)
    assert_posterior(idata, "v", *exact)


def test_a_transformed_likelihood_keeps_to_its_support():
    def model():
        v = pyro.sample("v", dist.Normal(0.0, 1.0))
        pyro.sample("y", shifted(dist.Exponential(1.0), v), obs=torch.tensor(0.5))

    exact = by_quadrature(lambda v: stats.norm.pdf(v) * math.exp(v - 0.5), -9, 0.5)
    assert_posterior(run(model), "v", *exact)


@pytest.mark.parametrize("law", [dist.Normal, lambda *given: dist.StudentT(1e7, *given)])
def test_float32_constants_limit_neither_draws_nor_evidence(law):
    offsets = 0.3 + 0.01 * torch.randn(20, dtype=torch.float64)

    def model():
        day = pyro.sample("day", law(2460000.0, 10.0))
        pyro.sample("y", law(day, 0.01), obs=2460000 + offsets)

    idata, variance = run(model), 1 / (20 / 0.01**2 + 1 / 100)
    idata.posterior["offset"] = idata.posterior["day"] - 2460000
    evidence = stats.multivariate_normal(cov=100 + 1e-4 * np.eye(20)).logpdf(offsets)
    assert_posterior(idata, "offset", variance * offsets.sum() / 0.01**2, variance, evidence)


def test_a_density_that_is_undefined_somewhere_is_reported_with_its_site_and_share():
    def model():
        m = pyro.sample("m", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(m**1.5, 1.0), obs=torch.tensor(1.0))

    with pytest.warns(UserWarning, match=r"'y' is undefined \(NaN\) at (4[5-9]|5[0-5])% of the pr"):
        assert not run(model).posterior.attrs["evidence_reliable"]


def test_a_latent_mixture():
    centres = torch.tensor([-2.0, 3.0])

    def model():
        shares = dist.Categorical(torch.tensor([0.7, 0.3]))
        v = pyro.sample("v", dist.MixtureSameFamily(shares, dist.Normal(centres, 1.0)))
        pyro.sample("y", dist.Normal(v, 2.0), obs=torch.tensor(1.0))

    def density(v):
        return [0.7, 0.3] @ stats.norm(centres).pdf(v) * stats.norm(v, 2).pdf(1)

    assert_posterior(run(model), "v", *by_quadrature(density, -12, 12))


@pytest.mark.parametrize(
    "flat",
    [dist.ImproperUniform(dist.constraints.real, (), ()), dist.Normal(0.0, 1.0).mask(False)],
)
@pytest.mark.parametrize("method", ["hmc", "smc"])
def test_a_flat_prior_gives_draws_and_no_evidence(flat, method):
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("m", flat), 1), obs=Y + 50)

    idata = run(model, method=method)
    assert_posterior(idata, "m", Y.mean() + 50, 1 / 6)
    assert np.isnan(idata.posterior.attrs["log_evidence"])
    assert np.isnan(idata.sample_stats["log_marginal_likelihood"]).all()
    assert "'m' is flat" in idata.posterior.attrs["evidence_note"]


@pytest.mark.parametrize("method", ["hmc", "smc"])
def test_a_prior_whose_sampler_is_wrong_counts_by_its_density(method):
    class Careless(dist.Normal):
        def sample(self, sample_shape=()):
            return 2 + 0.3 * super().sample(sample_shape)

        rsample = sample

    def model():
        pyro.sample("y", dist.Normal(pyro.sample("m", Careless(0.0, 1.0)), 1), obs=Y[0])

    evidence = stats.norm(0, 2**0.5).logpdf(Y[0])
    assert_posterior(run(model, method=method), "m", Y[0] / 2, 0.5, evidence)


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
    assert_evidence(idata, evidence)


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
        (lambda: pyro.sample("y", dist.Normal(0, 1), obs=Y), "no latent"),
        (lambda: pyro.sample("a/b", dist.Normal(0, 1)), "cannot store the site 'a/b'"),
        (forked, "'extra' comes, goes"),
        (linear_vae(), "must be a Pyro model"),
    ],
)
def test_what_cannot_be_done_is_named(model, message):
    with pytest.raises(ValueError, match=message):
        run(model)


@pytest.mark.parametrize(
    ("y", "noise", "message"), [(9.0, 0.5, "pulled"), (500.0, 100.0, "replicate")]
)
def test_data_far_outside_the_prior_are_reported(y, noise, message):
    prior = linear_vae()

    def model():
        pyro.sample("y", dist.Normal(prior.prior("x")[0], noise), obs=torch.tensor(y))

    with pytest.warns(UserWarning, match=f"far outside.*{message}"):
        assert message in run(model).posterior.attrs["prior_conflict"]
