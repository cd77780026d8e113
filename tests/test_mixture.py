"""The `Mixture` family, against the laws that its rows were drawn from."""

import math
import time

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import probgen
from probgen.tabular import censored
from tests.helpers import assert_mean, fit, mixed_frame

WEIGHTS = torch.tensor([0.7, 0.3]).double()
MEANS = torch.tensor([[0.0, 10.0], [3.0, 14.0]]).double()
COVARIANCES = torch.tensor([[[1, 0.8], [0.8, 1]], [[0.5, -0.3], [-0.3, 0.5]]]).double()
LAW = dist.MixtureSameFamily(dist.Categorical(WEIGHTS), dist.MultivariateNormal(MEANS, COVARIANCES))


def fitted(data, context=None, built=None, **options):
    model = probgen.Mixture.from_data(data, context, **built or {})
    fit(model, data, context, **options)
    return model


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return fitted(LAW.sample((4000,)))


def on_a_line(log_density, a):
    """Return the marginal density of the first cell, and the mean of the second given it."""
    b = torch.linspace(0, 25, 5001).double()
    masses = log_density(torch.stack([torch.full_like(b, a), b], 1)).exp() * 0.005
    return masses.sum().item(), (masses @ b / masses.sum()).item()


def test_it_finds_the_density_and_says_that_its_score_is_exact(model):
    x = LAW.sample((5000,))
    found = model.log_likelihood(x)
    assert (found.method, found.stderr.max()) == ("exact", 0)
    assert -0.02 < (found.value - LAW.log_prob(x)).mean() < 0.005


def test_its_draws_scores_and_imputations_are_of_one_law(model):
    density, mean = on_a_line(lambda x: model.log_likelihood(x).value, 2.0)
    row = torch.tensor([[2.0, torch.nan]]).double()
    assert model.log_likelihood(row).value.exp().item() == pytest.approx(density, rel=1e-3)
    assert_mean(model.impute(row, draws=4000)[:, 0, 1], mean)
    drawn = model.sample(400_000)
    near = (drawn[:, 0] - 2).abs() < 0.05
    assert_mean(near / 0.1, density, slack=1e-3)
    assert_mean(drawn[near, 1], mean, slack=0.01)


def test_its_em_runs_through_gaps_that_depend_on_the_other_cell():
    x = LAW.sample((6000,))
    x[torch.rand(6000) < torch.where(x[:, 0] > 1.5, 0.85, 0.3), 1] = torch.nan
    fresh = LAW.sample((4000,))
    assert (fitted(x).log_likelihood(fresh).value - LAW.log_prob(fresh)).mean() > -0.06


def test_and_through_intervals():
    """Normal cells with a correlation of 0.9 differ in sign with the chance acos(0.9) / pi."""
    z = torch.randn(4000, 2) @ torch.tensor([[1, 0.9], [0, 0.19**0.5]])
    frame = pd.DataFrame((z > 0).numpy(), columns=["a", "b"])
    drawn = fitted(frame, built={"single": True}).sample(20_000)
    assert (drawn.a == drawn.b).mean() == pytest.approx(1 - math.acos(0.9) / math.pi, abs=0.02)


def test_heavy_tails_are_learned():
    law = stats.multivariate_t(shape=0.5 + 0.5 * np.eye(5), df=3, seed=0)
    x, fresh = law.rvs(2000), law.rvs(4000)
    assert (fitted(x).log_likelihood(fresh).value.numpy() - law.logpdf(fresh)).mean() > -0.2


def test_weights_give_the_population():
    x = LAW.sample((6000,))
    first = LAW.component_distribution.log_prob(x[:, None]).softmax(1)[:, 0] > 0.5
    drawn = fitted(x, weights=torch.where(first, 0.3, 0.7)).sample(20_000)
    assert drawn.mean(0).tolist() == pytest.approx(MEANS.mean(0).tolist(), abs=0.1)


def waves(n):
    c = 4 * torch.rand(n, 1).double() - 2
    return (2 * c).sin() + 0.1 * torch.randn(n, 1), c


