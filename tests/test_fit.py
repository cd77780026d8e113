import math

import numpy as np
import pytest
import torch
from pyro.infer import RenyiELBO, Trace_ELBO, TraceMeanField_ELBO
from safetensors.torch import load_file
from scipy import optimize, stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import probgen
from probgen.runtime.devices import has_bfloat16
from probgen.training import sources
from tests.helpers import FAMILIES, Slope, assert_mean, fit, small, weights
from tests.oracles import chain_covariance, linear_chain_elbo, linear_reverse, regress

COVARIANCE = np.array([[4.0, 1.8], [1.8, 1.0]])


def correlated(n, seed=0):
    return np.random.default_rng(seed).multivariate_normal([10, -3], COVARIANCE, n)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_no_options_it_stops_by_itself_near_the_true_density(family):
    model, fresh = getattr(probgen, family)((2,), width=32), correlated(1000, seed=1)
    history = fit(model, correlated(3000))
    assert history.stopped == "converged"
    # A later check has to win by a margin, which 300 held-out rows make small.
    assert history.best_loss < min(history.validation_loss) + 0.003
    gaps = model.elbo(fresh).value.numpy() - stats.multivariate_normal([10, -3], COVARIANCE).logpdf(
        fresh
    )
    # Ignoring the correlation would lose 0.83 nats. A bound can never gain.
    assert -0.1 < gaps.mean() < 5 * stats.sem(gaps)


def test_a_default_ddpm_finds_separate_modes():
    angles = torch.randint(8, (3000,)) * math.pi / 4
    x = 2 * torch.stack([angles.cos(), angles.sin()], 1) + 0.15 * torch.randn(3000, 2)
    ddpm = probgen.DDPM.from_data(x)
    fit(ddpm, x, steps=1500)
    centres = 2 * torch.stack([angles.unique().cos(), angles.unique().sin()], 1)
    distance, nearest = torch.cdist(ddpm.sample(1000), centres).min(1)
    # The best Gaussian puts 30% of its draws this close to a centre, and the truth 99.9%.
    assert (distance < 0.6).float().mean() > 0.9
    assert len(nearest.unique()) == 8


def test_each_objective_finds_its_own_optimum():
    betas = np.array([0.05, 0.5, 0.3, 0.9, 0.98])
    # The bound is quadratic in x_0, so its mean over N(0, 1) data is its value at x_0 = 1.
    best_for_elbo = optimize.minimize_scalar(
        lambda c: -linear_chain_elbo(betas, *linear_reverse(betas, c, "beta"), 1.0)
    ).x
    spreads = [regress(chain_covariance(betas), [t], [0])[1].item() ** 0.5 for t in range(1, 6)]
    assert abs(best_for_elbo - np.mean(spreads)) > 0.1
    x = torch.randn(20_000, 1, dtype=torch.float64)
    for objective, best in (("elbo", best_for_elbo), ("noise", np.mean(spreads))):
        ddpm = probgen.DDPM((1,), probgen.Schedule(betas), network=Slope(0.5))
        fit(ddpm, x, objective=objective, steps=500, batch_size=1024)
        assert ddpm.network.slope.item() == pytest.approx(best, abs=0.02)


def test_it_keeps_the_best_weights_when_later_ones_overfit():
    x, held = torch.randn(24, 12), torch.randn(2000, 12)
    vae = probgen.VAE.from_data(x)
    history = fit(vae, x, validation=held, steps=1500)
    assert history.steps == 1500
    assert history.validation_loss[-1] > history.best_loss + 1
    estimate = vae.elbo(held, samples=16)
    # The history's figure is from one draw per row, so it has four times the error.
    assert -estimate.value.mean().item() == pytest.approx(
        history.best_loss, abs=5 * 17**0.5 * estimate.stderr.norm().item() / len(held)
    )


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: DataLoader(x, 16, shuffle=True)])
def test_held_out_rows_are_never_trained_on_in_any_fit(wrap):
    seen = {True: set(), False: set()}

    class Spy(nn.Linear):
        def forward(self, x):
            seen[self.training].update(x[:, 0].tolist())
            return super().forward(x).chunk(2, -1)

    vae = probgen.VAE((1,), 1, encoder=Spy(1, 2))
    for seed in (0, 1):
        fit(vae, wrap(torch.arange(100.0)[:, None]), steps=20, seed=seed)
    assert (len(seen[True]), len(seen[False])) == (90, 10)
    assert not seen[True] & seen[False]


