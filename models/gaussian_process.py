"""A Gaussian process on 400 points with an unknown length scale, and a VAE in its place."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

GRID = torch.linspace(0, 1, 400, dtype=torch.float64)
NOISE = 0.2
LOG_LENGTH = dist.Uniform(-2.5, -0.7)  # Lengths from 0.08 to 0.5.


def root(log_length: Tensor) -> Tensor:
    """Return the Cholesky factor of the squared-exponential kernel."""
    kernel = (-(((GRID[:, None] - GRID) / log_length.exp()) ** 2) / 2).exp()
    return torch.linalg.cholesky(kernel + 1e-6 * torch.eye(len(GRID)))


def simulate(lengths: int, each: int) -> tuple[Tensor, Tensor]:
    """Return curves from the prior, and the log of each one's length scale."""
    log_lengths = LOG_LENGTH.sample((lengths,))
    curves = [torch.randn(each, len(GRID)) @ root(v).float().T for v in log_lengths]
    return torch.cat(curves), log_lengths.repeat_interleave(each)


def exact_prior(name: str, log_length: Tensor) -> Tensor:
    noise = pyro.sample("white", dist.Normal(torch.zeros(len(GRID)), 1).to_event(1))
    return pyro.deterministic(name, (root(log_length) @ noise.double()).float(), 1)


def model(prior, places: Tensor, y: Tensor | None = None) -> None:
    """`prior(name, log_length)` draws the curve, of which some places are seen with noise."""
    curve = prior("curve", pyro.sample("log_length", LOG_LENGTH))
    with pyro.plate("seen", len(places)):
        pyro.sample("y", dist.Normal(curve[places], NOISE), obs=y)


def exact_posterior(places: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the curve's posterior mean and standard deviation, by quadrature over the length."""
    found = []
    for log_length in torch.linspace(LOG_LENGTH.low, LOG_LENGTH.high, 60):
        kernel = root(log_length) @ root(log_length).T
        seen = kernel[places][:, places] + NOISE**2 * torch.eye(len(places))
        gain = kernel[:, places] @ seen.inverse()
        mean, variance = gain @ y.double(), kernel.diag() - (gain * kernel[:, places]).sum(1)
        evidence = dist.MultivariateNormal(0 * seen[0], seen).log_prob(y.double())
        found.append((evidence, mean, variance + mean**2))
    evidence, means, squares = map(torch.stack, zip(*found, strict=True))
    mean = evidence.softmax(0) @ means
    return mean.float(), (evidence.softmax(0) @ squares - mean**2).sqrt().float()
