"""The properties of gaussian_kl.md."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from derivations import oracles
from derivations.cases import claim, fixed_decoder, fixed_guide, unmet
from derivations.compare import DRAWS, close, floats, mean_is, tensor
from derivations.oracles import mp
from probgen.maths import gaussian
from probgen.testing.strategies import reals, scales, tensors

LOGVARS = reals(20) | reals(1e-3)
MEANS = reals() | reals(1000)
PRECISIONS = st.sampled_from([torch.float64, torch.float32])


def law(mean, logvar):
    return oracles.normal(mean, [mp.exp(v) for v in logvar.flatten().tolist()])


@st.composite
def dense_pairs(draw):
    """Two Gaussians of one size, each as a mean and a covariance."""
    n, pair = draw(st.integers(1, 4)), []
    for _ in range(2):
        root = draw(tensors((n, n), reals(1))).tril(-1) + draw(tensors((n,), scales(0.5, 2))).diag()
        pair.append((draw(tensors((n,))).numpy(), (root @ root.T).numpy()))
    return pair


def dense_kl(mean_q, cov_q, mean_p, cov_p):
    """The formula under test. probgen has no use for it, since its Gaussians are diagonal."""
    precision, gap = np.linalg.inv(cov_p), mean_p - mean_q
    log_ratio = np.linalg.slogdet(cov_p)[1] - np.linalg.slogdet(cov_q)[1]
    return (gap @ precision @ gap + np.trace(precision @ cov_q) + log_ratio - len(gap)) / 2


@claim("V16")
@given(tensors((2, 3), reals(10)))
def test_a_discrete_kl_is_cross_entropy_less_entropy(logits):
    rows = tensor(oracles.binary_rows(3))
    log_p, log_g = (floats(fixed_decoder(v, "bernoulli").log_prob(rows)) for v in logits)
    p, g = (stats.bernoulli.pmf(rows, special.expit(floats(v))).prod(-1) for v in logits)
    # scipy forms 1 - p, which loses up to exp(10) roundings.
    close(-p @ log_g - -p @ log_p, stats.entropy(p, g), 30 * math.exp(10))


@claim("V17")
@given(tensors((2,)), tensors((2,), reals(3)))
def test_a_continuous_kl_is_cross_entropy_less_entropy(means, logvars):
    g, p = (stats.norm(m, math.exp(v / 2)) for m, v in zip(means.tolist(), logvars, strict=True))
    cross = oracles.integrate(lambda z: -g.pdf(z) * p.logpdf(z), g.mean(), g.std())
    close(gaussian.kl(means[0], logvars[0], means[1], logvars[1]), cross - g.entropy(), 30)


@unmet("V17")
def test_with_infinite_entropy_the_difference_is_undefined():
    # g(z) = 1 / (z log^2 z) beyond e. In u = log z it is 1 / u^2, and -log g is u + 2 log u.
    def entropy_up_to(power):
        return integrate.quad(lambda w: 1 + 2 * w * math.exp(-w), 0, power)[0]  # w = log u

    assert integrate.quad(lambda u: u**-2, 1, math.inf)[0] == pytest.approx(1)
    # KL(g || g) is 0, but as a difference it is that of two integrals which grow without limit.
    assert all(entropy_up_to(power) > power for power in (1, 10, 100))


@claim("V18")
@given(tensors((2,), MEANS), tensors((2,), LOGVARS), PRECISIONS)
def test_the_univariate_kl(means, logvars, dtype):
    means, logvars = means.to(dtype), logvars.to(dtype)
    expected = law(means[0], logvars[0]).kl(law(means[1], logvars[1]))
    # Rounding the difference of the log-variances moves the result by that much of itself.
    size = logvars.abs().sum() * float(expected) + abs(logvars[0] - logvars[1])
    close(gaussian.kl(means[0], logvars[0], means[1], logvars[1]), expected, size + 1e-100, dtype)


@claim("V19", "V22")
@given(
    st.integers(1, 3).flatmap(lambda n: st.tuples(tensors((n,), MEANS), tensors((n,), LOGVARS))),
    PRECISIONS,
)
def test_the_prior_term_is_the_kl_to_a_standard_normal(guide, dtype):
    mean, logvar = (v.to(dtype) for v in guide)
    prior = fixed_guide(mean, logvar).elbo(mean[None], samples=2).terms["prior"]
    expected = law(mean, logvar).kl(oracles.normal(0 * mean, 1))
    close(prior, expected, logvar.abs().sum() + 1e-100, dtype)


@claim("V19")
@given(reals(1e-3))
def test_a_variance_near_one_keeps_its_digits_in_float32(logvar):
    logvar = torch.tensor(logvar)
    expected = law(0, logvar).kl(oracles.normal(0, 1))
    # The plain form, exp(logvar) - 1 - logvar, would be off by whole roundings of 1.
    close(gaussian.variance_kl(logvar), expected, logvar.abs() / 10, torch.float32)


@claim("D34", "V20")
@given(dense_pairs())
def test_the_dense_kl(pair):
    q, p = (oracles.Gaussian(*map(oracles.exact, side)) for side in pair)
    expected = q.kl(p)
    condition = max(np.linalg.cond(cov) for _, cov in pair)
    close(dense_kl(*pair[0], *pair[1]), expected, condition * (4 + expected))


@claim("D34", "V20")
@given(dense_pairs())
def test_the_dense_kl_and_the_quadratic_form_by_monte_carlo(pair):
    (mean, cov), (centre, form) = pair
    q, p = (stats.multivariate_normal(*side) for side in pair)
    z = q.rvs(DRAWS, random_state=np.random.default_rng(0)).reshape(DRAWS, -1)
    quadratic = ((z - centre) @ form * (z - centre)).sum(-1)
    mean_is(quadratic, (mean - centre) @ form @ (mean - centre) + np.trace(form @ cov))
    # Ten more, so that two equal laws are compared on the scale of their terms.
    mean_is(10 + q.logpdf(z) - p.logpdf(z), 10 + dense_kl(mean, cov, centre, form))


@claim("V21")
@given(st.integers(1, 3).flatmap(lambda n: tensors((4, n))))
def test_diagonal_kls_add(moments):
    close(gaussian.kl(*moments).sum(), law(*moments[:2]).kl(law(*moments[2:])), 30)


@claim("D30")
@given(tensors((2,), MEANS), tensors((2,), LOGVARS), tensors((2,), reals(3)))
def test_a_product_of_densities_adds_precisions(means, logvars, offsets):
    mean, logvar = gaussian.product(means[0], logvars[0], means[1], logvars[1])
    # The product is the posterior of z ~ a, given that a reading with b's variance gave b's mean.
    a, b = (law(m, v) for m, v in zip(means, logvars, strict=True))
    pair = oracles.Gaussian.of_links([[0, 0], [1, 0]], [a.m, 0], [a.v, b.v])
    posterior = pair.of(0, {1: b.m})
    close(mean, posterior.m, means.abs().sum())
    close(logvar, mp.log(posterior.v), logvars.abs().sum() + 1)
    points = [posterior.at(offset) for offset in offsets]
    ratios = [a.logpdf(z) + b.logpdf(z) - posterior.logpdf(z) for z in points]
    close(*ratios)


@claim("D30")
@given(dense_pairs(), tensors((2, 4)))
def test_dense_precisions_add_too(pair, points):
    (mean_a, cov_a), (mean_b, cov_b) = pair
    cov = np.linalg.inv(np.linalg.inv(cov_a) + np.linalg.inv(cov_b))
    mean = cov @ (np.linalg.solve(cov_a, mean_a) + np.linalg.solve(cov_b, mean_b))
    z = points[:, : len(mean)].numpy()
    a, b, both = (stats.multivariate_normal(*side).logpdf(z) for side in (*pair, (mean, cov)))
    condition = max(np.linalg.cond(cov_a), np.linalg.cond(cov_b))
    close(*(a + b - both), condition * (30 + np.abs([a, b, both]).sum()))


@unmet("D30")
def test_a_step_must_first_be_rewritten_as_a_density_of_the_earlier_state():
    bridge = oracles.forward_chain([0.36, 0.36]).of(1, {0: 1, 2: 1})
    kernel = tensor([0.8, math.log(0.36)])  # q(x_1 | x_0 = 1)
    as_it_stands = tensor([1, math.log(0.36)])  # q(x_2 = 1 | x_1), read as centred on x_2.
    rewritten = tensor([1 / 0.8, math.log(0.36 / 0.64)])
    assert abs(gaussian.product(*kernel, *as_it_stands)[0] - float(bridge.m)) > 0.05
    close(gaussian.product(*kernel, *rewritten)[0], bridge.m)
