"""The properties of the codec in tables.md, on columns of every kind of support."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from probgen.data.codec import Codec
from probgen.data.codes import LABEL_SHARE
from probgen.data.columns import Column
from probgen.data.schema import Schema
from probgen.data.table import Table
from probgen.data.transforms import Standardization, Warp, Whitening
from probgen.maths.likelihoods import Gaussian

claim = pytest.mark.claim
seeds = st.integers(0, 2**32).map(np.random.default_rng)
few = settings(max_examples=10)

# Each column, with values of it in rising order.
CONTINUOUS = [
    (Column(0, "real", "float64"), [-7.0, 0.1, 30.0]),
    (Column(1, "positive", "float64", low=0.0, bend=3.0), [0.01, 2.0, 500.0]),
    (Column(2, "bounded", "float64", low=-2.0, high=5.0), [-1.99, 0.3, 4.9]),
    (Column(3, "real", "float64", spikes=[[1.0, 2.0], [-3.0, 0.5]]), [-4.0, 0.5, 1.5]),
]
# These are all the values from the first to the last.
DISCRETE = [
    (Column(0, "bounded", "float64", step=0.25, low=0.1, high=0.8), [0.25, 0.5, 0.75]),
    (Column(1, "categorical", "str", step=1.0, labels=[*"abc"]), [0.0, 1.0, 2.0]),
    (Column(2, "ordinal", "int64", step=1.0, levels=[-99.0, 1.0, 7.0]), [-99.0, 1.0, 7.0]),
    (Column(3, "bounded", "int64", step=2.0, low=4.0, high=8.0, spikes=[[6.0, 3.0]]), [4, 6, 8]),
    (Column(4, "count", "int64", step=1.0, low=0.0, bend=2.0), [0.0, 1.0, 2.0]),
]


def random_codec(rng, columns, *, whitened):
    """Return a codec with every transform, and three rows."""
    columns, values = zip(*columns, strict=True)
    dim, table = len(columns), Table(list(columns))
    shift, scale, centre = torch.tensor(rng.uniform(0.5, 2, (3, dim)))
    knots = torch.tensor(rng.uniform(0.2, 1, (2, dim, 6)).cumsum(2) - 2)
    root = torch.tensor(rng.normal(size=(dim, dim)))
    whitening = Whitening(centre, root @ root.T + torch.eye(dim)) if whitened else None
    schema = Schema((dim,), Gaussian(), table.names, table)
    codec = Codec(schema, Standardization(shift, scale, 64), Warp(knots), whitening)
    return codec, torch.tensor(values, dtype=torch.float64).T


def derivative(function, at):
    return torch.autograd.functional.jacobian(function, at)


@claim("T1")
@few
@given(seeds)
def test_a_points_jacobian_is_the_derivative_of_an_invertible_map(rng):
    codec, x = random_codec(rng, CONTINUOUS, whitened=True)
    cells = codec.points(x, torch.float64)
    assert codec.decode(cells.middle).numpy() == pytest.approx(x.numpy(), abs=1e-9)
    for y, log_jacobian in zip(cells.middle, cells.log_jacobian, strict=True):
        assert -float(derivative(codec.decode, y).slogdet()[1]) == pytest.approx(log_jacobian)


@claim("T1")
@few
@given(seeds)
def test_only_the_points_of_a_box_count_in_its_jacobian(rng):
    codec, x = random_codec(rng, CONTINUOUS, whitened=False)
    slopes = [derivative(codec.decode, y).diag() for y in codec.points(x, torch.float64).middle]
    counted = torch.ones_like(x, dtype=torch.bool)
    x[0, 3], x[1, 1] = 1.0, math.nan  # A spike and a gap.
    counted[0, 3] = counted[1, 1] = False
    cells = codec.encode(x, torch.float64)
    assert torch.equal(cells.point, counted)
    expected = -(torch.stack(slopes).log() * counted).sum(1)
    assert cells.log_jacobian.numpy() == pytest.approx(expected.numpy())


@claim("T2")
@few
@given(seeds)
def test_intervals_tile_the_line_and_decode_to_their_values(rng):
    codec, x = random_codec(rng, DISCRETE, whitened=False)
    cells = codec.boxes(x)
    assert cells.upper[:-1].numpy() == pytest.approx(cells.lower[1:].numpy(), abs=1e-12)
    assert (cells.lower[0] == -math.inf).all()
    assert cells.upper[-1].isinf().tolist() == [True] * 4 + [False]  # A count has no last value.
    assert not cells.log_jacobian.any()
    for inside in (
        cells.lower.clamp(min=-50) + 1e-7,
        cells.middle,
        cells.upper.clamp(max=50) - 1e-7,
    ):
        assert torch.equal(codec.decode(inside), x)
    loc, log_scale = torch.tensor(rng.normal(size=(2, 5))) / 2
    masses = np.diff(stats.norm(loc, log_scale.exp()).cdf([cells.lower, cells.upper]), axis=0)[0]
    assert cells.log_prob(Gaussian(), loc, log_scale).exp().numpy() == pytest.approx(masses)


@claim("T2")
@few
@given(seeds)
def test_a_spike_has_an_interval_between_its_neighbours(rng):
    codec, _ = random_codec(rng, CONTINUOUS[3:], whitened=False)
    for spike in (-3.0, 1.0):
        x = spike + torch.tensor([[-1e-6], [0], [1e-6]], dtype=torch.float64)
        cells = codec.boxes(x)
        ends = [float(cells.lower[1]), float(cells.upper[1])]
        assert cells.middle[::2, 0].tolist() == pytest.approx(ends, abs=1e-4)
        assert ends[1] > ends[0] + 0.01
        assert torch.equal(codec.decode(cells.middle)[1], x[1])


@claim("T7")
@few
@given(seeds)
def test_a_dequantized_points_jacobian_is_its_derivative_in_the_uniform_numbers(rng):
    codec, x = random_codec(rng, DISCRETE, whitened=True)
    for row, u in zip(x, torch.tensor(rng.uniform(size=x.shape)), strict=True):
        cells = codec.points(row, torch.float64, u)
        assert torch.equal(codec.decode(cells.middle), row)
        slopes = derivative(lambda v, row=row: codec.points(row, torch.float64, v).middle, u)
        assert float(cells.log_jacobian) == pytest.approx(float(slopes.slogdet()[1]))


@claim("T7")
def test_the_mean_dequantized_density_is_the_mass_of_the_interval_that_it_covers():
    codec, x = random_codec(np.random.default_rng(0), DISCRETE[3:], whitened=False)
    cells, box = codec.points(x[1].expand(1_000_000, 2), torch.float64), codec.boxes(x[1:2])
    law = stats.norm(box.middle[0], (box.upper - box.lower)[0] / 2)
    weights = law.pdf(cells.middle).prod(1) * cells.log_jacobian.exp().numpy()
    mass = (law.cdf(box.upper) - law.cdf(box.lower)).prod()
    assert stats.sem(weights) < 1e-3 * mass
    assert weights.mean() == pytest.approx(mass, abs=5 * stats.sem(weights))
    labels = Codec(Schema((1,), Gaussian(), [1], Table([DISCRETE[1][0]])))
    ends = labels.points(torch.ones(2, 1), torch.float64, torch.tensor([[0.0], [1.0]])).middle
    assert ends[:, 0].tolist() == pytest.approx([1 - LABEL_SHARE / 2, 1 + LABEL_SHARE / 2])


@claim("T1")
@few
@given(seeds)
def test_standardized_columns_have_mean_0_and_variance_1_and_constants_no_density(rng):
    x = torch.tensor(np.c_[1e6 + rng.normal(size=(20, 2)), np.full(20, 0.1)])
    x[0, 0] = math.nan
    codec = Codec(Schema((3,), Gaussian())).standardizing(x.split(7), None)
    cells = codec.boxes(x)
    expected = stats.zscore(x[:, :2].numpy(), nan_policy="omit")
    assert cells.middle[:, :2].numpy() == pytest.approx(np.nan_to_num(expected), abs=1e-8)
    sds = np.nanstd(x[:, :2].numpy(), 0)
    assert cells.log_jacobian[:2].tolist() == pytest.approx(-np.log([sds[1], sds.prod()]))
    x[1, 2] = 0.1001
    scores = codec.points(x[1:3], torch.float64).log_jacobian
    assert scores.tolist() == pytest.approx([-math.inf, -np.log(sds.prod())])


@claim("T1")
@few
@given(seeds, st.sampled_from([0.0, 3.0]), st.sampled_from([1.0, 2.0]))
def test_an_images_channels_are_standardized_whole(rng, mean, sd):
    x = torch.tensor(rng.permuted(np.resize([-1.0, 1.0], (2, 4 * 3 * 5)), axis=1))
    x = (mean + sd * x).view(2, 4, 3, 5).transpose(0, 1)
    codec = Codec(Schema((2, 3, 5), Gaussian())).standardizing([x], None)
    cells = codec.encode(x, torch.float64)
    assert cells.all_points
    assert cells.middle.numpy() == pytest.approx(stats.zscore(x.numpy(), axis=(0, 2, 3)))
    assert cells.log_jacobian.tolist() == pytest.approx([-30 * math.log(sd)] * 4)


def alone(column):
    return Codec(Schema((1,), Gaussian(), [column.name], Table([column])))


def column_of(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


@claim("T2")
@pytest.mark.parametrize(
    ("column", "inside", "outside"),
    [
        (CONTINUOUS[1][0], [1e-9, 1e9], [-1, 0]),
        (CONTINUOUS[2][0], [-1.999999, 4.999999], [-3, -2, 5, 6]),
        (DISCRETE[0][0], [0.12501, 0.25, 0.75, 0.87499], [0.12499, 0.87501]),
        (DISCRETE[1][0], [0, 2], [-1, 3]),
        (DISCRETE[2][0], [-99, 1 + 1e-8, 7], [-98, 1.001, 4, 8]),
        (Column(0, "positive", "float64", low=0.0, spikes=[[0.0, 1.0]]), [0, 1], [-1e-9]),
    ],
)
def test_only_values_that_can_be_drawn_are_in_the_support(column, inside, outside):
    codec = alone(column)
    assert codec.outside(column_of(*inside)) is None
    assert codec.outside(column_of(*outside)).all()
    codec.check(column_of(math.nan, *inside), training=True)


@claim("T7")
@pytest.mark.parametrize(
    "column",
    [
        Column(0, "bounded", "int64", step=2.0, low=4.0, high=8.0, spikes=[[6.0, 3.0]]),
        Column(0, "bounded", "int64", step=1.0, low=2.0, high=4.0, spikes=[[3.0, 2.0]]),
    ],
)
def test_dequantized_values_cover_the_whole_line_once(column):
    """The codes are logits, so a logistic density weighs any point by its interval's width."""
    x = column_of(column.low, column.spikes[0][0], column.high)
    weights = []
    for u in (0.0001, 0.3, 0.9999):
        cells = alone(column).points(x, torch.float64, u)
        weights.append(stats.logistic.pdf(cells.middle[:, 0]) * cells.log_jacobian.exp().numpy())
    widths = column.step + np.array([0, column.spikes[0][1], 0])
    assert np.array(weights) == pytest.approx(np.tile(widths / widths.sum(), (3, 1)))
    assert stats.logistic.cdf(cells.middle[-1, 0]) == pytest.approx(1 - 1e-4 * weights[0][-1])


@claim("T2")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_spike_is_matched_to_the_precision_of_its_column(dtype):
    at = 1000.1
    codec = alone(Column(0, "real", dtype, spikes=[[at, 1.0]]))
    x = column_of(at * (1 + 2e-16), float(np.float32(at)), at * (1 + 1e-9), at * (1 + 1e-6))
    on_spike = ~codec.encode(x, torch.float64).point[:, 0]
    assert on_spike.tolist() == [True, True, dtype == "float32", False]


@claim("T2")
def test_means_run_straight_between_an_ordinal_columns_values():
    means = alone(DISCRETE[2][0]).decode(column_of(-1, 0.25, 1.5, 9), draws=False)
    assert means[:, 0].tolist() == pytest.approx([-99, -74, 4, 7])
