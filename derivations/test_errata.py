"""The counter-examples of errata.md. Each sets the misprint against an oracle, and probgen too."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from pyro import poutine
from scipy import integrate, stats

from derivations import oracles
from derivations.cases import (
    TOY,
    Diffusion,
    Ladder,
    claim,
    exact_draws,
    exact_elbo,
    first_loss,
    fixed_decoder,
    fixed_guide,
    log_density,
    toy,
    unit_vae,
)
from derivations.compare import PARTICLES, balanced_noise, close, constant_noise, floats, tensor
from derivations.oracles import best_shift
from probgen import DDPM, Schedule
from probgen.testing import GaussianMixture
from probgen.testing.strategies import quiet_schedule

pytestmark = pytest.mark.filterwarnings("ignore:This schedule stops short")


def reads(value, figure):
    """The value rounds to the figure that the page gives."""
    digits = len(figure.partition(".")[2])
    assert abs(floats(value).item() - float(figure)) <= 0.5 * 10**-digits, floats(value)


def ideal(schedule=None, mean=0.0, **options):
    """The best denoiser of N(mean, 1) data, by default on the usual schedule."""
    return GaussianMixture([1], [[mean]], [[[1]]]).ddpm(schedule or Schedule.linear(), **options)


def sample_moments(model, scale=lambda p: p.stddev):
    """The mean and variance of what a linear model's reverse steps draw, given a scale for each."""
    t = torch.arange(1, model.depth + 1)
    at_zero, at_one = (model.reverse(torch.full((len(t), 1), x), t) for x in (0.0, 1.0))
    steps = torch.cat([at_one.mean - at_zero.mean, at_zero.mean, scale(at_zero)], 1).tolist()
    mean, variance = 0, 1
    for slope, offset, spread in reversed(steps):
        mean, variance = slope * mean + offset, slope**2 * variance + spread**2
    return mean, variance


@claim("E1")
def test_beta_as_a_scale_shrinks_the_samples():
    reads(sample_moments(ideal(), scale=lambda p: p.variance)[1], "0.0056")
    close(sample_moments(ideal())[1], 1, 1000)
    close(exact_draws(toy().model).var(), 1)


@claim("E2")
def test_the_last_step_needs_a_square_root():
    x_1 = oracles.forward_chain(TOY).of(1, {0: 1}).at(1).item()
    reads(x_1 / 0.8 - (1 - 0.64) / 0.8 * 1, "1.300")
    calls = []
    model = DDPM(1, quiet_schedule(TOY), network=lambda x, t: calls.append(int(t[0])) or 0 * x + 1)
    close(model.double().reverse(tensor([[x_1]]), 1).mean, 1)
    calls.clear()
    model.sample(mean=True)
    assert calls == [2, 1]


@claim("E3")
def test_the_first_step_needs_a_variance_of_its_own():
    case = Diffusion(replace(toy().plain, variance="posterior"), tensor([[1]]))
    mean = case.model.reverse(case.x, 1).mean.item()
    with np.errstate(all="ignore"):
        assert math.isnan(stats.norm.logpdf(1, mean, float(case.oracle.bridge(1, 1, 1).v)))
    close(case.model.reverse(case.x, 1).variance, 0.36)
    case.close(exact_elbo(case.model, case.x)["value"], case.oracle.elbo(1))


@claim("E4", "E5")
def test_the_bound_needs_its_reconstruction_and_prior():
    terms = exact_elbo(ideal(), tensor([[1]]))
    close(terms["value"], stats.norm.logpdf(1), 1000)
    reads(terms["value"], "-1.419")
    reads(terms["reconstruction"], "3.186")
    reads(-terms["levels"].sum(), "-4.605")
    one_step = exact_elbo(ideal(Schedule.linear(1)), tensor([[0]]))
    assert -one_step["levels"].sum() == 0
    reads(one_step["value"], "-0.919")


@claim("E4")
def test_only_the_reconstruction_trains_the_first_step():
    case = toy(3.0)
    case.model.step_kl(case.x, 2, tensor([[1]])).backward()
    assert case.model.network.slopes.grad[0] == 0
    first_loss(case.model, case.x)
    assert abs(case.model.network.slopes[0] - float(case.plain.slopes[0])) > 1e-5


@claim("E6")
def test_dropping_the_weights_changes_the_fitted_model():
    t = torch.arange(1, 1001)
    weights = ideal().loss_weight(t)
    reads(weights.min(), "0.005")
    reads(weights.max(), "0.5")

    def errors(slope):  # Averaged over x_0 and the noise at ±1, which is exact for N(0, 1).
        model = DDPM(1, Schedule.linear(), network=lambda x_t, t: slope * x_t).double()
        ones = torch.ones(1000, 1)
        return sum(model.noise_loss(ones, t, sign * ones) for sign in (-1, 1)) / 2

    def bound(slope):
        model = DDPM(1, Schedule.linear(), network=lambda x_t, t: slope * x_t).double()
        return exact_elbo(model, tensor([[1]]))["value"]

    reads(best_shift(lambda slope: errors(slope).sum()), "0.806")
    reads(best_shift(lambda slope: weights @ errors(slope)), "0.586")
    reads(best_shift(bound), "0.586")


