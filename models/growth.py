"""Children's growth: recover many curves at once, each from a few noisy measurements."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

AGES = torch.cat([torch.arange(1, 2, 0.25), torch.arange(2, 8), torch.arange(8, 18.5, 0.5)])
SEXES = ("boy", "girl")
VISITS = 4
NOISE, BIAS = 1.5, 1.0  # In cm. `measure` adds them, and the model has to infer them.


class Children(NamedTuple):
    heights: Tensor  # (n, ages), in cm.
    sex: Tensor  # Places in SEXES.


def load(path: str | None = None, quarter: int = 4) -> tuple[Children, Children]:
    """Return children to learn from, and one of four random quarters, held out."""
    heights, sex = simulate(93) if path is None else read(path)
    order = np.random.default_rng(0).permutation(len(sex))
    held = slice(len(sex) * (quarter - 1) // 4, len(sex) * quarter // 4)
    train, test = (
        Children(torch.tensor(heights[rows], dtype=torch.float32), torch.tensor(sex[rows]))
        for rows in (np.delete(order, held), order[held])
    )
    return train, test


def read(path: str) -> tuple[np.ndarray, np.ndarray]:
    """Read the columns sex, age_1, age_1.25, ..., age_18."""
    table = pd.read_csv(path)
    heights = table[[f"age_{age:g}" for age in AGES.tolist()]]
    return heights.to_numpy(), np.array([SEXES.index(sex) for sex in table["sex"]])


def simulate(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return curves of slowing growth and a spurt, which is earlier and smaller in girls."""
    rng, age = np.random.default_rng(0), AGES.numpy()
    girl = rng.integers(2, size=(n, 1))
    infant, child, spurt, timing = rng.normal(size=(4, n, 1))
    peak = 13.5 - 2 * girl + timing
    steady = age - np.logaddexp(0, age - peak - 1)  # It stops soon after the spurt.
    curve = 75 + 2.5 * infant + 16 * (1 - np.exp(1 - age))
    curve += (5.8 + 0.35 * child + 0.1 * infant - 0.25 * timing) * (steady - 1)
    curve += (11 - 3 * girl + 2 * spurt) / (1 + np.exp(-1.3 * (age - peak)))
    return curve + 0.3 * rng.normal(size=curve.shape), girl[:, 0]


def measure(heights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """See each child at a few random ages. Returns each measurement's child, age and value."""
    who = torch.arange(len(heights)).repeat_interleave(VISITS)
    at = torch.rand(heights.shape).argsort(1)[:, :VISITS].flatten()
    return who, at, heights[who, at] + BIAS + NOISE * torch.randn(len(who))


def model(prior, sex: Tensor, who: Tensor, at: Tensor, y: Tensor | None = None) -> None:
    """`prior(name, sex)` draws each child's curve. Child `who[i]` was seen at `AGES[at[i]]`."""
    noise = pyro.sample("noise", dist.LogNormal(0.0, 0.7))
    bias = pyro.sample("bias", dist.Normal(0.0, 2.0))
    with pyro.plate("child", len(sex)):
        curve = prior("curve", sex)
    with pyro.plate("visit", len(who)):
        pyro.sample("y", dist.Normal(curve[who, at] + bias, noise), obs=y)


def gaussian_prior(children: Children):
    """Return the baseline: for each sex, the Gaussian with these children's mean and covariance.

    Each sex has about as many children as there are ages. So its covariance is shrunk towards that
    of both sexes and towards the diagonal, by the shares that cross-validate best among them.
    """
    heights, sex = children.heights.double(), children.sex
    folds = [torch.arange(len(sex)) % 10 == fold for fold in range(10)]

    def score(shares: tuple[float, float]) -> float:
        total = 0.0
        for out in folds:
            mean, root = (v[sex[out]] for v in moments(heights[~out], sex[~out], *shares))
            total += float(
                dist.MultivariateNormal(mean, None, None, root).log_prob(heights[out]).sum()
            )
        return total

    best = max(product((0.0, 0.25, 0.5, 0.75, 1.0), (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.1)), key=score)
    means, roots = (v.float() for v in moments(heights, sex, *best))

    def prior(name: str, sex: Tensor) -> Tensor:
        white = pyro.sample("white", dist.Normal(torch.zeros(len(AGES)), 1).to_event(1))
        return pyro.deterministic(name, means[sex] + (roots[sex] @ white[..., None])[..., 0], 1)

    return prior


def moments(heights: Tensor, sex: Tensor, pooled: float, diagonal: float) -> tuple[Tensor, Tensor]:
    """Return each sex's mean, and the Cholesky factor of its shrunken covariance."""
    groups = [heights[sex == i] for i in range(len(SEXES))]
    means = torch.stack([group.mean(0) for group in groups])
    own = torch.stack([group.T.cov() for group in groups])
    both = (heights - means[sex]).T.cov(correction=len(SEXES))
    blend = own.lerp(both, pooled)
    return means, torch.linalg.cholesky(blend.lerp(blend * torch.eye(len(AGES)), diagonal))
