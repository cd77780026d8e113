import copy
import pickle
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.autoname import scope
from pyro.infer import (
    MCMC,
    NUTS,
    SVI,
    Importance,
    Predictive,
    RenyiELBO,
    ReweightedWakeSleep,
    Trace_ELBO,
    TraceMeanField_ELBO,
    TraceTailAdaptive_ELBO,
    TraceTMC_ELBO,
)
from pyro.infer.importance import vectorized_importance_weights
from pyro.infer.predictive import WeighedPredictive
from pyro.optim import Adam
from scipy import stats

import probgen
from tests.helpers import FAMILIES, assert_mean, fit, linear_vae, small, weights

PAIRS = [(family, "model", "guide") for family in FAMILIES] + [("DDPM", "step_model", "step_guide")]


def train(model, x, steps=3):
    svi = SVI(model.model, model.guide, Adam({"lr": 0.01}), Trace_ELBO())
    for _ in range(steps):
        svi.step(x)


@pytest.mark.parametrize(
    ("family", "sites"),
    [
        ("VAE", ["z", "x"]),
        ("HierarchicalVAE", ["z_2", "z_1", "x"]),
        ("DDPM", [f"x_{t}" for t in range(6, -1, -1)]),
    ],
)
def test_sites_are_named_and_run_from_the_top(family, sites):
    x = torch.randn(5, 3)
    model = small(family, x)
    for program, expected in ((model.model, sites), (model.guide, sites[:-1])):
        trace = poutine.util.prune_subsample_sites(poutine.trace(program).get_trace(x))
        found = {name: s for name, s in trace.nodes.items() if s["type"] == "sample"}
        assert list(found) == expected
        assert all(s["fn"].batch_shape == (5,) for s in found.values())
        assert all(s["cond_indep_stack"][0].name == "rows" for s in found.values())


@pytest.mark.parametrize(("family", "model", "guide"), PAIRS)
@pytest.mark.parametrize("kind", [Trace_ELBO, TraceMeanField_ELBO])
@pytest.mark.parametrize("shape", [(3,), (1, 4, 5)])
def test_stock_svi_trains_with_particles_minibatches_and_labels(family, model, guide, kind, shape):
    labels = torch.arange(64) % 2
    x = 0.3 * torch.randn(64, *shape) + labels.view(-1, *[1] * len(shape))
    net = small(family, x, labels, width=8, timesteps=4)
    before, start = net.elbo(x, labels, samples=32), copy.deepcopy(net)
    elbo = kind(num_particles=3, vectorize_particles=True)
    svi = SVI(getattr(net, model), getattr(net, guide), Adam({"lr": 0.01}), elbo)
    for _ in range(40):
        batch = torch.randperm(64)[:24]
        svi.step(x[batch], labels[batch], size=64)
    after = net.elbo(x, labels, samples=32)
    error = torch.cat([before.stderr, after.stderr]).norm()
    assert (after.value - before.value).sum() > 5 * error
    assert not any(map(torch.equal, net.parameters(), start.parameters(), strict=True))


@pytest.mark.parametrize(("family", "model", "guide"), [*PAIRS, ("DDPM", "model", "forward_guide")])
def test_vectorised_particles_estimate_the_same_bound(family, model, guide):
    # As many rows as particles and cells, so that a mix-up of dims would not raise.
    x, context = 7 + 2 * torch.randn(2, 3, 3)
    net = small(family, x, context)
    elbo = Trace_ELBO(num_particles=3, vectorize_particles=True, max_plate_nesting=1)
    draws = [-elbo.loss(getattr(net, model), getattr(net, guide), x, context) for _ in range(150)]
    estimate = net.elbo(x, context, samples=20_000)
    assert_mean(draws, estimate.value.sum(), slack=5 * estimate.stderr.norm())


