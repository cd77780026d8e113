"""A wide table gets what a narrow one does."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.covariance import LedoitWolf

import probgen
from probgen.tasks.inpainting import inpaint
from tests.helpers import fit


def factor_data(n, dim):
    """Return rows of three factors and noise, with their covariance."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(3, dim))
    x = rng.normal(size=(n, 3)) @ loadings + 0.3 * rng.normal(size=(n, dim))
    return x, loadings.T @ loadings + 0.09 * np.eye(dim)


def gaussian_score(train, test):
    return stats.multivariate_normal(train.mean(0), np.cov(train.T)).logpdf(test).mean()


@pytest.mark.parametrize("dim", [99, 101])
def test_clusters_are_found_on_both_sides_of_100_columns(dim):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, dim)) * rng.choice([1, 3], (3000, 1))
    fit(model := probgen.Mixture.from_data(x[200:]), x[200:])
    # The true density is 25 nats above it.
    assert model.log_likelihood(x[:200]).value.mean() > gaussian_score(x[200:], x[:200]) + 15


@pytest.mark.parametrize("family", ["Mixture", "DDPM"])
def test_300_columns_train_through_gaps_and_impute_as_linear_algebra_does(family):
    x, covariance = factor_data(1210, 300)
    train, fresh = x[10:].copy(), x[:10]
    train[::10, :5] = np.nan
    options = {"width": 16, "depth": 1} if family == "DDPM" else {}
    model = getattr(probgen, family).from_data(train, **options)
    fit(model, train, **{"steps": 2} if options else {})
    assert model.log_likelihood(fresh).value.mean() > gaussian_score(x[10:], fresh) - 0.5

    holed = np.where(np.arange(300) < 2, np.nan, fresh[:1])
    slopes = np.linalg.solve(covariance[2:, 2:], covariance[2:, :2])
    sd = np.sqrt(np.diag(covariance[:2, :2] - covariance[:2, 2:] @ slopes))
    drawn = model.impute(holed, draws=100)[:, 0, :2].numpy()
    assert drawn.mean(0) == pytest.approx(fresh[0, 2:] @ slopes, abs=0.2)
    assert drawn.std(0) == pytest.approx(sd, rel=0.3)


def test_inpainting_in_whitened_coordinates_gives_a_gaussians_conditionals():
    x, covariance = factor_data(20_000, 5)
    model = probgen.DDPM.from_data(x, width=8, depth=1)  # Its network starts as this Gaussian's.
    missing = torch.tensor([[1, 0, 0, 0, 0], [0, 1, 1, 1, 0]]).bool()
    known = model.cells(torch.tensor(x[:2]).masked_fill(missing, 50)).middle
    with torch.no_grad():
        drawn = inpaint(model, known[:, None].expand(-1, 1000, -1), missing, None).numpy()
    for row, gaps, draws in zip(x, missing.numpy(), drawn, strict=False):
        slopes = np.linalg.solve(covariance[~gaps][:, ~gaps], covariance[~gaps][:, gaps])
        sd = np.sqrt(np.diag(covariance[gaps][:, gaps] - covariance[gaps][:, ~gaps] @ slopes))
        assert (draws[:, gaps].mean(0) - row[~gaps] @ slopes) / sd == pytest.approx(0, abs=0.16)
        assert draws[:, gaps].std(0) == pytest.approx(sd, rel=0.12)


def test_a_bounds_error_has_no_step_at_512_cells():
    errors = [
        probgen.DDPM((dim,), width=4, depth=1).elbo(torch.randn(8, dim)).stderr.mean()
        for dim in (511, 512)
    ]
    assert errors[1] / errors[0] == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("family", ["VAE", "HierarchicalVAE"])
@pytest.mark.parametrize("built", ["from data", "from a shape"])
def test_a_vae_gets_the_latents_that_its_tables_gaussian_needs(family, built):
    rng, kind = np.random.default_rng(0), getattr(probgen, family)
    x = rng.normal(size=(2100, 60)) @ rng.normal(size=(60, 60))
    model = kind.from_data(x[100:]) if built == "from data" else kind((60,))
    fit(model, x[100:], steps=20)
    assert model.log_likelihood(x[:100]).value.mean() > gaussian_score(x[100:], x[:100]) - 0.5
    assert kind.from_data(factor_data(2000, 60)[0]).latent_dims[0] == 32


def test_a_vae_that_is_narrower_than_its_table_still_holds_its_factors():
    x = factor_data(4050, 420)[0]
    fit(model := probgen.VAE.from_data(x[50:], latent_dim=8), x[50:], steps=1)
    assert model.options["width"] < 420
    score, bound = model.log_likelihood(x[:50]), model.elbo(x[:50])
    assert score.value.mean() > gaussian_score(x[50:], x[:50])
    assert bound.value.mean() > score.value.mean() - 0.5


def test_a_vae_holds_a_regression_on_more_covariates_than_it_has_columns():
    rng = np.random.default_rng(0)
    c = rng.normal(size=(3100, 100))
    x = c @ rng.normal(size=(100, 2)) + rng.normal(size=(3100, 2))
    fit(model := probgen.VAE.from_data(x[100:], c[100:]), x[100:], c[100:], steps=1)
    residuals = x - c @ np.linalg.lstsq(c[100:], x[100:])[0]
    score = model.log_likelihood(x[:100], c[:100]).value.mean()
    assert score > gaussian_score(residuals[100:], residuals[:100]) - 0.5


@pytest.mark.parametrize("dim", [60, 200])
def test_a_label_that_many_columns_determine_is_imputed_rightly(dim):
    rng = np.random.default_rng(0)
    labels, centres = rng.integers(3, size=1600), 7 * rng.normal(size=(3, dim)) / dim**0.5
    x = rng.normal(size=(1600, dim)) + centres[labels]  # The classes lie ten sds apart.
    frame = pd.DataFrame(x).add_prefix("x").assign(label=np.array(list("abc"))[labels])
    fit(model := probgen.Mixture.from_data(frame[100:]), frame[100:])
    drawn = model.impute(frame[:100].assign(label=None), draws=10)
    assert np.mean([rows.label != frame.label[:100] for rows in drawn]) < 0.01


def test_gaps_in_most_cells_leave_no_direction_with_too_little_variance():
    rng = np.random.default_rng(0)
    root = np.eye(12) + rng.normal(size=(12, 12)) / 4
    x, fresh = np.split(rng.normal(size=(500, 12)) @ root, [300])
    fit(model := probgen.Mixture((12,)), np.where(rng.random(x.shape) < 0.6, np.nan, x))
    independent = stats.norm.logpdf(fresh, x.mean(0), x.std(0)).sum(1).mean()
    assert model.log_likelihood(fresh).value.mean() > independent


@pytest.mark.parametrize("family", ["Mixture", "VAE"])
@pytest.mark.parametrize(("n", "dim", "missing"), [(100, 60, 0.1), (40, 10, 0.3)])
def test_gaps_among_few_rows_do_no_worse_than_filling_them_with_the_mean(family, n, dim, missing):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(n + 100, 8)) @ rng.normal(size=(8, dim)) / 3
    x, fresh = np.split(rows + 0.5 * rng.normal(size=rows.shape), [n])
    x[rng.random(x.shape) < missing] = np.nan
    model = getattr(probgen, family).from_data(x)
    fit(model, x, **{"steps": 20} if family == "VAE" else {})
    shrunk = LedoitWolf().fit(np.where(np.isnan(x), np.nanmean(x, 0), x))
    assert model.log_likelihood(fresh).value.mean() > shrunk.score(fresh) - 0.5
