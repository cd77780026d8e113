"""The properties of kernels.md."""

import itertools
import math
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, linalg, special, stats
from torch.autograd.functional import jacobian

from derivations.cases import claim, unmet
from derivations.compare import apart, close, floats, tensor
from derivations.posteriors import RARE, Bananas, mean_within, misfit, planned, state_at
from probgen.bayes.kernels import gibbs, metric, proposal
from probgen.bayes.kernels.hmc import hmc, leapfrog
from probgen.bayes.kernels.independence import DF, crank_nicolson, independence_step
from probgen.bayes.kernels.state import State, log_density_ratio, metropolis
from probgen.bayes.model import structure
from probgen.bayes.model.rewrites import rewritten

WALKERS = 40_000
generators = st.integers(0, 2**32).map(np.random.default_rng)
# Either side of the size up to which a metric is multiplied out.
sizes = pytest.mark.parametrize("dim", [7, metric.MAX_DENSE + 2])


def any_metric(rng, dim, blocks=True, rank=2):
    """Return a metric with three groups of two at the end of a point, and its matrix."""
    scale, stretch = (np.exp(rng.uniform(-0.7, 0.7, n)) for n in (dim, rank))
    axes = np.linalg.qr(rng.normal(size=(dim, dim))).Q
    own = [linalg.expm((v + v.T) / 6) if blocks else np.eye(2) for v in rng.normal(size=(3, 2, 2))]
    stretched = axes @ np.diag([*stretch, *np.ones(dim - rank)]) @ axes.T
    matrix = np.diag(scale) @ linalg.block_diag(np.eye(dim - 6), *own) @ stretched
    parts = [tensor(own) if blocks else None, *map(tensor, (axes[:, :rank], stretch) * bool(rank))]
    return metric.Metric(tensor(scale), *parts), matrix


class Plain:
    """A density, given its log and perhaps each group's part of that."""

    def __init__(self, log_p, parts=lambda u: u[:, :0]):
        self.log_p, self.parts = log_p, parts

    def gradient(self, u, codes):
        return torch.func.grad(lambda u: self.log_p(u).sum())(u)

    def state(self, u, codes=None, *, gradient=False):
        slope = self.gradient(u, codes) if gradient else None
        return State(u, u[:, :0], self.log_p(u), self.parts(u), slope)


RUGGED = Plain(lambda u: (-u.square() / 2 + (u * u.roll(1, 1)).sin() / 2).sum(1))


@cache
def bananas():
    return Bananas([-1.0, 0.5, 2.0])


def stays_exact(move, start=0, steps=3):
    """Walkers at exact draws move far, are exact draws still, and know their log densities."""
    case = bananas()
    state = first = case.draw(WALKERS)
    for _ in range(steps):
        state = move(case.target, state)[0]
    white = case.whiten(state.u)
    assert (state.u - first.u)[:, start:].square().mean(0).div(first.u.var(0)[start:]).min() > 0.3
    assert torch.equal(state.u[:, :start], first.u[:, :start])
    mean_within(white, 0, 0.035)
    mean_within(white[:, :, None] * white[:, None], np.eye(7), 0.05)
    assert stats.kstest(white.ravel(), "norm").pvalue > RARE
    assert stats.kstest(np.square(white).sum(1), "chi2", (7,)).pvalue > RARE
    fresh = case.target.state(state.u, state.codes, gradient=True)
    for kept, right in zip(state, fresh, strict=True):
        if kept is not None:
            close(kept, right, 100)


def fitted_metric():
    u, codes = bananas().draw(500)[:2]
    gradient = bananas().target.gradient(u, codes)
    return metric.fit(u - u.mean(0), gradient - gradient.mean(0), (3, 2))


def between(least, most, columns=1):
    return torch.empty(WALKERS, columns, dtype=torch.float64).uniform_(least, most)


@claim("K1")
@sizes
@given(generators, st.booleans(), st.integers(0, 3))
def test_the_four_operations_are_those_of_one_matrix(dim, rng, blocks, rank):
    (root, matrix), v = any_metric(rng, dim, blocks, rank), rng.normal(size=(3, dim))
    close(root.times(tensor(v)), v @ matrix.T, 100)
    close(root.transposed(tensor(v)), v @ matrix, 100)
    close(root.inverse(tensor(v)), np.linalg.solve(matrix, v.T).T, 100)
    close(root.log_det(), np.linalg.slogdet(matrix).logabsdet, dim)


def flow(root, point, step, n):
    """Leapfrog as a map of a point and its momentum, side by side."""
    u, momentum = point[None].chunk(2, 1)
    state = RUGGED.state(u, gradient=True)
    state, momentum = leapfrog(RUGGED, state, momentum, root, tensor([[step]]), n)
    return torch.cat([state.u, momentum], 1)[0]


