"""Models whose density, posterior or best denoiser is known exactly. All work in float64."""

from typing import Any

import pyro
import torch
from pyro.distributions import MultivariateNormal, Normal
from torch import Tensor

from probgen.api.ddpm import DDPM
from probgen.api.vae import VAE
from probgen.checks import check_int, one_of, positive
from probgen.data.arrays import as_tensor, check_finite
from probgen.maths.mixture import EigenMixture
from probgen.maths.prediction import PREDICTIONS, blend
from probgen.maths.schedule import Schedule
from probgen.networks.calling import Network
from probgen.seeding import seeded


class LinearGaussian:
    """z ~ N(0, I) and x ~ N(weight @ z + bias, scale^2 I), with weight of shape (D, L)."""

    def __init__(self, weight: Any, bias: Any = 0.0, scale: float = 1.0) -> None:
        self.weight, self.scale = _numbers(weight, "weight"), positive("scale", scale)
        bias = _numbers(bias, "bias")
        if self.weight.ndim != 2 or bias.shape not in ((), self.weight.shape[:1]):
            raise ValueError(
                f"weight needs shape (D, L), and bias one number or D of them, got shapes "
                f"{tuple(self.weight.shape)} and {tuple(bias.shape)}."
            )
        self.dim, self.latent_dim = self.weight.shape
        self.bias = bias.expand(self.dim)
        self._precision = _eye(self.latent_dim) + self.weight.T @ self.weight / self.scale**2

    def __repr__(self) -> str:
        return f"LinearGaussian({self.weight.tolist()}, {self.bias.tolist()}, {self.scale})"

    def log_prob(self, x: Any) -> Tensor:
        """Return log p(x) for rows (N, D)."""
        return self._marginal().log_prob(_rows(x, self.dim))

    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        with seeded(seed):
            return self._marginal().sample(torch.Size([check_int("n", n)]))

    def posterior(self, x: Any) -> MultivariateNormal:
        """Return p(z | x) for rows (N, D)."""
        information = (_rows(x, self.dim) - self.bias) @ self.weight / self.scale**2
        mean = torch.linalg.solve(self._precision, information.T).T
        return MultivariateNormal(mean, precision_matrix=self._precision)

    def model(self, x: Any) -> None:
        """The Pyro model, with the sites "z" and "x" in the plate "rows"."""
        x = _rows(x, self.dim)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", Normal(x.new_zeros(self.latent_dim), 1).to_event(1))
            pyro.sample("x", Normal(self._decode(z), self.scale).to_event(1), obs=x)

    def guide(self, x: Any) -> None:
        """The Pyro guide that is the exact posterior."""
        with pyro.plate("rows", len(x)):
            pyro.sample("z", self.posterior(x))

    def vae(self) -> VAE:
        """Return this model as a VAE, with the best guide that has a diagonal covariance.

        Its bound is exactly log p(x) if the columns of `weight` are orthogonal.
        """

        def encode(x: Tensor) -> tuple[Tensor, Tensor]:
            mean = self.posterior(x).mean
            return mean, -self._precision.diagonal().log().expand_as(mean)

        networks = {"encoder": encode, "decoder": self._decode}
        return VAE((self.dim,), self.latent_dim, scale=self.scale, **networks).double()

    def _decode(self, z: Tensor) -> Tensor:
        return z @ self.weight.T + self.bias

    def _marginal(self) -> MultivariateNormal:
        covariance = self.weight @ self.weight.T + self.scale**2 * _eye(self.dim)
        return MultivariateNormal(self.bias, covariance)


class GaussianMixture:
    """K Gaussians in D dimensions: weights (K,), means (K, D) and covariances (K, D, D)."""

    def __init__(self, weights: Any, means: Any, covariances: Any) -> None:
        weights, self.means = _numbers(weights, "weights"), _numbers(means, "means")
        self.covariances = _numbers(covariances, "covariances")
        shapes = [tuple(v.shape) for v in (weights, self.means, self.covariances)]
        K, self.dim = weights.numel(), torch.atleast_1d(self.means).shape[-1]
        if shapes != [(K,), (K, self.dim), (K, self.dim, self.dim)]:
            raise ValueError(
                "weights, means and covariances need shapes (K,), (K, D) and (K, D, D), got "
                f"{', '.join(map(str, shapes))}."
            )
        self._mixture = EigenMixture.of(weights, self.means, self.covariances)
        symmetric = torch.allclose(self.covariances, self.covariances.mT)
        if not (symmetric and (weights > 0).all() and (self._mixture.variances > 0).all()):
            raise ValueError(
                "Each weight must be above zero, and each covariance symmetric and positive "
                "definite. For a point mass, use a tiny variance."
            )
        self.weights = weights / weights.sum()

    def __repr__(self) -> str:
        lists = (v.tolist() for v in (self.weights, self.means, self.covariances))
        return f"GaussianMixture({', '.join(map(str, lists))})"

    def log_prob(self, x: Any) -> Tensor:
        """Return log p(x) for rows (N, D)."""
        return self._mixture.log_prob(_rows(x, self.dim))

    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        with seeded(seed):
            return self._mixture.sample(check_int("n", n))

    def denoiser(self, schedule: Schedule, prediction: str = "noise") -> Network:
        """Return the optimal `network(x_t, t)`: the posterior mean of the target given x_t."""
        one_of("prediction", prediction, PREDICTIONS)

        def network(x_t: Tensor, t: Any) -> Tensor:
            at = blend(schedule, prediction, schedule.steps(t, 0, x_t.device)[..., None])
            mixture = EigenMixture(*(v.to(x_t.device) for v in self._mixture))
            return mixture.denoise(x_t.double(), at).to(x_t.dtype)

        return network

    def ddpm(self, schedule: Schedule | None = None, **options: Any) -> DDPM:
        """Return the DDPM whose network is `denoiser`. Options go to its constructor."""
        schedule = Schedule.cosine() if schedule is None else schedule
        network = self.denoiser(schedule, options.setdefault("prediction", "noise"))
        return DDPM((self.dim,), schedule, network=network, **options).double()


def _numbers(values: Any, what: str) -> Tensor:
    numbers = as_tensor(values, what).double()
    check_finite(numbers, what)
    return numbers


def _rows(x: Any, dim: int) -> Tensor:
    rows = _numbers(x, "x")
    if rows.shape[1:] != (dim,):
        raise ValueError(f"x has shape {tuple(rows.shape)}, but needs rows first: (N, {dim}).")
    return rows


def _eye(size: int) -> Tensor:
    return torch.eye(size, dtype=torch.float64)
