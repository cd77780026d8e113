"""A VAE for the digits, with networks of our own in place of the built-in ones."""

from torch import Tensor, nn

import probgen
from models.digits import LEVELS, SHAPE


class Encoder(nn.Module):
    """Maps an image to the mean and log-variance of q(z | x)."""

    def __init__(self, latent_dim: int, hidden: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(64, hidden), nn.SiLU(), nn.Linear(hidden, 2 * latent_dim)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.layers(x).chunk(2, -1)


def build(latent_dim: int = 10, hidden: int = 128) -> probgen.VAE:
    """Return an untrained model. Its decoder gives each pixel's mean, before rounding."""
    decoder = nn.Sequential(
        nn.Linear(latent_dim, hidden), nn.SiLU(), nn.Linear(hidden, 64), nn.Unflatten(1, SHAPE)
    )
    return probgen.VAE(
        SHAPE,
        latent_dim,
        likelihood="discretized",
        levels=LEVELS,
        encoder=Encoder(latent_dim, hidden),
        decoder=decoder,
    )
