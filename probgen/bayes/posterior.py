"""`posterior`: draws for any Pyro model with continuous latents, checked and in ArviZ."""

import math
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from probgen.bayes import container, groups
from probgen.bayes.density import Density
from probgen.bayes.diagnostics import strain
from probgen.bayes.effort import Result, settle
from probgen.bayes.program import Program, seeded_program
from probgen.checks import positive, whole
from probgen.maths.weights import log_mean

# Data are called surprising below this chance, and a misfit if no replicate is as bad.
SURPRISE = 1e-4
LEAST_REPLICATES = 200


def posterior(
    model: Callable[..., Any],
    *args: Any,
    draws: int = 1000,
    chains: int = 4,
    model_kwargs: Mapping[str, Any] | None = None,
    coords: container.Coords = None,
    dims: container.Dims = None,
    max_seconds: float | None = None,
    progress: bool = True,
    seed: int | None = None,
) -> Any:
    """Draw from the posterior of `model(*args)` by tempered sequential Monte Carlo.

    It raises its own effort until the chains agree, and warns if they never do, or if the data lie
    far outside what a learned prior expects.

    Args:
        model: A Pyro model, written for one draw at a time, with continuous latents.
        draws: How many to return from each chain.
        chains: The number of separate runs.
        model_kwargs: Keyword arguments for the model.
        coords, dims: Labels and names for dims, as in ArviZ. Plates and columns name their own.
        max_seconds: Stop after about this long, with the best result so far.
        progress: Whether to show a progress line on standard error.

    Returns:
        ArviZ's container. `sample_stats["log_marginal_likelihood"]` has each chain's log evidence,
        and `posterior.attrs` the diagnostics.
    """
    draws, chains = whole("draws", draws, 4), whole("chains", chains)
    seconds = math.inf if max_seconds is None else positive("max_seconds", max_seconds)
    deadline = time.monotonic() + seconds
    with seeded_program(model, args, model_kwargs, seed) as program:
        density, labels = Density(program), container.Labels(program, coords, dims)
        result = settle(density, chains, draws, deadline, progress)
        density.validate(result.runs.u.flatten(0, 1))
        latents = {site.name: result.values[site.name] for site in program.of("latent")}
        found = groups.collect(density.batcher, latents)

    faults, conflicts = result.faults(), _conflicts(program, result, found)
    attrs = {
        "inference_method": "smc",
        "converged": int(not faults),
        "r_hat": result.agreement.r_hat,
        "ess": min(result.agreement.ess, chains * draws),
        "log_evidence": float(log_mean(result.runs.log_evidence)),
        "log_evidence_stderr": result.evidence_error,
        "prior_conflict": "; ".join(conflicts),
        "log_likelihood_note": found.left_out,
        "particles": result.effort.particles,
        "batched": int(density.batcher.way != "looped"),
    }
    if faults:
        remedy = "Allow more max_seconds, or" if max_seconds else "Ask for more draws, or"
        warnings.warn(
            f"The chains do not agree, so do not trust these draws: {'; '.join(faults)}. {remedy} "
            "make the posterior easier, with tighter priors or non-centred latents.",
            stacklevel=2,
        )
    if conflicts:
        warnings.warn(
            f"The data lie far outside what the prior expects: {'; '.join(conflicts)}. Check their "
            "units and the noise's scale. A learned prior's tails are guesses.",
            stacklevel=2,
        )
    stats = {"log_marginal_likelihood": result.runs.log_evidence, "lp": found.log_joint}
    return container.build(labels, found.draws, stats, attrs)


def _conflicts(program: Program, result: Result, found: groups.Groups) -> list[str]:
    """Say how the data disagree with a learned prior: by moving its noise, or by fitting badly."""
    noises = [site for site in program.of("latent") if "noise_of" in site.infer]
    if not noises or not result.runs.finished:
        return []
    conflicts = [
        f"{site.infer['noise_of']!r} is pulled into its prior's tails (p = {chance:.0e})"
        for site in noises
        if (chance := strain(result.values[site.name], result.agreement.ess)) < SURPRISE
    ]
    if found.log_joint.numel() >= LEAST_REPLICATES:
        bad = (name for name, share in found.misfit.items() if share == 0)
        conflicts += [f"no replicate of {name!r} fits as badly as the data" for name in bad]
    return conflicts
