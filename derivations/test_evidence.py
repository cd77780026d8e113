"""The properties of evidence.md."""

import itertools
import math
from functools import cache
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, signal, special, stats

from derivations.cases import claim, unmet
from derivations.compare import apart, close, floats, tensor
from derivations.posteriors import RARE, Bananas, mean_within, misfit, planned, state_at
from probgen.bayes.budget import Budget
from probgen.bayes.draws import assess
from probgen.bayes.evidence import bridge, leave_out, nested
from probgen.bayes.evidence.allowance import Allowance
from probgen.bayes.evidence.integrator import Integrator
from probgen.bayes.kernels.proposal import Proposal
from probgen.bayes.model.enumeration import Enumeration


@cache
def bananas(groups):
    return Bananas(np.linspace(-1, 2, groups))


class Frugal(Allowance):
    """Allows no more than the first and smallest round, whose noise is the largest."""

    def covers(self, work, stderr):
        return False


# A skewed posterior, and a proposal that is off-centre, has lighter tails and leaves its support.
P, Q, LOG_Z = stats.gamma(3), stats.norm(2, 1.5), -321.0


def log_ratios(x):
    return tensor(LOG_Z + P.logpdf(x) - Q.logpdf(x))


@claim("Z1")
@pytest.mark.parametrize(("n", "m"), [(20_000, 20_000), (4000, 100_000), (100_000, 4000)])
def test_on_evenly_spaced_quantiles_the_root_is_the_evidence(n, m):
    a, b = (law.ppf((np.arange(size) + 0.5) / size) for law, size in [(P, n), (Q, m)])
    a = np.random.default_rng(0).permutation(a).reshape(4, -1)
    # The midpoint rule misses a bounded summand's mean by less than one point's share.
    assert abs(bridge.solve(log_ratios(a), log_ratios(b)).value - LOG_Z) < 1 / min(n, m)


@claim("Z1")
@pytest.mark.parametrize("groups", [3, 8])
def test_the_bridge_finds_a_hierarchys_evidence(groups):
    case = bananas(groups)
    found = bridge.estimate(case.target, case.draw(8000), 4, Frugal(case.target, Budget()))
    assert abs(found.value - case.log_evidence()) < 6 * found.stderr < 0.15


@claim("Z1")
def test_and_that_of_a_count_and_a_label():
    def model():
        count = pyro.sample("count", dist.Poisson(3.0))
        label = pyro.sample("label", dist.Categorical(tensor([0.2, 0.3, 0.5])))
        pyro.sample("y", dist.Normal(count + 2 * label, 1.0), obs=tensor(5))

    target, states = planned(model), np.indices((40, 3)).reshape(2, -1).T
    count, label = states.T
    joint = stats.poisson.pmf(count, 3) * stats.norm.pdf(5, count + 2 * label)
    joint *= np.take([0.2, 0.3, 0.5], label)
    codes = tensor(states)[torch.multinomial(tensor(joint), 40_000, True)]
    found = bridge.estimate(target, target.state(codes[:, :0], codes), 4, Frugal(target, Budget()))
    assert abs(found.value - math.log(joint.sum())) < 6 * found.stderr < 0.04


@claim("Z2")
@pytest.mark.parametrize(("chains", "memory", "m"), [(1, 0.8, 500), (4, 0.8, 2000)])
def test_the_stated_error_is_that_of_repeated_runs(chains, memory, m):
    rng, runs, n = np.random.default_rng(0), 1000, 1000 // chains
    noise = rng.normal(size=(runs, chains, 100 + n)) * math.sqrt(1 - memory**2)
    a = signal.lfilter([1], [1, -memory], noise)[..., 100:]  # Chains with the law N(0, 1).
    b = rng.normal(1, 0.9, (runs, m))
    ratios = (tensor(LOG_Z + stats.norm.logpdf(x) - stats.norm.logpdf(x, 1, 0.9)) for x in (a, b))
    value, stderr = np.transpose([bridge.solve(*pair)[:2] for pair in zip(*ratios, strict=True)])
    mean_within(value, LOG_Z, 0.02)
    # Taking the larger of two estimates raises the posterior's part by up to this factor.
    excess = stats.chi2(3, scale=1 / 3).expect(lambda v: max(v, 1)) if chains > 1 else 1
    ratio, slack = np.mean((value - LOG_Z) ** 2) / np.mean(stderr**2), 6 * math.sqrt(2 / runs)
    assert (1 - slack) / excess < ratio < 1 + slack


