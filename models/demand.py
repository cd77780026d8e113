"""Electricity demand: recover a day's curve from a few noisy readings of a biased sensor."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

SLOTS = 48
NOISE = 50.0  # Of one reading, in the data's units.
BIAS = 150.0  # The prior spread of the sensor's bias.


def load(path: str | None = None) -> tuple[Tensor, Tensor]:
    """Return days of 48 half-hours to learn from, and the last fifth, held out."""
    days = simulate(1096) if path is None else pd.read_csv(path).to_numpy()
    train, test = torch.tensor(days, dtype=torch.float32).tensor_split([len(days) * 4 // 5])
    return train, test


def simulate(n: int) -> np.ndarray:
    """Return days on which work adds a morning peak, cold an evening one, and heat an afternoon."""
    rng, hour = np.random.default_rng(0), np.arange(SLOTS) / 2

    def peak(at: np.ndarray | float, width: float) -> np.ndarray:
        return np.exp(-(((hour - at) / width) ** 2) / 2)

    day = np.arange(n)[:, None]
    working, shift = day % 7 < 5, rng.normal(0, 0.3, (n, 1))
    warmth = np.cos(2 * np.pi * day / 365) + rng.normal(0, 0.5, (n, 1))
    curve = 4000 + rng.normal(0, 100, (n, 1)) - 600 * peak(4, 2)
    curve = curve + working * (700 * peak(8 + shift, 1.3) + 700 * peak(13, 4))
    curve += (300 + 600 * (-warmth).clip(0)) * peak(18.5 + shift, 1.6)
    curve += 900 * warmth.clip(0) ** 2 * peak(16, 3.5)
    return curve + 10 * rng.normal(size=(n, SLOTS)).cumsum(1)


def model(prior, slots: Tensor, readings: Tensor | None = None) -> None:
    """`prior(name)` draws a day, and `slots` says when the sensor was read."""
    demand = prior("demand")
    bias = pyro.sample("bias", dist.Normal(0.0, BIAS))
    with pyro.plate("reading", len(slots)):
        pyro.sample("y", dist.Normal(demand[slots] + bias, NOISE), obs=readings)


def gaussian_prior(days: Tensor):
    """Return the baseline: the Gaussian with these days' mean and covariance."""
    law = dist.MultivariateNormal(days.mean(0), days.double().T.cov().float())
    return lambda name: pyro.sample(name, law)