def test_a_loader_gives_units_and_labels():
    labels = torch.arange(1000) % 2
    x = 1000 + 50 * labels[:, None] + torch.randn(1000, 1)
    vae = probgen.VAE((1,), classes=2)
    fit(vae, DataLoader(TensorDataset(x, labels), 100, shuffle=True), steps=500)
    assert [vae.sample(500, c).mean().item() for c in (0, 1)] == pytest.approx([1000, 1050], abs=1)


def test_a_loader_that_cannot_be_split_needs_a_limit_or_validation_rows():
    x = torch.randn(50, 2)
    loader = DataLoader(x, 10, sampler=WeightedRandomSampler(torch.ones(50), 50))
    with pytest.raises(ValueError, match="cannot hold out"):
        fit(probgen.VAE((2,)), loader)
    assert fit(probgen.VAE((2,)), loader, steps=12).steps == 12


@pytest.mark.parametrize("family", FAMILIES)
def test_covariates_in_any_units_steer_the_samples(family):
    when = 1.7e9 + 1000 * torch.rand(2000, dtype=torch.float64)
    x = (when - 1.7e9 + 10 * torch.randn(2000))[:, None]
    model = small(family, x, when, width=32, timesteps=100)
    fit(model, x, when, steps=1000)
    asked = 1.7e9 + torch.tensor([200.0, 800.0], dtype=torch.float64).repeat(200)
    means = model.sample(400, asked).view(200, 2).mean(0)
    assert means.tolist() == pytest.approx([200, 800], abs=10)  # Within one sd of the noise.


def test_a_transform_binarises_each_batch_anew():
    vae = probgen.VAE((2,), likelihood="bernoulli")
    fit(vae, torch.tensor([[0.2, 0.9]]).repeat(2000, 1), transform=torch.bernoulli, steps=400)
    assert_mean(vae.sample(1000), [0.2, 0.9])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {"samples": 3},
        {"loss": Trace_ELBO()},
        {"loss": TraceMeanField_ELBO(num_particles=2, vectorize_particles=True)},
        {"loss": RenyiELBO(num_particles=2, max_plate_nesting=1, vectorize_particles=True)},
    ],
)
def test_several_samples_and_pyro_losses_train(family, options):
    x = correlated(500)
    # Whitening would leave a DDPM nothing to learn from Gaussian rows.
    model = small(family, x, **{"tabular": False} if family == "DDPM" else {})
    before = model.elbo(x)
    fit(model, x, steps=100, **options)
    after = model.elbo(x)
    assert (after.value - before.value).sum() > 5 * torch.cat([before.stderr, after.stderr]).norm()


def poison(model, at):
    """Make one weight's gradient NaN at some steps."""
    calls = iter(range(1, 10**6))
    next(model.parameters()).register_hook(lambda g: g * math.nan if next(calls) in at else g)


def test_one_bad_gradient_reaches_no_weight_average_or_checkpoint(tmp_path):
    x = torch.randn(100, 2)
    vae = small("VAE", x)
    poison(vae, {10})
    with pytest.warns(UserWarning, match="skipped 1 of 20 steps, first at step 10"):
        history = fit(vae, x, steps=20, checkpoint=tmp_path)
    assert history.skipped == [10]
    assert weights(vae).isfinite().all()
    assert all(v.isfinite().all() for v in load_file(tmp_path / "checkpoint.safetensors").values())


def test_endless_bad_gradients_end_the_run_with_usable_weights():
    x = torch.randn(100, 2)
    vae = small("VAE", x)
    poison(vae, range(10, 1000))
    with pytest.raises(FloatingPointError, match="50 steps in a row"):
        fit(vae, x)
    assert vae.elbo(x).value.isfinite().all()


