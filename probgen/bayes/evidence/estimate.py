"""Choosing how to estimate the evidence, and whether there is one to estimate."""

import math
from collections.abc import Callable

import torch

from probgen.bayes.budget import Budget
from probgen.bayes.draws import Draws
from probgen.bayes.evidence import bridge, nested
from probgen.bayes.evidence.allowance import ACCEPTABLE_STDERR, Allowance, LogEvidence
from probgen.bayes.evidence.integrator import Integrator
from probgen.bayes.target import Target

MAX_BRIDGE_DIM = 64  # Above it, nested importance sampling goes first,
MAX_NESTED_DIM = 32  # unless there are more shared latents than this.
MIN_DRAWS = 40
MAX_R_HAT = 1.1


def log_evidence(
    target: Target, draws: Draws, integrator: Callable[[], Integrator | None], budget: Budget
) -> LogEvidence:
    """Return the estimate, which is NaN if there is none."""
    state, chains = draws.state, draws.diagnostics.chains
    if flat := [site.name for site in target.program.of("latent") if site.flat]:
        return unknown(
            draws, f"The prior of {flat[0]!r} is flat or masked, so the evidence is not defined."
        )
    if not target.dim and not target.colours:
        return LogEvidence(
            float(state.log_p[0]), 0.0, state.log_p[:chains].cpu(), "By an exact sum."
        )
    if budget.expired or not draws.finished:
        return unknown(draws, "The run stopped before the evidence was estimated.")
    if len(state.u) < MIN_DRAWS:
        return unknown(draws, "There are too few draws to estimate the evidence from.")
    if draws.separate_modes or draws.diagnostics.r_hat > MAX_R_HAT + 20 / len(state.u):
        return unknown(draws, "The chains disagree, so they cannot give the evidence.")
    budget.begin("estimating the evidence", 0)
    allowance, n_shared = Allowance(target, budget), target.group_start or 0

    def by_bridge() -> LogEvidence | None:
        return bridge.estimate(target, state, chains, allowance)

    def by_nesting() -> LogEvidence | None:
        groups = integrator()
        return nested.estimate(groups, state.u[:, :n_shared], chains, allowance) if groups else None

    nestable = target.groups is not None and n_shared <= MAX_NESTED_DIM
    first, second = by_bridge, by_nesting
    if nestable and target.dim > MAX_BRIDGE_DIM:
        first, second = second, first
    best = first()
    max_stderr = ACCEPTABLE_STDERR if nestable and first is by_bridge else bridge.MAX_STDERR
    futile = nestable and second is by_bridge and target.dim > len(state.u)
    if (best is None or best.stderr > max_stderr) and not futile and not budget.expired:
        best = min(best, second(), key=lambda evidence: evidence.stderr if evidence else math.inf)
    return best or unknown(
        draws,
        "No proposal came near enough to this posterior to estimate the evidence. More draws may "
        "do it; otherwise compare models with arviz.loo.",
    )


def unknown(draws: Draws, reason: str) -> LogEvidence:
    return LogEvidence(
        math.nan, math.nan, torch.full((draws.diagnostics.chains,), math.nan), reason
    )
