"""The properties of vae.md."""

import math

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import TraceMeanField_ELBO
from scipy import integrate, special, stats
from scipy.interpolate import make_interp_spline

import probgen
from derivations import oracles
from derivations.cases import (
    claim,
    exact_elbo,
    factor_models,
    first_loss,
    fixed_decoder,
    fixed_guide,
    ladders,
    log_density,
    pyro_elbo,
    unit_vae,
    unmet,
)
from derivations.compare import (
    DRAWS,
    PARTICLES,
    apart,
    balanced_noise,
    close,
    constant_noise,
    floats,
    mean_is,
    moments_are,
    tensor,
)
from derivations.oracles import mp, rounded_gaussian
from probgen.maths.cells import Cells
from probgen.maths.warp import interpolate
from probgen.seeding import seeded
from probgen.testing import LinearGaussian
from probgen.testing.strategies import reals, scales, tensors

PRECISIONS = st.sampled_from([torch.float64, torch.float32])
UNIT = st.floats(0, 1, allow_subnormal=False)


@claim("V9")
@given(factor_models(), st.data())
def test_the_model_and_guide_have_the_stated_densities(case, data):
    z, model = data.draw(tensors((1, case.exact.latent_dim))), case.build()
    joint = case.oracle.joint.logpdf(torch.cat([z, case.x], 1))
    case.close(log_density(model.model, {"z": z}, case.x), joint)
    case.close(log_density(model.guide, {"z": z}, case.x), case.q.logpdf(z))


@claim("V14")
@given(tensors((2, 2), reals() | reals(1000)), scales(1e-6, 1e6), PRECISIONS)
def test_the_gaussian_likelihood(values, scale, dtype):
    mean, x = values.to(dtype)
    expected = stats.norm.logpdf(floats(x), floats(mean), scale).sum()
    close(fixed_decoder(mean, "gaussian", scale=scale).log_prob(x), expected, 30, dtype)
    p = fixed_decoder(mean.double() * scale, "gaussian", scale=scale)
    density = lambda *grids: floats(p.log_prob(tensor(np.stack(grids, -1))).exp())  # noqa: E731
    close(oracles.integrate(density, floats(p.mean), [scale] * 2, points=61), 1, 1000)


@claim("V14")
@given(tensors((2,), reals(1e9)), tensors((2,), scales(1e-6, 1e6)), tensors((2, 2)), st.booleans())
def test_a_density_in_the_datas_units_has_the_jacobian(shift, spread, values, learned):
    data = torch.stack([shift - spread, shift + spread])
    centre, spread = sum(oracles.exact(data)) / 2, np.diff(oracles.exact(data), axis=0)[0] / 2
    constant = torch.full((2, 1), 7.0)
    options = {"latent_dim": 3, "decoder": lambda z: z, "scale": None if learned else 2.0}
    model = probgen.VAE.from_data(torch.cat([data, constant], 1), **options, width=1).double()
    p = model.decode(torch.cat([values[0], constant[0]]))
    # A learned scale starts at a tenth of the data's, to float32's precision.
    scale = spread * math.exp(np.float32(math.log(0.1))) if learned else np.array([2, 2])
    law = oracles.normal(centre + spread * oracles.exact(values[0]), scale**2)
    x, kappa = tensor([*law.at(values[1]), 7]), (abs(centre) + 5 * spread) / scale
    close(p.log_prob(x), law.logpdf(x[:2]), 30 + 10 * kappa.sum() + (kappa**2).sum() * 1e-15)
    close(p.mean, [*law.mean, 7], [*(abs(centre) + 5 * spread), 0])


@claim("V11", "V25")
@given(reals(1000), reals(20))
def test_the_reparameterised_draw_has_the_guides_law(mean, logvar):
    model, scale = fixed_guide(tensor([mean]), tensor([logvar])), math.exp(logvar / 2)
    with seeded(0):
        z = model.guide(torch.zeros(DRAWS, 1))[:, 0]
    moments_are(z, mean, scale**2)
    assert stats.kstest(z, stats.norm(mean, scale).cdf).pvalue > 2e-9
    with constant_noise(1):
        z = model.guide(torch.zeros(1, 1))
    close(model.decode(z).mean, mean + scale, abs(mean) + scale)


