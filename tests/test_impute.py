"""Gaps: imputing them, scoring around them and training through them."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from pyro.infer import Trace_ELBO
from scipy import stats

import probgen
from probgen.maths import ghk, truncated
from probgen.maths.cells import Cells
from probgen.maths.mixture import Components
from probgen.tabular import mixtures, stacking
from probgen.testing import GaussianMixture, LinearGaussian
from tests.helpers import FAMILIES, assert_mean, exact_denoiser, fit, small

NAN = math.nan
COVARIANCES = [[[0.3, 0.2], [0.2, 0.3]], [[0.2, -0.1], [-0.1, 0.1]]]
MIXTURE = GaussianMixture([0.3, 0.7], [[-0.5, -1.0], [0.3, 1.0]], COVARIANCES)
LINEAR = LinearGaussian([[1.0, 0.5], [-1.0, 2.0], [0.5, 1.0]], [1.0, 2.0, 3.0], 0.5)


def on_a_line(law, seen):
    """Return the log density of the seen cells, and the last cell's moments, by quadrature."""
    grid = torch.linspace(-12, 12, 4801, dtype=torch.float64)
    density = law.log_prob(
        torch.cat([torch.tensor(seen).expand(len(grid), -1), grid[:, None]], 1)
    ).exp()
    return float((density.sum() * 0.005).log()), [density @ grid**k / density.sum() for k in (1, 2)]


def assert_conditional(model, law, seen, rows=60):
    """Rows are independent, though a row's draws may not be."""
    drawn = model.impute(torch.tensor([[*seen, NAN]] * rows).double(), draws=20)
    assert (drawn[..., :-1] == torch.tensor(seen)).all()
    for k, expected in enumerate(on_a_line(law, seen)[1], 1):
        assert_mean((drawn[..., -1] ** k).mean(0), expected)


@pytest.mark.parametrize("seen", [-0.3, 0.8])
def test_a_flow_matches_the_exact_conditional(seen):
    assert_conditional(MIXTURE.ddpm(prediction="velocity"), MIXTURE, [seen])


def test_weights_correct_a_poor_stand_in(monkeypatch):
    def wide(rows, *_):
        gaussian = mixtures.Fitter(rows).gaussian()
        return stacking.Ensemble([stacking.Member(1, gaussian, 2)], gaussian)

    monkeypatch.setattr(stacking, "stacked", wide)
    model = MIXTURE.ddpm(prediction="velocity")
    assert_conditional(model, MIXTURE, [-0.3])
    estimate = model.log_likelihood(torch.tensor([[-0.3, NAN]] * 100))
    assert_mean(estimate.value.exp(), math.exp(on_a_line(MIXTURE, [-0.3])[0]), slack=0.01)


def test_a_short_chain_matches_its_own_draws():
    model = MIXTURE.ddpm(probgen.Schedule.cosine(12), prediction="velocity")
    rows = model.sample(200_000)
    near = rows[(rows[:, 0] + 0.3).abs() < 0.02, 1]
    drawn = model.impute(torch.tensor([[-0.3, NAN]] * 200), draws=10)[..., 1]
    assert_mean(drawn.mean(0), near.mean(), slack=5 * near.std() / len(near) ** 0.5)


def test_a_vae_matches_the_exact_conditional():
    assert_conditional(LINEAR.vae(), LINEAR, [2.0, 0.5])


@pytest.mark.parametrize(("law", "seen"), [(MIXTURE, [0.2]), (LINEAR, [2.0, 0.5])])
def test_a_row_is_scored_on_the_cells_that_it_has(law, seen):
    model = law.vae() if law is LINEAR else law.ddpm(prediction="velocity")
    x, exact = (
        torch.tensor([[*seen, NAN]] * 30 + [[NAN] * law.dim]).double(),
        on_a_line(law, seen)[0],
    )
    estimate, bound = model.log_likelihood(x), model.elbo(x)
    assert ((estimate.value - exact).abs() < 5 * estimate.stderr)[:-1].all()
    assert bound.value[:-1].mean() < exact + 5 * bound.stderr.norm() / 30
    assert estimate.value[-1] == bound.value[-1] == estimate.stderr[-1] == 0


def test_inpainting_follows_the_seen_pixels():
    # Four pixels that share a brightness: given three, the fourth is N(3/3.25, 0.25 + 0.25/3.25).
    schedule = probgen.Schedule.cosine()
    shared, own = (exact_denoiser(schedule, 0, v, "velocity") for v in (4.25, 0.25))

    def network(x_t, t):
        mean = x_t.flatten(1).mean(1, keepdim=True)
        return (shared(mean, t) + own(x_t.flatten(1) - mean, t)).view_as(x_t)

    model = probgen.DDPM((1, 2, 2), schedule, network=network, prediction="velocity")
    drawn = model.impute(torch.tensor([[[[1.0, 1.0], [1.0, NAN]]]]), draws=300)[:, 0, 0, 1, 1]
    assert_mean(drawn, 3 / 3.25)
    assert_mean((drawn - 3 / 3.25) ** 2, 0.25 + 0.25 / 3.25)


