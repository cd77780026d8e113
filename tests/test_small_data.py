"""No default fit is far below the Gaussian that a statistician would fit to the same rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import probgen
from probgen.maths.gaussian import LinearGaussian
from probgen.training import holdout
from tests.helpers import FAMILIES, fit

# Rows, columns, covariates, and copies of each row.
CASES = {
    "10 rows": (10, 2, 0, 1),
    "21 rows": (21, 6, 0, 1),
    "100 rows three times": (100, 6, 0, 3),
    "60 rows with covariates": (60, 3, 2, 1),
    "5000 rows with covariates": (5000, 4, 2, 1),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", [*FAMILIES, "Mixture"])
def test_a_default_fit_is_within_half_a_nat_of_least_squares(family, case):
    n, dim, given, copies = CASES[case]
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(n + 300), rng.normal(size=(n + 300, given))]
    x = design @ rng.normal(size=(1 + given, dim)) + rng.normal(size=(n + 300, dim)).cumsum(1)
    slopes = np.linalg.lstsq(design[:n], x[:n])[0]
    residuals = x - design @ slopes
    law = stats.multivariate_normal(cov=np.cov(residuals[:n].T, ddof=1 + given))

    train, fresh = (
        (x[rows], design[rows, 1:] if given else None)
        for rows in (np.arange(n).repeat(copies), slice(n, None))
    )
    model = getattr(probgen, family).from_data(*train)
    assert fit(model, *train).stopped == "converged"
    assert model.log_likelihood(*fresh).value.mean() > law.logpdf(residuals[n:]).mean() - 0.5


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("VAE", {}),
        ("HierarchicalVAE", {}),
        ("HierarchicalVAE", {"latent_dims": (3, 2, 2)}),
    ],
)
def test_a_model_that_becomes_a_gaussian_has_its_density_and_its_draws(family, options):
    root, slopes, intercept = torch.randn(3, 3), torch.randn(2, 3), torch.randn(3)
    covariance = root @ root.T / 3 + 0.1 * torch.eye(3)
    model = getattr(probgen, family)((3,), context_dim=2, **options)
    model.become_gaussian(LinearGaussian(intercept.double(), slopes.double(), covariance.double()))
    given = torch.randn(2)
    law = stats.multivariate_normal(intercept + given @ slopes, covariance)
    x = law.rvs(20, random_state=0)
    found = model.log_likelihood(x, given)
    assert found.value.numpy() == pytest.approx(law.logpdf(x), abs=0.05)
    assert found.stderr.max() < 1e-3  # Equal weights show that the guide is the posterior.
    drawn = model.sample(20_000, given)
    assert drawn.mean(0).numpy() == pytest.approx(law.mean, abs=0.05)
    assert drawn.T.cov().numpy() == pytest.approx(law.cov, abs=0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gaussian_keeps_a_constant_column_and_a_label(family):
    label = torch.arange(40) % 2
    x = torch.cat([torch.randn(40, 2) + 10 * label[:, None], torch.full((40, 1), 7.0)], 1)
    model = getattr(probgen, family).from_data(x, label)
    fit(model, x, label, steps=3)
    drawn = model.sample(2000, 1)
    assert drawn.mean(0) == pytest.approx([10, 10, 7], abs=0.8)
    assert drawn.std(0) == pytest.approx([1, 1, 0], abs=0.4)


@pytest.mark.parametrize("family", [*FAMILIES, "Mixture"])
def test_a_default_fit_of_mostly_missing_rows_is_within_half_a_nat_of_the_truth(family):
    law = stats.multivariate_normal(cov=np.minimum.outer(*[np.arange(1, 5)] * 2))
    x, fresh = law.rvs(3000, random_state=0), law.rvs(200, random_state=1)
    x[np.random.default_rng(0).random(x.shape) < 0.65] = np.nan
    fit(model := getattr(probgen, family).from_data(x), x)
    assert model.log_likelihood(fresh).value.mean() > law.logpdf(fresh).mean() - 0.5


def test_a_vae_draws_a_rare_and_distant_label_about_as_often_as_it_occurs():
    rare = np.arange(3000) % 50 == 0
    y = np.random.default_rng(0).normal(size=3000) + 8 * rare
    frame = pd.DataFrame({"kind": np.where(rare, "rare", "usual"), "y": y})
    fit(vae := probgen.VAE.from_data(frame), frame)
    # Two standard errors of the share in 3000 rows.
    assert (vae.sample(100_000).kind == "rare").mean() == pytest.approx(0.02, abs=0.0052)
    some = frame[:200]
    assert vae.elbo(some).value.mean() > vae.log_likelihood(some).value.mean() - 0.3


def test_a_network_that_beats_the_gaussian_is_kept():
    a = torch.randn(2000)
    x = torch.stack([a, a.square() + 0.1 * torch.randn(2000)], 1)
    history = fit(probgen.VAE.from_data(x), x, steps=600)
    assert history.best_step > 0
    assert history.best_loss < history.gaussian_loss - 1


def correlated(n):
    """Two standard normal columns with a correlation of 0.9."""
    return torch.randn(n, 2) @ torch.tensor([[1, 0.9], [0, 0.19**0.5]])


@pytest.mark.parametrize("family", FAMILIES)
def test_half_the_cells_may_be_missing(family):
    x = correlated(2000).masked_fill(torch.rand(2000, 2) < 0.5, torch.nan)
    fit(model := getattr(probgen, family).from_data(x), x, steps=300)
    assert model.sample(4000).T.corrcoef()[0, 1].item() == pytest.approx(0.9, abs=0.04)
    filled = model.impute(torch.tensor([[1.0, torch.nan]]), draws=1000)[:, 0, 1]
    assert [filled.mean().item(), filled.std().item()] == pytest.approx([0.9, 0.19**0.5], abs=0.1)


@pytest.mark.parametrize("row", [5, holdout.split(np.arange(600), None)[1][0]])
@pytest.mark.parametrize("family", FAMILIES)
def test_one_wild_cell_does_not_ruin_its_column(family, row):
    x = correlated(600)
    x[row, 0] = 99_999
    fit(model := getattr(probgen, family).from_data(x), x, steps=300)
    drawn = model.sample(4000).numpy()
    assert stats.iqr(drawn[:, 0]) == pytest.approx(1.35, abs=0.25)
    assert stats.spearmanr(drawn).statistic == pytest.approx(0.89, abs=0.06)
    fresh = correlated(200)
    truth = stats.multivariate_normal(cov=[[1, 0.9], [0.9, 1]]).logpdf(fresh).mean()
    assert model.log_likelihood(fresh).value.mean().item() == pytest.approx(truth, abs=0.2)
