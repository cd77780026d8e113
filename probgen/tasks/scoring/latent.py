"""A VAE's log-likelihood, as the log of the mean of p(x, z) / q(z) over draws of a proposal.

The first proposal is the guide. Rows for which that does badly get one of their own.
"""

import torch
from torch import Tensor

from probgen.chains.learned import LearnedChain
from probgen.checks import check_int
from probgen.maths.cells import Cells
from probgen.maths.weights import log_mean
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.tasks.importance import Candidates, Precision, Round, importance
from probgen.tasks.proposals.latent import LatentProposal
from probgen.tasks.scoring.rows import Scorer, Scores, of_cells

SAMPLES, REFINED_SAMPLES = 1024, 2048
PRECISION = Precision(stderr=0.03, pareto_k=0.5)  # Above that k, weights have no variance.
# A row is refined too if draws from the prior find this share of its evidence beyond the guide.
MAX_MISSED = 0.01


def likelihood(chain: LearnedChain, samples: int | None, refine: bool) -> Scorer:
    samples = SAMPLES if samples is None else check_int("samples", samples, 2)
    chunk = chunk_rows(chain)

    def run(cells: Cells, context: Tensor | None) -> Scores:
        def densities(n: int, from_prior: bool) -> Tensor:
            """Return log p(z), log q(z) and log p(x | z), shape (3, N, n)."""
            sizes = (piece.stop - piece.start for piece in pieces(n, max(1, chunk // len(cells))))
            drawn = (chain.densities(cells, context, v, from_prior=from_prior) for v in sizes)
            return torch.cat([torch.stack(piece[1:]) for piece in drawn], 1).double().mT

        def from_guide(rows: Tensor, n: int) -> Candidates:
            prior, guide, likelihood = densities(n, from_prior=False)
            log_weights = likelihood + prior - guide
            if not refine:
                return Candidates(log_weights)
            # A mode that the guide misses leaves no trace in its weights, so the prior looks.
            prior, guide, likelihood = densities(max(n // 8, 32), from_prior=True)
            beyond = likelihood + prior - guide > log_weights.amax(1, keepdim=True) + 0.1
            missed = (likelihood - log_mean(log_weights)[:, None]).exp() * beyond
            return Candidates(log_weights, suspect=missed.nan_to_num(0).mean(1) > MAX_MISSED)

        def refined(rows: Tensor, n: int) -> Candidates:
            proposal = LatentProposal(chain, cells[rows], take(context, rows))
            return Candidates(proposal.draw(n)[1].T)

        rounds = [Round(from_guide, samples), Round(refined, max(samples, REFINED_SAMPLES))]
        rows = torch.arange(len(cells), device=chain.like.device)
        value, stderr, _, k, _ = importance(rounds[: 1 + refine], rows, PRECISION)
        rounding = 4 * torch.finfo(chain.like.dtype).eps * (1 + value.abs())
        return {"value": value, "stderr": stderr.hypot(rounding), "pareto_k": k}

    # Each block of rows is encoded again for every chunk of draws, so blocks are kept short.
    return of_cells(chain, "importance", run, min(chunk // 32, 2**20 // samples))
