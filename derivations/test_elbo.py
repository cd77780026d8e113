"""The properties of elbo.md."""

import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import TraceMeanField_ELBO
from scipy import special, stats

from derivations import oracles
from derivations.cases import (
    claim,
    exact_elbo,
    factor_models,
    fixed_guide,
    ladders,
    log_density,
    pyro_elbo,
    unit_vae,
    unmet,
)
from derivations.compare import (
    PARTICLES,
    apart,
    balanced_noise,
    close,
    constant_noise,
    floats,
    tensor,
)
from probgen.maths.cells import Cells
from probgen.testing import LinearGaussian
from probgen.testing.strategies import reals, scales, tensors


@st.composite
def discrete_models(draw):
    """p(x, z) at one x, and a guide, over two to five values of z."""
    n = draw(st.integers(2, 5))
    joint, q = (draw(tensors((n,), scales(1e-6, 1))).numpy() for _ in range(2))
    return joint / n, q / q.sum()


def log_joint(model, x, z):
    """log p(x, z) at many latents, shape (..., L)."""
    z = tensor(z)
    return floats(model.p_top().log_prob(z) + model.decode(z).log_prob(x[0]))


@claim("V1")
@given(factor_models())
def test_integrating_out_the_latent_gives_the_evidence(case):
    model, x, posterior = case.build(), case.x, case.oracle.posterior(case.x[0])
    mean, root, evidence = floats(posterior.mean), floats(posterior.root), case.oracle.evidence(x)

    def scaled_joint(*grids):  # On a grid laid along the posterior, so that no peak is missed.
        return np.exp(log_joint(model, x, mean + np.stack(grids, -1) @ root.T) - float(evidence))

    mass = oracles.integrate(scaled_joint, 0 * mean, 1 + 0 * mean, points=61) * np.linalg.det(root)
    case.close(math.log(mass) + evidence, evidence)
    case.close(case.exact.log_prob(x), evidence)


@claim("V2")
@given(factor_models(), st.data())
def test_joint_over_posterior_is_the_evidence_at_any_latent(case, data):
    z = data.draw(tensors((1, case.exact.latent_dim)))
    posterior = case.oracle.posterior(case.x[0]).logpdf(z)
    joint = log_density(case.build().model, {"z": z}, case.x)
    case.close(joint, case.oracle.evidence(case.x) + posterior)
    case.close(case.exact.posterior(case.x).log_prob(z), posterior)


@claim("V3")
@given(factor_models(max_latent_dim=1))
def test_the_mean_weight_is_the_evidence(case):
    posterior, evidence = case.oracle.posterior(case.x[0]), float(case.oracle.evidence(case.x))
    centre, spread = float(posterior.m), math.sqrt(posterior.v)
    case.mean, case.logvar = tensor([centre + spread]), case.logvar + 3 + 2 * math.log(spread)
    model = case.build()

    def weighted(z):
        log_q = floats(model.encode(case.x).log_prob(tensor(z[:, None])))
        weight = np.exp(log_joint(model, case.x, z[:, None]) - log_q - evidence)
        return stats.norm.pdf(z, float(case.q.m), math.sqrt(case.q.v)) * weight

    case.close(math.log(oracles.integrate(weighted, centre, spread)) + evidence, evidence)


@unmet("V3")
def test_a_guide_with_a_hole_loses_evidence():
    joint, q = np.array([0.1, 0.3]), np.array([1.0, 0.0])
    apart(sum(q[z] * (joint[z] / q[z]) for z in np.flatnonzero(q)), joint.sum())


@claim("V4", "V5", "D2")
@given(factor_models())
def test_the_elbo_is_the_evidence_less_the_kl_to_the_posterior(case):
    model, evidence = case.build(), case.oracle.evidence(case.x)
    gap = case.q.kl(case.oracle.posterior(case.x[0]))
    assert gap > -1e-100
    case.close(pyro_elbo(model.model, model.guide, case.x), evidence - gap)
    case.close(exact_elbo(model, case.x)["value"], evidence - gap)


