"""The properties of diffusion_bound.md."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import Trace_ELBO
from scipy import stats

from derivations import oracles
from derivations.cases import (
    TOY,
    Diffusion,
    claim,
    diffusions,
    exact_elbo,
    first_loss,
    log_density,
    ordinary_betas,
    pyro_elbo,
    toy,
    unmet,
)
from derivations.compare import apart, close, constant_noise, floats, mean_is, tensor
from derivations.oracles import best_shift, data_mean, mp, rounded_gaussian
from probgen import DDPM, Schedule
from probgen.maths.cells import Cells
from probgen.seeding import seeded
from probgen.tasks.scoring import step_plans
from probgen.testing import GaussianMixture
from probgen.testing.strategies import betas, quiet_schedule, reals, scales, schedules, tensors
from probgen.training.denoising import STRATA, StepObjective

STANDARD = GaussianMixture([1], [[0]], [[[1]]])


def levels(case):
    """L_2, ..., L_T for each row."""
    steps = range(1, case.plain.depth)
    found = [case.per_row(lambda x, s=s: case.oracle.level(x, s)) for s in steps]
    return np.array(found, dtype=object).reshape(-1, len(case.x)).T


@claim("D18")
@given(diffusions(), st.data())
def test_a_reverse_step_is_the_bridge_to_the_estimated_data(case, data):
    t, _, cells = case.draw_step(data)
    laws = case.per_cell(lambda x, t: case.oracle.p(int(t) - 1, x), cells)
    p, size = case.model.reverse(case.x, t, case.context), (10 + case.x.abs().max())
    close(
        p.mean,
        [[law.m for law in row] for row in laws],
        size / math.sqrt(1 - max(case.plain.betas)),
    )
    close(p.variance, [[law.v for law in row] for row in laws])


@claim("D18")
@given(reals(1))
def test_a_gaussian_step_suits_two_point_data_as_beta_shrinks(x_t):
    def error(beta):
        """The KL from the true reverse step to the model's, for data at -1 and 1."""
        chain, schedule = oracles.forward_chain([0.3, beta]), quiet_schedule([0.3, beta])
        data = GaussianMixture([1, 1], [[-1], [1]], [[[1e-14]], [[1e-14]]])
        p = data.ddpm(schedule).reverse(tensor([[x_t]]), 2)
        share = floats([mp.exp(chain.of(2, {0: x}).logpdf(x_t)) for x in (-1, 1)])
        ends = [chain.of(1, {0: x, 2: x_t}) for x in (-1, 1)]

        def integrand(x_s):
            parts = [stats.norm.pdf(x_s, float(end.m), math.sqrt(end.v)) for end in ends]
            true = share @ parts / share.sum()
            return true * (np.log(true) - floats(p.log_prob(tensor(x_s[:, None]))))

        return oracles.integrate(integrand, x_t, math.sqrt(beta))

    assert error(0.001) < 1e-4
    assert error(0.001) < max(error(0.1), error(0.3)) / 10


@claim("D18", "D19")
@given(betas(), reals(), st.data())
def test_beta_is_the_exact_reverse_variance_for_standard_normal_data(betas, x, data):
    t, model = data.draw(st.integers(1, len(betas))), STANDARD.ddpm(quiet_schedule(betas))
    p, true = model.reverse(tensor([[x]]), t), oracles.forward_chain(betas).of(t - 1, {t: x})
    close(p.mean, true.m, abs(x) / math.sqrt(1 - max(betas)) + 1e-60)
    close(p.variance, true.v)
    with seeded(0):  # So the guide is the posterior, and any one trace gives log p(x).
        trace = -Trace_ELBO().loss(model.model, model.guide, tensor([[x]]))
    toy(x, betas=betas).close(trace, stats.norm.logpdf(x))


@claim("D20")
@given(diffusions(), st.data())
def test_the_model_is_a_standard_normal_times_its_reverse_steps(case, data):
    path = case.draw_path(data)
    joint = case.on_path(lambda x, z: case.oracle.joint.logpdf([x, *z]), path)
    case.close(log_density(case.model.model, path, case.x, case.context), joint)


@claim("D21", "D22")
@given(diffusions())
def test_the_mean_log_ratio_is_the_evidence_less_the_gap(case):
    gap = case.per_row(case.oracle.gap)
    assert (gap > -1e-60).all()
    estimate = pyro_elbo(case.model.model, case.model.forward_guide, case.x, case.context)
    case.close(estimate, (case.per_row(case.oracle.evidence) - gap).sum())


