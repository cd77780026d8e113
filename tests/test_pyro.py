import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.autoname import scope
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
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
    assert not any(map(torch.equal, net.parameters(), start.parameters()))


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
        assert not any(map(torch.equal, before, vae.decoder.parameters()))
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