@claim("Z2")
def test_with_no_overlap_the_error_is_too_large_to_be_used():
    rng = np.random.default_rng(0)

    def log_mixture(x, far):
        return np.log((1 - far) * stats.norm.pdf(x) + far * stats.norm.pdf(x, 20))

    # Each law has a mode that its draws miss, so the summands hardly vary and the root is wrong.
    a, b = rng.normal(size=(4, 250)), rng.normal(20, 1, 1000)
    found = bridge.solve(*(tensor(log_mixture(x, 1e-6) - log_mixture(x, 1 - 1e-9)) for x in (a, b)))
    assert found.stderr > abs(found.value) > bridge.MAX_STDERR


WEIGHTS, MEANS = np.array([0.2, 0.5, 0.3]), np.array([[-2, 0], [0, 1], [3, -1]])
ROOTS = np.array([[[1, 0], [0.8, 0.5]], [[0.4, 0], [0, 2]], [[1.5, 0], [-1, 1]]])


def mixtures(groups):
    return Proposal(*(tensor(v).expand(groups, *v.shape) for v in (np.log(WEIGHTS), MEANS, ROOTS)))


def projected_cdf(points, direction):
    spreads = np.linalg.norm(direction @ ROOTS, axis=1)
    return (
        stats.norm.cdf((floats(points) @ direction)[..., None], MEANS @ direction, spreads)
        @ WEIGHTS
    )


@claim("Z3")
@pytest.mark.parametrize("stratified", [False, True])
def test_each_draw_has_the_law_that_scores_it(stratified):
    mixture = mixtures(20_000)  # The groups are independent copies.
    draws = mixture.sample(4, stratified=stratified)
    for draw, direction in itertools.product(draws, np.array([[1, 0], [0, 1], [1, 1], [1, -1]])):
        assert stats.kstest(projected_cdf(draw, direction), "uniform").pvalue > RARE
    laws = (stats.multivariate_normal(m, r @ r.T) for m, r in zip(MEANS, ROOTS, strict=True))
    density = np.stack([law.pdf(floats(draws)) for law in laws], -1) @ WEIGHTS
    close(mixture.log_prob(draws), np.log(density), 100)


@claim("Z3")
def test_stratified_means_vary_far_less():
    draws = mixtures(2000).sample(64, stratified=True)
    assert (draws.mean(0).var(0) < draws[0].var(0) / 64 / 4).all()


COUNTS = np.tile([0, 1, 3, 6], 25)


@cache
def counts():
    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        scale = pyro.sample("scale", dist.LogNormal(0.0, 0.25))
        with pyro.plate("groups", len(COUNTS)):
            rate = pyro.sample("rate", dist.Normal(mean, scale)).exp()
            pyro.sample("y", dist.Poisson(rate), obs=tensor(COUNTS))

    return planned(model)


def count_likelihoods(shared):
    """Return each group's likelihood at each (mean, log scale), by quadrature."""
    mean, log_scale = floats(shared).T[..., None]

    def joint(x):
        return stats.poisson.pmf(COUNTS[:4], np.exp(x)) * stats.norm.pdf(x, mean, np.exp(log_scale))

    x = np.linspace(-12, 6, 361)
    return np.tile(integrate.trapezoid(joint(x[:, None, None]), x, axis=0), 25)


def rough_integrator(slope):
    """Return one that is fitted to noise, in which the groups follow the mean with this slope."""
    u = torch.randn(300, 2 + len(COUNTS), dtype=torch.float64)
    u[:, 2:] += slope * u[:, :1]
    integrator = Integrator(counts(), u)
    assert (integrator._slope is not None) == bool(slope)
    return integrator