@claim("K2")
@sizes
@given(generators, st.floats(0.05, 0.3), st.integers(1, 4))
def test_leapfrog_retraces_its_path_and_keeps_volume(dim, rng, step, n):
    root, point = any_metric(rng, dim)[0], tensor(rng.normal(size=2 * dim))
    flip, end = tensor([1] * dim + [-1] * dim), flow(root, point, step, n)
    slopes = floats(jacobian(lambda v: flow(root, v, step, n), point, vectorize=True))
    apart(end, point)
    close(flip * flow(root, flip * end, step, n), point, 10 * np.linalg.cond(slopes))
    close(np.linalg.det(slopes), 1, dim * np.linalg.cond(slopes))


@claim("K2")
@sizes
def test_leapfrog_follows_hamiltons_equations_to_second_order(dim):
    rng = np.random.default_rng(0)
    (root, matrix), point = any_metric(rng, dim), rng.normal(size=2 * dim)

    def velocity(_, v):
        force = floats(RUGGED.gradient(tensor(v[None, :dim]), None))[0]
        return np.append(matrix @ v[dim:], matrix.T @ force)

    end = integrate.solve_ivp(velocity, (0, 0.5), point, "DOP853", rtol=1e-9, atol=1e-9).y[:, -1]
    coarse, fine = (
        np.linalg.norm(floats(flow(root, tensor(point), 0.5 / n, n)) - end) for n in (20, 40)
    )
    assert 3.9 < coarse / fine < 4.1


@claim("K3")
@given(generators)
def test_as_much_flows_one_way_as_the_other(rng):
    p, q = rng.dirichlet(np.ones(4)), rng.dirichlet(np.ones(4), 4)
    i, j = np.indices((4, 4)).reshape(2, -1)
    density = Plain(lambda u: tensor(np.log(p))[u[:, 0].long()])
    old, new = (density.state(tensor(v[:, None])) for v in (i, j))
    back = tensor(np.log(q[j, i] / q[i, j])[:, None])
    chance = floats(
        metropolis(old, new, log_density_ratio(old, new, False) + back, None)[1]
    ).reshape(4, 4)
    flux = p[:, None] * q * chance
    close(flux, flux.T, flux)
    close(np.maximum(chance, chance.T), 1)  # No more is rejected than balance needs.


@claim("K3")
@pytest.mark.parametrize("start", [None, 0])
def test_a_move_is_taken_with_its_chance_and_never_to_an_undefined_point(start):
    density = Plain(lambda u: u[:, 0], lambda u: u)
    old, new = (density.state(tensor(np.full((WALKERS, 1), v))) for v in (0, 1))
    for log_ratio, chance in [(math.log(0.3), 0.3), (2, 1), (-math.inf, 0), (math.nan, 0)]:
        state, _ = metropolis(old, new, torch.full_like(old.u, log_ratio), start)
        mean_within(state.u, chance, 0.015)


@claim("K4")
def test_exact_draws_stay_exact_under_hmc():
    root, step = fitted_metric(), between(0.3, 0.7)
    stays_exact(lambda target, state: hmc(target, state, root, step, 3))


@claim("K5")
def test_and_when_each_group_has_its_own_step_and_verdict():
    root, step = fitted_metric().without_axes(), between(0.3, 0.8, 3)
    stays_exact(lambda target, state: hmc(target, state, root, step, 2, 1), start=1)


@unmet("K5")
def test_dependent_groups_lose_their_correlation():
    covariance = tensor([[1, 0.9], [0.9, 1]])
    law = torch.distributions.MultivariateNormal(tensor([0, 0]), covariance)
    # Each group's part has all the terms that it bears on, so either move alone would be valid.
    density = Plain(law.log_prob, lambda u: law.log_prob(u)[:, None].expand(-1, 2))
    state, root = density.state(law.sample((WALKERS,))), metric.Metric(tensor([1, 1]))
    for _ in range(3):
        state = density.state(hmc(density, state, root, between(0.4, 0.6, 2), 2, 0)[0].u)
    apart(state.u.T.cov(), covariance, 0.1)


@claim("K6")
@pytest.mark.parametrize("start", [None, 1])
def test_exact_draws_stay_exact_under_jumps_from_a_poor_proposal(start):
    seen = 0.2 + 1.1 * bananas().draw(600).u
    mixture = proposal.fit(seen[:, 1:].view(-1, 3, 2) if start else seen[:, None], 3)
    stays_exact(lambda target, state: independence_step(target, state, mixture, start), start or 0)