@pytest.mark.parametrize("family", ["Mixture", "DDPM"])
def test_a_context_moves_it_along_a_curve_with_no_training_of_a_network(family):
    model = getattr(probgen, family).from_data(*(train := waves(3000)))
    fit(model, *train, **{"steps": 1} if family == "DDPM" else {})
    x, c = waves(300)
    truth = dist.Normal((2 * c).sin(), 0.1).log_prob(x).mean()
    assert model.log_likelihood(x, c).value.mean() > truth - 0.12
    assert model.sample(2000, 0.5).mean().item() == pytest.approx(math.sin(1), abs=0.04)


def test_a_combination_of_labels_that_was_never_seen_gets_a_sane_law():
    given = pd.DataFrame([("x", "p"), ("x", "q"), ("y", "p")] * 300, columns=["a", "b"])
    x = torch.tensor((3.0 * (given.a == "y") + 2 * (given.b == "q")).to_numpy())[:, None]
    model = fitted(x + torch.randn(900, 1), given)
    assert model.sample(4000, {"a": "y", "b": "p"}).mean().item() == pytest.approx(3, abs=0.2)
    assert model.sample(4000, {"a": "y", "b": "q"}).mean().item() == pytest.approx(5, abs=1)


@pytest.mark.parametrize("conditional", [False, True])
def test_the_guide_is_exact_so_every_draw_of_the_elbo_is_the_likelihood(conditional):
    x = torch.cat([LAW.sample((300,)), torch.full((300, 1), 7.0)], 1)
    context = torch.arange(300) % 3 if conditional else None
    model = fitted(x, context)
    exact, bound = model.log_likelihood(x, context).value, model.elbo(x, context)
    assert torch.allclose(bound.terms["reconstruction"] - bound.terms["prior"], exact)
    assert (bound.terms["prior"] >= 0).all()
    for loss, guide in (
        (Trace_ELBO(), model.guide),
        (Trace_ELBO(num_particles=3, vectorize_particles=True, max_plate_nesting=1), model.guide),
        (TraceEnum_ELBO(max_plate_nesting=1), config_enumerate(model.guide)),
    ):
        assert -loss.loss(model.model, guide, x, context) == pytest.approx(exact.sum().item())
    given = None if context is None else context[1]
    assert_mean(model.model(None, given, size=4000), model.sample(200_000, given).mean(0), 0.02)


def observed(prior):
    pyro.sample("y", dist.Normal(prior.prior("x")[..., 0], 0.3), obs=torch.tensor(2.0))


def test_it_is_a_prior_under_posterior_and_stock_pyro(model):
    x = model.sample(400_000)
    likelihood = dist.Normal(x[:, 0], 0.3).log_prob(torch.tensor(2.0)).exp()
    exact = likelihood @ x / likelihood.sum()
    found = probgen.posterior(observed, model, progress=False).posterior
    assert found["x"].mean(["chain", "draw"]).values == pytest.approx(exact.numpy(), abs=0.12)
    assert found.attrs["log_evidence"] == pytest.approx(likelihood.mean().log().item(), abs=0.08)
    drawn = Predictive(observed, num_samples=4000, parallel=True)(model)["x"]
    assert_mean(drawn.reshape(-1, 2), x.mean(0), slack=0.02)
    svi = SVI(observed, guide := AutoNormal(observed), pyro.optim.Adam({"lr": 0.03}), Trace_ELBO())
    for _ in range(300):
        svi.step(model)
    assert Predictive(observed, guide=guide, num_samples=200)(model)["x"][..., 0].mean() > 1.5
    (chain := MCMC(NUTS(observed), 10, disable_progbar=True)).run(model)
    assert chain.get_samples()["x.latent"].shape == (10, 2)


def test_a_mixed_table_comes_back_in_its_types_and_through_a_file(tmp_path):
    frame = mixed_frame(200)
    model = fitted(frame, frame[["member"]].astype(str))
    model.save(tmp_path / "model")
    loaded, given = probgen.load(tmp_path / "model").float(), {"member": "True"}
    drawn = loaded.sample(300, given, seed=0)
    assert drawn.equals(model.sample(300, given, seed=0))
    assert drawn.dtypes.equals(frame[drawn.columns].dtypes)
    assert drawn.member.mean() > 0.95
    (filled,) = loaded.impute(frame, frame.astype({"member": str}), draws=1)
    assert filled.notna().all(axis=None)
    assert filled.where(frame.notna()).equals(frame)


