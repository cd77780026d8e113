"""The chain of a VAE: Gaussian levels, with a learned guide.

The encoder reads x once and gives a Gaussian for every level. The top level's is the guide
there. Below, the guide is the product of the encoder's Gaussian and the level's prior, as in a
ladder VAE (Sonderby et al., 2016); the exact posterior of a linear hierarchy has that form.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from probgen.chains.chain import Chain
from probgen.chains.latents import normal
from probgen.chains.observation import Observation, log_likelihood
from probgen.data.codec import Codec
from probgen.data.context import ContextCodec
from probgen.maths import gaussian
from probgen.maths.cells import Cells
from probgen.maths.likelihoods import Gaussian
from probgen.networks.calling import Network, call
from probgen.networks.mlp import MLPDecoder, MLPGaussian, zeroed

MIN_NOISE = 1e-5  # The least variance of a factor model's cell that float32 networks resolve.

Moments = tuple[Tensor, ...]  # A mean and a log-variance.


class Terms(NamedTuple):
    """One draw of the bound's terms, per row: bound = reconstruction - prior - sum(levels)."""

    reconstruction: Tensor
    prior: Tensor
    levels: list[Tensor]  # The KL of z_1, z_2, ..., z_{L-1}.


class Densities(NamedTuple):
    """Latents, all levels side by side with z_1 first, and their log densities."""

    z: Tensor
    prior: Tensor
    guide: Tensor
    likelihood: Tensor