@claim("D22", "D24")
@given(diffusions(), st.data())
def test_the_log_ratio_telescopes_on_every_path(case, data):
    oracle, path = case.oracle, case.draw_path(data)

    def telescoped(x, z):
        q, steps = oracle.q(x), range(1, len(z))
        ratios = (
            oracle.p(s, z[s]).logpdf(z[s - 1]) - oracle.bridge(z[s], x, s + 1).logpdf(z[s - 1])
            for s in steps
        )
        return q[0].logpdf(z[0]) - q[-1].logpdf(z[-1]) + sum(ratios)

    def site_log_probs(program):
        trace = poutine.trace(poutine.condition(program, path)).get_trace(case.x, case.context)
        trace.compute_log_prob()
        return [trace.nodes[name]["log_prob_sum"] for name in path]

    p, q = site_log_probs(case.model.model), site_log_probs(case.model.forward_guide)
    case.close(sum(p[:-1]) - sum(q[1:]), case.on_path(telescoped, path))


@claim("D25", "D27", "D37")
@given(diffusions(), st.none() | st.integers(4, 40))
def test_the_elbo_is_reconstruction_less_prior_less_levels(case, samples):
    terms, oracle = exact_elbo(case.model, case.x, case.context, samples=samples), case.oracle
    reconstruction, prior = case.per_row(oracle.reconstruction), case.per_row(oracle.prior)
    elbo, steps = case.per_row(oracle.elbo), levels(case)
    close(-steps.sum(-1), elbo - reconstruction + prior, 1e-50)
    case.close(terms["value"], elbo)
    case.close(terms["reconstruction"], reconstruction)
    case.close(terms["levels"], steps)
    case.close(terms["prior"], prior)


@claim("D25")
@given(diffusions(), scales(0.1, 10) | st.sampled_from([1.0, 2.0]))
def test_one_random_step_is_unbiased_for_the_bound(case, beta):
    model, chances = case.model, case.model.coefficients.chances
    # Each step owns a run of the uniform number, as long as its chance.
    ends, n = chances.cumsum(0), len(case.x)
    steps = torch.arange(1, len(ends) + 1)
    assert torch.equal(model.coefficients.draw(ends - chances + 1e-9), steps)
    assert torch.equal(model.coefficients.draw(ends - 1e-9), steps)
    close(ends[-1], 1)
    total = 0
    for u, chance in zip(ends - chances / 2, chances, strict=True):
        for sign in (-1, 1):
            values = {"u": u.expand(n), "noise": torch.full_like(case.x, sign)}
            total += (
                chance / 2 * log_density(model.step_model, values, case.x, case.context, beta=beta)
            )
    reconstruction, elbo = case.per_row(case.oracle.reconstruction), case.per_row(case.oracle.elbo)
    case.close(total, (reconstruction - beta * (reconstruction - elbo)).sum())


@claim("D25")
@given(diffusions(steps=ordinary_betas(3)))
def test_random_steps_give_the_bound_with_an_honest_error(case):
    case.x = case.x[:1].clamp(-5, 5)
    model, many, elbo = case.model, case.x.expand(10_000, -1), case.per_row(case.oracle.elbo)
    for samples in (2, 9):  # Fewer draws than steps, and more.
        estimate = model.elbo(many, case.context, samples=samples, seed=0)
        mean_is(estimate.value, elbo)
        excess = estimate.stderr**2 - (estimate.value - float(elbo[0])) ** 2
        # Two like steps that share a pair may make the stated error a little large, never small.
        mean_is(1 + excess, 1 if samples == 2 else 1 + max(0, excess.mean()))
    with seeded(0):
        q = poutine.trace(model.step_guide).get_trace(many, case.context)
    assert q.nodes["u"]["value"].max() < 1
    p = poutine.trace(poutine.replay(model.step_model, q)).get_trace(many, case.context)
    mean_is(p.nodes["bound"]["fn"].log_factor, elbo)


@claim("D25")
@given(diffusions(steps=ordinary_betas()))
def test_fit_minimises_minus_the_bound(case):
    case.x, n, oracle = case.x[:1], 1 << 15, case.oracle
    terms = np.abs([case.per_row(oracle.reconstruction), *levels(case).T]).sum()
    # Evenly spread steps miss each one's share by at most two rows, and no chance is below 1 / 4T.
    allowed = 2 / n * 4 * oracle.depth * 2 * (terms + 2 * case.x.numel())
    loss = first_loss(case.model, case.x, case.context, batch_size=n)
    assert abs(loss + case.per_row(oracle.elbo).item()) <= allowed