@claim("K7")
@pytest.mark.parametrize("step", [0.3, 0.8, 1.0])
def test_on_its_own_student_t_every_step_is_accepted_and_keeps_it(step):
    rng = np.random.default_rng(0)
    (root, matrix), centre = any_metric(rng, 7), rng.normal(size=7)
    law = stats.multivariate_t(centre, matrix @ matrix.T, DF)
    density = Plain(lambda u: tensor(law.logpdf(floats(u))))
    old = density.state(tensor(law.rvs(WALKERS, rng)))
    new, chance = crank_nicolson(density, old, tensor(centre), root, tensor([[step]]))
    close(chance, 1, 100)
    before, after = (np.linalg.solve(matrix, (floats(v.u) - centre).T).T for v in (old, new))
    assert stats.kstest(np.square(after).mean(1), "f", (7, DF)).pvalue > RARE
    assert stats.kstest(after[:, 0], "t", (DF,)).pvalue > RARE
    # Sheppard's formula for the signs of an elliptical pair, whose angle has the step as its sine.
    mean_within((before * after < 0).mean(1), math.asin(step) / math.pi, 0.01)


@claim("K7")
def test_exact_draws_of_another_target_stay_exact():
    z, centre = metric.centred(0.2 + bananas().draw(200).u)
    root, step = metric.fit_covariance(z), between(0.3, 1)
    stays_exact(lambda target, state: crank_nicolson(target, state, centre, root, step), steps=6)


LEVELS, REACH = tensor([2, 3, 5, 0, 2]), tensor([1, 1, 2, 1.5, 1])


def chain_terms(codes):
    """A chain of labels and a count, in which each cell pulls on the next, and a pair is barred."""
    a, b, c, count, d = codes.unbind(-1)
    barred = torch.where((b == 0) & (c == 4), -math.inf, 0.0)
    links = [1.5 * a * (b - 1), barred - (b - c).abs() / 2, -((c - count) ** 2) / 4]
    return torch.stack([*links, d * (1 - count / 2), -0.5 * a], -1)


def swept(colours, steps=3):
    """Return how well exact draws fit after some sweeps, and how often each cell has changed."""
    states = tensor(list(itertools.product(*(range(int(n) or 30) for n in LEVELS))))
    chances = special.softmax(floats(chain_terms(states)).sum(1))
    codes = first = states[torch.multinomial(tensor(chances), WALKERS, True)]
    for _ in range(steps):
        codes = gibbs.sweep(chain_terms, codes, colours, LEVELS, REACH)
    return misfit(codes, states, chances), (codes != first).double().mean(0)


@claim("K8")
@pytest.mark.parametrize("levels", [2, 3, 6, 0])
def test_a_code_is_proposed_as_often_from_another_as_back(levels):
    n = levels or 6
    codes = tensor(np.repeat(range(n), WALKERS)[:, None])
    moved = gibbs._propose(codes, tensor([levels]), tensor([1.5])).view(n, WALKERS).T
    assert 0 <= moved.min() <= moved.max() < (levels or math.inf)
    moves = floats(moved[:, :, None] == torch.arange(n))
    mean_within(moves - moves.transpose(0, 2, 1), 0, 0.025)
    assert moves.any(0).all()


@claim("K8")
def test_exact_draws_stay_exact_under_sweeps():
    base, other = (tensor(np.random.default_rng(i).integers(2, size=(32, 5))) for i in (0, 1))
    colours = structure.colour(chain_terms, base, other, list(range(5)))
    assert [colour.count for colour in colours] == [3, 2]
    fit, changed = swept(colours)
    assert fit > RARE
    assert changed.min() > 0.2


@unmet("K8")
def test_neighbours_of_one_colour_are_refused_and_would_change_the_law(monkeypatch):
    colours = [structure.of_cells(list(range(5)), 5, torch.tensor([0, 1, 3, 4, 0]))]
    with pytest.raises(structure.StructureError):
        swept(colours)
    monkeypatch.setattr(gibbs, "changed", lambda a, b: torch.tensor(False))
    assert swept(colours)[0] < RARE


TRIL, DATA, NOISE = np.array([[1, 0], [0.6, 0.8]]), np.array([0.3, -1.2]), 0.7


@cache
def funnels():
    def model():
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        a = pyro.sample("a", dist.Normal(scale, scale).expand([2]).to_event(1))
        b = pyro.sample("b", dist.MultivariateNormal(tensor([1, 2]), None, None, scale * tril))
        c = pyro.sample("c", dist.StudentT(4.0, 0.5, scale))
        d = pyro.sample("d", dist.LogNormal(c.tanh(), scale.tanh()))
        pyro.sample("y", dist.Normal(torch.stack([a, b]), NOISE).to_event(2), obs=data)
        pyro.sample("z", dist.Normal(d.log(), 1.0), obs=tensor(0.4))

    tril, data = tensor(TRIL), tensor([DATA, DATA])
    target = planned(model)
    assert list(target.joint.summaries) == list("abcd")
    assert target.groups is None
    return target


