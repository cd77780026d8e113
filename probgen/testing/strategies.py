"""Hypothesis strategies that reach the edges, and shrink to something that a person can read."""

import math
import warnings
from collections.abc import Sequence

import torch
from hypothesis import strategies as st
from torch import Tensor

from probgen.maths.schedule import Schedule
from probgen.testing.exact import GaussianMixture, LinearGaussian


def reals(limit: float = 5.0) -> st.SearchStrategy[float]:
    """Numbers from -limit to limit, zero and the ends included."""
    return st.floats(-limit, limit, allow_subnormal=False)


def scales(least: float = 0.1, most: float = 10.0) -> st.SearchStrategy[float]:
    """Positive numbers, log-uniform from `least` to `most`."""
    powers = st.floats(math.log10(least), math.log10(most))
    return powers.map(lambda power: min(max(10**power, least), most))


def tensors(
    shape: Sequence[int],
    elements: st.SearchStrategy[float] | None = None,
    dtype: torch.dtype = torch.float64,
) -> st.SearchStrategy[Tensor]:
    """Tensors of one shape. By default their elements are `reals()`."""
    size = math.prod(shape)
    flat = st.lists(reals() if elements is None else elements, min_size=size, max_size=size)
    return flat.map(lambda values: torch.tensor(values, dtype=dtype).view(tuple(shape)))


def rows(
    shape: Sequence[int],
    elements: st.SearchStrategy[float] | None = None,
    dtype: torch.dtype = torch.float64,
    *,
    max_rows: int = 3,
) -> st.SearchStrategy[Tensor]:
    """Batches of shape (N, *shape), from one row up. By default values reach 1000 in size."""
    cells = reals() | reals(1000) if elements is None else elements
    return st.integers(1, max_rows).flatmap(lambda n: tensors((n, *shape), cells, dtype))


def betas(
    min_steps: int = 1, max_steps: int = 5, *, least: float = 1e-12, most: float = 1 - 1e-6
) -> st.SearchStrategy[list[float]]:
    """Lists of betas: ordinary, tiny and nearly 1, in any order or all the same."""
    near_one = scales(1 - most, 1 - least).map(lambda alpha: 1 - alpha)
    beta = st.floats(least, most) | scales(least, most) | near_one
    beta = beta.map(lambda value: min(max(value, least), most))
    constant = st.builds(lambda value, n: [value] * n, beta, st.integers(min_steps, max_steps))
    mixed = st.lists(beta, min_size=min_steps, max_size=max_steps)
    return st.one_of(mixed, mixed.map(sorted), constant)


def schedules(max_steps: int = 1000) -> st.SearchStrategy[Schedule]:
    """Named schedules of any length, and short ones of `betas`, which may not reach noise."""
    names = st.sampled_from([Schedule.linear, Schedule.cosine, Schedule.geometric])
    named = st.builds(lambda make, n: make(n), names, timesteps(max_steps))
    return named | betas(max_steps=min(max_steps, 5)).map(quiet_schedule)


def timesteps(most: int = 1000) -> st.SearchStrategy[int]:
    """Lengths of chains, often very short or the longest."""
    # One clamped number, not a choice of strategies, so that it shrinks all the way.
    return st.integers(-most // 8, most + most // 8).map(lambda n: min(max(n, 1), most))


@st.composite
def linear_gaussians(draw: st.DrawFn, max_dim: int = 3, max_latent_dim: int = 2) -> LinearGaussian:
    """Linear-Gaussian models, singular weights included."""
    dim, latent_dim = draw(st.integers(1, max_dim)), draw(st.integers(1, max_latent_dim))
    weight, bias = draw(tensors((dim, latent_dim), reals(2))), draw(tensors((dim,)))
    return LinearGaussian(weight, bias, draw(scales()))


@st.composite
def gaussian_mixtures(draw: st.DrawFn, max_parts: int = 3, max_dim: int = 2) -> GaussianMixture:
    """Mixtures with unequal weights, and components with full covariances."""
    K, dim = draw(st.integers(1, max_parts)), draw(st.integers(1, max_dim))
    scale_tril = draw(tensors((K, dim, dim), reals(1))).tril(-1)
    scale_tril = scale_tril + draw(tensors((K, dim), scales(0.2, 2))).diag_embed()
    weights, means = draw(tensors((K,), scales())), draw(tensors((K, dim), reals(3)))
    return GaussianMixture(weights, means, scale_tril @ scale_tril.mT)


def quiet_schedule(values: Sequence[float] | Tensor) -> Schedule:
    """Return Schedule(values), without the warning that it stops short of noise."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This schedule stops short")
        return Schedule(values)