@claim("D26")
@given(diffusions(), reals(2))
@example(toy(3.0, betas=(1e-12,)), 1.0)
@example(toy(0.0, betas=(0.9, 0.9)), 1.0)
@example(toy(0.0, betas=(0.99999, 0.99999)), 1.0)
def test_the_prior_term_is_free_of_the_weights(case, change):
    other = Diffusion(
        replace(case.plain, slopes=(change,) * case.plain.depth), case.x, case.context
    )
    first, second = (exact_elbo(c.model, c.x, c.context, samples=2)["prior"] for c in (case, other))
    assert torch.equal(first, second)
    # With hardly any signal left, the KL is a difference of two terms of the size of alpha-bar.
    close(first, case.per_row(case.oracle.prior), case.model.schedule.alpha_bar(case.plain.depth))


@unmet("D26")
def test_a_learned_schedule_would_move_the_prior_term():
    apart(*(exact_elbo(c.model, c.x)["prior"] for c in (toy(), toy(betas=(0.36, 0.6)))))


@claim("D27")
@given(diffusions(steps=ordinary_betas(2)), st.data())
def test_a_level_is_the_mean_of_a_kl_by_quadrature(case, data):
    case.x, t = case.x[:1, :1].clamp(-5, 5), data.draw(st.integers(2, case.plain.depth))
    model, x, pair = case.model, case.x.item(), case.oracle.q(case.x.item())[[t - 2, t - 1]]

    def integrand(*noises):
        z = tensor(floats(pair.mean) + np.stack(noises, -1).reshape(-1, 2) @ floats(pair.root).T)
        x_s, x_t = z[:, :1], z[:, 1:]
        ratio = model.schedule.bridge(x_t, x, t - 1, t).log_prob(x_s)
        ratio = ratio - model.reverse(x_t, t, case.context).log_prob(x_s)
        return floats(ratio) * stats.norm.pdf(noises).prod(0).ravel()

    kls = model.step_kl(case.x.expand(2, 1), t, tensor([[-1], [1]]), case.context)
    case.close(kls.mean(), oracles.integrate(integrand, [0, 0], [1, 1], points=41))


@claim("D28")
@given(scales(1e-12, 1e-4), reals(), scales(1, 10))
def test_the_reconstruction_is_large_and_depends_on_the_weights(beta, x, nudge):
    best = toy(x, betas=(beta, 0.5))
    worse = Diffusion(replace(best.plain, offsets=(nudge, 0)), best.x)
    found = [exact_elbo(case.model, case.x)["reconstruction"] for case in (best, worse)]
    for case, value in zip((best, worse), found, strict=True):
        case.close(value, case.oracle.reconstruction(x))
    assert found[0] > 3
    assert found[1] < found[0] - 0.4


@claim("D28")
@given(diffusions(steps=ordinary_betas()), st.sampled_from([2, 5]), st.booleans(), st.data())
def test_a_discretized_decoder_rounds_the_last_step(case, levels, clip, data):
    x = data.draw(tensors(case.x.shape, st.integers(0, levels - 1)))
    model, oracle = case.build(likelihood="discretized", levels=levels, clip=clip), case.oracle
    case.x, half = 2 * x / (levels - 1) - 1, (levels - 1) / 2

    def estimate(cell, t):
        x_t = oracle.noised(cell, t, 0.7)
        return x_t, np.clip(oracle.estimates(x_t, t)[0], *((-1, 1) if clip else (-mp.inf, mp.inf)))

    def reconstruction(cell, level):
        centre, scale = (estimate(cell, 1)[1] + 1) * half, mp.sqrt(oracle.betas[0]) * half
        return mp.log(rounded_gaussian(centre, scale, levels)[int(level)])

    def last_level(cell, T=oracle.depth):
        x_t, x_0 = estimate(cell, T)
        p = oracles.normal(oracle.bridge(x_t, x_0, T).m, oracle.p(T - 1, x_t).v)
        return oracle.bridge(x_t, cell, T).kl(p)

    with constant_noise(0.7):
        terms = model.elbo(x, case.context, samples=8).terms
    case.close(terms["reconstruction"], case.per_row(reconstruction, x))
    if oracle.depth > 1:
        case.close(terms["levels"][:, -1], case.per_row(last_level))