@claim("E7")
def test_it_is_beta_that_runs_from_min_to_max():
    first = 1e-4 + (0.02 - 1e-4) / 100
    schedule = Schedule.linear(100, beta_min=first, beta_max=0.02)
    reads(schedule.betas[0], "0.000299")
    reads(schedule.alpha_bar(1), "0.9997")
    # Were alpha to run so, the first step would already wipe out the data.
    assert oracles.forward_chain([1 - first]).of(1, {0: 1}).m < 0.02
    assert oracles.forward_chain([0.5, 1.0]).of(2, {0: 1}).m == 0
    with pytest.raises(ValueError, match="1 leaves no signal"):
        Schedule.linear(100, beta_max=1.0)


@claim("E8")
def test_a_large_t_need_not_reach_noise():
    with pytest.warns(UserWarning, match="stops short of noise.* 0.364"):
        short = Schedule.linear(100, beta_min=1e-4, beta_max=0.02)
    reads(sample_moments(ideal(short, mean=3))[0], "1.91")
    reads(sample_moments(ideal(Schedule.linear(100), mean=3))[0], "3.00")


@claim("E9")
def test_the_norm_is_not_preserved():
    square = oracles.forward_chain(TOY).of(2, {0: 3}).expect(lambda x: x @ x)
    reads(square, "4.277")
    q = quiet_schedule(TOY).transition(tensor([3]), 0, 2)
    close(q.mean**2 + q.variance, square)


@claim("E10")
def test_the_encoder_starts_at_the_first_level():
    def misprint(z_1, z_2):  # q(z_2 | x) q(z_2 | z_1), which never draws z_1.
        return stats.norm.pdf(z_2) * stats.norm.pdf(z_2, z_1 / 2)

    reads(oracles.integrate(misprint, [0, 0], [3, 1]), "2.000")
    model = toy().model

    def ours(*levels):
        z_1, z_2 = (tensor(z).view(-1, 1) for z in levels)
        guide = poutine.condition(model.forward_guide, {"x_1": z_1, "x_2": z_2})
        trace = poutine.trace(guide).get_trace(0 * z_1)
        trace.compute_log_prob()
        return floats(sum(trace.nodes[name]["log_prob"] for name in ("x_1", "x_2")).exp())

    close(oracles.integrate(ours, [0, 0], [1, 1], points=121), 1, 10)


@claim("E11")
def test_the_decoder_runs_from_the_top_down():
    # As misprinted, z_1 is the root, and both x and z_2 hang from it.
    upwards = oracles.Gaussian.of_links([[0, 1, 0], [0, 0, 0], [0, 1, 0]], [0] * 3, [1] * 3)
    reads(upwards[0].v, "2.000")
    case = Ladder(oracles.LinearLadder(((1, 0, 1),) * 2, ((0, 0, 1),) * 2), tensor([[0]]))
    reads(case.oracle.joint[0].v, "3.000")
    close(exact_draws(case.model).var(), 3)


@claim("E12")
def test_the_elbo_does_not_bound_the_likelihood_at_a_latent():
    case = unit_vae()
    elbo = exact_elbo(case.model, case.x)["value"]
    close(elbo, stats.norm.logpdf(0, scale=math.sqrt(2)))
    reads(elbo, "-1.266")
    reads(case.model.decode(tensor([3])).log_prob(case.x), "-5.419")


@claim("E13")
def test_a_fixed_encoder_need_not_be_markov():
    star = oracles.Gaussian.of_links([[0, 0, 0], [1, 0, 0], [1, 0, 0]], [0] * 3, [1] * 3)
    assert [star.of(2, {1: 0, 0: x}).m for x in (1, 2)] == [1, 2]
    guide = poutine.condition(toy().model.forward_guide, {"x_1": torch.zeros(2, 1)})
    assert poutine.trace(guide).get_trace(tensor([[1], [2]])).nodes["x_2"]["fn"].mean.tolist() == [
        [0],
        [0],
    ]


@claim("E14")
def test_each_line_of_the_telescoping_needs_its_bridge():
    case, one = toy(), tensor([[1]])
    chain, schedule = case.oracle.chain, case.model.schedule
    p, step = case.oracle.p(1, 1).logpdf(1), chain.of(2, {1: 1}).logpdf(1)
    ends = chain.of(1, {0: 1}).logpdf(1) - chain.of(2, {0: 1}).logpdf(1)
    close(p - step, 0, 1e-50)
    reads(p + ends, "-0.162")
    reads(p + ends - step, "0.302")
    ours = case.model.reverse(one, 2).log_prob(one) - schedule.bridge(one, one, 1, 2).log_prob(one)
    close(ours + float(ends), 0, 1)


