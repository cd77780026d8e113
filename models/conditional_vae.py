"""A VAE for the digits given their labels: p(x | label), with the built-in networks."""

import probgen
from models.digits import LEVELS, SHAPE


def build(latent_dim: int = 8) -> probgen.VAE:
    """Return an untrained model. Every call then takes the labels as its `context`."""
    return probgen.VAE(SHAPE, latent_dim, likelihood="discretized", levels=LEVELS, classes=10)
