"""`log_likelihood` and `compare`, on models whose answers are known."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats

import probgen
from probgen import DDPM, VAE, HierarchicalVAE, Schedule
from probgen.tasks.importance import pareto_k
from probgen.testing import GaussianMixture, LinearGaussian
from tests.helpers import FAMILIES, assert_mean, fit, linear_vae, random_mixture, small


def assert_calibrated(estimate, truth):
    errors = (estimate.value - truth).abs()
    assert errors.mean() < 0.05
    assert (errors <= 2 * estimate.stderr).double().mean() >= 0.9
    assert estimate.stderr.median() < 0.1  # It is no use being right by being vague.


@pytest.mark.parametrize("samples", [2, 10, None])
def test_an_exact_guide_gives_the_evidence_from_any_number_of_draws(samples):
    estimate = linear_vae().log_likelihood(torch.zeros(1, 1), samples=samples)
    assert estimate.method == "importance"
    assert estimate.value.item() == pytest.approx(-1.2655, abs=1e-4)
    assert estimate.doubtful == 0
    networks = {"encoder": lambda x: (0 * x, 0 * x), "decoder": lambda z: 0 * z}
    coins = VAE(3, 3, likelihood="bernoulli", **networks)
    assert coins.log_likelihood([[0, 1, 1]], samples=samples).value == pytest.approx(
        -2.0794, abs=1e-4
    )


@pytest.mark.parametrize(("dim", "latents", "scale"), [(3, 1, 0.5), (6, 3, 0.05), (30, 12, 0.3)])
@pytest.mark.parametrize("guide", ["diagonal", "prior", "narrow and wrong"])
def test_a_poor_guide_is_refined_until_the_answer_is_right(dim, latents, scale, guide):
    exact = LinearGaussian(torch.randn(dim, latents), 1.0, scale)
    x, vae = exact.sample(200), exact.vae()
    if guide != "diagonal":
        mean, logvar = (0.0, 0.0) if guide == "prior" else (1.0, -8.0)
        vae.encoder = lambda x: [x.new_full((len(x), latents), v) for v in (mean, logvar)]
    estimate = vae.log_likelihood(x)
    assert_calibrated(estimate, exact.log_prob(x))
    assert estimate.doubtful <= 4


def test_without_refinement_poor_weights_are_flagged():
    exact = LinearGaussian(torch.randn(8, 4), 0.0, 0.05)
    vae, x = exact.vae(), exact.sample(20)
    vae.encoder = lambda x: (0 * x[:, :4], 0 * x[:, :4])
    estimate = vae.log_likelihood(x, refine=False)
    assert estimate.doubtful == 20
    assert "20 with Pareto k above 0.7" in repr(estimate)


@pytest.mark.parametrize("shape", ["two modes", "a ring"])
def test_a_posterior_that_no_gaussian_fits(shape):
    latents = 1 if shape == "two modes" else 2

    def encoder(x):  # It sees only one side.
        mean = torch.nn.functional.pad(x, (0, latents - 1))
        return mean, torch.full_like(mean, math.log(0.01))

    vae = VAE(1, latents, scale=0.1, encoder=encoder, decoder=lambda z: z.norm(dim=1, keepdim=True))
    x, radius = torch.linspace(0.5, 2, 100)[:, None], np.linspace(0, 4, 4001)
    joint = stats.chi.pdf(radius, latents) * stats.norm.pdf(x.numpy(), radius, 0.1)
    assert_calibrated(vae.log_likelihood(x), torch.tensor(np.log(np.trapezoid(joint, radius))))


def test_a_conditional_hierarchy_against_quadrature():
    x, labels = 50 + 10 * torch.randn(100, 2), torch.arange(100) % 2
    model = small("HierarchicalVAE", x, labels, latent_dims=(1, 1), scale=3.0)
    line = torch.linspace(-8, 8, 641)[:, None]
    truth = torch.empty(100)
    for label in (0, 1):
        context = torch.eye(2)[label].expand(641, 2)
        with torch.no_grad():
            pairs = model.p_level(1, line, context).log_prob(
                line[:, None]
            ) + model.p_top().log_prob(line)
            each = pairs.logsumexp(1) + model.decode(line, label).log_prob(x[labels == label, None])
        truth[labels == label] = each.logsumexp(1) + 2 * math.log(0.025)
    assert_calibrated(model.log_likelihood(x, labels), truth)


def test_rows_get_the_same_value_together_and_singly():
    x = torch.randn(64, 3)
    vae = small("VAE", x, latent_dim=2)
    together = vae.log_likelihood(x)
    singly = [vae.log_likelihood(row[None]) for row in x[:16]]
    value, stderr = (torch.cat([getattr(e, name) for e in singly]) for name in ("value", "stderr"))
    assert ((value - together.value[:16]).abs() <= 5 * stderr.hypot(together.stderr[:16])).all()


@pytest.mark.parametrize("k", [0.2, 0.9])
def test_pareto_k_finds_the_tail(k):
    weights = torch.tensor(stats.genpareto.rvs(k, size=(20_000, 100), random_state=0))
    # Its prior pulls the fit towards 1/2 by ten weights' worth, of the 424 in the tail.
    assert_mean(pareto_k(weights.T.log()), (424 * k + 5) / 434)


@pytest.mark.parametrize(
    ("dim", "schedule", "options"),
    [
        (1, Schedule.cosine(), {}),
        (2, Schedule.linear(), {"prediction": "data"}),
        (10, Schedule.geometric(300), {"prediction": "velocity"}),
        (3, Schedule.linear(), {"whole_steps": True}),
        (40, Schedule.cosine(), {}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_flow_of_an_exact_denoiser_has_the_mixtures_density(dim, schedule, options, dtype):
    mixture = random_mixture(dim, parts=5)
    x = mixture.sample(100 if dim < 40 else 50)
    estimate = mixture.ddpm(schedule, **options).to(dtype).log_likelihood(x)
    assert estimate.method == "flow"
    if dim < 40:
        assert_calibrated(estimate, mixture.log_prob(x))
    else:  # The trace is random, and its error dominates.
        scores = (estimate.value - mixture.log_prob(x)) / estimate.stderr
        assert_mean(scores, 0)
        assert_mean(scores**2, 1)


@pytest.mark.parametrize("scale", [0.001, 0.003, 0.01])
def test_the_error_owns_up_to_detail_finer_than_the_first_step(scale):
    narrow = GaussianMixture([1], [[0]], [[[scale**2]]])
    x = narrow.sample(200)
    estimate = narrow.ddpm().log_likelihood(x)
    assert (
        (estimate.value - narrow.log_prob(x)).abs() <= 2 * estimate.stderr
    ).double().mean() >= 0.9


def test_refinement_follows_a_hierarchys_curved_prior():
    class Curved(torch.nn.Module):
        def forward(self, z):
            return z**2, torch.full_like(z, -6.0)

    def encoder(x):  # It is right about the lower level, and too narrow for the top.
        logvar = torch.cat([torch.full((len(x), 10), v) for v in (20.0, -1.0)], 1)
        return 0 * logvar, logvar

    networks = {"encoder": encoder, "priors": [Curved()], "decoder": lambda z: 0 * z[:, :1]}
    x = torch.randn(50, 1)
    estimate = HierarchicalVAE(1, (10, 10), scale=1.0, **networks).log_likelihood(x)
    assert_calibrated(estimate, torch.tensor(stats.norm.logpdf(x[:, 0])))


def test_the_flow_works_where_gradients_are_off_and_refuses_a_network_that_hides_them():
    mixture, x = random_mixture(2, parts=2), torch.ones(2, 2)
    with torch.inference_mode():
        assert_calibrated(mixture.ddpm().log_likelihood(x.clone()), mixture.log_prob(x))
    for weight in (1, torch.ones((), requires_grad=True)):
        with pytest.raises(ValueError, match="gradient"):
            DDPM(2, network=lambda x, t, w=weight: w * x.detach()).log_likelihood(x)
    still = DDPM(2, network=lambda x, t: torch.zeros(x.shape), prediction="velocity")
    assert still.log_likelihood(x).value == pytest.approx(2 * stats.norm.logpdf(1))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fitted_density_integrates_to_one_in_the_datas_units(family):
    u = torch.randn(1000, 2)
    x = torch.stack([100 + 5 * (u[:, 0] / 2).exp(), 0.01 * (u[:, 0] + u[:, 1] / 2), 0 * u[:, 0]], 1)
    model = getattr(probgen, family).from_data(x, width=32, depth=1)
    fit(model, x, steps=200)
    axes = torch.linspace(98, 125, 55), torch.linspace(-0.045, 0.045, 37)
    grid = torch.nn.functional.pad(torch.cartesian_prod(*axes), (0, 1))
    options = {} if family == "DDPM" else {"samples": 256, "refine": False}
    mass = model.log_likelihood(grid, **options).value.exp().sum() * 0.5 * 0.0025
    assert mass == pytest.approx(1, abs=0.02)


def test_the_default_sampler_draws_from_the_density_that_is_scored():
    x = (torch.randn(500, 1) + 3 * torch.randint(2, (500, 1))).exp()
    model = small("DDPM", x, timesteps=1000)
    fit(model, x, steps=20)
    drawn = model.sample(20_000)[:, 0]
    grid = torch.linspace(drawn.quantile(0.1), drawn.quantile(0.7), 2000)
    density = model.log_likelihood(grid).value.exp()
    assert abs(torch.trapezoid(density, grid) - 0.6) < 5 * math.sqrt(0.24 / len(drawn))


def test_images_and_short_chains_get_the_bound():
    x, images = torch.randn(5, 2), torch.randint(4, (5, 1, 4, 4))
    pixels = small("DDPM", images, timesteps=200, likelihood="discretized", levels=4, width=4)
    for model, rows in ((small("DDPM", x, timesteps=50), x), (pixels, images)):
        estimate = model.log_likelihood(rows, seed=0)
        assert estimate.method == "bound"
        assert torch.equal(estimate.value, model.elbo(rows, seed=0).value)
    with pytest.raises(ValueError, match="needs a mass"):
        pixels.log_likelihood(images, method="flow")


def test_a_large_row_takes_a_fifth_of_the_steps():
    calls = []
    model = DDPM((3, 16, 16), network=lambda x, t: calls.append(len(x)) or x)
    model.log_likelihood(torch.randn(2, 3, 16, 16))
    assert sum(calls) == 2 * 200


def test_the_importance_weighted_objective_lies_between_the_elbo_and_the_evidence():
    exact = LinearGaussian([[2.0]], 0.0, 0.5)
    x, losses = exact.sample(4000), []
    for samples in (1, 8, 64):
        decoder = torch.nn.Linear(1, 1, dtype=torch.float64)
        decoder.load_state_dict({"weight": exact.weight, "bias": exact.bias})
        vae = VAE(1, 1, scale=0.5, encoder=lambda x: (0 * x, 0 * x), decoder=decoder)
        options = {"objective": "iwae", "samples": samples, "learn_units": False, "lr": 1e-9}
        losses.append(fit(vae, x, validation=x, steps=1, **options).best_loss)
        z = np.random.default_rng(0).normal(size=(samples, 4000))
        bounds = special.logsumexp(stats.norm.logpdf(x[:, 0].numpy(), 2 * z, 0.5), 0) - math.log(
            samples
        )
        assert abs(losses[-1] + bounds.mean()) < 5 * math.sqrt(2) * stats.sem(bounds)
    assert losses[0] > losses[1] > losses[2] > -exact.log_prob(x).mean()


def gaussian(scale, timesteps=1000):
    return GaussianMixture([1], [[0]], [[[scale**2]]]).ddpm(Schedule.cosine(timesteps))


def test_compare_ranks_with_paired_errors_and_says_what_it_sets_against_what():
    x = math.sqrt(2) * torch.randn(2000, 1, dtype=torch.float64)
    models = {"short": gaussian(2, timesteps=5), "near": gaussian(1.1), "true": linear_vae()}
    table = probgen.compare(models, x, seed=0)
    assert list(table.index) == ["true", "near", "short"]
    assert list(table.method) == ["importance", "flow", "bound"]
    gaps = stats.norm.logpdf(x[:, 0], 0, 1.1) - stats.norm.logpdf(x[:, 0], 0, math.sqrt(2))
    near = table.loc["near"]
    assert (near.difference, near.difference_stderr) == pytest.approx(
        (gaps.mean(), stats.sem(gaps)), rel=0.01
    )
    assert near.difference_stderr < near.stderr / 2
    assert list(table.note[:2]) == ["", ""]
    assert "bound set against an estimate" in table.note["short"]


def test_compare_refuses_numbers_in_different_units():
    x = torch.randint(2, (30, 2)).float()
    density = VAE.from_data(x)
    for likelihood in ("bernoulli", "cross_entropy", "discretized"):
        with pytest.raises(ValueError, match="mass"):
            probgen.compare({"a": density, "b": VAE(2, likelihood=likelihood)}, x)
    with pytest.raises(ValueError, match="different cells"):
        probgen.compare({"a": density, "b": HierarchicalVAE.from_data(x * torch.tensor([1, 0]))}, x)
    with pytest.raises(ValueError, match="by name"):
        probgen.compare([density], x)


def test_bits_per_dim_counts_only_the_cells_that_were_seen():
    """Three independent standard normal cells, each at 0."""
    networks = {"encoder": lambda x: (0 * x, 0 * x), "decoder": lambda z: 0 * z}
    x = torch.tensor([[0, 0, 0], [0, torch.nan, torch.nan], [torch.nan] * 3])
    found = probgen.VAE((3,), 3, scale=1.0, **networks).log_likelihood(x).bits_per_dim
    bits = math.log2(2 * math.pi) / 2
    assert found.tolist() == pytest.approx([bits, bits, 0], abs=1e-4)
