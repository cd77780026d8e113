"""`posterior`: draws for any Pyro model, checked and in ArviZ."""

import math
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from probgen.bayes import advice, planning, validity
from probgen.bayes.budget import Budget
from probgen.bayes.conflict import conflicts
from probgen.bayes.evidence.estimate import log_evidence, unknown
from probgen.bayes.evidence.held_out import conditional_log_likelihoods
from probgen.bayes.evidence.integrator import MAX_GROUP_SIZE, Integrator
from probgen.bayes.evidence.leave_out import leave_one_group_out
from probgen.bayes.export import container, groups
from probgen.bayes.inference import METHODS, Inference, describe, infer
from probgen.bayes.model.program import seeded_program
from probgen.bayes.model.tape import Values
from probgen.bayes.threads import threads_for
from probgen.checks import check_int, positive

MAX_RELIABLE_STDERR = 0.2


def posterior(
    model: Callable[..., Any],
    *args: Any,
    draws: int = 1000,
    chains: int = 4,
    method: str = "auto",
    model_kwargs: Mapping[str, Any] | None = None,
    coords: container.Coords = None,
    dims: container.Dims = None,
    max_seconds: float | None = None,
    progress: bool = True,
    seed: int | None = None,
) -> Any:
    """Draw from the posterior of `model(*args)`, and estimate its evidence.

    It runs until the chains have converged, and warns if they never do, or if the data lie far
    outside what a learned prior expects. Ctrl-C returns the draws so far.

    Args:
        model: A Pyro model, written for one draw at a time. Its latents may be discrete.
        draws: How many to return from each chain.
        chains: The number of independent chains.
        method: "hmc" for adaptive Hamiltonian Monte Carlo, "smc" for tempered sequential Monte
            Carlo, or "auto", which takes HMC unless there are separate modes or no gradient.
        model_kwargs: Keyword arguments for the model.
        coords, dims: Labels and names for dims, as in ArviZ. Plates and columns name their own.
        max_seconds: Go on for up to about this long, if the chains need it.
        progress: Whether to show progress, and the method chosen, on standard error.

    Returns:
        ArviZ's container. `posterior.attrs` has the diagnostics and the log evidence.
    """
    draws, chains = check_int("draws", draws, 4), check_int("chains", chains)
    if method not in METHODS:
        raise ValueError(f'method must be "auto", "hmc" or "smc", got {method!r}.')
    seconds = math.inf if max_seconds is None else positive("max_seconds", max_seconds)
    budget = Budget(seconds, progress=progress)
    with budget.running(), seeded_program(model, args, model_kwargs, seed) as program:
        labels, target = container.Labels(program, coords, dims), planning.plan(program)
        export_seconds = min(
            budget.time_fraction(0.2), 0.2 + 12 * chains * draws * target.seconds_per_row
        )
        with budget.reserving(export_seconds):
            with budget.reserving(budget.time_fraction(0.15)):
                inference = infer(target, method, chains, draws, budget)
                problems = advice.convergence_problems(inference, budget)
            with threads_for(inference.target, 256):
                checks = _checks(inference, not problems, budget)
        values, stats, batcher = (
            inference.draws.values,
            inference.draws.stats,
            inference.target.batcher,
        )
        attrs, finished = _attrs(inference) | checks.attrs, inference.draws.finished
        del inference  # The unconstrained draws can be as large as the result.
        budget.begin("simulating", 0)
        arviz_groups = groups.collect(
            program, batcher, values, checks.local_latents, checks.by_group, checks.held_out
        )

    prior_conflicts = conflicts(program, arviz_groups, attrs["ess"]) if finished else []
    attrs |= {"prior_conflict": "; ".join(prior_conflicts), "prior_note": arviz_groups.prior_note}
    attrs["convergence_note"] = " ".join(problems)
    if progress:
        print(f"posterior: {attrs['method_note']}", file=sys.stderr)
    messages = [
        problems
        and f"The run has not converged, so do not trust these draws. {' '.join(problems)}",
        prior_conflicts
        and f"The data lie far outside what the prior expects: {'; '.join(prior_conflicts)}. "
        "Check their units and the noise's scale. A learned prior's tails are guesses.",
        checks.warning,
        attrs["batching_note"],
    ]
    for message in filter(None, messages):
        warnings.warn(str(message), stacklevel=2)
    stats |= {"log_marginal_likelihood": checks.by_chain, "lp": arviz_groups.log_joint}
    labels.observation_masks = arviz_groups.observation_masks
    return container.build(labels, arviz_groups.draws, stats, attrs, checks.by_group)