def test_minibatches_are_scaled_and_a_global_latent_is_not():
    vae, x = linear_vae(), torch.randn(100, 1)

    def model(batch):
        pyro.sample("global", dist.Normal(0.0, 1.0))
        vae.model(batch, size=100)

    def guide(batch):
        pyro.sample("global", dist.Delta(torch.tensor(2.0)))
        vae.guide(batch, size=100)

    bound = -sum(Trace_ELBO().loss(model, guide, b) * len(b) / 100 for b in x.split(40))
    full = stats.norm(0, 2**0.5).logpdf(x).sum() + stats.norm.logpdf(2)
    assert bound == pytest.approx(full, rel=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_models_and_copies_train_side_by_side(family):
    x, mine = torch.randn(32, 3), pyro.param("mine", torch.tensor(3.0))
    first = small(family, x)
    train(first, x)
    kept = weights(first)
    for other in (small(family, x), copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        for trainer in (train, lambda m, x: fit(m, x, steps=3), train):
            before = weights(other)
            trainer(other, x)
            assert (weights(other) != before).float().mean() > 0.9
    assert torch.equal(weights(first), kept)
    assert pyro.param("mine") is mine


def test_two_models_serve_in_one_pyro_program():
    x = torch.randn(32, 3)
    vae, ddpm = small("VAE", x), small("DDPM", x)
    fit(vae, x, steps=3)
    vae.requires_grad_(False)
    kept, before = weights(vae), weights(ddpm)

    def both(role):
        def program():
            for net in (vae, ddpm):
                scope(getattr(net, role), prefix=net.family)(x)

        return program

    SVI(both("model"), both("guide"), Adam({"lr": 0.01}), Trace_ELBO()).step()
    assert torch.equal(weights(vae), kept)
    assert not torch.equal(weights(ddpm), before)


def test_training_survives_clearing_the_store_and_leaves_frozen_weights_alone():
    x = torch.randn(16, 1, 4, 4)
    vae = small("VAE", x).to(memory_format=torch.channels_last)
    vae.encoder.requires_grad_(False)
    encoder = weights(vae.encoder)
    for _ in range(2):
        before = [p.clone() for p in vae.decoder.parameters()]
        train(vae, x)
        assert not any(map(torch.equal, before, vae.decoder.parameters(), strict=True))
        pyro.clear_param_store()
    assert torch.equal(weights(vae.encoder), encoder)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_no_rows_the_model_generates_what_sample_draws(family):
    model = small(family, 100 + torch.randn(50, 2))
    generated, sampled = model.model(size=20_000), model.sample(20_000)
    assert_mean(generated - sampled, 0)
    assert_mean((generated - 100) ** 2 - (sampled - 100) ** 2, 0)
    for parallel in (False, True):
        draws = Predictive(model.model, num_samples=4, parallel=parallel)(size=3)
        assert draws[model.observed_site].shape == (4, 3, 2)


def test_a_latent_context_gets_gradients():
    x = torch.randn(8, 2)
    vae = probgen.VAE((2,), context_dim=3)

    def model():
        vae.model(x, pyro.sample("c", dist.Normal(torch.zeros(3), 1).to_event(1)))

    def guide():
        loc = pyro.param("loc", torch.zeros(3))
        vae.guide(x, pyro.sample("c", dist.Delta(loc, event_dim=1)))

    Trace_ELBO(num_particles=2, vectorize_particles=True).loss_and_grads(model, guide)
    assert pyro.param("loc").grad.abs().min() > 0


class OwnRenyi(RenyiELBO):
    pass


VECTORISED = {"num_particles": 3, "vectorize_particles": True, "max_plate_nesting": 1}
# By a word of the refusal. Each takes a model and a guide that have their arguments.
WEIGHING = {
    "RenyiELBO": lambda m, g: SVI(m, g, Adam({}), RenyiELBO()).step(),
    "OwnRenyi": lambda m, g: OwnRenyi(**VECTORISED).loss(m, g),
    "ReweightedWakeSleep": lambda m, g: ReweightedWakeSleep().loss(m, g),
    "TailAdaptive": lambda m, g: TraceTailAdaptive_ELBO(**VECTORISED).loss_and_grads(m, g),
    "TraceTMC_ELBO": lambda m, g: TraceTMC_ELBO(1, 1, strict_enumeration_warning=False).loss(m, g),
    "Importance": lambda m, g: Importance(m, g, 2).run(),
    "Importance sampling": lambda m, g: vectorized_importance_weights(m, g, max_plate_nesting=1),
    "WeighedPredictive": lambda m, g: WeighedPredictive(m, guide=g, num_samples=2)(),
    "MCMC": lambda m, g: MCMC(NUTS(m, max_tree_depth=1), 1, 0, disable_progbar=True).run(),
}


@pytest.mark.parametrize("method", [*WEIGHING, "posterior"])
@pytest.mark.parametrize("validate", [True, False])
def test_what_is_no_joint_density_is_never_weighed(method, validate):
    x, run = torch.randn(4, 2), WEIGHING.get(method, lambda m, g: probgen.posterior(m))
    nets = [small(family, x, timesteps=2) for family in FAMILIES]
    ddpm, tempered = nets[-1], small("VAE", x, beta=4.0)
    cases = [
        (ddpm.step_model, ddpm.step_guide, {}, "one random step.*model and guide"),
        (ddpm.model, ddpm.forward_guide, {"size": 40}, "size=40.*Leave size= out"),
        (tempered.model, tempered.guide, {}, "beta=4.*beta=1"),
        *((net.model, net.guide, {"size": 40}, "size=40.*Leave size= out") for net in nets),
        *((net.model, net.guide, {"beta": 0}, "beta=0.*beta=1") for net in nets),
    ]
    for model, guide, options, words in cases:
        pair = partial(model, x, **options), partial(guide, x, **options)
        with pyro.validation_enabled(validate):
            with pytest.raises(ValueError, match=f"{method}.*{words}"):
                run(*pair)
            assert abs(Trace_ELBO(**VECTORISED).loss(*pair)) < float("inf")


@pytest.mark.parametrize("method", WEIGHING)
def test_a_joint_density_may_be_weighed(method):
    x = torch.randn(4, 2)
    vae = small("VAE", x, beta=4.0)
    WEIGHING[method](*(partial(program, x, size=4, beta=1) for program in (vae.model, vae.guide)))


@pytest.mark.parametrize("guide", ["guide", "forward_guide"])
@pytest.mark.filterwarnings("ignore:This schedule stops short")
def test_renyi_on_a_ddpms_whole_chain_finds_the_density(guide):
    # With no predicted noise each step divides by sqrt(alpha) and adds beta to the variance.
    betas, variance, x = [0.3, 0.5], 1.0, torch.tensor([[0.5], [-1.0]])
    ddpm = probgen.DDPM((1,), probgen.Schedule(betas), network=lambda x_t, t: 0 * x_t)
    for beta in reversed(betas):
        variance = variance / (1 - beta) + beta
    renyi = RenyiELBO(num_particles=20_000, vectorize_particles=True, max_plate_nesting=1)
    exact = stats.norm(0, variance**0.5).logpdf(x).sum()
    assert -renyi.loss(ddpm.model, getattr(ddpm, guide), x) == pytest.approx(exact, abs=0.06)
