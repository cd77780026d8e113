"""`check_calibration` passes a right posterior, and fails a wrong one."""

import math

import pyro
import pyro.distributions as dist
import torch

import probgen
from probgen.bayes import calibration
from tests.bayes.exact import normal
from tests.helpers import fit


def test_calibration_with_a_trained_prior_a_bent_likelihood_and_unknown_noise():
    angle = torch.rand(1000) * math.pi
    rows = torch.stack([angle.cos(), angle.sin()], 1) + 0.1 * torch.randn(1000, 2)
    prior = probgen.VAE.from_data(rows)
    fit(prior, rows, steps=300)

    def model(y):
        x, noise = prior.prior("x"), pyro.sample("noise", dist.LogNormal(-1.5, 0.5))
        pyro.sample("y", dist.Normal(x[0] ** 2 + x[1] * torch.arange(3), noise).to_event(1), obs=y)

    found = probgen.check_calibration(
        model, torch.zeros(3), simulations=60, draws=40, progress=False
    )
    assert found.passed, found
    assert found.ranks["x"].shape == (60, 2)


def test_calibration_fails_a_posterior_that_ignores_the_data(monkeypatch):
    infer = calibration.infer

    def lazy(*args):
        found = infer(*args)
        found.draws.values["m"].normal_()
        return found

    monkeypatch.setattr(calibration, "infer", lazy)
    assert not probgen.check_calibration(normal, simulations=40, draws=20, progress=False)
