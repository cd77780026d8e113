import math

import numpy as np
import pytest
import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from scipy import stats
from torch import nn

import probgen
from tests.helpers import assert_mean, linear_vae, small


@pytest.mark.parametrize("particles", [1, 7])
def test_no_constant_goes_missing(particles):
    elbo = Trace_ELBO(num_particles=particles, vectorize_particles=True, max_plate_nesting=1)
    vae = linear_vae()
    assert -elbo.loss(vae.model, vae.guide, torch.zeros(1, 1)) == pytest.approx(-1.2655, abs=1e-4)

    networks = {"encoder": lambda x: (0 * x, 0 * x), "decoder": lambda z: 0 * z}
    coins, x = probgen.VAE((3,), 3, likelihood="bernoulli", **networks), [[0, 1, 1]]
    assert -elbo.loss(coins.model, coins.guide, x) == pytest.approx(-2.0794, abs=1e-4)
    assert coins.elbo(x).value.item() == pytest.approx(-2.0794, abs=1e-4)


@pytest.mark.parametrize("samples", [50, 5000])
def test_with_the_exact_guide_the_bound_is_the_evidence_within_its_error(samples):
    x = torch.linspace(-3, 3, 400)[:, None]
    estimate = linear_vae().elbo(x, samples=samples)
    gaps = estimate.value.double() - torch.tensor(stats.norm(0, 2**0.5).logpdf(x[:, 0]))
    assert_mean(gaps, 0)
    assert_mean(gaps**2 - estimate.stderr**2, 0)


class Above(nn.Module):
    def forward(self, z):
        return z, torch.zeros_like(z)


def test_a_linear_hierarchy_with_its_exact_guide_gives_the_evidence():
    # Three links of N(parent, 1) under z_3 ~ N(0, 1). As evidence on z_l, x is N(z_l, l).
    def encoder(x):
        variances = x.new_tensor([1, 2, 3 / 4]).expand(len(x), 3)
        return torch.cat([x, x, x / 4], 1), variances.log()

    networks = {"encoder": encoder, "decoder": lambda z: z, "priors": [Above(), Above()]}
    hvae = probgen.HierarchicalVAE((1,), (1, 1, 1), scale=1.0, **networks)
    evidence, x = stats.norm(0, 2).logpdf(1.5), torch.full((2000, 1), 1.5)
    assert -Trace_ELBO().loss(hvae.model, hvae.guide, x[:1]) == pytest.approx(evidence, abs=1e-5)
    estimate = hvae.elbo(x)
    assert estimate.terms["levels"].shape == (2000, 2)
    assert_mean(estimate.value, evidence)
    assert_mean(hvae.sample(20_000) ** 2, 4)


@pytest.mark.parametrize("family", ["VAE", "HierarchicalVAE"])
@pytest.mark.parametrize("beta", [0.0, 1.0, 4.0])
@pytest.mark.parametrize("elbo", [Trace_ELBO(), TraceMeanField_ELBO()])
def test_pyro_and_the_closed_form_agree_in_value_and_gradient(family, beta, elbo):
    x = 5 + 3 * torch.randn(200, 3)
    model = small(family, x, beta=beta, scale=3.0)
    parameters = list(model.parameters())
    directions = [torch.randn_like(p) for p in parameters]

    def value_and_slope(loss):
        gradients = torch.autograd.grad(loss, parameters)
        slope = sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))
        return torch.stack([loss.detach(), slope])

    gaps = [
        value_and_slope(elbo.differentiable_loss(model.model, model.guide, x) / len(x))
        - value_and_slope(
            model.cost(model.cells(x), None).mean() + x.std(0, correction=0).log().sum()
        )
        for _ in range(40)
    ]
    assert_mean(torch.stack(gaps), 0)


def test_beta_weights_the_kl_in_training_and_never_the_bound():
    x = torch.full((4000, 1), 2.0)
    plain, heavy = linear_vae(), linear_vae(beta=4.0)
    assert torch.equal(plain.elbo(x, seed=0).value, heavy.elbo(x, seed=0).value)

    def loss(model, **options):
        torch.manual_seed(1)
        return TraceMeanField_ELBO().loss(model.model, model.guide, x, **options) / len(x)

    q = stats.norm(1, 0.5**0.5)
    kl = q.expect(lambda z: q.logpdf(z) - stats.norm.logpdf(z))
    assert loss(heavy) - loss(plain) == pytest.approx(3 * kl, rel=1e-4)
    assert loss(heavy, beta=1.0) == loss(plain)
    assert loss(plain) - loss(plain, beta=0) == pytest.approx(kl, rel=1e-4)


def test_a_fixed_scale_is_in_the_datas_units():
    x = torch.randn(50, 2) * torch.tensor([1e-3, 100.0])
    p = small("VAE", x, scale=0.5).decode(torch.zeros(1, 2))
    assert p.log_prob(p.mean).item() == pytest.approx(2 * stats.norm(0, 0.5).logpdf(0), abs=1e-4)


def test_encode_and_decode_return_distributions():
    vae = linear_vae()
    q = vae.encode(np.array([[3.0]]))
    assert (q.mean.item(), q.variance.item()) == pytest.approx((1.5, 0.5))
    assert vae.decode(q.mean).mean.item() == pytest.approx(1.5)

    x = torch.randn(5, 3)
    hvae = small("HierarchicalVAE", x, latent_dims=(4, 2))
    levels = hvae.encode(x, seed=0)
    assert [q.mean.shape for q in levels] == [(5, 4), (5, 2)]
    assert hvae.decode(levels[0].sample((7,))).mean.shape == (7, 5, 3)


def test_bits_per_dim_of_fair_coins_is_one():
    networks = {"encoder": lambda x: (0 * x, 0 * x), "decoder": lambda z: 0 * z}
    estimate = probgen.VAE((3,), 3, likelihood="bernoulli", **networks).elbo([[0, 1, 1]])
    assert estimate.bits_per_dim.item() == pytest.approx(1)
    assert estimate.terms["reconstruction"].item() == pytest.approx(-3 * math.log(2))


def test_asking_a_model_never_changes_it():
    class Noisy(torch.nn.Sequential):
        def __init__(self, outputs):
            super().__init__(
                torch.nn.Linear(2, outputs), torch.nn.BatchNorm1d(outputs), torch.nn.Dropout()
            )

        def forward(self, x, t=None):
            output = super().forward(x)
            return output.chunk(2, -1) if output.shape[1] == 4 else output

    vae = probgen.VAE(2, 2, encoder=Noisy(4), decoder=Noisy(2))
    ddpm, x = probgen.DDPM(2, network=Noisy(2)), torch.randn(1, 2)
    before = [v.clone() for model in (vae, ddpm) for v in model.state_dict().values()]
    for ask in (vae.encode, vae.decode, lambda x: ddpm.reverse(x, 5)):
        assert torch.equal(ask(x).mean, ask(x).mean)
        assert ask(x).mean.requires_grad
    assert torch.equal(ddpm.predict_noise(x, 5), ddpm.predict_noise(x, 5))
    after = [v for model in (vae, ddpm) for v in model.state_dict().values()]
    assert all(map(torch.equal, before, after, strict=True))
    assert vae.training