@claim("V3", "V4", "V5", "V6")
@given(discrete_models())
def test_the_same_holds_when_every_latent_is_enumerated(model):
    joint, q = model
    evidence, posterior = joint.sum(), joint / joint.sum()
    elbo, gap = q @ np.log(joint / q), stats.entropy(q, posterior)
    close(q @ (joint / q), evidence)
    close(elbo + gap, math.log(evidence), 30)
    # Pinsker's inequality: the gap is positive unless the two laws are equal.
    assert gap >= np.abs(q - posterior).sum() ** 2 / 2 - 1e-14
    close(posterior @ np.log(joint / posterior), special.logsumexp(np.log(joint)), 30)


@claim("V6")
@given(reals(4), tensors((2,), reals(2)), scales(), tensors((1, 2)), scales(1e-2, 1))
def test_the_bound_is_tight_only_at_the_posterior(angle, lengths, scale, x, nudge):
    turn = tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    exact = LinearGaussian(turn * lengths, 1.0, scale)  # Orthogonal columns: a diagonal posterior.
    evidence = oracles.FactorModel(exact.weight, exact.bias, scale).evidence(x)
    tight, size = exact.vae(), 1e3 * (1 + abs(evidence))
    close(exact_elbo(tight, x)["value"], evidence, size)
    close(pyro_elbo(exact.model, exact.guide, x), evidence, size)
    q = tight.encode(x)
    for mean, logvar in ((q.mean + nudge, q.variance.log()), (q.mean, q.variance.log() + nudge)):
        loose = fixed_guide(mean[0], logvar[0], decoder=tight.decoder, scale=scale)
        assert exact_elbo(loose, x)["value"] < float(evidence) - nudge**2 / 4


@claim("V7")
@given(factor_models())
def test_the_guides_gradient_of_the_elbo_is_minus_that_of_the_gap(case):
    guide = [v.requires_grad_() for v in (case.mean, case.logvar)]
    model, posterior = case.build(), case.oracle.posterior(case.x[0])
    loss = TraceMeanField_ELBO(PARTICLES, max_plate_nesting=1, vectorize_particles=True)
    with balanced_noise():
        gradients = torch.autograd.grad(
            loss.differentiable_loss(model.model, model.guide, case.x), guide
        )

    def gap(values):
        mean, logvar = np.split(values, 2)
        return oracles.normal(mean, [oracles.mp.exp(v) for v in logvar]).kl(posterior)

    here, h = oracles.exact(torch.cat(guide)), 1e-40
    case.close(
        torch.cat(gradients), [(gap(here + h * e) - gap(here)) / h for e in np.eye(len(here))]
    )


@unmet("V7")
def test_changing_the_model_can_raise_both_the_elbo_and_the_gap():
    before, after = (unit_vae(decoder=d, encoder=(0, 0, 1)) for d in ((0, 3, 1), (1, 0, 1)))
    assert exact_elbo(after.model, after.x)["value"] > exact_elbo(before.model, before.x)["value"]
    assert after.oracle.gap(0) > before.oracle.gap(0) + 0.1


@claim("V8")
@given(factor_models())
def test_the_elbo_is_reconstruction_minus_the_kl_to_the_prior(case):
    model, x = case.build(), case.x
    reconstruction = case.q.expect(lambda z: case.oracle.decoder(z).logpdf(x))
    kl, elbo = case.q.kl(case.oracle.joint[case.oracle.z]), case.oracle.elbo(x[0], case.q)
    close(reconstruction - kl, elbo)
    terms = exact_elbo(model, x)
    case.close(terms["reconstruction"], reconstruction)
    case.close(terms["prior"], kl)
    case.close(pyro_elbo(model.model, model.guide, x, estimator=TraceMeanField_ELBO), elbo)