@claim("E15")
def test_the_bare_exponentials_are_not_normalised():
    def ratio(x_1):  # At x_0 = x_2 = 1.
        top = (1 - 0.8 * x_1) ** 2 / 0.72 + (x_1 - 0.8) ** 2 / 0.72
        return np.exp(-top + (1 - 0.64) ** 2 / (2 * 0.5904))

    reads(oracles.integrate(ratio, 1, 0.5), "1.174")
    bridge = quiet_schedule(TOY).bridge(tensor(1), tensor(1), 1, 2)
    close(oracles.integrate(lambda x: floats(bridge.log_prob(tensor(x)).exp()), 1, 0.5), 1)


@claim("E16")
def test_one_noise_for_two_steps_makes_the_wrong_path():
    case = toy()
    spreads = [case.model.schedule.transition(case.x, 0, t).stddev for t in (1, 2)]
    reads(math.prod(spreads), "0.461")
    reads(case.oracle.q(1).cov[0, 1], "0.288")
    for guide in (case.model.guide, case.model.forward_guide):
        with balanced_noise():
            nodes = poutine.trace(guide).get_trace(case.x.expand(PARTICLES, 1)).nodes
        close(
            np.cov([nodes[name]["value"][:, 0] for name in ("x_1", "x_2")], ddof=0),
            case.oracle.q(1).cov,
        )


@claim("E17")
def test_model_loss_and_sampler_need_one_variance():
    case, noise = toy(), tensor([[0.5]])
    weighted = case.model.loss_weight(2) * case.model.noise_loss(case.x, 2, noise)
    reads(case.oracle.step_kl(1, 2, 0.5) - weighted.item(), "0.052")
    close(case.model.step_kl(case.x, 2, noise), case.oracle.step_kl(1, 2, 0.5))
    reads(sample_moments(ideal(variance="posterior"))[1], "0.991")


@claim("E18")
@pytest.mark.parametrize(("mean", "mass"), [(0.5, "0.500"), (0.9, "0.364")])
def test_the_bernoulli_formula_is_no_density_for_grey_values(mean, mass):
    reads(integrate.quad(lambda x: mean**x * (1 - mean) ** (1 - x), 0, 1)[0], mass)
    p = fixed_decoder(tensor([mean]).logit(), "continuous_bernoulli")
    close(integrate.quad(lambda x: p.log_prob(tensor([x])).exp(), 0, 1)[0], 1)
    for likelihood in ("bernoulli", "cross_entropy"):
        model = fixed_guide(torch.zeros(1), torch.zeros(1), likelihood=likelihood, scale=None)
        assert model.elbo(torch.tensor([[0.0], [1.0]])).value.isfinite().all()
        with pytest.raises(ValueError, match=r"0\.3.*continuous_bernoulli"):
            model.elbo(torch.tensor([[0.0], [0.3], [1.0]]))


@claim("E19")
def test_the_evidence_moves_with_the_decoder():
    cases = [unit_vae(decoder=decoder, encoder=(0, 0, 1)) for decoder in ((0, 3, 1), (1, 0, 1))]
    for case, elbo, gap in zip(cases, ("-5.419", "-1.419"), ("0.000", "0.153"), strict=True):
        reads(exact_elbo(case.model, case.x)["value"], elbo)
        reads(case.oracle.gap(0), gap)


@claim("E20")
def test_cross_entropy_has_the_opposite_sign():
    reads(torch.nn.functional.binary_cross_entropy(tensor([0.9]), tensor([1])), "0.105")
    ours = fixed_decoder(tensor([0.9]).logit(), "bernoulli").log_prob(tensor([1]))
    close(ours, stats.bernoulli.logpmf(1, 0.9), 10)
    reads(ours, "-0.105")


@claim("E21")
def test_the_decoders_mean_is_not_a_draw():
    case = unit_vae()
    close(exact_draws(case.model, mean=True).var(), 1)
    reads(case.oracle.joint[0].v, "2.000")
    close(exact_draws(case.model).var(), 2)


@claim("E22")
def test_training_reaches_every_step_and_the_encoder_gives_a_log_variance():
    case = toy(betas=(0.3, 0.5, 0.7), x=3.0)
    for t in (1, 3):  # Uniform{1, T}, read as two values.
        case.model.noise_loss(case.x, t, tensor([[1]])).backward()
    assert case.model.network.slopes.grad[1] == 0
    first_loss(case.model, case.x, objective="noise")
    assert (np.abs(floats(case.model.network.slopes) - floats(case.plain.slopes)) > 1e-5).all()
    model = fixed_guide(tensor([0]), tensor([-2]))  # As a variance, -2 would be no Gaussian.
    with constant_noise(1):
        z = model.guide(case.x)
    close(log_density(model.guide, {"z": z}, case.x), stats.norm.logpdf(z, 0, math.exp(-1)), 1)
