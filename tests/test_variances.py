"""Reverse variances that are learned or refitted, and steps that are importance-sampled."""

import copy

import pytest
import torch
from scipy import stats

import probgen
from probgen import DDPM, Schedule
from probgen.maths.cells import Cells
from probgen.testing import GaussianMixture
from probgen.training.denoising import StepObjective
from tests.helpers import assert_mean, fit, small

NARROW = GaussianMixture([1], [[0.5]], [[[0.1]]])
SHORT = Schedule.cosine(8)


class OnlyTheVariance(torch.nn.Module):
    """The exact denoiser, times a weight that starts at 1, and a free variance at each step."""

    def __init__(self):
        super().__init__()
        self.weight, self.shares = (
            torch.nn.Parameter(torch.ones(())),
            torch.nn.Parameter(torch.ones(8)),
        )

    def forward(self, x_t, t):
        output = self.weight * NARROW.denoiser(SHORT, "velocity")(x_t, t)
        return output, self.shares[t.long() - 1, None]


def gap(model, x):
    return NARROW.log_prob(x) - model.elbo(x, seed=0).value


@pytest.mark.parametrize("objective", ["elbo", "hybrid"])
def test_a_learned_variance_closes_the_gap_that_beta_leaves(objective):
    x = NARROW.sample(20_000)
    model = DDPM(1, SHORT, network=OnlyTheVariance(), prediction="velocity", variance="learned")
    before = gap(model, x[:4000])
    fit(model, x[4000:], objective=objective, steps=1000, lr=0.01, learn_units=False)
    assert before.mean() > 5 * stats.sem(before)
    assert_mean(gap(model, x[:4000]), 0)


def test_in_the_hybrid_objective_the_bound_leaves_the_mean_alone():
    model = DDPM(1, SHORT, network=OnlyTheVariance(), prediction="velocity", variance="learned")
    step = model.try_step(torch.randn(8, 1), torch.arange(1, 9), torch.randn(8, 1), None)
    weight, costs = model.network.weight, (model.hybrid_cost, model.noise_error)
    assert torch.equal(
        *(torch.autograd.grad(f(step).sum(), weight, retain_graph=True)[0] for f in costs)
    )


def test_objectives_that_would_leave_something_untrained_are_refused():
    x = torch.randn(20, 1)
    for model, objective in (
        (small("DDPM", x, variance="learned"), "noise"),
        (small("DDPM", x), "hybrid"),
        (small("DDPM", x), "iwae"),
    ):
        with pytest.raises(ValueError, match=f'objective="{objective}" is for'):
            fit(model, x, objective=objective)


@pytest.mark.parametrize("timesteps", [8, 200])
def test_refitted_variances_make_a_gaussian_chain_exact(timesteps, tmp_path):
    model, x = NARROW.ddpm(Schedule.cosine(timesteps), variance="posterior"), NARROW.sample(20_000)
    model.refit_variances(x, seed=0)
    assert_mean(gap(model, NARROW.sample(2000)), 0)
    for steps in (3, timesteps):  # Across a stride too.
        drawn = model.sample(5000, sampler="ancestral", steps=steps)[:, 0]
        assert stats.kstest(drawn, stats.norm(0.5, 0.1**0.5).cdf).pvalue > 1e-6
    model.save(tmp_path / "model")
    loaded = probgen.load(tmp_path / "model", network=model.network)
    assert torch.equal(loaded.elbo(x[:5], seed=0).value, model.elbo(x[:5], seed=0).value)


def test_refitting_lowers_the_bound_of_other_images_and_changes_no_weight():
    x = (4 + 2 * torch.randn(200, 1, 1, 1) + torch.randn(200, 1, 4, 4) / 2).round().clamp(0, 8)
    model = small("DDPM", x, likelihood="discretized", levels=9, clip=True, width=4)
    before = copy.deepcopy(model)
    model.refit_variances(x[:100])
    gains = model.elbo(x[100:], seed=0).value - before.elbo(x[100:], seed=0).value
    assert gains.mean() > 5 * gains.std() / 10
    assert all(map(torch.equal, model.parameters(), before.parameters(), strict=True))


@pytest.mark.parametrize("samples", [1, 2])
def test_importance_sampled_steps_are_unbiased_and_quieter(samples):
    # Wide data and no denoising: the cost lies at other steps than the table expects.
    model = DDPM(1, Schedule.linear(), network=lambda x, t: x, prediction="noise").double()
    x, goal = torch.full((40_000, 1), 30.0).double(), StepObjective(model, "elbo", samples)
    before = goal.training_cost(Cells.points(x), None)
    goal.adapt(len(x))
    after = goal.training_cost(Cells.points(x), None)
    assert after.std() < before.std() / 2
    bound = model.elbo(x[:50])
    assert_mean(
        after.view(-1, samples).mean(1), -bound.value.mean(), slack=5 * bound.stderr.norm() / 50
    )