@claim("D35", "D36")
@given(diffusions(2), st.data())
def test_a_steps_kl_is_a_gap_of_means_plus_a_constant(case, data):
    (t, noise, cells), oracle = case.draw_step(data, least=2), case.oracle

    def formula(x, t, noise):
        x_t = oracle.noised(x, int(t), noise)
        q, p = oracle.bridge(x_t, x, int(t)), oracle.p(int(t) - 1, x_t)
        constant = 0 if oracle.variance == "posterior" else (q.v / p.v - 1 - mp.log(q.v / p.v)) / 2
        return (p.m - q.m) ** 2 / (2 * p.v) + constant

    expected = case.per_row(lambda x, t, noise: oracle.step_kl(x, int(t), noise), cells, noise)
    close(case.per_row(formula, cells, noise), expected, 1e-50)
    case.close(case.model.step_kl(case.x, t, noise, case.context), expected)


@unmet("D36")
def test_with_beta_the_gap_of_means_misses_the_constant():
    case, noise = toy(), tensor([[0.5]])
    x_t = tensor([[case.oracle.noised(1, 2, 0.5)]])
    q, p = case.model.schedule.bridge(x_t, case.x, 1, 2), case.model.reverse(x_t, 2)
    apart((p.mean - q.mean) ** 2 / (2 * p.variance), case.oracle.step_kl(1, 2, 0.5), 0.05)
    close(case.model.step_kl(case.x, 2, noise), case.oracle.step_kl(1, 2, 0.5))


@claim("D35")
@given(
    st.sampled_from([Schedule.linear, Schedule.cosine, Schedule.geometric]),
    st.sampled_from([2, 1000, 4000]),
    st.sampled_from(["beta", "posterior"]),
    tensors((2,), reals(3), torch.float32),
)
def test_every_steps_kl_survives_float32(make, T, variance, values):
    model = DDPM(1, make(T), variance=variance, network=lambda x_t, t: 0 * x_t + 4)
    x, noise = (value.expand(T - 1, 1) for value in values)
    single = model.step_kl(x, torch.arange(2, T + 1), noise)
    close(single, model.double().step_kl(x, torch.arange(2, T + 1), noise), dtype=torch.float32)


@claim("D37")
@given(scales(1e-3, 0.999), reals(1))
def test_minus_the_levels_is_no_bound(beta, x):
    case = toy(x, betas=(beta,))
    terms = exact_elbo(case.model, case.x)
    case.close(terms["value"], stats.norm.logpdf(x))
    assert -terms["levels"].sum() == 0 > case.oracle.evidence(x) + 0.9


@claim("D38")
@given(ordinary_betas(2), reals(2), scales(), st.sampled_from(["beta", "posterior"]))
def test_least_squares_on_the_means_maximises_the_elbo(betas, mean, variance, kind):
    best = replace(oracles.best_diffusion(betas, mean, variance), variance=kind)
    data, T = oracles.forward_chain(betas, mean, variance), len(betas)
    # Least squares: the regression of the bridge's mean, and so of x_{t-1}, on x_t.
    case = Diffusion(best, tensor([[mean - math.sqrt(variance)], [mean + math.sqrt(variance)]]))
    case.close(case.model.reverse(case.x, T).mean[:, 0], [data.of(T - 1, {T: x}).m for x in case.x])
    for t in range(2, T + 1):  # There the bound's mean over the data is flat in every weight.
        noises = (torch.full_like(case.x, sign) for sign in (-1, 1))
        level = sum(case.model.step_kl(case.x, t, noise).mean() for noise in noises)
        gradients = torch.autograd.grad(level, list(case.model.parameters()))
        close(torch.cat(gradients), 0, 100 * case.kappa)


@unmet("D38")
def test_the_reconstruction_or_a_free_variance_moves_the_optimum():
    def with_slope(slope):  # One slope for both steps.
        return oracles.LinearDiffusion(TOY, (slope, slope), (0, 0))

    without = best_shift(lambda c: data_mean(lambda x: with_slope(c).level(x, 1), 0, 1))
    apart(best_shift(lambda c: -data_mean(with_slope(c).elbo, 0, 1)), without)
    # The weighted squares only fall as the variance grows, but for narrow data the bound does too.
    narrow = oracles.best_diffusion(TOY, 0, 1e-6)
    small, large = (
        Diffusion(replace(narrow, variance=v), tensor([[0]])) for v in ("posterior", "beta")
    )
    bounds = [exact_elbo(case.model, case.x)["value"].item() for case in (small, large)]
    assert bounds[0] - bounds[1] == pytest.approx(0.052, abs=1e-3)