def values_at(joint, u):
    with rewritten():
        sites = joint.run(joint.split(u), u[:0], joint.summaries).sites
    return torch.cat([sites[name].value.flatten() for name in ("scale", *"abcd")])


def any_summaries(rng, joint):
    def one(shape):
        return tensor([*rng.normal(size=(2, *shape)), rng.exponential(3, shape)])

    return {name: one(joint.shapes[name]) for name in joint.summaries}


@claim("K9")
@given(generators)
def test_under_any_summary_the_density_is_the_models_times_the_jacobian(rng):
    target, u = funnels(), tensor(rng.uniform(-1, 1, 7))
    target.joint.summaries = any_summaries(rng, target.joint)
    scale, a, b, c, d = np.split(floats(values_at(target.joint, u)), [1, 3, 5, 6])
    terms = [
        stats.lognorm.logpdf(scale, 1),
        stats.norm.logpdf(a, scale, scale),
        stats.multivariate_normal.logpdf(b, [1, 2], scale**2 * TRIL @ TRIL.T),
        stats.t.logpdf(c, 4, 0.5, scale),
        stats.lognorm.logpdf(d, np.tanh(scale), scale=np.exp(np.tanh(c))),
        stats.norm.logpdf(DATA, [a, b], NOISE),
        stats.norm.logpdf(0.4, np.log(d)),
        jacobian(lambda u: values_at(target.joint, u), u).slogdet()[1].item(),
    ]
    close(state_at(target, u[None]).log_p, sum(map(np.sum, terms)), 100)


@claim("K9")
@given(generators)
def test_a_change_of_summary_moves_no_latent(rng):
    target, u = funnels(), tensor(rng.uniform(-1, 1, (1, 7)))
    joint = target.joint
    joint.summaries, new = (any_summaries(rng, joint) for _ in range(2))
    before, moved = values_at(joint, u[0]), joint.recentre(target.batcher, u, u[:, :0], new)
    joint.summaries = new
    apart(moved, u)
    close(values_at(joint, moved[0]), before, 100)


@claim("K9")
@given(generators)
def test_the_true_summary_leaves_a_standard_normal_at_every_scale(rng):
    target, u = funnels(), tensor(rng.uniform(-2, 2, (5, 7)))
    centre, summaries = rng.normal(size=2), any_summaries(rng, target.joint)
    true = tensor([centre, (DATA - centre) / NOISE**2, np.full(2, NOISE**-2)])
    target.joint.summaries = summaries | {"a": true, "b": true}
    close(target.gradient(u, u[:, :0])[:, 1:5], -u[:, 1:5], 1000)


def fitted_variances(covariance, z, groups=None):
    """Return the variances of a Gaussian along the axes of the metric fitted at the points z."""
    z = z - z.mean(0)
    root = metric.fit(tensor(z), tensor(-np.linalg.solve(covariance, z.T).T), groups)
    columns = floats(root.times(tensor(np.eye(len(covariance)))))
    return linalg.eigvalsh(covariance, columns.T @ columns)


@claim("K10")
@given(generators, st.sampled_from([None, (3, 2)]), st.integers(28, 60))
def test_a_few_points_that_are_not_even_draws_give_the_covariance(rng, groups, n):
    units, axes = 10 ** rng.uniform(-3, 3, 7), np.linalg.qr(rng.normal(size=(7, 7))).Q
    root = units[:, None] * axes * rng.uniform(0.5, 2, 7)
    white = np.linalg.qr(np.c_[np.ones(n), rng.uniform(size=(n, 7))]).Q[:, 1:] * math.sqrt(n)
    z = white * rng.uniform(0.7, 1.4, 7) @ root.T * 10 ** rng.uniform(-0.5, 1)
    # What is left is the regulariser's 1e-4 / 2. The points' variances are wrong by factors that
    # differ up to fourfold, which raises it by up to 16, and correlation by up to 4.5 more.
    assert np.abs(fitted_variances(root @ root.T, z, groups) - 1).max() < 0.005


@claim("K10")
@pytest.mark.parametrize("gap", [1e-3, 1e-5, 1e-7])
def test_draws_on_a_very_thin_ridge_give_it_too(gap):
    covariance = 1 - gap + gap * np.eye(7)
    z = np.random.default_rng(0).multivariate_normal(np.zeros(7), covariance, 1000)
    assert np.abs(fitted_variances(covariance, z) - 1).max() < 0.005


@unmet("K10")
@pytest.mark.parametrize(("n", "width"), [(10, 1), (1000, 0.01)])
def test_too_few_or_too_close_points_do_not(n, width):
    covariance = 0.5 + 0.5 * np.eye(7)
    samples = np.random.default_rng(0).multivariate_normal(np.zeros(7), covariance, (21, n))
    errors = [np.abs(np.array(fitted_variances(covariance, width * z)) - 1).max() for z in samples]
    apart(np.median(errors), 0, 0.5)
