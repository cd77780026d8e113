"""The properties of tables.md."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import probgen
from probgen.maths import ghk
from probgen.maths.cells import Cells
from probgen.maths.gaussian import LinearGaussian
from probgen.maths.mixture import Components, EigenMixture, Experts

claim, unmet = pytest.mark.claim, pytest.mark.unmet
seeds = st.integers(0, 2**32).map(np.random.default_rng)


def random_mixture(rng, k, dim):
    roots = rng.normal(size=(k, dim, dim)) / dim**0.5
    covariances = roots @ roots.transpose(0, 2, 1) + 0.2 * np.eye(dim)
    return rng.dirichlet(np.full(k, 3)), rng.normal(size=(k, dim)), covariances


def density(mixture, x, columns=slice(None)):
    return sum(
        w * stats.multivariate_normal(m[columns], c[columns][:, columns]).pdf(x[..., columns])
        for w, m, c in zip(*mixture, strict=True)
    )


def draws(mixture, lower, upper, n):
    lower, upper = torch.tensor(lower)[None], torch.tensor(upper)[None]
    region = Cells.boxes(lower, torch.zeros_like(lower), upper)
    found = ghk.draw(Components(*map(torch.tensor, mixture)), region, n)
    return found.points[0].numpy(), found.log_weights[0].exp().numpy()


def fitted(frame, types):
    model = probgen.Mixture.from_data(frame, types=types)
    probgen.fit(model, frame, progress=False)
    return model


def skewed(rng, n=150):
    a = rng.normal(size=n)
    return pd.DataFrame({"size": np.exp(a), "share": stats.norm.cdf(0.6 * a + rng.normal(size=n))})


SUPPORTS = {"size": "positive", "share": "bounded:0:1"}


@claim("T1")
@settings(max_examples=5)
@given(seeds)
def test_the_jacobian_is_that_of_the_map_to_internal_coordinates(rng):
    frame = skewed(rng).assign(change=rng.standard_t(2, 150))
    model = probgen.DDPM.from_data(frame, types=SUPPORTS, width=2).double()
    x = model.schema.read(frame[:5])
    for row, found in zip(x, model.cells(x).log_jacobian, strict=True):
        jacobian = torch.autograd.functional.jacobian(lambda v: model.cells(v[None]).middle[0], row)
        assert float(found) == pytest.approx(float(jacobian.slogdet()[1]), abs=1e-9)


@claim("T1")
def test_a_bounded_and_a_positive_column_integrate_to_one():
    model = fitted(skewed(np.random.default_rng(0)), SUPPORTS)
    a, b = np.meshgrid(*[np.linspace(-14, 14, 281)] * 2)
    size, share = np.exp(a.ravel() / 2), stats.logistic.cdf(b.ravel())
    found = model.log_likelihood(pd.DataFrame({"size": size, "share": share})).value.exp().numpy()
    assert found @ (size / 2 * share * (1 - share)) * 0.1**2 == pytest.approx(1, abs=3e-3)


@claim("T2")
def test_the_masses_of_all_rows_sum_to_one_and_to_those_with_a_gap():
    rng = np.random.default_rng(0)
    rating = rng.integers(1, 5, 200)
    frame = pd.DataFrame(
        {"rating": rating, "kind": np.array([*"abc"])[rng.binomial(2, rating / 5)]}
    )
    model = fitted(frame, {"rating": "bounded:1:4"})
    every = pd.DataFrame(itertools.product(range(1, 5), "abc"), columns=frame.columns)
    found = model.log_likelihood(every, samples=20_000)
    masses = found.value.exp().view(4, 3)
    assert (found.stderr * masses.flatten()).norm() < 1e-3
    assert float(masses.sum()) == pytest.approx(1, abs=6e-3)
    gaps = model.log_likelihood(every[::3].assign(kind=None), samples=20_000).value.exp()
    assert gaps.numpy() == pytest.approx(masses.sum(1).numpy(), abs=6e-3)


@claim("T3")
@given(seeds, st.integers(1, 3))
def test_weighted_draws_have_the_mass_and_the_mean_of_a_box(rng, k):
    mixture, lower = random_mixture(rng, k, 3), rng.normal(size=3) - 0.5
    upper = lower + rng.permutation([0, *rng.uniform(0.1, 2, 2)])
    nodes, sizes = np.polynomial.legendre.leggauss(30)
    axes = [
        ([a], [1]) if a == b else (a + (b - a) * (nodes + 1) / 2, sizes * (b - a) / 2)
        for a, b in zip(lower, upper, strict=True)
    ]
    grid, volumes = (np.array(list(itertools.product(*v))) for v in zip(*axes, strict=True))
    masses = density(mixture, grid) * volumes.prod(1)
    points, weights = draws(mixture, lower, upper, 100_000)
    assert ((lower <= points) & (points <= upper)).all()
    for found, exact in ((weights, masses), (weights * points.T, masses * grid.T)):
        error = stats.sem(found, -1)
        assert (error < 0.02 * masses.sum()).all()
        assert (abs(found.mean(-1) - exact.sum(-1)) <= 6 * error + 1e-9 * masses.sum()).all()


@claim("T4")
@given(seeds, st.integers(1, 3), st.lists(st.booleans(), min_size=4, max_size=4).filter(any))
def test_points_and_gaps_have_their_exact_marginal_density(rng, k, seen):
    mixture, x = random_mixture(rng, k, 4), rng.normal(size=4)
    _, weights = draws(mixture, np.where(seen, x, -np.inf), np.where(seen, x, np.inf), 20)
    assert weights == pytest.approx(density(mixture, x, np.array(seen)), rel=1e-10)


@unmet("T4")
def test_an_interval_makes_the_weights_vary():
    mixture = np.ones(1), np.zeros((1, 2)), np.array([[[1, 0.8], [0.8, 1]]])
    assert stats.variation(draws(mixture, np.zeros(2), np.full(2, 2.0), 1000)[1]) > 0.05


@claim("T5")
@given(seeds, st.integers(1, 2), st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_an_ensemble_given_a_context_is_the_mean_of_its_members_conditionals(rng, given, sizes):
    members, shares = [random_mixture(rng, k, 2 + given) for k in sizes], rng.dirichlet(sizes)
    rows = rng.normal(size=(5, 2 + given))
    exact = shares @ [density(m, rows) / density(m, rows, slice(2, None)) for m in members]
    weighted = [(share * m[0], *m[1:]) for share, m in zip(shares, members, strict=True)]
    joint = Components(*(torch.tensor(np.concatenate(v)) for v in zip(*weighted, strict=True)))
    experts = Experts.of(joint, torch.tensor(np.repeat(range(len(sizes)), sizes)), given)
    x, context = torch.tensor(rows).tensor_split([2], 1)
    law = experts.given(context)
    assert law.log_prob(x).exp().numpy() == pytest.approx(exact, rel=1e-9)
    assert law.components().log_prob(x[:, None])[:, 0].exp().numpy() == pytest.approx(
        exact, rel=1e-9
    )


@claim("T6")
@given(seeds, st.integers(1, 4))
def test_exact_noise_gives_each_component_its_weight_and_its_moments(rng, k):
    weights, means, covariances = mixture = random_mixture(rng, k, 3)
    law = EigenMixture.of(*map(torch.tensor, mixture))
    assert law.components().weights.numpy() == pytest.approx(weights, rel=1e-9)
    rows = law._replace(log_weights=law.log_weights.expand(2, 1, -1))  # As given contexts.
    picked = rows.pick((torch.arange(100_000).double() + 0.5) / 100_000)[1]
    assert picked.bincount(minlength=k).numpy() / 100_000 == pytest.approx(weights, abs=2e-5)
    noise = torch.cat([torch.eye(3), -torch.eye(3)]).double() * 3**0.5
    for i in range(k):
        x = law.point(torch.full((6,), i), noise).numpy()
        assert x.mean(0) == pytest.approx(means[i], abs=1e-9)
        assert np.cov(x.T, ddof=0) == pytest.approx(covariances[i], abs=1e-9)


@claim("T6")
@given(seeds)
def test_a_linear_map_changes_the_density_by_its_determinant(rng):
    mixture, x, shift = random_mixture(rng, 2, 3), rng.normal(size=(2, 4, 3)), rng.normal(size=3)
    matrix = np.eye(3) + np.triu(rng.uniform(0, 1, (3, 3)))
    law = Components(*map(torch.tensor, mixture)).mapped(torch.tensor(matrix), torch.tensor(shift))
    found = law.definite().log_prob(torch.tensor(x @ matrix + shift)).exp().numpy()
    assert found * np.linalg.det(matrix) == pytest.approx(density(mixture, x), rel=1e-9)


@claim("T5")
@given(seeds)
def test_one_gaussian_given_its_context_is_the_joint_density_over_the_marginal(rng):
    _, (mean,), (covariance,) = joint = random_mixture(rng, 1, 4)
    law, row = (
        LinearGaussian.of_joint(*map(torch.tensor, (mean, covariance)), 2),
        rng.normal(size=4),
    )
    centre = law.intercept + torch.tensor(row[2:]) @ law.slopes
    conditional = stats.multivariate_normal(centre, law.covariance).pdf(row[:2])
    assert conditional == pytest.approx(density(joint, row) / density(joint, row, slice(2, 4)))


@claim("T8")
@given(seeds)
def test_a_factor_model_is_exact_with_enough_factors_and_otherwise_states_its_loss(rng):
    covariance = torch.tensor(random_mixture(rng, 1, 5)[2][0])
    law, zero = LinearGaussian(None, None, covariance), torch.zeros(5).double()
    for latents in (2, 4, 7):
        loadings, noise = law.factors(latents)
        fitted = loadings.T @ loadings + noise.diag()
        pair = (torch.distributions.MultivariateNormal(zero, v) for v in (covariance, fitted))
        loss = float(torch.distributions.kl_divergence(*pair))
        assert len(loadings) == latents
        assert law.factor_kl(latents) == pytest.approx(loss, abs=1e-12)
        assert (loss < 1e-12) == (latents >= 4)
        # At the best noise level, the mean squared Mahalanobis distance is the number of columns.
        assert float(torch.linalg.solve(fitted, covariance).trace()) == pytest.approx(5)


@claim("T4")
@given(seeds)
def test_rows_with_different_gaps_each_have_their_own_marginal_density(rng):
    mixture, x = random_mixture(rng, 2, 5), rng.normal(size=(4, 5))
    seen = np.array([rng.permutation(5) < points for points in (1, 3, 4, 5)])
    cells = Cells.with_gaps(torch.tensor(np.where(seen, x, np.nan)))
    weights = ghk.draw(Components(*map(torch.tensor, mixture)), cells, 1).log_weights[:, 0].exp()
    exact = [density(mixture, row, columns) for row, columns in zip(x, seen, strict=True)]
    assert weights.tolist() == pytest.approx(exact)


@claim("T4")
@given(seeds)
def test_a_few_gaps_are_drawn_as_conditioning_the_covariance_gives(rng):
    (weights, means, covariances), x = random_mixture(rng, 2, 7), rng.normal(size=(4, 7))
    gaps = np.array([rng.permutation(7) < count for count in (0, 1, 2, 3)])
    cells, n = Cells.with_gaps(torch.tensor(np.where(gaps, np.nan, x))), 50_000
    found = ghk.draw(Components(*map(torch.tensor, (weights, means, covariances))), cells, n)
    for row, gap, points, log_weights, posterior in zip(x, gaps, *found, strict=True):
        pairs = list(zip(means, covariances, strict=True))
        joint = weights * [density(([1], [m], [c]), row, ~gap) for m, c in pairs]
        assert np.allclose(log_weights, np.log(joint.sum()), atol=1e-9)
        assert np.allclose(posterior, joint / joint.sum(), atol=1e-9)
        assert (points[:, ~gap].numpy() == row[~gap]).all()
        first, second = 0, 0
        for share, (m, c) in zip(joint / joint.sum(), pairs, strict=True):
            slopes = np.linalg.solve(c[~gap][:, ~gap], c[~gap][:, gap])
            centre = m[gap] + (row - m)[~gap] @ slopes
            first += share * centre
            second += share * (c[gap][:, gap] - c[gap][:, ~gap] @ slopes + np.outer(centre, centre))
        y = points[:, gap].numpy()
        for values, exact in ((y, first), (y[:, :, None] * y[:, None], second)):
            error = values.std(0) / n**0.5
            assert (error < 0.02 * (1 + np.abs(second).max(initial=0))).all()
            assert (np.abs(values.mean(0) - exact) < 5 * error).all()


@claim("T4")
@given(seeds)
def test_a_gap_with_no_spread_is_its_regression_and_an_interval_beside_it_is_no_point(rng):
    (weights, means, covariances), x = random_mixture(rng, 1, 4), rng.normal(size=4)
    lower, upper = np.r_[-np.inf, x[1:]], np.r_[np.inf, x[1:]]
    slopes = np.linalg.solve(covariances[0, 1:, 1:], covariances[0, 1:, 0])
    points, _ = draws((weights, means, 1e-11 * covariances), lower, upper, 1)
    assert points[0, 0] == pytest.approx(means[0, 0] + (x - means[0])[1:] @ slopes, abs=1e-4)
    points, _ = draws((weights, means, covariances), lower, upper + np.eye(4)[1], 2)
    assert points[0, 1] != points[1, 1]
