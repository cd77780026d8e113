"""The properties of noise_loss.md."""

import math
from dataclasses import replace

import numpy as np
import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from derivations import oracles
from derivations.cases import (
    TOY,
    Diffusion,
    claim,
    diffusions,
    first_loss,
    ordinary_betas,
    toy,
    unmet,
)
from derivations.compare import DRAWS, PARTICLES, apart, close, floats, mean_is, tensor
from derivations.oracles import best_shift, data_mean, mp
from probgen import DDPM
from probgen.maths.cells import Cells
from probgen.maths.mixture import Components
from probgen.seeding import seeded
from probgen.testing import GaussianMixture
from probgen.testing.strategies import (
    betas,
    gaussian_mixtures,
    quiet_schedule,
    reals,
    scales,
    tensors,
)
from probgen.training.denoising import StepObjective

PREDICTIONS = st.sampled_from(["noise", "data", "velocity"])


def symbolic_bridge():
    """x_t, its noise, and E[x_{t-1} | x_t, x_0] by regression, over two symbolic steps."""
    earlier, alpha, x_0, eps = sympy.symbols("abar_s alpha x_0 epsilon", positive=True)
    x_t = sympy.sqrt(earlier * alpha) * x_0 + sympy.sqrt(1 - earlier * alpha) * eps
    covariance, variance = sympy.sqrt(alpha) * (1 - earlier), alpha * (1 - earlier) + 1 - alpha
    mean = sympy.sqrt(earlier) * x_0 + covariance / variance * (x_t - x_t.subs(eps, 0))
    return earlier * alpha, alpha, x_0, eps, x_t, mean


@claim("D39", "D40", "D42")
def test_the_noise_forms_symbolically():
    abar, alpha, x_0, eps, x_t, mean = symbolic_bridge()
    guess, sigma = sympy.symbols("guess sigma", positive=True)

    def mean_given(noise):
        return (x_t - (1 - alpha) * noise / sympy.sqrt(1 - abar)) / sympy.sqrt(alpha)

    weight = (1 - alpha) ** 2 / (2 * sigma**2 * alpha * (1 - abar))
    assert sympy.simplify((x_t - sympy.sqrt(1 - abar) * eps) / sympy.sqrt(abar) - x_0) == 0
    assert sympy.simplify(mean_given(eps) - mean) == 0
    gap = sympy.simplify(mean_given(guess) - mean)
    assert sympy.simplify(gap**2 / (2 * sigma**2) - weight * (eps - guess) ** 2) == 0


@claim("D39")
@given(diffusions(), st.data())
def test_any_prediction_stands_for_a_noise(case, data):
    t, _, cells = case.draw_step(data)
    expected = case.per_cell(lambda x, t: case.oracle.estimates(x, int(t))[1], cells)
    size = (10 + case.x.abs()) / math.sqrt(case.plain.betas[0])
    close(case.model.predict_noise(case.x, t, case.context), expected, size)


@claim("D39", "D40")
@given(betas(), reals(1000), reals(4), st.data())
def test_the_true_noise_gives_back_the_data_and_the_bridges_mean(betas, x_0, noise, data):
    t, schedule, chain = (
        data.draw(st.integers(1, len(betas))),
        quiet_schedule(betas),
        oracles.forward_chain(betas),
    )
    kernel = chain.of(t, {0: x_0})
    x_t, size = tensor([kernel.at(noise)]), abs(kernel.m) + 4 * mp.sqrt(kernel.v)
    told = DDPM(1, schedule, network=lambda x_t, t: 0 * x_t + noise).double()
    mean = chain.of(t - 1, {0: x_0, t: kernel.at(noise).item()}).m
    close(told.reverse(x_t, t).mean, mean, size / math.sqrt(1 - betas[t - 1]))
    # The round trip, through a network that is told the data. It divides by the noise's scale.
    told = DDPM(1, schedule, network=lambda x_t, t: 0 * x_t + x_0, prediction="data").double()
    close(told.predict_noise(x_t, t), noise, size / mp.sqrt(kernel.v))


