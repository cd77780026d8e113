"""The properties of bridge.md."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from derivations import oracles
from derivations.cases import TOY, claim, diffusions, ordinary_betas, unmet
from derivations.compare import close, floats, tensor
from derivations.oracles import mp
from probgen.testing.strategies import (
    betas,
    gaussian_mixtures,
    quiet_schedule,
    reals,
    rows,
    tensors,
)

GRID = {"centres": 0, "scales": 1, "reach": 25, "points": 1001}


def density(q, x):
    """A distribution's density over single cells, at an array of them."""
    return floats(q.log_prob(tensor(x)).exp())


def step(schedule, x_s, s, t):
    return schedule.transition(tensor(x_s), s, t, event_dim=0)


def marginal(mixture, betas, t, x_t):
    """The density of x_t for mixture data: each part runs down the chain on its own."""
    parts = zip(
        mixture.means.flatten().tolist(), mixture.covariances.flatten().tolist(), strict=True
    )
    laws = [oracles.forward_chain(betas, *part)[t] for part in parts]
    each = [stats.norm.pdf(x_t, float(law.m), math.sqrt(law.v)) for law in laws]
    return np.tensordot(floats(mixture.weights), each, 1)


@claim("D16")
@given(gaussian_mixtures(max_dim=1), ordinary_betas(), reals(2), st.data())
def test_bayes_rule_gives_the_true_reverse_step(mixture, betas, x_t, data):
    t, schedule = data.draw(st.integers(1, len(betas))), quiet_schedule(betas)

    def reverse(x_s):
        forward = density(step(schedule, x_s, t - 1, t), x_t)
        return forward * marginal(mixture, betas, t - 1, x_s) / marginal(mixture, betas, t, x_t)

    close(oracles.integrate(reverse, **GRID), 1, 1000)
    # Its mean is the model's, when the network is the exact denoiser.
    mean = mixture.ddpm(schedule).reverse(tensor([[x_t]]), t).mean
    close(mean, oracles.integrate(lambda x_s: x_s * reverse(x_s), **GRID), 5000)


@claim("D17")
@given(gaussian_mixtures(max_dim=1), ordinary_betas(2, 2), reals(2))
def test_the_marginal_integrates_the_data_through_every_step(mixture, betas, x_2):
    schedule, line = quiet_schedule(betas), np.linspace(-20, 20, 401)
    data = floats(mixture.log_prob(line[:, None]).exp())
    first, second = (
        density(step(schedule, line, 0, 1), line[:, None]),
        density(step(schedule, line, 1, 2), x_2),
    )
    # A spacing of 0.1 against a narrowest bump of 0.13 leaves an error of about 1e-13.
    close(second @ first @ data * 0.1**2, marginal(mixture, betas, 2, x_2), 1000)


@st.composite
def pinned(draw, steps=None):
    """Betas, a step t >= 2, and the chain's two ends, x_0 and an x_t that it could reach."""
    chosen = draw(betas(2) if steps is None else steps)
    t, x_0 = draw(st.integers(2, len(chosen))), draw(reals())
    return (
        chosen,
        t,
        x_0,
        float(oracles.forward_chain(chosen).of(t, {0: x_0}).at(draw(reals(4))).item()),
    )


@claim("D23")
@given(pinned(), reals(4))
def test_bayes_rule_gives_the_bridge(ends, noise):
    betas, t, x_0, x_t = ends
    schedule, law = quiet_schedule(betas), oracles.forward_chain(betas).of(t - 1, {0: x_0, t: x_t})
    x_s = tensor(law.at(noise).item())
    bayes = (
        step(schedule, x_s, t - 1, t).log_prob(tensor(x_t))
        + step(schedule, x_0, 0, t - 1).log_prob(x_s)
        - step(schedule, x_0, 0, t).log_prob(tensor(x_t))
    )
    size = 100 / math.sqrt(min(betas))
    close(bayes, law.logpdf(x_s), size)
    close(schedule.bridge(tensor(x_t), tensor(x_0), t - 1, t).log_prob(x_s), law.logpdf(x_s), size)


