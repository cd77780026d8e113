"""A diffusion's score for rows that may be boxes, from its score at points within them."""

from typing import Any

import torch
from torch import Tensor

from probgen.chains.diffusion import DiffusionChain
from probgen.checks import check_int
from probgen.data.arrays import has_gaps
from probgen.runtime.chunks import chunk_rows, take
from probgen.tasks.importance import Candidates, Precision, Round, importance, relative_variance
from probgen.tasks.proposals.mixture import MixtureProposal, UniformProposal, flattened
from probgen.tasks.scoring import bound
from probgen.tasks.scoring.flow import Flow
from probgen.tasks.scoring.rows import Scorer, Scores, of_cells, shifted

BOUND_POINTS = 8
FLOW_POINTS, PRECISION = (4, 16, 64), Precision(stderr=0.15)


def elbo(chain: DiffusionChain, samples: int | None, x: Tensor, contexts: Tensor | None) -> Scorer:
    """Bound each row's log-likelihood. A mean over points is a bound too (Jensen)."""
    samples = None if samples is None else check_int("samples", samples, 2)
    whole = bound.Steps(chain, samples)
    if not chain.codec.needs_boxes(x):
        return whole.scorer()
    steps = bound.Steps(chain, max(2, (samples or whole.samples) // BOUND_POINTS))
    proposals = UniformProposal(chain), _mixture_proposal(chain, contexts) if has_gaps(x) else None

    def run(x: Tensor, context: Tensor | None) -> Scores:
        """A row gets the same bound whether or not others have gaps."""
        holed = x.isnan().flatten(1).any(1)
        kinds = zip((~holed, holed), proposals, strict=True)
        parts = [of(propose, x[rows], take(context, rows)) for rows, propose in kinds if rows.any()]
        back = holed.byte().argsort(stable=True).argsort()
        return {key: torch.cat([part[key] for part in parts])[back] for key in parts[0]}

    def of(propose: Any, x: Tensor, context: Tensor | None) -> Scores:
        points, offset, shared, log_jacobian = propose(x, context, BOUND_POINTS)
        flat = steps.at(*flattened(chain, points, context))
        each = shifted({key: v.unflatten(0, offset.shape) for key, v in flat.items()}, offset)
        stderr = (each["value"].var(1) / BOUND_POINTS + shared).sqrt()
        return shifted({key: v.mean(1) for key, v in each.items()}, log_jacobian) | {
            "stderr": stderr
        }

    return Scorer("bound", run, steps.block // (steps.samples * BOUND_POINTS))


def flow_likelihood(
    chain: DiffusionChain, samples: int | None, x: Tensor, contexts: Tensor | None
) -> Scorer:
    """Integrate the flow's density over each row's box."""
    flow = Flow(chain, samples)
    if not chain.codec.needs_boxes(x):
        block = chunk_rows(chain) // 2
        return of_cells(chain, "flow", lambda cells, context: flow(cells.middle, context), block)
    by_mixture = has_gaps(x) or chain.schema.is_table
    proposal = _mixture_proposal(chain, contexts) if by_mixture else UniformProposal(chain)

    def run(x: Tensor, context: Tensor | None) -> Scores:
        log_jacobians = x.new_zeros(len(x), dtype=torch.float64)

        def propose(rows: Tensor, n: int) -> Candidates:
            given = take(context, rows)
            points, offset, shared, log_jacobians[rows] = proposal(x[rows], given, n)
            coarse = flow.coarsely(*flattened(chain, points, given)).view(offset.shape)
            # A few points may agree by chance, so no row is taken to be better than is usual.
            own = relative_variance(coarse + offset)
            usual = own.clamp(max=10 * own.median()).mean()
            variance = (usual - own).clamp(min=0) / n + shared
            kept = torch.cat([points.flatten(2), coarse[..., None]], -1)
            return Candidates(coarse + offset, kept, variance)

        rounds = [Round(propose, n) for n in FLOW_POINTS]
        result = importance(rounds, torch.arange(len(x), device=x.device), PRECISION, draws=1)
        # The solver's error is much the same throughout a box, so one point corrects it.
        point, coarse = result.draws[:, 0, :-1], result.draws[:, 0, -1]
        fine = flow(point.reshape(x.shape).to(chain.like), context)
        change = fine["value"] - coarse
        stderr = (result.stderr**2 + fine["stderr"] ** 2 + change**2).sqrt()
        return {"value": result.log_mean + change + log_jacobians, "stderr": stderr}

    return Scorer("flow", run, chunk_rows(chain) // FLOW_POINTS[0])


def _mixture_proposal(chain: DiffusionChain, contexts: Tensor | None) -> MixtureProposal:
    chain.check_takes_gaps("score")
    return MixtureProposal(chain, contexts)