@claim("V30")
@given(ladders(), st.booleans())
def test_each_weight_is_the_joint_over_the_guide(case, from_prior):
    case.x, oracle = case.x[:1, :1], case.oracle
    x, model = case.x.item(), case.model
    context = None if case.context is None else tensor([[case.context]])
    with balanced_noise():
        z, *logs = model.densities(Cells.points(case.x), context, PARTICLES, from_prior=from_prior)
    law = oracle.joint[1:] if from_prior else oracle.q(x)
    close(z.mean(0), law.mean, 10 * case.kappa)
    again = model.densities(Cells.points(case.x), context, z)[1:]
    for prior, guide, likelihood in (logs, again):
        case.close(guide[5], oracle.q(x).logpdf(z[5]))
        case.close(prior[5] + likelihood[5], oracle.joint.logpdf([x, *z[5, 0].tolist()]))


@claim("V30")
@given(reals(2), scales(0.5, 2), st.sampled_from([1.0, 2.0]))
def test_two_draws_give_a_bound_between_the_elbo_and_the_evidence(x, variance, beta):
    case = unit_vae(x, encoder=(0, 0.5, variance))
    model, q = case.build(beta=beta), stats.norm(0.5, math.sqrt(variance))

    def log_mean_weight(*z, beta=1):
        ratios = stats.norm.logpdf(z) - q.logpdf(z)
        return special.logsumexp(stats.norm.logpdf(x, z) + beta * ratios, 0, b=0.5)

    bound = oracles.integrate(
        lambda *z: q.pdf(z).prod(0) * log_mean_weight(*z), [0.5] * 2, [q.std()] * 2, points=121
    )
    assert case.oracle.elbo(x) - 1e-9 <= bound <= case.oracle.evidence(x) + 1e-9
    with constant_noise(0.3, -1.2):
        cost = model.weighted_cost(Cells.points(case.x), None, 2)
    close(-cost, log_mean_weight(*(0.5 + q.std() * np.array([0.3, -1.2])), beta=beta), 10)


@claim("V30")
@given(factor_models(), st.data())
def test_a_weight_sums_over_the_latents_coordinates(case, data):
    z = data.draw(tensors((2, 1, case.exact.latent_dim)))
    _, prior, guide, likelihood = case.build().densities(Cells.points(case.x), None, z)
    case.close(guide[:, 0], [case.q.logpdf(v) for v in z])
    case.close(
        (prior + likelihood)[:, 0], [case.oracle.joint.logpdf(torch.cat([v, case.x], 1)) for v in z]
    )


@claim("V30")
@given(ladders(), st.data())
def test_a_weight_is_the_same_in_terms_of_the_guides_noise(case, data):
    case.x = case.x[:1, :1].clamp(-5, 5).expand(3, 2)
    model, x, q = case.model, case.x[0, 0].item(), case.oracle.q(case.x[0, 0].item())
    context = None if case.context is None else tensor([[case.context]] * 3)
    noise = data.draw(tensors((case.plain.depth,), reals(3)))
    z = q[::-1].at(noise.flip(0))[::-1]  # The guide draws from the top down.
    given = noise.repeat_interleave(2).expand(4, 3, -1)
    found = model.densities(Cells.points(case.x), context, given, as_noise=True)
    assert torch.equal(found.z, given)
    case.close(found.guide, 2 * stats.norm.logpdf(noise).sum())
    weight = case.oracle.joint.logpdf([x, *z]) - q.logpdf(z)
    case.close(found.prior + found.likelihood - found.guide, 2 * weight)
    with balanced_noise():
        drawn = model.densities(
            Cells.points(case.x), context, PARTICLES, from_prior=True, as_noise=True
        )
    again = model.densities(Cells.points(case.x), context, drawn.z, as_noise=True)
    case.close(again.prior + again.likelihood, drawn.prior + drawn.likelihood)
