"""Weighing a mixture's conditional draws by a diffusion's density over the mixture's own."""

import math

import torch
from torch import Tensor

from probgen.chains.diffusion import DiffusionChain
from probgen.chains.observation import log_likelihood
from probgen.maths.cells import Cells
from probgen.maths.weights import effective_size
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.runtime.devices import multiply_adds
from probgen.tasks.importance import Candidates
from probgen.tasks.proposals.mixture import MixtureProposal, flattened
from probgen.tasks.scoring.flow import PROBES, Flow

CALLS = 16  # Of the network, in a solution of the flow.
# The pilot has this many candidates for each of as many rows, or fewer rows beyond this work.
PILOT, PILOT_WORK = 24, 2e11
NORMAL_IQR = 1.349


class Reweighting:
    def __init__(self, chain: DiffusionChain, proposal: MixtureProposal) -> None:
        self.chain, self.proposal = chain, proposal
        self.flow, self.base_flow = (Flow(chain, None, alone=alone) for alone in (False, True))

    def candidates(self, x: Tensor, context: Tensor | None, n: int) -> Candidates:
        points, offset, *_ = self.proposal(x, context, n)
        flat, given = flattened(self.chain, points, context)
        chunks = pieces(len(flat), chunk_rows(self.chain) // 2)
        density = torch.cat([self._log_density(flat[rows], take(given, rows)) for rows in chunks])
        return Candidates(density.view(offset.shape) + offset, points)

    def pilot(self, contexts: Tensor | None) -> tuple[float, float]:
        """Return the chi-square divergence and the log weights' variance, with no cell given."""
        chain = self.chain
        work = PILOT * 2 * CALLS * min(chain.codec.dim, PROBES) * multiply_adds(chain)
        rows = int(min(PILOT, max(1, PILOT_WORK // (work + 1))))
        blank = chain.like.new_full((rows, *chain.shape), math.nan)
        if contexts is not None:
            contexts = contexts[torch.arange(rows, device="cpu") * len(contexts) // rows]
        encoded = chain.contexts.encode(contexts, chain.like)
        log_weights = self.candidates(blank, encoded, PILOT).log_weights
        low, high = log_weights.quantile(0.25, 1), log_weights.quantile(0.75, 1)
        chi_square = (PILOT / effective_size(log_weights)).mean() - 1
        return float(chi_square), float(((high - low) / NORMAL_IQR).square().mean())

    def _log_density(self, x: Tensor, context: Tensor | None) -> Tensor:
        """Return the flow's log density, or the log of an unbiased estimate of the chain's."""
        chain = self.chain
        if chain.flows:
            seed = int(torch.randint(2**62, (), device="cpu"))  # So that both take the same probes.
            density = self.flow.coarsely(x, context, CALLS, seed)
            if not chain.base.fitted:
                return density
            # So few calls miss a sharp mixture by nats, and by as much without the network.
            exact = chain.base.law(context).log_prob(x.double())
            return density + exact - self.base_flow.coarsely(x, context, CALLS, seed)
        z, total = None, x.new_zeros(len(x), dtype=torch.float64)
        for level in range(chain.depth, 0, -1):
            p = chain.p_top() if z is None else chain.p_level(level, z, context)
            q = chain.q_level(level, z, x, context)
            z = q.sample()
            total += p.log_prob(z) - q.log_prob(z)
        assert z is not None
        decoder = chain.p_data(z, context).internal
        return total + log_likelihood(chain.codec, Cells.points(x), *decoder)