def gradient_draws(function, mean, logvar):
    """Each draw's gradient of function(z) in the guide's mean and log-variance."""
    guide = tensor([mean, logvar]).repeat(DRAWS, 1).requires_grad_()
    model = probgen.VAE(1, 1, encoder=lambda x: guide.chunk(2, 1), width=1).double()
    with seeded(0):
        z = model.guide(torch.zeros(DRAWS, 1))
    return torch.autograd.grad(function(z).sum(), guide)[0]


def true_gradient(function, mean, logvar):
    """Central differences of the expectation, which quadrature takes on each side of 0."""

    def expectation(mean, logvar):
        def integrand(z):
            return floats(function(tensor(z))) * stats.norm.pdf(z, mean, math.exp(logvar / 2))

        return integrate.tanhsinh(integrand, [-50, 0], [0, 50], minlevel=7).integral.sum()

    here, h = np.array([mean, logvar]), 1e-4
    return [(expectation(*here + h * e) - expectation(*here - h * e)) / (2 * h) for e in np.eye(2)]


@claim("V12")
@given(st.sampled_from([torch.sin, torch.abs, torch.relu, torch.square]), reals(1), reals(1))
def test_reparameterised_gradients_are_unbiased(function, mean, logvar):
    mean_is(gradient_draws(function, mean, logvar), true_gradient(function, mean, logvar))


@unmet("V12")
def test_a_jump_has_a_gradient_that_no_draw_sees():
    apart(gradient_draws(torch.sign, 0, 0).mean(0), true_gradient(torch.sign, 0, 0), 0.7)


