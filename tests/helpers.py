"""Small models with known answers, and statistical assertions."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import probgen
from probgen.testing import GaussianMixture

FAMILIES = ["VAE", "HierarchicalVAE", "DDPM"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def small(family, data, context=None, timesteps=6, **options):
    """A quick model of the data, whose weights are all away from zero."""
    if family == "DDPM":
        options.setdefault("schedule", probgen.Schedule.cosine(timesteps))
    options = {"width": 16, "depth": 1} | options
    model = getattr(probgen, family).from_data(data, context, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    return model


def fit(model, data, *args, **options):
    return probgen.fit(model, data, *args, **{"progress": False, "device": "cpu"} | options)


def weights(model):
    return torch.cat([p.detach().flatten().cpu() for p in model.parameters()])


def assert_mean(draws, expected, slack=0.0):
    """The mean over the first dim is within five standard errors of what is expected."""
    draws = torch.as_tensor(draws).double()
    error = draws.std(0) / math.sqrt(len(draws))
    gap = (draws.mean(0) - torch.as_tensor(expected, dtype=torch.float64)).abs()
    assert (gap <= 5 * error + slack).all(), f"off by {gap}, with standard error {error}"


def assert_moments(draws, mean, variance):
    assert_mean(draws, mean)
    assert_mean((draws.double() - torch.as_tensor(mean, dtype=torch.float64)) ** 2, variance)


class Slope(nn.Module):
    """Predicts the noise as one learned multiple of x_t."""

    def __init__(self, slope):
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(slope, dtype=torch.float64))

    def forward(self, x_t, t):
        return self.slope * x_t


def exact_denoiser(schedule, mean=0.0, variance=1.0, prediction="noise"):
    """The best network for N(mean, variance) data, by Gaussian conditioning on x_t."""

    def network(x_t, t):
        abar = schedule.alpha_bar(t).to(x_t)[:, None]
        scaled = (x_t - abar.sqrt() * mean) / (abar * variance + 1 - abar)
        noise, data = (1 - abar).sqrt() * scaled, mean + abar.sqrt() * variance * scaled
        velocity = abar.sqrt() * noise - (1 - abar).sqrt() * data
        return {"noise": noise, "data": data, "velocity": velocity}[prediction]

    return network


def linear_vae(**options):
    """z ~ N(0, 1) and x ~ N(z, 1), with the exact guide N(x / 2, 1 / 2). So x ~ N(0, 2)."""
    encoder, decoder = (lambda x: (x / 2, torch.full_like(x, math.log(0.5)))), (lambda z: z)
    return probgen.VAE((1,), 1, scale=1.0, encoder=encoder, decoder=decoder, **options)


def random_mixture(dim, parts):
    """Well separated parts with unequal weights, correlated and far from standard."""
    root = torch.randn(parts, dim, dim, dtype=torch.float64) * 0.5 / math.sqrt(dim)
    covariances = root @ root.mT + 0.04 * torch.eye(dim)
    return GaussianMixture(0.5 + torch.rand(parts), 1 + 2 * torch.randn(parts, dim), covariances)


def mixed_frame(n=120):
    """A table with a column of every type, some gaps, and three columns that are to be left out."""
    rng = np.random.default_rng(0)
    size = rng.normal(size=n)
    grades = pd.Categorical(rng.choice(["poor", "fair", "good"], n), ["poor", "fair", "good"], True)
    frame = {
        "id": np.arange(n),
        "change": np.where(rng.random(n) < 0.1, np.nan, rng.normal(size=n)),
        "carat": np.exp(size / 2).round(2),
        "share": rng.beta(2, 1, n),
        "visits": rng.poisson(2, n),
        "grams": 25 * (160 + 20 * size).astype(int),
        "claim": rng.exponential(100, n) * (rng.random(n) < 0.5),
        "member": size > 0,
        "colour": rng.choice(np.array(["red", "=1+1", "grün", None]), n).tolist(),
        "grade": grades,
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=n), "D"),
        "site": "north",
        "mail": [f"user{i % 7}@example.org" for i in range(n)],
        "note": [f"a remark on row {i} of the table" for i in range(n)],
    }
    return pd.DataFrame(frame)