@claim("D41", "D47")
@given(betas(), reals(), scales(1e-3, 1e3), reals(), PREDICTIONS, st.data())
def test_the_best_noise_gives_the_true_reverse_mean(betas, mean, variance, x_t, prediction, data):
    t, schedule = data.draw(st.integers(1, len(betas))), quiet_schedule(betas)
    model = GaussianMixture([1], [[mean]], [[[variance]]]).ddpm(schedule, prediction=prediction)
    best, abar = (
        oracles.best_diffusion(betas, mean, variance).estimates(x_t, t)[1],
        schedule.alpha_bar(t),
    )
    left = -schedule.log_alpha_bar(t).expm1()
    formula = left.sqrt() * (x_t - abar.sqrt() * mean) / (abar * variance + left)
    size = 10 / left.sqrt()
    close(formula, best, size)
    close(model.predict_noise(tensor([[x_t]]), t), best, size)
    true = oracles.forward_chain(betas, mean, variance).of(t - 1, {t: x_t}).m
    close(model.reverse(tensor([[x_t]]), t).mean, true, 10 / math.sqrt(1 - betas[t - 1]))


@claim("D47")
@given(gaussian_mixtures(), ordinary_betas(), tensors((2,), reals(2)), PREDICTIONS)
def test_a_mixtures_denoiser_is_the_posterior_mean(mixture, betas, x_t, prediction):
    D, T, x_t = mixture.dim, len(betas), x_t[: mixture.dim]
    kernel, eye = oracles.forward_chain(betas).of(T, {0: 1}), np.eye(mixture.dim)
    shares, means, densities = [], [], []
    for weight, mean, cov in zip(
        mixture.weights.tolist(), mixture.means, mixture.covariances, strict=True
    ):
        part, mix = (
            oracles.Gaussian(oracles.exact(mean), oracles.exact(cov)),
            np.vstack([eye, eye * kernel.m]),
        )
        noise = np.diag([0] * D + [kernel.v] * D)
        joint = oracles.Gaussian(mix @ part.mean, mix @ part.cov @ mix.T + noise)  # Of x_0 and x_T.
        shares.append(weight * mp.exp(joint[D:].logpdf(x_t)))
        means.append(joint.of(slice(D), dict(enumerate(x_t, D))).mean)
        densities.append(weight * mp.exp(part.logpdf(x_t)))
    x_0 = np.array(shares) @ np.array(means) / sum(shares)
    model = mixture.ddpm(quiet_schedule(betas), prediction=prediction)
    expected = (oracles.exact(x_t) - x_0 * kernel.m) / mp.sqrt(kernel.v)
    close(model.predict_noise(x_t[None], T)[0], expected, 1e4)
    close(
        mixture.log_prob(x_t[None]), mp.log(sum(densities)), 1e3 * abs(mp.log(sum(densities))) + 1e3
    )


@claim("D42")
@given(diffusions(), st.data())
def test_the_gap_of_means_is_the_weighted_noise_loss(case, data):
    (t, noise, cells), oracle, model = case.draw_step(data), case.oracle, case.model

    def gap(x, t, noise):
        x_t = oracle.noised(x, int(t), noise)
        p = oracle.p(int(t) - 1, x_t)
        return (p.m - oracle.bridge(x_t, x, int(t)).m) ** 2 / (2 * p.v)

    loss = model.noise_loss(case.x, t, noise, case.context)
    case.close(loss, case.per_row(lambda x, t, e: oracle.noise_error(x, int(t), e), cells, noise))
    case.close(model.loss_weight(t) * loss, case.per_row(gap, cells, noise))


@unmet("D42")
def test_a_zero_variance_has_no_finite_weight():
    case = toy()
    x_1 = case.oracle.noised(1, 1, 0.5)
    bridge = case.oracle.bridge(x_1, 1, 1)
    with pytest.raises(ZeroDivisionError):
        (case.oracle.p(0, x_1).m - bridge.m) ** 2 / (2 * bridge.v)