def test_when_time_is_up_it_tries_nothing_more(monkeypatch):
    x, clock = LAW.sample((500,)), iter(range(0, 10**6, 100))
    model = probgen.Mixture.from_data(x)
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    monkeypatch.setattr(censored.ghk, "draw", None)
    assert fit(model, x, max_seconds=1).stopped == "max_seconds"
    assert len(model.base.means.unique(dim=0)) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: probgen.Mixture.from_data(x).sample(), "no components yet"),
        (lambda x: probgen.Mixture.from_data(x).log_likelihood(x), "no components yet"),
        (lambda x: probgen.Mixture.from_data(x).impute(x.where(x > 0, torch.nan)), "no components"),
        (lambda x: fitted(x, steps=10), "steps= has no meaning"),
        (lambda x: fitted(x[:3]), "at least 5"),
        (lambda x: probgen.Mixture((1100,)), "up to 1024 columns"),
        (lambda x: probgen.Mixture((1, 4, 4)), "Use a VAE"),
        (lambda x: probgen.plot.latents(fitted(x), x), "plot its samples"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(30, 2))


@pytest.mark.parametrize("family", ["Mixture", "VAE", "DDPM"])
def test_a_column_may_be_the_sum_of_two_others(family):
    a, b = np.random.default_rng(0).normal(size=(2, 300))
    frame = pd.DataFrame({"a": a, "b": b, "sum": a + b, "sign": np.where(a > 0, "+", "-")})
    model = getattr(probgen, family).from_data(frame)
    fit(model, frame, **{} if family == "Mixture" else {"steps": 2})
    holed = frame[:4].assign(b=np.nan)
    assert model.log_likelihood(holed).value.isfinite().all()
    drawn = model.sample(500)
    assert (drawn.a + drawn.b - drawn["sum"]).abs().median() < 0.05


@pytest.mark.parametrize(("n", "events"), [(100, 2), (400, 2), (400, 4), (400, 12)])
def test_a_rare_label_keeps_its_rate(n, events):
    frame = pd.DataFrame(torch.randn(n, 2).numpy()).assign(event=np.arange(n) < events)
    model = fitted(frame, built={"types": {"event": "boolean"}})  # Or it would be pooled.
    assert model.sample(100_000).event.mean() == pytest.approx(events / n, rel=0.3)


def ages(n=300):
    rng = np.random.default_rng(0)
    age = rng.integers(18, 86, n)
    return pd.DataFrame({"age": np.r_[99_999, age[1:]], "y": age / 10 + 0.5 * rng.normal(size=n)})


@pytest.mark.parametrize("family", ["Mixture", "VAE", "DDPM"])
def test_a_wild_covariate_does_not_flatten_the_regression(family):
    y, given = ages()[["y"]], ages()[["age"]]
    model = getattr(probgen, family).from_data(y, given)
    fit(model, y, given, **{} if family == "Mixture" else {"steps": 100})
    means = [model.sample(2000, {"age": age}).y.mean() for age in (25, 45, 65)]
    assert means == pytest.approx([2.5, 4.5, 6.5], abs=0.25)


def test_a_wild_cell_neither_loosens_a_relation_nor_breeds_wilder_draws():
    frame = ages()
    drawn = probgen.learn(frame, progress=False).sample(20_000)
    assert stats.spearmanr(drawn).statistic > stats.spearmanr(frame).statistic - 0.04
    assert (drawn.age > 150).mean() < 0.012
    assert drawn.age.max() < 500_000


@pytest.mark.parametrize("way", ["fit", "learn"])
def test_rows_of_no_weight_leave_no_trace_in_the_draws(way):
    x, weights = (
        torch.randn(800, 2) + 1000 * (torch.arange(800) >= 400)[:, None],
        [1] * 400 + [0] * 400,
    )
    learned = way == "learn"
    model = (
        probgen.learn(x, weights=weights, progress=False) if learned else fitted(x, weights=weights)
    )
    assert model.sample(20_000).std(0).tolist() == pytest.approx([1, 1], abs=0.15)


def test_a_component_gives_no_variance_of_independent_cells(model):
    site = pyro.poutine.trace(model.model).get_trace().nodes["x"]
    with pytest.raises(NotImplementedError, match="dependent"):
        _ = site["fn"].variance
