"""The properties of forward_kernel.md."""

import math

import numpy as np
import pytest
import sympy
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from pyro import poutine
from scipy import stats

from derivations import oracles
from derivations.cases import (
    TOY,
    claim,
    diffusions,
    exact_elbo,
    log_density,
    ordinary_betas,
    toy,
    unmet,
)
from derivations.compare import (
    DRAWS,
    PARTICLES,
    apart,
    balanced_noise,
    close,
    floats,
    moments_are,
    tensor,
)
from derivations.oracles import mp
from probgen import DDPM, Schedule
from probgen.seeding import seeded
from probgen.testing.strategies import (
    betas,
    quiet_schedule,
    reals,
    rows,
    scales,
    tensors,
    timesteps,
)

pytestmark = pytest.mark.filterwarnings("ignore:This schedule stops short")
PRECISIONS = st.sampled_from([torch.float64, torch.float32])
NAMED = st.sampled_from([Schedule.linear, Schedule.cosine, Schedule.geometric])


def signal_left(betas):
    """The share of a unit variance that is left after each step, taking them one at a time."""
    return np.cumprod([1, *(1 - oracles.exact(betas))])


@claim("D6")
@given(betas(), rows((2,)), tensors((2,), reals(4)), st.data())
def test_one_step_is_a_gaussian_around_the_shrunk_state(betas, x, noise, data):
    t = data.draw(st.integers(1, len(betas)))
    beta, q = betas[t - 1], quiet_schedule(betas).transition(x, t - 1, t)
    mean, scale = math.sqrt(1 - beta) * x, math.sqrt(beta)
    x_t = mean + scale * noise
    close(
        q.log_prob(x_t), stats.norm.logpdf(x_t, mean, scale).sum(-1), 30 + 8 * x.abs().max() / scale
    )
    with seeded(0):
        moments_are(q.sample((DRAWS // 10,)), mean, beta)


@claim("D6", "D11")
@given(ordinary_betas(), reals())
def test_single_steps_with_fresh_noise_make_the_joint_law(betas, x):
    model, joint = toy(betas=betas).model, oracles.forward_chain(betas).of(slice(1, None), {0: x})

    def path(n):
        nodes = poutine.trace(model.forward_guide).get_trace(tensor([[x]] * n)).nodes
        return torch.cat([nodes[f"x_{t}"]["value"] for t in range(1, len(betas) + 1)], 1)

    with balanced_noise():
        close(np.cov(path(PARTICLES).T, ddof=0), joint.cov, 5)
    with seeded(0):
        last = model.forward_guide(torch.full((DRAWS, 1), x, dtype=torch.float64))
    kernel = model.schedule.transition(tensor([x]), 0, len(betas))
    moments_are(last, kernel.mean, kernel.variance)


@claim("D7")
@given(betas(max_steps=1), tensors((2,)), tensors((2, 2), reals(3)))
def test_a_step_pulls_the_mean_to_zero_and_the_covariance_to_the_identity(betas, mean, root):
    with balanced_noise():
        x = mean + torch.randn_like(mean.expand(PARTICLES, 2)) @ root
        after = quiet_schedule(betas).transition(x, 0, 1).sample()
    alpha, eye = 1 - betas[0], np.eye(2)
    close(after.mean(0), math.sqrt(alpha) * mean, 12)
    close(np.cov(after.T, ddof=0) - eye, alpha * (floats(root.T @ root) - eye), 150)


@claim("D10")
@given(ordinary_betas(2, 2), reals(), reals())
def test_two_noises_merge_into_one(betas, x_0, x_2):
    (a, b), spread = np.sqrt(1 - np.array(betas)), np.sqrt(betas)
    between = oracles.forward_chain(betas).of(1, {0: x_0, 2: x_2})

    def both_steps(x_1):
        return stats.norm.pdf(x_1, a * x_0, spread[0]) * stats.norm.pdf(x_2, b * x_1, spread[1])

    convolution = math.log(oracles.integrate(both_steps, between.m, mp.sqrt(between.v)))
    merged = quiet_schedule(betas).transition(tensor([x_0]), 0, 2)
    close(merged.log_prob(tensor([x_2])), convolution, 100)


@claim("D10")
def test_the_merged_variance_symbolically():
    first, second = sympy.symbols("beta_1 beta_2", positive=True)
    assert sympy.expand((1 - second) * first + second - (1 - (1 - first) * (1 - second))) == 0


@claim("D11")
@given(betas(), rows((2,)), PRECISIONS, st.data())
def test_the_kernel_is_a_marginal_of_the_joint_gaussian(betas, x, dtype, data):
    x, chain = x.to(dtype), oracles.forward_chain(betas)
    t = [data.draw(st.integers(1, len(betas)), label="t") for _ in x]
    s = [data.draw(st.integers(0, end - 1), label="s") for end in t]
    q = quiet_schedule(betas).transition(x, torch.tensor(s), torch.tensor(t))
    assert (q.batch_shape, q.event_shape, q.mean.dtype) == ((len(x),), (2,), dtype)
    for i, row in enumerate(x):
        laws = [chain.of(t[i], {s[i]: cell}) for cell in row]
        close(q.mean[i], [law.m for law in laws], dtype=dtype)
        close(q.variance[i], [law.v for law in laws], dtype=dtype)


@claim("D11")
@given(st.integers(0, 2), st.integers(0, 3), st.integers(0, 2), st.booleans())
def test_the_kernel_gives_each_row_its_own_step(step_dims, event_dim, extra, explicit):
    batch = (2, 3)[:step_dims] if not explicit else (4,) * extra + (2, 3)[:step_dims]
    batch = batch or ((4,) if event_dim and not explicit else ())
    x = torch.ones(batch + (5,) * event_dim, dtype=torch.int64)
    t = torch.arange(math.prod((2, 3)[:step_dims])).view((2, 3)[:step_dims]) + 1
    options = {"event_dim": event_dim} if explicit else {}
    q = quiet_schedule([0.36] * 6).transition(x, 0, t, **options)
    assert (q.batch_shape, q.event_shape) == (batch, (5,) * event_dim)
    close(q.mean.reshape(*batch, -1)[..., 0], 0.8 ** t.double(), dtype=torch.float32)


@claim("D11")
@given(betas(max_steps=1000) | betas(200, 200), st.floats(0, 1), st.data())
def test_alpha_bar_keeps_its_digits_and_is_log_linear_between_steps(betas, share, data):
    schedule, left = quiet_schedule(betas), signal_left(betas)
    t = data.draw(st.integers(0, len(betas) - 1))
    between = t + share
    expected = mp.log(left[t]) + (mp.mpf(between) - t) * mp.log(left[t + 1] / left[t])
    close(schedule.log_alpha_bar(between), expected)
    close(schedule.alpha_bar(between), mp.exp(expected), abs(expected) * mp.exp(expected))
    close(schedule.log_alpha_bar(len(betas)), mp.log(left[-1]))
    close(schedule.transition(tensor([0]), t, t + 1).variance, betas[t])


@claim("D12")
@given(betas(), tensors((3, 2)), st.booleans(), st.data())
def test_the_mean_square_moves_towards_the_dimension(betas, x, normalise, data):
    t = data.draw(st.integers(1, len(betas)))
    x = x + 6  # Three equally likely rows.
    x = x / x.square().mean().sqrt() if normalise else x
    schedule, chain = quiet_schedule(betas), oracles.forward_chain(betas)
    expected = sum(chain.of(t, {0: cell}).expect(lambda v: v @ v) for cell in x.flatten()) / 3
    abar, q = schedule.alpha_bar(t), schedule.transition(x, 0, t)
    close(abar * x.square().sum() / 3 + (1 - abar) * 2, expected)
    close((q.mean**2 + q.variance).sum() / 3, 2 if normalise else expected)


@unmet("D12")
def test_other_data_changes_its_mean_square():
    q = quiet_schedule(TOY).transition(tensor([3]), 0, 2)
    apart(q.mean**2 + q.variance, 1, 3)


@claim("D13", "D15")
@given(diffusions(), st.data())
def test_the_forward_law_is_the_product_of_its_steps(case, data):
    def chain_rule(x, z):
        past = [dict(enumerate([x, *z[:t]])) for t in range(len(z))]
        return sum(case.oracle.chain.of(t + 1, past[t]).logpdf(z[t]) for t in range(len(z)))

    path = case.draw_path(data)
    joint = case.on_path(lambda x, z: case.oracle.q(x).logpdf(z), path)
    close(case.on_path(chain_rule, path), joint, 1e-60)
    for guide in (case.model.forward_guide, case.model.guide):
        case.close(log_density(guide, path, case.x, case.context), joint)


@claim("D14")
@given(betas(2), tensors((5,)))
def test_the_chain_is_markov(betas, past):
    chain, T = oracles.forward_chain(betas), len(betas)
    precision = oracles.solve(chain.cov, np.eye(T + 1))
    assert abs(np.triu(precision, 2)).max() < 1e-60
    given_all = chain.of(T, dict(enumerate(past[:T])))
    step = quiet_schedule(betas).transition(past[T - 1], T - 1, T)
    close([step.mean, step.variance], [given_all.m, given_all.v], [1e-60, 0])


@claim("D8")
@given(timesteps(), scales(1e-12, 0.1), scales(0.1, 0.999))
@example(1000, 1e-4, 0.02)
@example(2, 0.1, 0.5)
def test_a_linear_schedule_rises_evenly_to_its_maximum(T, low, high):
    # min + (max - min) t / T, whose first value is one rise above min.
    expected = [low + (mp.mpf(high) - low) * t / T for t in range(1, T + 1)]
    found = Schedule.linear(T, beta_min=float(expected[0]), beta_max=high).betas
    close(found, expected)
    close(found.diff(), (high - low) / T, high)
    assert found[-1] == high


@claim("D8")
@given(timesteps(4000))
@example(1000)
def test_the_default_linear_schedule_follows_one_curve_at_any_length(T):
    usual = [mp.mpf(1e-4) + (mp.mpf(0.02) - 1e-4) * i / 999 for i in range(1000)]
    curve, t = np.log(floats(signal_left(usual))), np.arange(T + 1)
    expected = np.interp(t * 1000 / T, np.arange(1001), curve)
    close(Schedule.linear(T).log_alpha_bar(tensor(t)), expected, 1000)
    close(Schedule.linear(T, beta_max=0.5).betas[0], 1e-4 if T > 1 else 0.5)
    close(Schedule.linear(T, beta_min=1e-3).betas[-1], 0.02)


@claim("D8")
@given(timesteps(4000), st.none() | scales(1e-8, 1e-3), st.none() | scales(0.01, 0.9))
@example(2, None, None)
def test_a_geometric_schedule_has_a_constant_ratio(T, low, high):
    schedule = Schedule.geometric(T, low, high)
    found = schedule.betas
    close(found.log().diff(n=2), 0, 40)
    if T > 1:
        close(found[0], low or 0.1 / T)
    # Bisection finds the last beta to 2^-50, and log alpha-bar feels T / (1 - beta) times that.
    close(
        *(
            (found[-1], high)
            if high
            else (schedule.log_alpha_bar(T), math.log(4e-5), T / (1 - found[-1]))
        )
    )


@claim("D8")
@given(timesteps(4000))
@example(20)
@example(1000)
def test_the_cosine_schedule_follows_its_curve_until_a_cap(T):
    schedule = Schedule.cosine(T)
    assert Schedule.cosine().timesteps == Schedule.geometric().timesteps == 1000
    found, s = schedule.betas, mp.mpf(0.008)
    t = int((found < found.max() * (1 - 1e-9)).sum())  # The last step on the curve.
    for step in {min(1, t), t // 2, t}:
        height = [mp.cos((mp.mpf(u) / T + s) / (1 + s) * mp.pi / 2) ** 2 for u in (step, 0)]
        close(schedule.log_alpha_bar(step), mp.log(height[0] / height[1]), 1000)
    assert t >= 0.98 * T - 1
    close(schedule.log_alpha_bar(T), math.log(4e-5), 1 / (1 - found[-1]) + 1000)
    close(found[t:], found[-1])


@claim("D8")
@pytest.mark.parametrize("beta", [0.0, 1.0, -0.1, 1.5, math.nan, math.inf])
def test_a_beta_outside_the_open_interval_is_refused(beta):
    with pytest.raises(ValueError, match=f"step 2 has {beta:g}"):
        Schedule([0.5, beta, 0.5])


@claim("D9")
@given(NAMED, timesteps(4000), reals(10))
def test_a_named_schedule_ends_at_noise(make, T, x):
    schedule = make(T)
    left = signal_left(schedule.betas)[-1]
    assert left <= 1e-4
    expected = oracles.normal(mp.sqrt(left) * x, 1 - left).kl(oracles.normal(0, 1))
    assert expected <= 1e-4 * (1 + x**2)
    model = DDPM(1, schedule, network=lambda x_t, t: x_t).double()
    close(exact_elbo(model, tensor([[x]]), samples=2)["prior"], expected, 100 * left * (1 + x**2))


@unmet("D9")
def test_betas_with_a_finite_sum_never_reach_noise():
    schedule = quiet_schedule([1 / (t + 1) ** 2 for t in range(1, 100_001)])
    assert schedule.alpha_bar(100_000) == pytest.approx(0.5, abs=1e-5)


@claim("D11")
def test_a_tiny_beta_after_large_ones_keeps_its_digits():
    schedule = Schedule([0.999, 0.9, 0.3, 1e-12, 3e-12, 0.5])
    close(
        schedule.transition(tensor([0]), 3, 5).variance,
        1 - (1 - mp.mpf(1e-12)) * (1 - mp.mpf(3e-12)),
    )
