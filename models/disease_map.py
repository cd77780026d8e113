"""Disease mapping, with a spatial prior or a VAE that has learned it (Semenova et al., 2022)."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor


class Districts(NamedTuple):
    neighbours: Tensor  # (n, n), 0 or 1.
    expected: Tensor
    covariate: Tensor  # Standardised.
    cases: Tensor | None


def load(folder: str | None = None) -> Districts:
    """Read scotland_lip.csv and adjacency.csv, or simulate 56 districts on a grid."""
    if folder is None:
        return simulate()
    table, pairs = (pd.read_csv(Path(folder) / f) for f in ("scotland_lip.csv", "adjacency.csv"))
    columns = (
        pairs,
        table.expected,
        (table.aff - table.aff.mean()) / table.aff.std(),
        table.observed,
    )
    return Districts(*(torch.tensor(v.to_numpy(), dtype=torch.float32) for v in columns))


def simulate() -> Districts:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        places = torch.cartesian_prod(torch.arange(7.0), torch.arange(8.0))
        neighbours = (torch.cdist(places, places, p=1) == 1).float()
        blank = Districts(neighbours, (2 + 0.7 * torch.randn(56)).exp(), torch.randn(56), None)
        truth = {"level": 0.0, "slope": 0.3, "scale": 1.0}
        fixed = pyro.condition(model, {name: torch.tensor(v) for name, v in truth.items()})
        return blank._replace(cases=fixed(Autoregression(neighbours).prior, blank))


class Autoregression:
    """The exact prior: Gaussian with precision D - alpha W, for an unknown alpha."""

    def __init__(self, neighbours: Tensor) -> None:
        root = neighbours.sum(1).rsqrt()
        self.values, axes = torch.linalg.eigh(root[:, None] * neighbours * root)
        self.axes, self.alpha = root[:, None] * axes, dist.Uniform(0.4, 0.99)

    def field(self, alpha: Tensor, noise: Tensor) -> Tensor:
        return (noise * (1 - alpha[..., None] * self.values).rsqrt()) @ self.axes.T

    def sample(self, n: int) -> Tensor:
        return self.field(self.alpha.sample((n,)), torch.randn(n, len(self.values)))

    def prior(self, name: str) -> Tensor:
        noise = pyro.sample("white", dist.Normal(0 * self.values, 1).to_event(1))
        return pyro.deterministic(name, self.field(pyro.sample("alpha", self.alpha), noise), 1)


def model(prior, data: Districts) -> Tensor:
    """Poisson counts around the expected ones. `prior(name)` draws the spatial effect."""
    level = pyro.sample("level", dist.Normal(0.0, 1.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    log_risk = level + slope * data.covariate + scale * prior("effect")
    with pyro.plate("district", len(log_risk)):
        pyro.deterministic("log_risk", log_risk, event_dim=0)
        return pyro.sample("cases", dist.Poisson(data.expected * log_risk.exp()), obs=data.cases)
