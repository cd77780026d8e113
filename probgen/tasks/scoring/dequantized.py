"""A diffusion's score for rows that are boxes, from its score at points within them."""

from typing import Any

import torch
from torch import Tensor

from probgen.chains.diffusion import DiffusionChain
from probgen.checks import check_int
from probgen.data.arrays import has_gaps
from probgen.maths.weights import log_mean
from probgen.runtime.chunks import chunk_rows, take
from probgen.tabular.setup import check_fillable, is_table
from probgen.tasks.proposals.mixture import Evenly, MixtureProposal, flattened
from probgen.tasks.scoring import bound, flow
from probgen.tasks.scoring.estimate import Estimate, per_row

BOUND_POINTS = 8
# A row gets more points while its error is above GOOD_ERROR.
FLOW_POINTS = (4, 16, 64)
GOOD_ERROR = 0.15


def elbo(
    chain: DiffusionChain, x: Any, context: Any, samples: int | None, seed: int | None
) -> Estimate:
    """Bound each row's log-likelihood. A mean over points is a bound too (Jensen)."""
    x = chain.space.read(x)
    if not chain.space.is_region(x):
        return bound.elbo(bound.Steps, chain, x, context, samples, seed)
    total = (
        bound.Steps(chain, None).samples if samples is None else check_int("samples", samples, 2)
    )
    steps = bound.Steps(chain, max(2, total // BOUND_POINTS))
    proposals = Evenly(chain), _mixture_proposal(chain, x, context) if has_gaps(x) else None

    def method(x: Tensor, context: Tensor | None) -> dict[str, Tensor]:
        """A row gets the same bound whether or not others have gaps."""
        holed = x.isnan().any(1)
        kinds = zip((~holed, holed), proposals, strict=True)
        parts = [of(propose, x[rows], take(context, rows)) for rows, propose in kinds if rows.any()]
        back = holed.byte().argsort(stable=True).argsort()
        return {key: torch.cat([part[key] for part in parts])[back] for key in parts[0]}

    def of(propose: Any, x: Tensor, context: Tensor | None) -> dict[str, Tensor]:
        points, offset, shared = propose(x, context, BOUND_POINTS)
        found = steps(*flattened(chain, points, context))
        found = {key: v.unflatten(0, offset.shape) for key, v in found.items()}
        for key in ("value", "reconstruction"):
            found[key] = found[key] + offset
        stderr = (found["value"].var(1) / BOUND_POINTS + shared).sqrt()
        return {key: v.mean(1) for key, v in found.items()} | {"stderr": stderr}

    block = steps.block // (steps.samples * BOUND_POINTS)
    return per_row(chain, x, context, seed, "bound", method, block, internal=False)


def flow_likelihood(
    chain: DiffusionChain, x: Any, context: Any, samples: int | None, seed: int | None
) -> Estimate:
    """Integrate the flow's density over each row's box."""
    x = chain.space.read(x)
    if not chain.space.is_region(x):
        return flow.log_density(chain, x, context, samples, seed)
    solver = flow.Flow(chain, samples)
    propose = (
        _mixture_proposal(chain, x, context)
        if has_gaps(x) or is_table(chain.space)
        else Evenly(chain)
    )

    def integrate(x: Tensor, context: Tensor | None, n: int) -> tuple[Tensor, ...]:
        points, offset, shared = propose(x, context, n)
        quick = solver.quickly(*flattened(chain, points, context)).view(offset.shape)
        value = log_mean(quick + offset)
        spread = (quick + offset - value[:, None]).exp().var(1)
        # A few points may agree by chance, so no row is taken to be better than is usual.
        usual = spread.clamp(max=10 * spread.median()).mean()
        variance = spread.maximum(usual) / n + shared
        return value, variance, points[:, 0].to(chain.like), quick[:, 0]

    def method(x: Tensor, context: Tensor | None) -> dict[str, Tensor]:
        value, variance, first, quick = integrate(x, context, FLOW_POINTS[0])
        for n in FLOW_POINTS[1:]:
            for rows in (variance > GOOD_ERROR**2).nonzero()[:, 0].split(max(1, 4 * block // n)):
                if len(rows):
                    value[rows], variance[rows], *_ = integrate(x[rows], take(context, rows), n)
        # The solver's error is much the same throughout a box, so one point corrects it.
        fine = solver(first, context)
        change = fine["value"] - quick
        stderr = (variance + fine["stderr"] ** 2 + change**2).sqrt()
        return {"value": value + change, "stderr": stderr}

    block = chunk_rows(chain) // FLOW_POINTS[0]
    return per_row(chain, x, context, seed, "flow", method, block, internal=False)


def _mixture_proposal(chain: DiffusionChain, x: Tensor, context: Any) -> MixtureProposal:
    check_fillable(chain, "score")
    return MixtureProposal(chain, chain.contexts.read_rows(context, len(x)))