class _Checks(NamedTuple):
    attrs: dict[str, Any]
    warning: str
    by_chain: torch.Tensor  # The log evidence.
    local_latents: dict[str, str]  # By observed site, its observation-level latent.
    by_group: container.ByGroup | None
    held_out: Values | None


def _checks(inference: Inference, converged: bool, budget: Budget) -> _Checks:
    """Compute all that needs unconstrained draws: validity, evidence and group likelihoods."""
    target, draws = inference.target, inference.draws
    if draws.finished:
        validity.check_parameters(target, draws.state)
    undefined = validity.find_undefined(target, draws.state)

    @cache
    def integrator() -> Integrator | None:
        fits = target.groups is not None and target.groups.size <= MAX_GROUP_SIZE
        return Integrator(target, draws.state.u) if fits and len(draws.state.u) > 20 else None

    if undefined.near:
        evidence = unknown(draws, "The model is undefined close to its posterior.")
    else:
        evidence = log_evidence(target, draws, integrator, budget)
    converged = converged and not undefined.near
    reliable = converged and not undefined.large and evidence.stderr <= MAX_RELIABLE_STDERR

    local_latents = groups.observation_level_latents(target.program, draws.values)
    by_group = leave_one_group_out(target, draws, integrator, local_latents, budget)
    if isinstance(by_group, str):
        notes = [*groups.omission_notes(target.program, local_latents), by_group]
        group_likelihood = None
    else:
        replaced = dict.fromkeys(by_group.sites if by_group.pointwise else (), "")
        remaining = {k: v for k, v in local_latents.items() if k not in replaced}
        notes = groups.omission_notes(target.program, remaining)
        local_latents, group_likelihood = local_latents | replaced, by_group
        name = "log_likelihood" if by_group.pointwise else "group_log_likelihood"
        thinned = f", at {by_group.values.shape[1]} draws of each chain"
        thinned *= by_group.values.shape[:2].numel() < len(draws.state.u)
        notes.append(
            f"{name} has each {by_group.plate!r} with its latents integrated out{thinned}."
        )
    variables, held_out = groups.likelihood_variables(target.program, local_latents), None
    if target.enumeration is not None and variables:
        held_out = conditional_log_likelihoods(target, draws.state.u, variables)
    attrs = {
        "converged": int(converged),
        "log_evidence": evidence.value,
        "log_evidence_stderr": evidence.stderr,
        "evidence_reliable": int(reliable),
        "evidence_note": evidence.note,
        "log_likelihood_note": " ".join(filter(None, notes)),
        "undefined_note": undefined.note,
    }
    if group_likelihood is not None:
        attrs["group_log_likelihood_stderr"] = group_likelihood.stderr
    warning = undefined.large * f"{undefined.note} Give the latents priors on which it is defined."
    return _Checks(attrs, warning, evidence.by_chain, local_latents, group_likelihood, held_out)


def _attrs(inference: Inference) -> dict[str, Any]:
    draws, batcher = inference.draws, inference.target.marginal_batcher
    diagnostics, n = draws.diagnostics, len(draws.state.u)
    return {
        "inference_method": inference.method,
        "method_note": describe(inference),
        "r_hat": diagnostics.r_hat,
        "ess": min(diagnostics.ess_bulk, n),
        "ess_tail": min(diagnostics.ess_tail, n),
        "divergences": draws.divergences,
        "batched": int(not batcher.looped),
        "batching_note": batcher.looped
        * f"The model ran one draw at a time, which is about a hundred times slower, since "
        f"{batcher.reason}. Use torch in place of NumPy, and torch.where for many branches.",
    }
