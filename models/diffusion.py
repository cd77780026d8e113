"""A diffusion chain for points in the plane, short enough to train with every latent explicit."""

import torch
from sklearn.datasets import make_moons
from torch import Tensor

import probgen


def load(device: str = "cpu") -> tuple[Tensor, Tensor]:
    """Return 2000 points on two half-moons to train on, and 500 held out."""
    points, _ = make_moons(2500, noise=0.08, random_state=0)
    train, test = torch.tensor(points, dtype=torch.float32, device=device).split(2000)
    return train, test


def build(data: Tensor, timesteps: int = 30) -> probgen.DDPM:
    """Return an untrained model in the data's units, with sites x_<T>, ..., x_1 and x_0.

    With the bridge's variance, each step's KL is exactly a weight times the noise loss.
    """
    schedule = probgen.Schedule.cosine(timesteps)
    return probgen.DDPM.from_data(data, schedule=schedule, variance="posterior", width=64)
