"""`model.prior` inside stock Pyro programs."""

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal
from pyro.infer.inspect import get_model_relations
from scipy import stats

import probgen
from tests.helpers import FAMILIES, assert_mean, fit, linear_vae, small, weights

X = 50 + torch.randn(60, 3, generator=torch.Generator().manual_seed(0)).exp()


def many(model, n, **options):
    with pyro.plate("rows", n):
        return model.prior("x", **options)


def assert_same_law(a, b):
    a, b = a.flatten(1).float(), b.flatten(1).float()
    direction = torch.randn(a.shape[1], 1)
    a, b = (torch.cat([v, v @ direction], 1) for v in (a, b))
    assert stats.ks_2samp(a, b, method="asymp").pvalue.min() > 1e-5


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("DDPM", {"timesteps": 300}),
        ("DDPM", {"variance": "learned"}),
        ("VAE", {"likelihood": "continuous_bernoulli"}),
    ],
)
def test_it_follows_what_sample_draws(family, options, mean):
    model = small(family, X / 100 if "likelihood" in options else X, **options)
    assert_same_law(many(model, 4000, mean=mean), model.sample(4000, mean=mean))


@pytest.mark.parametrize("family", FAMILIES)
def test_whole_numbers_come_before_rounding(family):
    images = torch.randint(5, (20, 1, 4, 4))
    model = small(family, images, likelihood="discretized", levels=5, width=4)
    assert_same_law(many(model, 2000).round(), model.sample(2000))


def test_binary_cells_come_as_probabilities():
    model = small("VAE", torch.rand(20, 3).round(), likelihood="bernoulli")
    chances = many(model, 4000)
    assert ((chances > 0) & (chances < 1)).all()
    assert_mean(chances - model.sample(4000), 0)


def test_a_tables_row_rounds_to_a_sample():
    frame = pd.DataFrame({"n": torch.poisson(torch.ones(80)).long(), "c": list("aabc") * 20})
    model = small("DDPM", frame, timesteps=300)
    assert_same_law(many(model, 4000).round(), model.space.read(model.sample(4000)).float())


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_reach_the_noise_and_the_context_and_no_weight(family):
    model = small(family, X.double(), torch.randn(60, 2).double(), timesteps=3).double()
    size = poutine.trace(model.prior).get_trace("x", [0, 0]).nodes["x.noise"]["value"].shape

    def row(noise, context):
        return poutine.condition(model.prior, {"x.noise": noise})("x", context, dtype=torch.float64)

    inputs = [torch.randn(n, dtype=torch.float64, requires_grad=True) for n in (size, 2)]
    assert torch.autograd.gradcheck(row, inputs)
    row(*inputs).sum().backward()
    assert all(p.grad is None and p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("guide", [AutoNormal, AutoDelta, AutoMultivariateNormal])
def test_svi_trains_the_users_parameters_and_leaves_the_priors(family, guide):
    first, second = small(family, X), small(family, X, torch.randn(60))
    before = [weights(first), weights(second)]

    def model():
        dose = pyro.sample("dose", dist.Normal(pyro.param("centre", torch.tensor(0.0)), 1))
        shared = first.prior("shared")
        with pyro.plate("rows", 3):
            x = first.prior("a") + second.prior("b", dose) - shared
            pyro.sample("y", dist.Normal(x, 1).to_event(1), obs=X[:3])

    loss = Trace_ELBO(num_particles=3, vectorize_particles=True, max_plate_nesting=1)
    svi = SVI(model, guide(model), pyro.optim.Adam({}), loss)
    assert all(abs(svi.step()) < float("inf") for _ in range(3))
    assert pyro.param("centre") != 0
    assert all(map(torch.equal, before, [weights(first), weights(second)]))
    fit(first, X, steps=2)
    assert not torch.equal(weights(first), before[0])


def test_nuts_finds_the_exact_posterior():
    prior = linear_vae()  # x ~ N(0, 2)

    def model():
        pyro.sample("y", dist.Normal(prior.prior("x")[0], 1), obs=torch.tensor(3.0))

    mcmc = MCMC(NUTS(model), 300, 100, disable_progbar=True)
    mcmc.run()
    assert_mean(Predictive(model, mcmc.get_samples())()["x"].view(20, -1).mean(1), 2)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_keeps_draws_rows_and_cells_apart(family, parallel):
    prior = small(family, X)

    def model():
        prior.prior("one")
        many(prior, 3)

    found = Predictive(model, num_samples=3, parallel=parallel)()
    assert (found["one"].shape, found["x"].shape) == ((3, 1, 3), (3, 3, 3))
    again = poutine.condition(many, {"x.noise": found["x.noise"][1]})(prior, 3)
    assert torch.allclose(again, found["x"][1])


def test_render_model_sees_the_row_depend_on_its_noise_and_context():
    prior = small("DDPM", X, torch.randn(60), timesteps=300)

    def model():
        prior.prior("x", pyro.sample("dose", dist.Normal(0, 1)))

    assert set(get_model_relations(model)["sample_sample"]["x"]) == {"x.noise", "dose"}


def test_each_context_gets_its_own_noise_and_dropout_is_off():
    decoder = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Dropout())
    plain = probgen.VAE((3,), 2, decoder=decoder).train()
    assert (many(plain, 50, mean=True) != 0).all()
    assert decoder.training
    given = small("VAE", X, torch.arange(60) % 2)
    assert given.prior("x", 1).shape == (3,)
    assert given.prior("x", [1]).shape == (1, 3)
    assert len(given.prior("x", [1, 1, 1, 1]).unique(dim=0)) == 4
    assert given.prior("x", 0, dtype=torch.float64).dtype == torch.float64