@claim("D43")
@given(ordinary_betas(), reals(2), scales(), st.data())
def test_with_a_slope_for_each_step_both_losses_have_one_optimum(betas, mean, variance, data):
    best, t = oracles.best_diffusion(betas, mean, variance), data.draw(st.integers(1, len(betas)))

    def moved(shift):
        slopes = np.array(best.slopes) + shift * np.eye(len(betas))[t - 1]
        return replace(best, slopes=tuple(slopes))

    close(best_shift(lambda c: -data_mean(moved(c).elbo, mean, variance)), 0, 1e-50)
    case = Diffusion(best, tensor([[mean - math.sqrt(variance)], [mean + math.sqrt(variance)]]))
    loss = sum(case.model.noise_loss(case.x, t, torch.full_like(case.x, e)).sum() for e in (-1, 1))
    close(torch.cat(torch.autograd.grad(loss, list(case.model.parameters()))), 0, 100 * case.kappa)


@unmet("D43")
def test_with_one_shared_slope_the_optima_differ():
    def shared(slope):
        return oracles.LinearDiffusion(TOY, (slope, slope), (0, 0))

    simple = best_shift(lambda c: data_mean(shared(c).simple_loss, 0, 1))
    apart(best_shift(lambda c: -data_mean(shared(c).elbo, 0, 1)), simple)


@claim("D44")
@given(diffusions(), st.sampled_from([1, 2]))
def test_a_batch_is_unbiased_for_the_simple_loss_over_t(case, samples):
    case.x, T = case.x[:1], case.plain.depth
    expected = case.per_row(case.oracle.simple_loss) / T
    # fit spreads a batch evenly over the steps, so here each gets the same even number of rows.
    options = {"batch_size": 2048 * T, "objective": "noise", "samples": samples}
    case.close(first_loss(case.model, case.x, case.context, **options), expected)


@claim("D44")
@given(diffusions(steps=ordinary_betas()))
def test_so_is_a_single_row_and_its_gradient(case):
    case.x, case.context, T = case.x[:1, :1].clamp(-5, 5), None, case.plain.depth
    model, x = case.model, case.x.item()
    with seeded(0):
        t, noise = torch.randint(1, T + 1, (DRAWS,)), torch.randn(DRAWS, 1)
    mean_is(model.noise_loss(case.x.expand(DRAWS, 1), t, noise), case.oracle.simple_loss(x) / T)

    def moved(shift):
        return replace(case.plain, slopes=tuple(oracles.exact(case.plain.slopes) + shift))

    slope = [(moved(e).simple_loss(x) - moved(-e).simple_loss(x)) / (2 * T) for e in np.eye(T)]
    t, noise = torch.arange(1, T + 1).repeat(2), tensor([[-1]] * T + [[1]] * T)
    loss = model.noise_loss(case.x.expand(2 * T, 1), t, noise).mean()
    case.close(torch.autograd.grad(loss, model.network.slopes)[0], slope)
    first_loss(model, case.x, batch_size=PARTICLES * T, objective="noise")
    change = floats(model.network.slopes) - case.plain.slopes
    steep = np.abs(floats(slope)) > 1e-6
    assert (np.sign(change) == -np.sign(floats(slope)))[steep].all()


@claim("D44")
def test_each_rows_step_is_uniform():
    seen = []

    def network(x_t, t):
        seen.append(t.tolist())
        return x_t

    model = DDPM(1, quiet_schedule([0.5] * 3), network=network)
    for _ in range(600):
        StepObjective(model, "noise", 1).training_cost(Cells.points(torch.zeros(2, 1)), None)
    for steps in np.array(seen).T:
        assert stats.chisquare([(steps == t).sum() for t in (1, 2, 3)]).pvalue > 2e-9


@claim("D47")
@given(diffusions(steps=ordinary_betas(), prediction="noise"), reals(), scales(), st.data())
def test_a_network_adds_to_its_base_mixtures_denoiser(case, mean, variance, data):
    case.x, (t, _, _) = case.x[:, :1], case.draw_step(data)
    best = oracles.best_diffusion(case.plain.betas, mean, variance)
    case.model.base.finest = 0
    given = case.model.base.given  # Independent of the row.
    centre, spread = tensor([[mean] + [0] * given]), tensor([[variance] + [1] * given]).diag_embed()
    case.model.base.set(Components(tensor([1]), centre, spread), tensor([0]), case.model.codec)
    both = case.per_cell(
        lambda x, t: sum(o.estimates(x, int(t))[1] for o in (best, case.oracle)), t[:, None]
    )
    close(case.model.predict_noise(case.x, t, case.context), both, 10 * (10 + case.x.abs()))