@pytest.mark.parametrize("family", FAMILIES)
def test_masked_pixels_come_back_whole(family):
    images, labels = torch.randint(5, (6, 1, 4, 4)).float(), torch.arange(6) % 2
    model = small(family, images, labels, likelihood="discretized", levels=5, width=2, timesteps=3)
    images[:2, :, 2:] = NAN
    drawn = model.impute(images, labels, draws=2, seed=0)
    assert torch.equal(drawn[1][~images.isnan()], images[~images.isnan()])
    assert set(drawn.unique().tolist()) <= {0, 1, 2, 3, 4}


@pytest.mark.parametrize("family", FAMILIES)
def test_training_through_gaps_keeps_the_correlation(family):
    n = 1500
    x = torch.randn(n, 1) + 0.5 * torch.randn(n, 3)  # Correlations of 0.8.
    holed = x.masked_fill(torch.rand(n, 3) < 0.2, NAN)
    holed[0] = NAN
    model = getattr(probgen, family).from_data(holed, width=32)
    assert not fit(model, holed, steps=100 if family == "DDPM" else 1000).skipped
    # Filling with means or with independent draws would give 0.64 or 0.51.
    found = np.arctanh(np.corrcoef(model.sample(20_000).T)[0, 1])
    assert abs(found - np.arctanh(0.8)) < 5 / math.sqrt(0.64 * n)


def test_stock_pyro_takes_a_vaes_gaps():
    model, x = small("VAE", torch.randn(20, 3) * 7), torch.tensor([[1.0, NAN, 2.0]] * 2000)
    bound = model.elbo(x[:1], samples=20_000)
    losses = [Trace_ELBO().differentiable_loss(model.model, model.guide, x) for _ in range(20)]
    assert_mean(-torch.stack(losses).detach() / len(x), bound.value[0], slack=5 * bound.stderr[0])
    losses[0].backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_a_conditional_flow_imputes_given_the_context():
    schedule = probgen.Schedule.cosine()

    def network(x_t, t, label):
        return exact_denoiser(schedule, 2 * label[:, 1:] - 1, 0.25, "velocity")(x_t, t)

    model = probgen.DDPM((2,), schedule, network=network, prediction="velocity", classes=2)
    drawn = model.impute(torch.tensor([[0.0, NAN]] * 80), torch.arange(80) % 2, draws=10)
    assert_mean(drawn[..., 1].mean(0).view(40, 2), [-1, 1])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_frame_comes_back_with_its_other_cells_as_they_were(family):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=40),
            "c": pd.Categorical(list("ab") * 20, list("abz")),
            "n": pd.array(rng.poisson(3, 40), "Int64"),
        }
    )
    model = small(family, frame)
    holed = frame[["n", "c", "x"]].assign(note="kept").set_axis(np.arange(40) // 2)[:6]
    holed = holed.mask(np.eye(6, 4, dtype=bool))
    for filled in model.impute(holed, draws=2):
        assert filled.iloc[:, :3].notna().all(axis=None)
        pd.testing.assert_frame_equal(filled.mask(holed.isna()), holed)


@pytest.mark.parametrize(("low", "high"), [(-1, 2), (8, math.inf), (-math.inf, -50), (3, 3 + 1e-7)])
def test_the_truncated_normal(low, high):
    ends = [torch.full((4000,), float(v), dtype=torch.float64) for v in (low, high)]
    law, inside = stats.truncnorm(low, high), max(low, min(high, 0))
    mass = stats.norm.logpdf(inside) - law.logpdf(inside)
    assert truncated.log_mass(*ends)[0].item() == pytest.approx(mass, rel=1e-6)
    assert stats.kstest(truncated.draw(*ends), law.cdf).pvalue > 1e-5


def test_a_mixtures_mass_in_a_box():
    parts = Components(MIXTURE.weights, MIXTURE.means, MIXTURE.covariances)
    lower, upper = torch.tensor([[-0.2, -math.inf]]), torch.tensor([[1.0, 0.7]])
    x, log_weights, _ = ghk.draw(parts, Cells.boxes(lower, upper, upper), 20_000)
    rows = MIXTURE.sample(400_000)
    inside = ((rows > lower) & (rows < upper)).all(1, keepdim=True)
    ours = log_weights[0, :, None].exp() * torch.cat([x[0], x[0, :, :1] ** 0], 1)
    theirs = inside * torch.cat([rows, rows[:, :1] ** 0], 1)
    assert_mean(ours, theirs.mean(0), slack=5 * theirs.std(0) / len(rows) ** 0.5)


def test_a_label_that_decides_another_does_so_in_imputations_too():
    kind = torch.randint(3, (340,)).numpy()
    frame = pd.DataFrame(torch.randn(340, 3).numpy() + 2 * kind[:, None], columns=[*"abc"]).round(1)
    frame = frame.assign(
        kind=[["x", "y", "z"][k] for k in kind], home=[["p", "q", "p"][k] for k in kind]
    )
    fit(model := probgen.DDPM.from_data(frame), frame, steps=20)
    row = frame[:1].map(lambda _: None).assign(kind="y")
    assert (pd.concat(model.impute(row, draws=400)).home == "q").mean() > 0.97
