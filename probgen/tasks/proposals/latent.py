"""A proposal fitted to each row's posterior: a mixture of correlated, heavy-tailed parts.

It works on the noise from which the guide makes the latents, where a hierarchy's curved priors are
already straightened. The parts follow the natural gradient of the mixture's own bound (Lin, Khan
and Schmidt, 2019), which for a Gaussian posterior is a damped Newton's method. A poor fit costs
precision and never correctness: the weights use the density that was really drawn from.
"""

import copy
import math
from typing import Self

import torch
from pyro.distributions import MultivariateNormal, MultivariateStudentT
from torch import Tensor

from probgen.chains.learned import Densities, LearnedChain
from probgen.maths.region import Cells
from probgen.runtime.chunks import chunk_rows, pieces, take

# With few latents, several parts can find other modes and follow curves. With many, they cannot.
FEW_LATENTS, PARTS = 8, 7
CANDIDATES = 256
ROUNDS, QUICK_ROUNDS, RATE = 20, 10, 0.6
# The guide and the prior each get this share of the draws, so no weight can be very large.
DEFENCE = 1 / 16


class Proposal:
    """Parts with means (parts, N, L) and roots of their covariances (parts, N, L, L)."""

    def __init__(self, chain: LearnedChain, x: Cells, context: Tensor | None) -> None:
        self.chain, self.x, self.context = chain, x, context
        self.size, self.chunk = sum(chain.latent_dims), max(1, chunk_rows(chain) // len(x))
        self.means, self.roots = self._start()
        for turn in range(ROUNDS):
            # The later rounds average, since curvature is noisy where there are many latents.
            self._improve(RATE if turn < QUICK_ROUNDS else 1 / (turn - QUICK_ROUNDS + 3))

    def of(self, rows: Tensor) -> Self:
        """Return the proposal for some of the rows."""
        some = copy.copy(self)
        some.x, some.context = self.x[rows], take(self.context, rows)
        some.means, some.roots = self.means[:, rows], self.roots[:, rows]
        return some

    def draw(self, samples: int) -> tuple[Tensor, Tensor]:
        """Return about this many draws of the guide's noise, (draws, N, L), and log weights."""
        guarded = math.ceil(DEFENCE * samples)
        each = (samples - 2 * guarded) // len(self.means)
        counts = self.means.new_tensor([guarded, guarded] + [each] * len(self.means))
        # Heavy tails waste more draws the more latents there are, so they get lighter.
        parts = MultivariateStudentT(4 + self.size, self.means, self.roots, validate_args=False)

        def weigh(found: Densities) -> tuple[Tensor, Tensor]:
            z, prior, guide, likelihood = (v.double() for v in found)
            sources = torch.cat([prior[:, None], guide[:, None], parts.log_prob(z[:, None])], 1)
            proposal = (sources + (counts / counts.sum()).log()[:, None]).logsumexp(1)
            return found.z, prior + likelihood - proposal

        pairs = []
        for some in pieces(guarded, self.chunk):
            pairs += [weigh(self._draw(some.stop - some.start, flag)) for flag in (False, True)]
        for some in pieces(each, max(1, self.chunk // len(self.means))):
            pairs.append(weigh(self._score(parts.sample((some.stop - some.start,)).flatten(0, 1))))
        return torch.cat([z for z, _ in pairs]), torch.cat([weights for _, weights in pairs])

    def _start(self) -> tuple[Tensor, Tensor]:
        """Put one part on the guide, and any others on promising draws of it and of the prior."""
        parts, n = (PARTS, CANDIDATES) if self.size <= FEW_LATENTS else (1, CANDIDATES // 8)
        sizes = [some.stop - some.start for some in pieces(n, self.chunk)]
        batches = [self._draw(size, flag) for flag in (False, True) for size in sizes]
        z, prior, guide, likelihood = (torch.cat(v).double() for v in zip(*batches, strict=True))
        # Draws by their weights, without replacement: the largest log weights plus Gumbel noise.
        keys = (prior + likelihood - torch.logaddexp(prior, guide)).nan_to_num(-math.inf)
        best = (keys - torch.empty_like(keys).exponential_().log()).topk(parts - 1, dim=0).indices
        means = torch.cat([torch.zeros_like(z[:1]), z.take_along_dim(best[..., None], 0)])
        self.prior_scales = z[n:].std(0).nan_to_num(1).clamp(1e-6, 1e6)
        scales = self.prior_scales.clamp(max=1)
        return means.nan_to_num(0), scales.diag_embed().expand(parts, -1, -1, -1)

    def _improve(self, rate: float) -> None:
        """Move each part by the slope and curvature that its draws see, in its own coordinates."""
        # Pairs of opposite draws along random orthogonal axes have exactly the part's moments.
        turns = max(1, 8 // self.size)
        axes = torch.linalg.qr(self.means.new_empty(turns, self.size, self.size).normal_()).Q
        eps = math.sqrt(self.size) * torch.cat([axes, -axes]).flatten(0, 1)
        z = self.means + torch.einsum("knij,sj->skni", self.roots, eps)
        step = max(1, self.chunk // len(self.means))
        slopes = torch.cat([self._slope(z[some]) for some in pieces(len(z), step)])
        slopes = torch.einsum("knij,skni->sknj", self.roots, slopes).nan_to_num(0, 0, 0)

        bend = -torch.einsum("skni,sj->knij", slopes, eps) / len(eps)
        gains, directions = torch.linalg.eigh((bend + bend.mT) / 2)
        # Where the density curves upwards, a part widens, but only so fast.
        change = directions * (1 + rate * gains).clamp(min=0.25).rsqrt()[..., None, :]
        roots = self.roots @ change
        move = rate * (roots @ change.mT @ slopes.mean(0)[..., None])[..., 0]
        reach = math.sqrt(self.size)  # The prior's own radius.
        self.means = self.means + move * (
            reach / (move / self.prior_scales).norm(dim=-1, keepdim=True)
        ).clamp(max=1)
        upper = torch.linalg.qr(roots.mT).R
        self.roots = upper.mT * upper.diagonal(dim1=-2, dim2=-1).sign()[..., None, :]

    def _slope(self, z: Tensor) -> Tensor:
        """Return the gradient of log p(x, z) - log mixture(z), at each part's own draws."""
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            flat = z.flatten(0, 1)
            found = self._score(flat)
            parts = MultivariateNormal(self.means, scale_tril=self.roots, validate_args=False)
            gap = found.prior + found.likelihood - parts.log_prob(flat[:, None]).logsumexp(1)
            return torch.autograd.grad(gap.sum(), z)[0]

    def _draw(self, n: int, from_prior: bool) -> Densities:
        return self.chain.densities(self.x, self.context, n, from_prior=from_prior, as_noise=True)

    def _score(self, z: Tensor) -> Densities:
        return self.chain.densities(self.x, self.context, z.to(self.chain.like), as_noise=True)