class LearnedChain(Chain):
    """Levels of sizes `latent_dims`, from the one next to the data upwards."""

    observed_site = "x"
    takes_boxes = True

    def __init__(
        self,
        codec: Codec,
        contexts: ContextCodec,
        latent_dims: tuple[int, ...],
        encoder: Network,
        decoder: Network,
        priors: Sequence[nn.Module],
        scale: float | None,
        beta: float,
    ) -> None:
        super().__init__(codec, contexts, len(latent_dims), beta)
        self.latent_dims, self.fixed_scale = latent_dims, scale
        self.encoder, self.decoder, self.priors = encoder, decoder, nn.ModuleList(priors)
        learned = codec.likelihood.has_scale and scale is None
        # A tenth of the data's spread. From a wide start, a VAE often settles on ignoring its
        # latents and calling everything noise.
        self.log_scale = nn.Parameter(torch.full(codec.shape, math.log(0.1))) if learned else None

    def site(self, level: int) -> str:
        return f"z_{level}"

    def p_top(self) -> TorchDistribution:
        zeros = self.like.new_zeros(self.latent_dims[-1])
        return _distribution((zeros, zeros))

    def p_level(self, level: int, above: Tensor, context: Tensor | None) -> TorchDistribution:
        return _distribution(self._prior(level, above, context))

    def p_data(self, z_1: Tensor, context: Tensor | None) -> Observation:
        return Observation(self.codec, self._decode(z_1, context), self.decoder_log_scale())

    def q_evidence(self, cells: Cells, context: Tensor | None) -> list[Moments]:
        n, shape = len(self.shape), (sum(self.latent_dims),)
        seen = cells.middle.to(self.like.dtype)
        both = call(self.encoder, "encoder", seen, n, None, context, shape=shape, pair=True)
        if self.depth == 1:
            return [both]
        return list(zip(*(part.split(self.latent_dims, -1) for part in both), strict=True))

    def q_level(
        self, level: int, above: Tensor | None, evidence: list[Moments], context: Tensor | None
    ) -> TorchDistribution:
        if above is None:
            return _distribution(evidence[-1])
        prior = self._prior(level, above, context)
        return _distribution(gaussian.product(*prior, *evidence[level - 1]))

    def terms(self, cells: Cells, context: Tensor | None, draws: int | None = None) -> Terms:
        """Draw from the guide, and return the bound's terms with every KL in closed form.

        Each has shape (N,), or (draws, N) for several draws that share one encoding.
        """
        evidence = self.q_evidence(cells, context)
        q = evidence[-1] if draws is None else tuple(v.expand(draws, -1, -1) for v in evidence[-1])
        top, z, levels = gaussian.standard_kl(*q).sum(-1), _draw(q), list[Tensor]()
        for level in range(self.depth - 1, 0, -1):
            p = self._prior(level, z, context)
            q = gaussian.product(*p, *evidence[level - 1])
            levels.insert(0, gaussian.kl(*q, *p).sum(-1))
            z = _draw(q)
        loc = self._decode(z, context)
        return Terms(log_likelihood(self.codec, cells, loc, self.decoder_log_scale()), top, levels)

    def cost(self, cells: Cells, context: Tensor | None) -> Tensor:
        reconstruction, prior, levels = self.terms(cells, context)
        kl = sum(levels, prior)
        return (kl if self.beta == 1 else self.beta * kl) - reconstruction

    def densities(
        self,
        cells: Cells,
        context: Tensor | None,
        z: Tensor | int,
        *,
        from_prior: bool = False,
        as_noise: bool = False,
    ) -> Densities:
        """Score latents of shape (draws, N, size), or that many fresh draws for each row.

        With `as_noise`, latents and their densities are those of the standard normal noise from
        which the guide makes them.
        """
        evidence, levels, noises = self.q_evidence(cells, context), list[Tensor](), list[Tensor]()
        given = z.split(self.latent_dims, -1) if isinstance(z, Tensor) else None
        shape = (len(z) if isinstance(z, Tensor) else z, len(cells), -1)
        log_p = log_q = self.like.new_zeros(())
        for level in range(self.depth, 0, -1):
            q = evidence[level - 1]
            p = self._prior(level, levels[0], context) if levels else (torch.zeros_like(q[0]),) * 2
            q = gaussian.product(*p, *q) if levels else q
            law = tuple(v.expand(shape) for v in (p if from_prior else q))
            if given is None:
                levels.insert(0, _draw(law))
                if as_noise:
                    noises.insert(0, (levels[0] - q[0]) * (-q[1] / 2).exp())
            else:
                noises.insert(0, given[level - 1])
                levels.insert(0, q[0] + (q[1] / 2).exp() * noises[0] if as_noise else noises[0])
            if as_noise:
                jacobian = q[1].sum(-1) / 2
                log_p, log_q = log_p + jacobian, log_q + jacobian
            log_p, log_q = log_p + _log_prob(p, levels[0]), log_q + _log_prob(q, levels[0])
        loc = self._decode(levels[0], context)
        likelihood = log_likelihood(self.codec, cells, loc, self.decoder_log_scale())
        z = torch.cat(noises if as_noise else levels, -1)
        return Densities(z, log_p, log_q, likelihood)

    def lowest(self, cells: Cells, context: Tensor | None, noise: Tensor) -> Tensor:
        """Return the z_1 that the guide makes of the noise that `densities` returns."""
        evidence, z = self.q_evidence(cells, context), None
        for level, eps in reversed(list(enumerate(noise.split(self.latent_dims, -1), 1))):
            q = self.q_level(level, z, evidence, context)
            z = q.mean + q.stddev * eps
        assert z is not None
        return z

    def weighted_cost(self, cells: Cells, context: Tensor | None, draws: int) -> Tensor:
        """Return one draw per row of minus the importance-weighted bound (Burda et al., 2016)."""
        _, prior, guide, likelihood = self.densities(cells, context, draws)
        return math.log(draws) - (likelihood + self.beta * (prior - guide)).logsumexp(0)

    @property
    def holds_gaussians(self) -> bool:
        """Whether `become_gaussian` works."""
        networks = (self.encoder, self.decoder, *self.priors)
        built_in = all(isinstance(network, MLPGaussian | MLPDecoder) for network in networks)
        return built_in and self.log_scale is not None and self.beta == 1

    @torch.no_grad()
    def become_gaussian(self, law: gaussian.LinearGaussian) -> gaussian.LinearGaussian:
        """It is a factor model of z_1, with the exact guide for whole rows. Higher levels idle."""
        assert self.log_scale is not None
        encoder, decoder, *priors = (n.mlp for n in (self.encoder, self.decoder, *self.priors))  # type: ignore[union-attr]
        size, free = self.latent_dims[0], self.codec.free.cpu()
        cells = torch.eye(len(free), device="cpu").double()[free]
        loadings, noise = law.factors(size)
        noise = noise.clamp(min=MIN_NOISE)
        decoder.become_linear(torch.cat([loadings, law.slopes]) @ cells, law.intercept @ cells)
        self.log_scale.copy_(noise.log() / 2 @ cells)

        # Below the top, the guide brings in the prior's share of the precision by itself.
        precision = (loadings.square() / noise).sum(1) + (1 if self.depth == 1 else 1e-6)
        gain = (loadings / noise).T / precision
        matrix = gain.new_zeros(len(free) + len(law.slopes), 2, sum(self.latent_dims))
        shift = torch.zeros_like(matrix[0])
        matrix[:, 0, :size] = torch.cat([cells.T, -law.slopes]) @ gain
        shift[0, :size], shift[1, :size] = -law.intercept @ gain, -precision.log()
        shift[1, size : -self.latent_dims[-1]] = math.log(1e6)
        encoder.become_linear(matrix.flatten(1), shift.flatten())
        for prior in priors:
            zeroed(prior.last)
        return law._replace(covariance=loadings.T @ loadings + noise.diag())

    def weights(self, *, of_guide: bool) -> Iterator[tuple[str, nn.Parameter]]:
        parts = ("encoder.", "priors.") if of_guide else ("decoder.", "priors.", "log_scale")
        named = self.named_parameters(remove_duplicate=False)
        return ((name, p) for name, p in named if name.startswith(parts))

    def finest_scale(self) -> float:
        scales, free = self.decoder_log_scale().detach().exp(), self.codec.mask
        scales = scales if free is None or not scales.numel() else scales[free]
        return float(scales.min()) if scales.numel() else math.inf

    def decoder_log_scale(self) -> Tensor:
        """Return the log of the decoder's scale in internal coordinates (empty if it has none)."""
        if self.log_scale is not None:
            return self.log_scale
        if self.fixed_scale is None:
            return self.like
        return (math.log(self.fixed_scale) - self.codec.standardization.log_scale).to(
            self.like.dtype
        )

    def _prior(self, level: int, above: Tensor, context: Tensor | None) -> Moments:
        network, shape = self.priors[level - 1], (self.latent_dims[level - 1],)
        role = f"prior of level {level}"
        return call(network, role, above, 1, None, context, shape=shape, pair=True)

    def _decode(self, z_1: Tensor, context: Tensor | None) -> Tensor:
        return call(self.decoder, "decoder", z_1, 1, None, context, shape=self.shape)[0]


def _distribution(moments: Moments) -> TorchDistribution:
    mean, logvar = moments
    return normal(mean, (logvar / 2).exp(), 1)


def _log_prob(moments: Moments, z: Tensor) -> Tensor:
    mean, logvar = moments
    return Gaussian().log_prob(z, mean, logvar / 2).sum(-1)


def _draw(moments: Moments) -> Tensor:
    mean, logvar = moments
    return torch.addcmul(mean, (logvar / 2).exp(), torch.randn_like(mean))