@claim("V10")
@given(factor_models(), st.sampled_from([2, 8, 32]))
def test_several_draws_are_unbiased_and_their_variance_falls(case, draws):
    estimate = case.build().elbo(case.x.expand(DRAWS // draws, -1), samples=draws, seed=0)
    # The variance of one draw, by a Gauss-Hermite rule that is exact for its quartic.
    nodes, weights = np.polynomial.hermite_e.hermegauss(3)
    grid = list(np.ndindex(*[3] * len(case.mean)))
    values = [case.oracle.decoder(case.q.at(nodes[list(i)])).logpdf(case.x) for i in grid]
    weights = [weights[list(i)].prod() for i in grid]
    variance = np.cov(floats(np.array(values) - values[0]), aweights=weights, ddof=0)
    elbo, rounding = case.oracle.elbo(case.x[0], case.q), 1e-6
    mean_is(estimate.value, elbo)
    mean_is(rounding + (estimate.value - float(elbo)) ** 2, rounding + variance / draws)
    mean_is(rounding + estimate.stderr**2, rounding + variance / draws)


@claim("V10")
@given(ladders(), st.sampled_from([PARTICLES, 4096]))
@example(unit_vae(1.0), 4096)
def test_the_standard_error_is_that_of_the_draws(case, draws):
    x = case.x = case.x[:1, :1]
    with balanced_noise(restart=case.plain.depth):
        estimate = case.model.elbo(x, case.context, samples=draws)
    with balanced_noise():  # The same draws, one to a row.
        rows = x.expand(PARTICLES, 1)
        context = None if case.context is None else torch.full_like(rows, case.context)
        outcomes = case.model.cost(Cells.points(rows), context).repeat(draws // PARTICLES)
    close(estimate.value, -outcomes.mean(), outcomes.abs().max())
    close(estimate.stderr, stats.sem(floats(outcomes)), outcomes.abs().max())


@claim("V15", "V23")
@given(factor_models())
def test_half_the_squared_error_plus_the_kl_is_minus_the_elbo(case):
    case.exact = LinearGaussian(case.exact.weight, case.exact.bias, 1.0)
    model, x = case.build(), oracles.exact(case.x[0])
    error = case.q.expect(lambda z: sum((x - case.oracle.decoder(z).mean) ** 2))
    constant, kl = len(x) * mp.log(2 * mp.pi) / 2, case.q.kl(case.oracle.joint[case.oracle.z])
    case.close(exact_elbo(model, case.x)["reconstruction"], -error / 2 - constant)
    case.close(error / 2 + kl, -case.oracle.elbo(x, case.q) - constant)
    case.close(first_loss(model, case.x), error / 2 + kl + constant)


@unmet("V23")
def test_another_beta_or_a_mean_over_cells_is_another_loss():
    case = unit_vae(1.0)
    case.x = case.x.expand(1, 2)
    terms, elbo = exact_elbo(case.model, case.x), case.per_row(case.oracle.elbo)
    apart(first_loss(case.build(beta=2.0), case.x), -elbo)
    half_error = -terms["reconstruction"] - math.log(2 * math.pi)
    apart(half_error / 2 + terms["prior"], -elbo - math.log(2 * math.pi))


@claim("V24")
@given(ladders(), scales(1, 100))
def test_a_beta_of_one_or_more_still_bounds_the_evidence(case, beta):
    model, oracle, args = case.build(beta=beta), case.oracle, (case.x, case.context)
    reconstruction, elbo = case.per_row(oracle.reconstruction), case.per_row(oracle.elbo)
    weighted = reconstruction - beta * (reconstruction - elbo)
    assert (weighted <= case.per_row(oracle.evidence) + 1e-90).all()
    estimate = pyro_elbo(model.model, model.guide, *args, estimator=TraceMeanField_ELBO)
    case.close(estimate / beta, weighted.sum() / beta)
    case.close(exact_elbo(model, *args)["value"], elbo)  # What is reported ignores beta.
    case.close(first_loss(model, case.x[:1], case.context) / beta, -weighted[0] / beta)


@unmet("V24")
def test_a_beta_below_one_can_exceed_the_evidence():
    case = unit_vae()
    weighted = pyro_elbo(case.model.model, case.model.guide, case.x, beta=0.5)
    assert weighted == pytest.approx(-1.217, abs=5e-4)
    assert weighted > case.oracle.evidence(0) + 0.04


@claim("V29")
@given(ladders(max_depth=1, contexts=reals(2)))
def test_the_conditional_bound(case):
    model, elbo = case.model, case.per_row(case.oracle.elbo)
    assert (elbo <= case.per_row(case.oracle.evidence) + 1e-90).all()
    case.close(exact_elbo(model, case.x, case.context)["value"], elbo)
    case.close(pyro_elbo(model.model, model.guide, case.x, case.context), elbo.sum())


@claim("V27", "V28")
@given(tensors((3,), reals() | reals(100)), PRECISIONS)
def test_the_bernoulli_likelihood_is_a_mass_and_minus_the_cross_entropy(logits, dtype):
    logits, rows = logits.to(dtype), oracles.binary_rows(3)
    p = fixed_decoder(logits, "bernoulli")
    log_mass = p.log_prob(tensor(rows).to(dtype))
    close(log_mass.exp().sum(), 1, dtype=dtype)
    close(p.mean, special.expit(floats(logits)), 1e-30, dtype)
    # Each cell as the rarer outcome of a coin, whose chance scipy can hold to full precision.
    rare, is_rare = special.expit(-abs(floats(logits))), rows == (floats(logits) < 0)
    close(log_mass, stats.bernoulli.logpmf(is_rare, rare).sum(-1), logits.abs().sum(), dtype)
    mild = logits.double().clamp(-5, 5)
    loss = torch.nn.functional.binary_cross_entropy(
        mild.sigmoid(), tensor(rows[3]), reduction="sum"
    )
    close(fixed_decoder(mild, "bernoulli").log_prob(tensor(rows[3])), -loss, 150)


@unmet("V27")
def test_over_grey_values_the_bernoulli_formula_has_too_little_mass():
    p = fixed_decoder(tensor([1.0]), "cross_entropy")
    apart(integrate.quad(lambda x: p.log_prob(tensor([x])).exp(), 0, 1)[0], 1, 0.5)


@claim("V26")
@given(tensors((3,), reals(30)), tensors((3,), UNIT))
def test_cross_entropy_at_grey_values_is_the_mean_over_binarisations(logits, grey):
    rows = oracles.binary_rows(3)
    chance = np.where(rows, floats(grey), 1 - floats(grey)).prod(-1)
    binary = floats(fixed_decoder(logits, "bernoulli").log_prob(tensor(rows)))
    close(fixed_decoder(logits, "cross_entropy").log_prob(grey), chance @ binary, 90)


@claim("V27")
@given(reals(0.05) | reals() | reals(200), UNIT, PRECISIONS)
@example(0.0, 0.3, torch.float64)
@example(0.0199, 0.0, torch.float64)
@example(-0.0201, 1.0, torch.float64)
@example(0.9, 0.2, torch.float64)
def test_the_continuous_bernoulli_is_that_formula_normalised(logit, x, dtype):
    logit, x = (torch.tensor([v], dtype=dtype) for v in (logit, x))
    p, rate = fixed_decoder(logit.requires_grad_(), "continuous_bernoulli"), logit.item()
    nodes, weights = special.roots_sh_legendre(100)
    log_mass = special.logsumexp(rate * nodes, b=weights)
    mean = weights * np.exp(rate * nodes - log_mass) @ nodes
    log_prob = p.log_prob(x)
    close(log_prob, rate * x.item() - log_mass, 1 + 10 * abs(rate), dtype)
    # Just past the series, at 0.02, the mean is a difference of terms of size 50.
    close(p.mean, mean, 50, dtype)
    close(torch.autograd.grad(log_prob, logit)[0], x.item() - mean, 50, dtype)


@claim("V13")
@given(reals(0.05) | reals(200))
@example(0.0)
@example(0.5)
@example(-3.0)
def test_the_continuous_bernoulli_draws_by_inverting_its_cdf(logit):
    p = fixed_decoder(tensor([logit]), "continuous_bernoulli")
    with seeded(0):
        x = p.sample((4,))[:, 0]
    with seeded(0):
        u = torch.rand(4, dtype=torch.float64)
    nodes, weights = special.roots_sh_legendre(100)
    below = (
        floats(p.log_prob(x[:, None, None] * tensor(nodes)[:, None]).exp()) @ weights * floats(x)
    )
    close(below, 1 - u if logit > 0 else u, 1000)


@claim("V14")
@given(st.sampled_from([2, 3, 17]), reals(1.5) | reals(10), scales(0.05, 100))
@example(17, 0.0, 0.05)
@example(3, 10.0, 0.05)
@example(3, -10.0, 0.05)
def test_the_discretized_likelihood_is_a_rounded_gaussian(levels, output, scale):
    p = fixed_decoder(tensor([output]), "discretized", levels=levels, scale=scale)
    assert fixed_decoder(tensor([1]), "discretized", scale=1e-3).mean == 255  # The default.
    centre = (mp.mpf(output) + 1) * (levels - 1) / 2
    mass = rounded_gaussian(centre, scale, levels)
    log_mass = [mp.log(m) for m in mass]
    size = 30 * (1 + scale + np.abs(floats(log_mass)))
    close(p.log_prob(torch.arange(levels)[:, None].double()), log_mass, size)
    close(p.mean, np.arange(levels) @ mass, 10 * levels)
    with constant_noise(0.7):
        drawn = p.sample().item()
    assert abs(drawn - np.clip(float(centre) + 0.7 * scale, 0, levels - 1)) <= 0.5 + 1e-9


@claim("V9")
@given(factor_models())
def test_a_minibatch_is_scaled_to_the_whole_data_set(case):
    model = case.build()
    case.close(
        pyro_elbo(model.model, model.guide, case.x, size=7) / 7, case.oracle.elbo(case.x[0], case.q)
    )
    assert poutine.trace(model.model).get_trace(case.x).nodes["x"]["is_observed"]


@claim("V14")
@given(tensors((2, 2, 4), scales()), tensors((3, 2), reals(40)))
def test_a_warp_has_its_slope_and_its_inverse(gaps, x):
    sources, targets = gaps.cumsum(-1)
    y, slope = interpolate(x, sources, targets)
    for column in range(2):
        line = make_interp_spline(floats(sources[column]), floats(targets[column]), k=1)
        close(y[:, column], line(floats(x[:, column])), 1e4)
        away = (x[:, column, None] - sources[column]).abs().amin(1) > 1e-9  # A knot has two slopes.
        close(slope[away, column], line(floats(x[away, column]), 1), 1e4)
    close(interpolate(y, targets, sources)[0], x, 1e5)
