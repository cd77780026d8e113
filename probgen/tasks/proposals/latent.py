"""A proposal fitted to each row's posterior: a mixture of multivariate Student t components.

It works on the noise from which the guide makes the latents, where a hierarchy's curved priors are
already straightened. The components follow the natural gradient of the mixture's own ELBO (Lin,
Khan and Schmidt, 2019), which for a Gaussian posterior is a damped Newton's method. A poor fit
costs precision and never correctness: the weights use the density that was really drawn from.
"""

import copy
import math
from typing import Self

import torch
from pyro.distributions import MultivariateNormal, MultivariateStudentT
from torch import Tensor

from probgen.chains.learned import Densities, LearnedChain
from probgen.maths.cells import Cells
from probgen.runtime.chunks import chunk_rows, pieces, take

# With few latents, several components can find other modes and follow curves.
FEW_LATENTS, COMPONENTS = 8, 7
CANDIDATES = 256
ROUNDS, QUICK_ROUNDS, RATE = 20, 10, 0.6
# The guide and the prior each get this share of the draws, so no weight can be very large.
DEFENSIVE_SHARE = 1 / 16


class LatentProposal:
    """Has `means` (K, N, L) and Cholesky factors `scale_tril` (K, N, L, L)."""

    def __init__(self, chain: LearnedChain, x: Cells, context: Tensor | None) -> None:
        self.chain, self.x, self.context = chain, x, context
        self.size, self.chunk = sum(chain.latent_dims), max(1, chunk_rows(chain) // len(x))
        self.means, self.scale_tril = self._start()
        for step in range(ROUNDS):
            # The later rounds average, since curvature is noisy where there are many latents.
            self._natural_gradient_step(
                RATE if step < QUICK_ROUNDS else 1 / (step - QUICK_ROUNDS + 3)
            )

    def of(self, rows: Tensor) -> Self:
        """Return the proposal for some of the rows."""
        subset = copy.copy(self)
        subset.x, subset.context = self.x[rows], take(self.context, rows)
        subset.means, subset.scale_tril = self.means[:, rows], self.scale_tril[:, rows]
        return subset

    def draw(self, samples: int) -> tuple[Tensor, Tensor]:
        """Return about this many draws of the guide's noise, (draws, N, L), and log weights."""
        defensive = math.ceil(DEFENSIVE_SHARE * samples)
        each = (samples - 2 * defensive) // len(self.means)
        counts = self.means.new_tensor([defensive, defensive] + [each] * len(self.means))
        # Heavy tails waste more draws the more latents there are, so they get lighter.
        components = MultivariateStudentT(
            4 + self.size, self.means, self.scale_tril, validate_args=False
        )

        def weigh(densities: Densities) -> tuple[Tensor, Tensor]:
            z, prior, guide, likelihood = (v.double() for v in densities)
            sources = torch.cat(
                [prior[:, None], guide[:, None], components.log_prob(z[:, None])], 1
            )
            proposal = (sources + (counts / counts.sum()).log()[:, None]).logsumexp(1)
            return densities.z, prior + likelihood - proposal

        pairs = []
        for chunk in pieces(defensive, self.chunk):
            pairs += [weigh(self._draw(chunk.stop - chunk.start, flag)) for flag in (False, True)]
        for chunk in pieces(each, max(1, self.chunk // len(self.means))):
            pairs.append(
                weigh(self._score(components.sample((chunk.stop - chunk.start,)).flatten(0, 1)))
            )
        return torch.cat([z for z, _ in pairs]), torch.cat([weights for _, weights in pairs])

    def _start(self) -> tuple[Tensor, Tensor]:
        """Put a component on the guide, and any others on likely draws of it and the prior."""
        components, n = (
            (COMPONENTS, CANDIDATES) if self.size <= FEW_LATENTS else (1, CANDIDATES // 8)
        )
        sizes = [chunk.stop - chunk.start for chunk in pieces(n, self.chunk)]
        batches = [self._draw(size, flag) for flag in (False, True) for size in sizes]
        z, prior, guide, likelihood = (torch.cat(v).double() for v in zip(*batches, strict=True))
        # Draws by their weights, without replacement: the largest log weights plus Gumbel noise.
        keys = (prior + likelihood - torch.logaddexp(prior, guide)).nan_to_num(-math.inf)
        best = (
            (keys - torch.empty_like(keys).exponential_().log()).topk(components - 1, dim=0).indices
        )
        means = torch.cat([torch.zeros_like(z[:1]), z.take_along_dim(best[..., None], 0)])
        self.prior_scales = z[n:].std(0).nan_to_num(1).clamp(1e-6, 1e6)
        scales = self.prior_scales.clamp(max=1)
        return means.nan_to_num(0), scales.diag_embed().expand(components, -1, -1, -1)

    def _natural_gradient_step(self, rate: float) -> None:
        """Move each component by the gradient and curvature at its draws, in its own axes."""
        # Antithetic pairs along random orthogonal axes have exactly the component's moments.
        rotations = max(1, 8 // self.size)
        axes = torch.linalg.qr(self.means.new_empty(rotations, self.size, self.size).normal_()).Q
        eps = math.sqrt(self.size) * torch.cat([axes, -axes]).flatten(0, 1)
        z = self.means + torch.einsum("knij,sj->skni", self.scale_tril, eps)
        step = max(1, self.chunk // len(self.means))
        gradients = torch.cat([self._gradient(z[chunk]) for chunk in pieces(len(z), step)])
        gradients = torch.einsum("knij,skni->sknj", self.scale_tril, gradients).nan_to_num(0, 0, 0)

        curvature = -torch.einsum("skni,sj->knij", gradients, eps) / len(eps)
        gains, directions = torch.linalg.eigh((curvature + curvature.mT) / 2)
        # Where the density curves upwards, a component widens, but only so fast.
        change = directions * (1 + rate * gains).clamp(min=0.25).rsqrt()[..., None, :]
        scale_tril = self.scale_tril @ change
        move = rate * (scale_tril @ change.mT @ gradients.mean(0)[..., None])[..., 0]
        reach = math.sqrt(self.size)  # The prior's own radius.
        self.means = self.means + move * (
            reach / (move / self.prior_scales).norm(dim=-1, keepdim=True)
        ).clamp(max=1)
        upper = torch.linalg.qr(scale_tril.mT).R
        self.scale_tril = upper.mT * upper.diagonal(dim1=-2, dim2=-1).sign()[..., None, :]

    def _gradient(self, z: Tensor) -> Tensor:
        """Return the gradient of log p(x, z) - log mixture(z), at each component's own draws."""
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            flat = z.flatten(0, 1)
            densities = self._score(flat)
            components = MultivariateNormal(
                self.means, scale_tril=self.scale_tril, validate_args=False
            )
            gap = (
                densities.prior
                + densities.likelihood
                - components.log_prob(flat[:, None]).logsumexp(1)
            )
            return torch.autograd.grad(gap.sum(), z)[0]

    def _draw(self, n: int, from_prior: bool) -> Densities:
        return self.chain.densities(self.x, self.context, n, from_prior=from_prior, as_noise=True)

    def _score(self, z: Tensor) -> Densities:
        return self.chain.densities(self.x, self.context, z.to(self.chain.like), as_noise=True)