@claim("Z4")
@pytest.mark.parametrize("slope", [0, -1])
def test_eight_draws_of_a_poor_proposal_are_unbiased_though_their_log_is_not(slope):
    integrator, shared = rough_integrator(slope), tensor([[0, 0], [0.8, -0.3], [0.3, 0.3]])
    integrator._rows = 12  # So that the sum is made in pieces.
    found = floats(torch.stack([integrator(shared, 8) for _ in range(200)]))
    close(found[..., 0], stats.norm.logpdf(shared, 0, [1, 0.25]).sum(1), 10)
    ratios = np.exp(found[..., 1:]) / count_likelihoods(shared)
    ratios = ratios.reshape(200, 3, 25, 4).swapaxes(1, 2).reshape(-1, 3, 4)
    mean_within(ratios, 1, 0.06)
    mean_within(ratios.mean((1, 2)), 1, 0.015)
    apart(np.log(ratios).mean(), 0, 0.03)


@claim("Z5")
def test_the_replicates_average_to_the_evidence():
    case = bananas(3)
    seen = 0.2 + 1.2 * case.draw(600).u
    integrator, allowance = Integrator(case.target, seen), Frugal(case.target, Budget())
    found = nested.estimate(integrator, seen[:, :1], 400, allowance)  # A replicate for each chain.
    ratios = floats(found.by_chain - case.log_evidence())
    mean_within(np.exp(ratios), 1, 0.06)
    close(found.value, special.logsumexp(floats(found.by_chain), b=1 / 400), 10)
    assert found.stderr == pytest.approx(stats.sem(np.exp(ratios)), rel=0.06)


@claim("Z5")
def test_with_its_usual_effort_it_finds_a_hierarchys_evidence():
    case = bananas(8)
    u, allowance = case.draw(2000).u, Allowance(case.target, Budget())
    found = nested.estimate(Integrator(case.target, u), u[:, :1], 4, allowance)
    assert abs(found.value - case.log_evidence()) < 6 * found.stderr < 0.2


TRIALS, ROWS = np.array([1, 3, 2]), np.array([0.5, 2.0, -1.0])


@cache
def labelled(pull):
    """Return a target with two labels a row, of unequal ranges. Neighbours pull on each other."""

    def model():
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 3):
            on = pyro.sample("on", dist.Bernoulli(logits=shift))
            count = pyro.sample("count", dist.Binomial(tensor(TRIALS), tensor(0.4)))
            mean = shift + count - 2 * on + pull * on.roll(1, -1)
            pyro.sample("y", dist.Normal(mean, 1.0), obs=tensor(ROWS))

    return planned(model)


def enumerated(pull, shift):
    """Return every setting of all the labels, and the joint density at each."""
    states = np.indices((2, 2, 2, *TRIALS + 1)).reshape(6, -1).T
    on, count = np.hsplit(states, 2)
    rows = stats.bernoulli.pmf(on, special.expit(shift)) * stats.binom.pmf(count, TRIALS, 0.4)
    rows *= stats.norm.pdf(ROWS, shift + count - 2 * on + pull * np.roll(on, 1, 1))
    return states, stats.norm.pdf(shift) * rows.prod(1)


@claim("Z6")
@pytest.mark.parametrize(("pull", "clusters"), [(0, 3), (1.5, 1)])
def test_the_sum_and_the_labels_drawn_afterwards_match_enumeration(pull, clusters):
    target, shifts = labelled(pull), [-2.0, 0.3, 1.5]
    assert target.enumeration.clusters.count == clusters
    exact = [enumerated(pull, shift)[1].sum() for shift in shifts]
    close(state_at(target, np.c_[shifts]).log_p, np.log(exact), 100)
    u, (states, joint) = tensor(np.full((10_000, 1), 0.3)), enumerated(pull, 0.3)
    assert misfit(target.complete(u, u[:, :0]), states, joint / joint.sum()) > RARE