@claim("D29")
@given(pinned(ordinary_betas(2)), reals(3))
def test_the_bridge_is_proportional_to_two_gaussian_kernels(ends, noise):
    betas, t, x_0, x_t = ends
    schedule, law = quiet_schedule(betas), oracles.forward_chain(betas).of(t - 1, {0: x_0, t: x_t})
    beta, abar = betas[t - 1], float(schedule.alpha_bar(t - 1))

    def kernels(x_s):
        exponent = (x_t - math.sqrt(1 - beta) * x_s) ** 2 / (2 * beta)
        return np.exp(-exponent - (x_s - math.sqrt(abar) * x_0) ** 2 / (2 * (1 - abar)))

    x_s, mass = float(law.at(noise).item()), oracles.integrate(kernels, law.m, mp.sqrt(law.v))
    bridge = schedule.bridge(tensor(x_t), tensor(x_0), t - 1, t)
    close(density(bridge, x_s), kernels(x_s) / mass, 1000)


@claim("D31", "D32")
@given(betas(2), rows((2, 2)), st.sampled_from([torch.float64, torch.float32]), st.data())
def test_the_bridge_is_a_conditional_of_the_joint_gaussian(betas, ends, dtype, data):
    (x_t, x_0), chain = ends.to(dtype).unbind(1), oracles.forward_chain(betas)
    t = [data.draw(st.integers(2, len(betas)), label="t") for _ in ends]
    s = [end - data.draw(st.integers(1, end - 1), label="stride") for end in t]
    q = quiet_schedule(betas).bridge(x_t, x_0, torch.tensor(s), torch.tensor(t))
    for i, j in np.ndindex(x_t.shape):
        law = chain.of(s[i], {0: x_0[i, j], t[i]: x_t[i, j]})
        size = chain.of(s[i], {0: abs(x_0[i, j]), t[i]: abs(x_t[i, j])}).m
        close(q.mean[i, j], law.m, size + 1e-90, dtype)
        close(q.variance[i, j], law.v, dtype=dtype)
        assert law.v < chain.of(t[i], {s[i]: 0}).v


@claim("D31")
@given(tensors((2, 3, 2)))
def test_the_bridge_takes_any_batch_of_rows(x):
    q = quiet_schedule(TOY).bridge(x, 1, 1, 2, event_dim=1)
    assert (q.batch_shape, q.event_shape) == ((2, 3), (2,))
    close(q.mean[1, 2, 0], oracles.forward_chain(TOY).of(1, {0: 1, 2: x[1, 2, 0]}).m, 5)


@claim("D31")
@pytest.mark.parametrize(
    ("s", "t", "message"),
    [(1, 1, "before"), (2, 1, "before"), (1, 3, "step 3"), (-1, 1, "step -1"), ([1] * 3, 2, "fit")],
)
def test_steps_that_make_no_bridge_are_refused(s, t, message):
    with pytest.raises(ValueError, match=message):
        quiet_schedule(TOY).bridge(torch.zeros(2, 1), torch.zeros(2, 1), s, t)


@claim("D33")
@given(diffusions(2, variance="posterior"), st.data())
def test_the_posterior_variance_is_the_bridges(case, data):
    t, _, cells = case.draw_step(data, least=2)
    expected = case.per_cell(lambda x, t: case.oracle.bridge(x, 0, int(t)).v, cells)
    close(case.model.reverse(case.x, t, case.context).variance, expected)


@unmet("D33")
def test_at_the_first_step_the_bridge_has_no_density():
    assert oracles.forward_chain(TOY).of(0, {0: 1, 1: 1}).v == 0
    with pytest.raises(ValueError, match="point mass"):
        quiet_schedule(TOY).bridge(tensor([1]), tensor([1]), 0, 1)
