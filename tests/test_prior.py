"""`model.prior` inside stock Pyro programs."""

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal
from pyro.infer.inspect import get_dependencies, get_model_relations
from scipy import stats

import probgen
from probgen.chains.mapping import mappable
from tests.helpers import FAMILIES, assert_mean, fit, linear_vae, mixed_frame, small, weights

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
    assert_same_law(many(model, 4000).round(), model.schema.read(model.sample(4000)).float())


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
    assert all(map(torch.equal, before, [weights(first), weights(second)], strict=True))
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


def of_kind(family, kind, given):
    """Return a small model, its rows, and their contexts if it is to have any."""
    data, options = {
        "array": lambda: (torch.randn(120, 3).exp(), {}),
        "flow": lambda: (torch.randn(120, 3).exp(), {"timesteps": 300}),
        "table": lambda: (mixed_frame(), {}),
        "image": lambda: (torch.randn(120, 1, 8, 8), {}),
        "pixels": lambda: (torch.randint(5, (120, 1, 8, 8)), {"likelihood": "discretized"}),
        "bits": lambda: (torch.rand(120, 3).round(), {"likelihood": "bernoulli"}),
        "greys": lambda: (torch.rand(120, 3), {"likelihood": "continuous_bernoulli"}),
    }[kind]()
    context = {None: None, "covariates": torch.randn(120, 2), "label": torch.arange(120) % 3}[given]
    model = small(family, data, context, width=4, **options)
    return model, model.schema.read(data), context


KINDS = [(family, kind) for family in FAMILIES for kind in ("array", "table", "image", "pixels")]
VAE_KINDS = [pair for pair in KINDS if pair[0] != "DDPM"] + [("VAE", "bits"), ("VAE", "greys")]


@pytest.mark.parametrize(("family", "kind"), KINDS)
@pytest.mark.parametrize("given", [None, "fixed", "shared", "own"])
def test_render_model_sees_a_prior_inside_plates(family, kind, given):
    prior = of_kind(family, kind, given and "covariates")[0]
    standard = dist.Normal(torch.zeros(2), 1).to_event(1)

    def model():
        c = pyro.sample("c", standard) if given == "shared" else given and torch.zeros(2)
        with pyro.plate("rows", 3):
            x = prior.prior("x", pyro.sample("c", standard) if given == "own" else c)
            pyro.sample("y", dist.Normal(x, 1).to_event(len(prior.shape)), obs=torch.zeros(x.shape))

    sources = {"x.noise", "c"} if given in ("shared", "own") else {"x.noise"}
    for deterministic, of_y in ((False, sources), (True, {"x"})):
        found = get_model_relations(model, include_deterministic=deterministic)
        parents = {name: set(v) for name, v in found["sample_sample"].items()}
        assert (parents["x.noise"], parents["x"], parents["y"]) == (set(), sources, of_y)
        assert found["plate_sample"]["rows"][-3:] == ["x.noise", "x", "y"]
    assert set(get_dependencies(model)["prior_dependencies"]["y"]) == sources | {"y"}