@unmet("Z6")
def test_rows_that_share_a_term_cannot_be_summed_apart():
    target = labelled.__wrapped__(1.5)
    target.enumeration = Enumeration(labelled(0).enumeration.clusters, target.joint.levels)
    target.clear_tapes()
    apart(state_at(target, [[0.3]]).log_p, math.log(enumerated(1.5, 0.3)[1].sum()), 0.1)


def left_out(target, state, integrator=None):
    draws = assess(target, state, 4, {})
    found = leave_out.leave_one_group_out(target, draws, lambda: integrator, (), Budget())
    return floats(found.values.flatten(0, 1))


@claim("Z7")
def test_reciprocal_likelihoods_give_the_prediction_from_the_other_groups():
    case = bananas(8)
    state = case.draw(8000)
    found = left_out(case.target, state, Integrator(case.target, state.u))
    exact = stats.norm.logpdf(case.y, floats(state.u[:, :1]), math.sqrt(2))
    assert np.sqrt(np.square(found - exact).mean()) < leave_out.ROUGH_STDERR
    others = [case.log_evidence(np.arange(8) != group) for group in range(8)]
    # Draws of one block have their noise in common, so the blocks are what is independent.
    blocks, weights = (
        math.ceil(8000 / leave_out.BLOCK),
        np.exp(case.log_evidence() - found - others),
    )
    mean_within([weights[block::blocks].mean(0) for block in range(blocks)], 1, 0.05)


@claim("Z7")
def test_a_rows_likelihood_with_its_labels_summed_out_is_exact():
    target, shifts = labelled(0), np.linspace(-2, 2, 16)[:, None]
    on, count = np.indices((2, 4)).reshape(2, -1, 1, 1)
    prior = stats.bernoulli.pmf(on, special.expit(shifts)) * stats.binom.pmf(count, TRIALS, 0.4)
    exact = (prior * stats.norm.pdf(ROWS, shifts + count - 2 * on)).sum(0)
    close(left_out(target, state_at(target, shifts)), np.log(exact), 100)


class Noisy:
    """Stands in for an integrator. Each point is a likelihood and its noise's variance."""

    target, seconds_per_row = SimpleNamespace(work=0.0), 1.0  # Too dear to ask for more draws.

    def __call__(self, points, n):
        likelihood, variance = points.T
        noise = dist.Gamma(1 / variance, 1 / variance).sample((2,))
        return (likelihood * noise).log().T


def reciprocals(points):
    values, _ = leave_out._integrated(Noisy(), points[None], torch.arange(1), False, Budget())
    return floats(-values).ravel()


@claim("Z8")
def test_the_correction_removes_the_bias_of_a_known_noise():
    # Uncorrected, the mean of two such estimates has a reciprocal that is 5.3% too large.
    found = reciprocals(tensor([[0.25, 0.1]]).expand(40_000, 2))
    mean_within(np.exp(found) * 0.25, 1, 0.01)


@claim("Z8")
def test_and_that_of_a_real_integrator(monkeypatch):
    monkeypatch.setattr(leave_out, "MAX_INNER", leave_out.MIN_INNER)
    monkeypatch.setattr(leave_out, "BLOCK", 1)
    shared, groups = tensor([[0.5, 0]]), torch.arange(len(COUNTS))
    values, stderr = leave_out._integrated(
        rough_integrator(0), shared.expand(1, 200, 2), groups, False, Budget()
    )
    assert stderr**2 > 0.03
    mean_within((count_likelihoods(shared) / floats(values[0].exp())).mean(1), 1, 0.015)


@unmet("Z8")
def test_noise_that_is_larger_where_the_likelihood_is_small_is_not_removed():
    points = tensor([[0.01, 0.3]] + 3 * [[1, 0.001]]).repeat(10_000, 1)
    apart(np.exp(reciprocals(points)).mean() / float((1 / points[:, 0]).mean()), 1, 0.1)