@claim("D25")
@given(schedules(300), st.integers(2, 400), st.sampled_from(["noise", "velocity"]))
@example(Schedule.linear(), 200, "noise")
@example(Schedule.linear(), 1256, "velocity")
def test_any_plan_counts_each_step_once_in_pairs(schedule, samples, prediction):
    model = DDPM(1, schedule, network=lambda x, t: x, prediction=prediction)
    plan, rows, T = step_plans.plan(model, samples), 512, schedule.timesteps
    grid = (torch.arange(rows).double()[:, None] + 0.5) / rows
    with mock.patch("torch.rand", lambda *shape, **_: grid.expand(shape)):
        t, weight = plan.draw(model.coefficients, rows)
    assert t.shape[1] % 2 == 0
    assert samples - 1 <= t.shape[1] <= samples if samples < T else t.shape[1] <= samples + 2 * T
    # A cost in proportion to the chances is summed exactly by every row.
    close((weight * model.coefficients.chance(t)).sum(1), 1, T)
    # Any other is summed on average: an even grid misses a step by at most one row for each draw.
    counted = torch.zeros(T).double().index_add(0, t.flatten() - 1, weight.flatten()) / rows
    heaviest = torch.zeros(T).double().scatter_reduce(0, t.flatten() - 1, weight.flatten(), "amax")
    hit = heaviest > 0
    assert ((counted - 1).abs() <= 2 * heaviest / rows + 1e-12)[hit].all()
    assert model.coefficients.chances[~hit].sum() <= T / rows * 2 / samples
    # A pair shares a run, or is two neighbours whose weights are within 5%.
    a, b = (model.coefficients.at(plan.first[i::2], torch.float64).output_weight for i in (0, 1))
    assert ((a / b).log().abs() < 0.05).all()


@claim("D25")
@given(diffusions(steps=betas(1, 1)))
def test_a_pairs_difference_gives_the_standard_error(case):
    case.x, oracle = case.x[:, :1], case.oracle
    with constant_noise(1, -1):
        estimate = case.model.elbo(case.x, case.context, samples=2)
    pair = [
        case.per_row(lambda x, e=e: oracle.p(0, oracle.noised(x, 1, e)).logpdf(x)) for e in (1, -1)
    ]
    size = np.abs(floats(pair)).sum()
    close(estimate.stderr, abs(pair[0] - pair[1]) / 2, size + case.kappa * (1 + size**0.5))


@claim("D25")
@given(diffusions(steps=ordinary_betas()), st.sampled_from([1, 2]))
def test_steps_drawn_by_their_cost_are_still_unbiased(case, samples):
    case.x, n = case.x[:1].clamp(-5, 5), 1 << 15
    goal, x = StepObjective(case.model, "elbo", samples), case.x.expand(n, -1)
    context = None if case.context is None else tensor([[case.context]] * n)
    with seeded(0), torch.no_grad():
        goal.training_cost(Cells.points(x), context)
        goal.adapt(n)
        mean_is(
            goal.training_cost(Cells.points(x), context).view(-1, samples).mean(1),
            -case.per_row(case.oracle.elbo),
        )
    close(goal.shares.sum(), 1)


@claim("D48")
@given(ordinary_betas(), reals(2), scales(), st.data())
def test_the_best_variance_is_the_true_conditionals(betas, mean, variance, data):
    case, T = toy(mean=mean, variance=variance, betas=betas), len(betas)
    x = tensor([[mean - math.sqrt(variance)], [mean + math.sqrt(variance)]])
    order = mock.patch("torch.randperm", lambda n, **_: torch.arange(n))
    with order, constant_noise(1, 1, -1, -1):  # Each of the two rows with each of the two noises.
        case.model.refit_variances(x)
    t, chain = data.draw(st.integers(1, T)), oracles.forward_chain(betas, mean, variance)
    close(case.model.reverse(x, t).variance, chain.of(t - 1, {t: 0}).v, 10)