def test_an_interrupted_run_leaves_what_a_shorter_one_would():
    x, calls = torch.randn(100, 2), iter(range(1, 1000))

    def interrupt(gradient):
        if next(calls) == 201:
            raise KeyboardInterrupt

    whole, cut = (probgen.VAE.from_data(x, seed=0) for _ in range(2))
    fit(whole, x, steps=200, seed=0)
    cut.log_scale.register_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(cut, x, seed=0)
    assert torch.equal(weights(cut), weights(whole))


def test_max_seconds_stops_a_run_and_progress_is_shown(capsys):
    x = torch.randn(100, 2)
    history = fit(small("VAE", x), x, steps=10**9, max_seconds=0.2, progress=True)
    assert history.stopped == "max_seconds"
    assert "steps" in capsys.readouterr().err


def test_it_leaves_the_model_and_torch_as_it_found_them():
    x = torch.randn(100, 2)
    decoder = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    decoder[0].requires_grad_(False)
    vae = probgen.VAE((2,), 2, decoder=decoder).eval()
    frozen, threads, data = weights(decoder[0]), torch.get_num_threads(), x.clone()
    memory = [p.data_ptr() for p in vae.parameters()]
    with torch.no_grad():
        fit(vae, x, steps=10)
    assert not any(module.training for module in vae.modules())
    assert torch.equal(weights(decoder[0]), frozen)
    assert torch.equal(x, data)
    assert decoder[1].num_batches_tracked == 10
    assert torch.get_num_threads() == threads
    assert [p.data_ptr() for p in vae.parameters()] == memory


@pytest.mark.skipif(not has_bfloat16(torch.device("cpu")), reason="this CPU has no bfloat16")
@pytest.mark.parametrize("shape", [(200,), (2, 10, 10)])
def test_bfloat16_serves_a_large_vae_without_costing_it_anything(shape):
    x = (2 * torch.randn(5000, 6) @ torch.randn(6, 200)).sigmoid().bernoulli().view(-1, *shape)
    bounds = {True: [], False: []}
    for seed in range(4):
        for bfloat16, found in bounds.items():
            vae, dtypes = probgen.VAE(shape, likelihood="bernoulli", seed=seed), set()
            vae.decoder.register_forward_hook(lambda _, __, out, seen=dtypes: seen.add(out.dtype))
            fit(vae, x[:4000], steps=200, bfloat16=bfloat16, seed=seed)
            assert (torch.bfloat16 in dtypes) == bfloat16
            found.append(vae.elbo(x[4000:], samples=8, seed=0).value.mean())
    assert_mean(torch.tensor(bounds[True]) - torch.tensor(bounds[False]), 0)


@pytest.mark.parametrize(("scale", "learn_units"), [(0.01, True), (1.0, False)])
def test_data_finer_than_bfloat16_never_gets_it(scale, learn_units):
    x, dtypes = 5 + torch.randn(300, 200), set()
    vae = probgen.VAE((200,), scale=scale)
    vae.decoder.register_forward_hook(lambda _, __, out: dtypes.add(out.dtype))
    fit(vae, x, steps=2, learn_units=learn_units)
    assert dtypes == {torch.float32}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_memory_map_too_large_to_hold_trains_to_the_same_model(family, tmp_path, monkeypatch):
    np.save(
        tmp_path / "x.npy", np.random.default_rng(0).integers(99, size=(300, 2), dtype=np.uint8)
    )
    x, found = np.load(tmp_path / "x.npy", mmap_mode="r"), []
    for most in (sources.MAX_MAPPED, 0):
        monkeypatch.setattr(sources, "MAX_MAPPED", most)
        model = getattr(probgen, family).from_data(x, width=4, seed=0)
        fit(model, x, steps=5, seed=0)
        found.append(weights(model))
    assert torch.allclose(*found)
    assert sources.open_source(model, x, None, None, "x").x.data_ptr() == x.ctypes.data


@pytest.mark.parametrize("family", FAMILIES)
def test_the_users_autocast_changes_nothing(family):
    x, found = torch.randn(200, 3).cumsum(1), []
    for enabled in (False, True):
        model = getattr(probgen, family)((3,), seed=0)
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            found.append(fit(model, x, steps=20, seed=0).validation_loss)
    assert found[0] == found[1]
