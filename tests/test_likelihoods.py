"""Each decoder, as `VAE.decode` returns it, with the latent passed straight through."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import probgen
from tests.helpers import assert_mean, fit


def decoder(likelihood, loc, dtype=torch.float64, **options):
    vae = probgen.VAE((1,), 1, likelihood=likelihood, decoder=lambda z: z, **options)
    return vae.to(dtype).decode(torch.tensor([[loc]], dtype=dtype))


@pytest.mark.parametrize("levels", [2, 17, 256])
@pytest.mark.parametrize("loc", [-3.0, -1.0, 0.123, 1.0, 40.0])
@pytest.mark.parametrize("scale", [0.05, 1.0, 300.0])
def test_the_discretized_decoder_is_a_rounded_gaussian(levels, loc, scale):
    p = decoder("discretized", loc, levels=levels, scale=scale)
    values = torch.arange(levels, dtype=torch.float64)
    mass = p.log_prob(values[:, None]).exp()
    edges = np.r_[-np.inf, np.arange(levels - 1) + 0.5, np.inf]
    expected = np.diff(stats.norm((loc + 1) * (levels - 1) / 2, scale).cdf(edges))
    assert mass.numpy() == pytest.approx(expected, abs=1e-12)
    assert mass.sum().item() == pytest.approx(1, abs=1e-12)
    assert p.mean.item() == pytest.approx((mass @ values).item(), abs=1e-9)


@pytest.mark.parametrize("value", [0, 1, 254, 255])
def test_a_far_off_pixel_costs_its_full_price_and_has_a_gradient(value):
    vae = probgen.VAE((1,), 1, likelihood="discretized", scale=0.1, decoder=lambda z: z)
    z = torch.zeros(1, 1, requires_grad=True)
    log_prob = vae.decode(z).log_prob(torch.tensor([[float(value)]]))
    distance = (abs(value - 127.5) - 0.5) / 0.1
    assert log_prob.item() == pytest.approx(stats.norm.logsf(distance), rel=1e-5)
    (gradient,) = torch.autograd.grad(log_prob, z)
    assert gradient.item() == pytest.approx(np.sign(value - 127.5) * distance * 1275, rel=1e-3)


@pytest.mark.parametrize("loc", [-200.0, -20.0, -0.021, -0.019, 0.0, 1e-6, 0.5, 30.0])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-5)])
def test_the_continuous_bernoulli_is_a_tilted_uniform(loc, dtype, tolerance):
    p = decoder("continuous_bernoulli", loc, dtype)
    normaliser = integrate.quad(lambda x: np.exp(loc * x), 0, 1, epsrel=1e-12, epsabs=0)[0]
    mean = integrate.quad(lambda x: x * np.exp(loc * x), 0, 1, epsrel=1e-12, epsabs=0)[0]
    x = torch.tensor([[0.0], [0.25], [1.0]], dtype=dtype)
    expected = loc * x[:, 0].numpy().astype(float) - np.log(normaliser)
    assert p.log_prob(x).numpy() == pytest.approx(expected, abs=tolerance)
    assert p.mean.item() == pytest.approx(mean / normaliser, abs=tolerance)


def test_gaussian_and_bernoulli_match_scipy():
    x = torch.tensor([[0.0], [1.0]], dtype=torch.float64)
    gaussian = decoder("gaussian", 0.3, scale=2.0).log_prob(x)
    assert gaussian.numpy() == pytest.approx(stats.norm(0.3, 2).logpdf([0, 1]))
    bernoulli = decoder("bernoulli", np.log(9)).log_prob(x)
    assert bernoulli.numpy() == pytest.approx(stats.bernoulli(0.9).logpmf([0, 1]))
    assert decoder("bernoulli", 50.0, torch.float32).log_prob(x)[0] == pytest.approx(-50)


@pytest.mark.parametrize(
    ("likelihood", "options"),
    [
        ("gaussian", {"scale": 2.0}),
        ("bernoulli", {}),
        ("continuous_bernoulli", {}),
        ("discretized", {"levels": 5, "scale": 1.5}),
    ],
)
@pytest.mark.parametrize("loc", [-2.0, 0.0, 0.7])
def test_draws_lie_in_the_support_around_the_mean(likelihood, options, loc):
    p = decoder(likelihood, loc, **options)
    draws = p.sample((50_000,))
    assert p.support.check(draws).all()
    assert_mean(draws, p.mean.detach())


def test_grey_values_are_refused_by_a_bernoulli_with_the_remedies():
    vae, grey = probgen.VAE((2,), likelihood="bernoulli"), torch.tensor([[0.0, 0.3]] * 20)
    for call in (vae.elbo, vae.model, vae.guide, vae.encode, lambda x: fit(vae, x)):
        with pytest.raises(
            ValueError, match=r"0\.3.*binarise.*continuous_bernoulli.*cross_entropy"
        ):
            call(grey)


def test_cross_entropy_trains_on_grey_values_but_never_scores_them():
    grey = (0.1 * torch.randn(500, 2) + torch.tensor([0.3, 0.6])).clamp(0, 1)
    vae = probgen.VAE((2,), likelihood="cross_entropy")
    fit(vae, grey, steps=200)
    assert vae.sample(2000, mean=True).mean(0).tolist() == pytest.approx([0.3, 0.6], abs=0.02)
    with pytest.raises(ValueError, match="training loss and no likelihood"):
        vae.elbo(grey)
    assert (vae.elbo(grey.round()).value < 0).all()


@pytest.mark.parametrize(
    ("likelihood", "value"),
    [("discretized", 0.5), ("discretized", 256), ("discretized", -1), ("continuous_bernoulli", 2)],
)
def test_values_outside_the_support_are_refused(likelihood, value):
    with pytest.raises(ValueError, match=f"got {value}"):
        probgen.VAE((2,), likelihood=likelihood).elbo([[0, 1], [1, value]])
