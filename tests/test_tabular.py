"""The head start that a table's DDPM gets: warps, whitening and a mixture."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader

import probgen
from probgen import DDPM
from tests.helpers import fit, random_mixture, weights


def skewed(n):
    """Rows with a log-normal column, a constant, heaps on whole numbers, and their log density."""
    u, heap = torch.randn(n, 2, dtype=torch.float64), torch.randint(8, (n,))
    x = torch.stack([u[:, 0].exp(), 0 * heap + 7, heap + 0.1 * torch.rand(n), u[:, 0] + u[:, 1]], 1)
    return x, torch.tensor(stats.norm.logpdf(u).sum(1)) - u[:, 0] + math.log(10 / 8)


def test_the_map_is_invertible_and_its_jacobian_is_its_derivative():
    x, _ = skewed(2000)
    codec = DDPM.from_data(x).codec
    assert len(codec.warp.knots)
    rows = torch.cat([x[:5], torch.tensor([[-50, 7, 100, 3.0]])])
    assert torch.allclose(codec.decode(codec.points(rows, x.dtype).middle), rows)
    for row in rows:
        derivative = torch.autograd.functional.jacobian(
            lambda v: codec.points(v, x.dtype).middle, row
        )
        free = [0, 2, 3]
        assert torch.allclose(
            derivative[free][:, free].logdet(), codec.points(row, x.dtype).log_jacobian
        )


def test_skew_and_heaps_are_learned_at_once_and_the_losses_are_in_the_datas_units():
    (x, _), (test, truth) = skewed(4000), skewed(300)
    model = DDPM.from_data(x)
    history = fit(model, x, validation=test, steps=4)
    assert (truth - model.log_likelihood(test).value).mean() < 0.3
    bound = model.elbo(test).value.mean()
    assert abs(history.best_loss + bound) < 0.5
    assert abs(history.train_loss[0] + bound) < 1.5
    drawn = model.sample(5000)
    assert (drawn[:, 1] == 7).all()
    assert (drawn[:, 2] % 1 < 0.1).double().mean() > 0.9


def test_a_mixture_is_recovered_and_gets_no_warp():
    mixture = random_mixture(3, parts=3)
    x, test = mixture.sample(3000), mixture.sample(500)
    model = DDPM.from_data(x)
    fit(model, x, steps=4)
    assert not len(model.codec.warp.knots)
    assert (mixture.log_prob(test) - model.log_likelihood(test).value).mean() < 0.1


def test_more_columns_than_rows_do_as_well_as_the_best_ridge():
    scales = torch.tensor([1, 0.1, 0.01, 0.001] + [1e-5] * 36, dtype=torch.float64)
    turn = torch.linalg.qr(torch.randn(40, 40, dtype=torch.float64)).Q
    rows = torch.randn(85, 40, dtype=torch.float64) * scales @ turn
    x, test = (rows / rows[:35].std(0)).split([35, 50])
    model = DDPM.from_data(x)
    fit(model, x, steps=4)
    variances, axes = np.linalg.eigh(np.cov(x.T))
    offsets = (test - x.mean(0)).numpy() @ axes
    ridges = [
        stats.norm.logpdf(offsets, 0, (variances + r) ** 0.5) for r in np.logspace(-12, -4, 33)
    ]
    gaps = model.log_likelihood(test).value.numpy() - max(ridges, key=np.mean).sum(1)
    assert gaps.mean() > -5 * stats.sem(gaps)


@pytest.mark.parametrize(
    "second",
    [
        lambda x: 2 * x + 1,
        lambda x: (x > 0).double(),
        lambda x: (x > 2.5).double(),
        lambda x: x.clamp(min=0),
        lambda x: x.index_fill(0, torch.tensor(5), 1e6),
        lambda x: x.index_fill(0, torch.arange(1, len(x)), 0),
        lambda x: (3 * x).exp(),
    ],
    ids=["collinear", "binary", "rare", "zero-inflated", "an outlier", "nearly constant", "heavy"],
)
@pytest.mark.parametrize("n", [25, 600])
def test_awkward_columns_give_finite_scores_and_samples_on_their_scale(second, n):
    first = torch.randn(n, dtype=torch.float64)
    x = torch.stack([first, second(first)], 1)
    model = DDPM.from_data(x, width=16)
    fit(model, x, steps=8)
    assert model.log_likelihood(x[:25]).value.isfinite().all()
    reach = x.amax(0) - x.amin(0)
    assert ((model.sample(2000) - x.mean(0)).abs() <= 3 * reach).all()


def test_no_part_of_the_mixture_is_one_row():
    x = torch.randn(300, 3, dtype=torch.float64)
    x[:6] *= 15
    model = DDPM.from_data(x)
    fit(model, x, steps=1, validation=0)
    assert torch.cdist(model.cells(x[:6]).middle.double(), model.base.means).min() > 0.01


def test_from_data_is_deterministic_and_a_first_fit_does_the_same(tmp_path):
    x, _ = skewed(500)
    state = torch.get_rng_state()
    built, bare, loaded = DDPM.from_data(x, seed=0), DDPM(4, seed=0), DDPM(4, seed=0)
    assert torch.equal(state, torch.get_rng_state())
    for model in (built, bare):
        fit(model, x, steps=4, seed=0)
    assert torch.equal(weights(built), weights(bare))
    fit(loaded, DataLoader(x, 64), steps=4)
    assert loaded.base.fitted

    built.save(tmp_path / "model")
    expected = built.log_likelihood(x[:3]).value
    bare.load_state_dict(probgen.load(tmp_path / "model").state_dict())
    assert torch.equal(bare.log_likelihood(x[:3]).value, expected)
    fit(built, x + torch.tensor([1, 0, 1, 1]), steps=4)  # Nothing but the weights is learned again.
    assert torch.equal(built.base.means, bare.base.means)
    assert torch.equal(built.codec.warp.knots, bare.codec.warp.knots)


def test_your_own_network_sees_standardised_columns_unless_you_ask():
    x, _ = skewed(500)
    for model in (DDPM.from_data(x, network=lambda x, t: x), DDPM.from_data(x, tabular=False)):
        assert np.allclose(model.cells(x).middle[:, 0], stats.zscore(x[:, 0].numpy()), atol=1e-5)
    assert len(DDPM.from_data(x, network=lambda x, t: x, tabular=True).codec.warp.knots)