def noisy_reading(prior):
    def model():
        return pyro.sample("y", dist.Normal(prior.prior("x"), 1e-3).to_event(1))

    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize(
    "infer",
    [
        lambda model: model(),
        lambda model: SVI(model, AutoNormal(model), pyro.optim.Adam({}), Trace_ELBO()).step(),
        lambda model: MCMC(NUTS(model), 2, disable_progbar=True).run(),
        lambda model: probgen.posterior(model),
    ],
)
def test_conditioning_on_the_row_is_refused(family, validate, infer):
    model = pyro.condition(noisy_reading(small(family, X)), {"x": X[0]})
    words = "'x' cannot be conditioned on.*likelihood with noise.*impute.*log_likelihood"
    with pyro.validation_enabled(validate), pytest.raises(ValueError, match=words):
        infer(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_saved_draws_replay_but_another_row_beside_their_noise_is_refused(family):
    model = noisy_reading(small(family, X))
    draws = Predictive(model, num_samples=4, parallel=True)()
    for names in (["x.noise", "x"], ["x.noise"], ["x"]):
        for parallel in (False, True):
            y = Predictive(model, {name: draws[name] for name in names}, parallel=parallel)()["y"]
            assert torch.allclose(y, draws["x"], atol=0.01)
    trace = poutine.trace(model).get_trace()
    for again in (poutine.replay(model, trace), poutine.condition(model, trace)):
        row = poutine.trace(again).get_trace().nodes["x"]["value"]
        assert torch.equal(row, trace.nodes["x"]["value"])

    def reading(noise, x):
        return poutine.condition(model, {"x.noise": noise, "x": x, "y": x})()

    reading(draws["x.noise"][0], draws["x"][0])
    with pyro.validation_enabled(False):
        torch.vmap(reading)(draws["x.noise"], draws["x"])
    for other in (draws["x"][0] + 1, torch.zeros(7)):
        with pytest.raises(ValueError, match="cannot be conditioned on"):
            reading(draws["x.noise"][0], other)


@pytest.mark.parametrize("family", FAMILIES)
def test_do_sets_the_row_for_the_rest_of_the_model(family):
    model = poutine.do(noisy_reading(small(family, X)), {"x": torch.zeros(3)})
    nodes = poutine.trace(model).get_trace().nodes
    assert nodes["y"]["value"].abs().max() < 0.01
    assert nodes["x"]["value"].min() > 1
    assert not nodes["x.noise"]["is_observed"]
    with pytest.raises(ValueError, match="cannot be conditioned on"):
        pyro.condition(model, {"x": X[0]})()


@pytest.fixture
def strict_vmap():
    """Turn Pyro's checks off, and have torch give every warning, which the tests make errors."""
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    with pyro.validation_enabled(False):
        yield
    torch.set_warn_always(before)


def assert_maps_as_it_loops(function, latents, contexts):
    """Check values and gradients, with the gradient taken outside vmap and inside."""
    contexts = None if contexts is None else contexts.float()
    dims = (0, None if contexts is None else 0)
    latents.requires_grad_()
    each = [None] * len(latents) if contexts is None else contexts
    looped = torch.stack([function(*pair) for pair in zip(latents, each, strict=True)])
    mapped = torch.vmap(function, dims)(latents, contexts)
    torch.testing.assert_close(mapped, looped, rtol=1e-3, atol=1e-3)
    expected, outside = (torch.autograd.grad(v.sum(), latents)[0] for v in (looped, mapped))
    inside = torch.vmap(torch.func.grad(lambda *a: function(*a).sum()), dims)(latents, contexts)
    for found in (outside, inside):
        assert (found - expected).norm() <= 1e-3 * expected.norm()


@pytest.mark.usefixtures("strict_vmap")
@pytest.mark.parametrize(("family", "kind"), sorted({*KINDS, *VAE_KINDS, ("DDPM", "flow")}))
@pytest.mark.parametrize("given", [None, "covariates", "label"])
def test_prior_runs_under_vmap(family, kind, given):
    model, _, context = of_kind(family, kind, given)
    contexts = None if context is None else context[:3]
    for program in (
        lambda c: model.prior("x", c),
        lambda c: many(model, 2, context=c, mean=kind != "pixels"),
    ):
        trace = poutine.trace(program).get_trace(None if context is None else context[0])

        def row(noise, c, program=program):
            return poutine.condition(program, {"x.noise": noise})(c)

        assert_maps_as_it_loops(
            row, torch.randn(3, *trace.nodes["x.noise"]["value"].shape), contexts
        )


@pytest.mark.usefixtures("strict_vmap")
@pytest.mark.parametrize(("family", "kind"), VAE_KINDS)
@pytest.mark.parametrize("given", [None, "covariates", "label"])
def test_a_decoders_log_prob_runs_under_vmap(family, kind, given):
    vae, rows, context = of_kind(family, kind, given)
    gappy = rows[:5].clone()
    gappy.view(5, -1)[0, 0] = torch.nan
    contexts = None if context is None else context[:15].unflatten(0, (3, 5))
    for x in (rows[:5], gappy):
        z = torch.randn(3, 5, vae.latent_dims[0])
        assert_maps_as_it_loops(lambda z, c, x=x: vae.decode(z, c).log_prob(x), z, contexts)


def test_decode_checks_values_while_pyro_validates():
    vae = small("VAE", X, torch.arange(60) % 2)
    z = torch.zeros(1, vae.latent_dim)
    with pytest.raises(ValueError, match="z has NaN"):
        vae.decode(z / 0, 1)
    with pytest.raises(ValueError, match="context holds 5"):
        vae.decode(z, 5)


def test_the_log_cdf_keeps_its_digits_under_vmap():
    x = torch.tensor([-1e6, -300, -9, -1.001, -1, 0, 2, 9, 30, 1e6], dtype=torch.float64)

    def log_cdf(x):
        with mappable(True):
            return torch.special.log_ndtr(x)

    torch.testing.assert_close(torch.vmap(log_cdf)(x), log_cdf(x), rtol=1e-12, atol=0)
    slope = torch.vmap(torch.func.grad(log_cdf))(x)
    exact = (torch.as_tensor(stats.norm.logpdf(x)) - log_cdf(x)).exp()
    torch.testing.assert_close(slope, exact, rtol=1e-3, atol=0)
