import math

import numpy as np
import pytest
import torch

import probgen
from probgen import Schedule
from tests.helpers import small
from tests.oracles import chain_covariance, regress

BETAS = [0.3, 0.01, 0.9, 0.2, 0.999]


@pytest.mark.parametrize("name", ["linear", "geometric", "cosine"])
@pytest.mark.parametrize("T", [1, 2, 10, 20, 21, 4000])
def test_a_named_schedule_reaches_noise_and_has_a_finite_bound(name, T):
    schedule = getattr(Schedule, name)(T)
    betas = schedule.betas
    assert (betas.shape, betas.dtype) == ((T,), torch.float64)
    assert ((betas > 0) & (betas < 1)).all()
    assert (1 - betas).prod() <= 1e-4
    x = torch.randn(4, 2)
    assert small("DDPM", x, schedule=schedule).elbo(x).value.isfinite().all()


def test_each_named_schedule_has_its_shape():
    assert Schedule.linear().betas.numpy() == pytest.approx(np.linspace(1e-4, 0.02, 1000))
    assert Schedule.linear(50).alpha_bar(10) == pytest.approx(Schedule.linear().alpha_bar(200))
    assert Schedule.linear(3, 0.9, 0.98).betas.tolist() == pytest.approx([0.9, 0.94, 0.98])
    ratios = Schedule.geometric(50).betas.log().diff()
    assert ratios.numpy() == pytest.approx(ratios[0].item())
    # Nichol and Dhariwal's curve is at 0.4938 halfway.
    assert Schedule.cosine().alpha_bar(500) == pytest.approx(0.4938, abs=5e-5)
    assert (Schedule.cosine().betas.diff() > -1e-12).all()


def test_betas_that_stop_short_are_reported_and_paid_for():
    with pytest.warns(UserWarning, match=r"short of noise.*0\.603"):
        schedule = Schedule.linear(50, beta_min=1e-4, beta_max=0.02)
    prior = probgen.DDPM((1,), schedule).elbo(torch.ones(1, 1)).terms["prior"]
    assert prior.item() == pytest.approx(0.462, abs=5e-4)


@pytest.mark.parametrize("betas", [[0.5, 1.0], [0.0, 0.5], [math.nan], [-0.1], [], [[0.5]]])
def test_impossible_betas_are_refused(betas):
    with pytest.raises(ValueError, match=r"beta.*Schedule\.cosine"):
        Schedule(betas)


@pytest.mark.parametrize("timesteps", [0, -1, 2.5, 10**9])
def test_impossible_lengths_are_refused(timesteps):
    with pytest.raises(ValueError, match="timesteps must be a whole number"):
        Schedule.cosine(timesteps)


@pytest.mark.parametrize(("s", "t"), [(s, t) for t in range(1, 6) for s in range(t)])
def test_transition_and_bridge_are_conditionals_of_the_joint_gaussian(s, t):
    schedule, covariance = Schedule(BETAS), chain_covariance(BETAS)
    a, b = torch.tensor([[[1.5]], [[-0.7]]], dtype=torch.float64)
    gain, variance = regress(covariance, [t], [s])
    q = schedule.transition(a, s, t)
    assert (q.mean.item(), q.variance.item()) == pytest.approx((1.5 * gain.item(), variance.item()))
    if s > 0:
        gain, variance = regress(covariance, [s], [t, 0])
        q = schedule.bridge(a, b, s, t)
        expected = (gain[0] @ [1.5, -0.7], variance.item())
        assert (q.mean.item(), q.variance.item()) == pytest.approx(expected)


def test_a_tiny_beta_after_large_ones_keeps_its_digits():
    schedule = Schedule([0.999, 0.999, 1e-12, 0.5])
    variance = schedule.transition(torch.ones(1, 1, dtype=torch.float64), 2, 3).variance
    assert variance.item() == pytest.approx(1e-12, rel=1e-9, abs=0)


def test_alpha_bar_starts_at_one_and_interpolates():
    abar = Schedule(BETAS).alpha_bar(torch.tensor([0, 0.5, 1, 2]))
    assert abar.tolist() == pytest.approx([1, math.sqrt(0.7), 0.7, 0.693])


def test_distributions_have_one_event_per_row():
    schedule, images = Schedule(BETAS), torch.zeros(4, 1, 3, 3)
    for t in (2, torch.tensor([2, 3, 4, 5])):
        for q in (schedule.transition(images, 0, t), schedule.bridge(images, images, 1, t)):
            assert (q.batch_shape, q.event_shape) == ((4,), (1, 3, 3))
    assert schedule.transition(torch.zeros(7, 4, 2), 0, 1, event_dim=1).batch_shape == (7, 4)


@pytest.mark.parametrize(
    ("s", "t", "message"),
    [
        (0, 2, "point mass"),
        (2, 2, "must come before"),
        (1, 6, "steps from 0 to 5"),
        (1, torch.tensor([2, 3]), "do not fit"),
    ],
)
def test_impossible_steps_are_refused(s, t, message):
    with pytest.raises(ValueError, match=message):
        Schedule(BETAS).bridge(torch.zeros(3, 2), torch.zeros(3, 2), s, t)