@claim("D49")
@given(diffusions(), reals(2), st.data())
def test_a_learned_variance_lies_between_the_bridges_and_beta(case, v, data):
    oracle, line, T = case.oracle, case.model.network, case.plain.depth

    def network(x_t, t, *context):
        return line(x_t, t, *context), torch.full_like(x_t, v)

    options = {"prediction": oracle.prediction, "variance": "learned", **case.options}
    model = DDPM(case.x.shape[1:], case.model.schedule, network=network, **options).double()

    def p(x_t, t):
        low = oracle.bridge(0, 0, max(t, 2)).v if T > 1 else mp.mpf(oracle.betas[0])
        share = (mp.mpf(v) + 1) / 2
        return oracles.normal(
            oracle.p(t - 1, x_t).m, low ** (1 - share) * mp.mpf(oracle.betas[t - 1]) ** share
        )

    def cost(x, t, noise):
        x_t = oracle.noised(x, t := int(t), noise)
        return oracle.bridge(x_t, x, t).kl(p(x_t, t)) if t > 1 else -p(x_t, 1).logpdf(x)

    t, noise, cells = case.draw_step(data)
    context = None if case.context is None else tensor([[case.context]] * len(t))
    variance = case.per_cell(lambda x, t: p(x, int(t)).v, cells)
    close(model.reverse(case.x, t, case.context).variance, variance, 100 * floats(variance))
    # A share outside [0, 1] narrows a step by up to the root of beta over the bridge's variance.
    narrowing = (max(oracle.betas) / min(oracle.betas)) ** 0.25
    found, expected = model.step_cost(case.x, t, noise, context), case.per_row(cost, cells, noise)
    case.close(found / narrowing, expected / narrowing)
    step = model.try_step(case.x, t, noise, context)
    close(
        model.hybrid_cost(step),
        model.noise_error(step) + T / 1000 * model.excess(step),
        model.noise_error(step),
    )
    goal = StepObjective(model, "hybrid", 1)
    with constant_noise(0.5):  # T copies of a row take each step once.
        rows, given = (
            case.x[:1].expand(T, -1),
            None if context is None else context[:1].expand(T, -1),
        )
        each = model.try_step(rows, torch.arange(1, T + 1), torch.randn_like(rows), given)
        close(
            goal.validation_cost(Cells.points(rows), given).sum(),
            model.hybrid_cost(each).sum(),
            model.noise_error(each).sum(),
        )
    with constant_noise(0, 1):  # The sampler's last step has the same scale.
        path = model.sample(2, case.context, trajectory=True)[:, :, 0]
    noises = np.resize([0, 1], (2, case.x.shape[1]))[:, 0]
    laws = [(p(float(path[i, j]), T - i), noises[j]) for i in range(T) for j in range(2)]
    size = (10 + path[:-1].abs().flatten()) / math.sqrt(1 - max(oracle.betas))
    close(
        path[1:].flatten(),
        [law.at(e).item() for law, e in laws],
        size + 100 * path[1:].abs().flatten(),
    )


@claim("D25")
@given(diffusions(steps=ordinary_betas(2)), tensors((STRATA,), scales()))
@example(toy(3.0, betas=(0.3, 0.5, 0.7)), torch.logspace(1, -1, STRATA).double())
def test_any_shares_of_the_strata_give_the_same_bound(case, shares):
    case.x, n, oracle = case.x[:1], 1 << 14, case.oracle
    goal, x = StepObjective(case.model, "elbo", 2), case.x.expand(n, -1)
    goal.shares.copy_(shares / shares.sum())
    context = None if case.context is None else tensor([case.context]).expand(n, 1)
    with torch.no_grad(), constant_noise(1):  # Its twin is -1.
        costs = goal.training_cost(Cells.points(x), context)
        validation = goal.validation_cost(Cells.points(x), context)
    with torch.no_grad(), constant_noise(-1):
        validation = (validation + goal.validation_cost(Cells.points(x), context)) / 2
    # An even grid of n / 2 is off by at most one point at each jump in the cost.
    for found in (costs.view(-1, 2).mean(1), validation):
        allowed = (found - found.roll(1)).abs().sum() / len(found) + 1e-9 * found.abs().max()
        assert abs(found.mean() + float(case.per_row(oracle.elbo)[0])) <= allowed


@claim("D28")
@given(diffusions(2), scales(1e-6, 1))
def test_a_decoders_own_variance_changes_only_the_last_step(case, variance):
    model = case.build(decoder_variance=variance)
    found = [model.reverse(case.x, t, case.context).variance[0, 0] for t in (1, 2)]
    close(found[0], variance)
    close(found[1], case.oracle.p(1, 0).v)
