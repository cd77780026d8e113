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
from probgen.bayes.evidence.held_out import given_the_others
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
        exporting = min(budget.share(0.2), 0.2 + 12 * chains * draws * target.seconds_per_row)
        with budget.keeping(exporting):
            with budget.keeping(budget.share(0.15)):
                inference = infer(target, method, chains, draws, budget)
                faults = advice.faults(inference, budget)
            with threads_for(inference.target, 256):
                checks = _checks(inference, not faults, budget)
        values, stats, batcher = (
            inference.draws.values,
            inference.draws.stats,
            inference.target.batcher,
        )
        attrs, finished = _attrs(inference) | checks.attrs, inference.draws.finished
        del inference  # The unconstrained draws can be as large as the result.
        budget.begin("simulating", 0)
        found = groups.collect(
            program, batcher, values, checks.own, checks.by_group, checks.held_out
        )

    surprises = conflicts(program, found, attrs["ess"]) if finished else []
    attrs |= {"prior_conflict": "; ".join(surprises), "prior_note": found.prior_note}
    attrs["convergence_note"] = " ".join(faults)
    if progress:
        print(f"posterior: {attrs['method_note']}", file=sys.stderr)
    messages = [
        faults and f"The run has not converged, so do not trust these draws. {' '.join(faults)}",
        surprises
        and f"The data lie far outside what the prior expects: {'; '.join(surprises)}. Check their "
        "units and the noise's scale. A learned prior's tails are guesses.",
        checks.warning,
        attrs["batching_note"],
    ]
    for message in filter(None, messages):
        warnings.warn(str(message), stacklevel=2)
    stats |= {"log_marginal_likelihood": checks.by_chain, "lp": found.log_joint}
    labels.kept = found.kept
    return container.build(labels, found.draws, stats, attrs, checks.by_group)


class _Checks(NamedTuple):
    attrs: dict[str, Any]
    warning: str
    by_chain: torch.Tensor  # The log evidence.
    own: dict[str, str]
    by_group: container.ByGroup | None
    held_out: Values | None


def _checks(inference: Inference, converged: bool, budget: Budget) -> _Checks:
    """Do all that needs the unconstrained draws: validity, the evidence and groups' likelihoods."""
    target, draws = inference.target, inference.draws
    if draws.finished:
        validity.check_parameters(target, draws.state)
    undefined = validity.census(target, draws.state)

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

    own = groups.own_latents(target.program, draws.values)
    by_group = leave_one_group_out(target, draws, integrator, own, budget)
    if isinstance(by_group, str):
        notes, found = [*groups.left_out(target.program, own), by_group], None
    else:
        replaced = dict.fromkeys(by_group.sites if by_group.pointwise else (), "")
        notes = groups.left_out(target.program, {k: v for k, v in own.items() if k not in replaced})
        own, found = own | replaced, by_group
        where = "log_likelihood" if by_group.pointwise else "group_log_likelihood"
        some = f", at {by_group.values.shape[1]} draws of each chain"
        some *= by_group.values.shape[:2].numel() < len(draws.state.u)
        notes.append(f"{where} has each {by_group.plate!r} with its latents integrated out{some}.")
    variables, held_out = groups.likelihood_variables(target.program, own), None
    if target.summation is not None and variables:
        held_out = given_the_others(target, draws.state.u, variables)
    attrs = {
        "converged": int(converged),
        "log_evidence": evidence.value,
        "log_evidence_stderr": evidence.stderr,
        "evidence_reliable": int(reliable),
        "evidence_note": evidence.note,
        "log_likelihood_note": " ".join(filter(None, notes)),
        "undefined_note": undefined.note,
    }
    if found is not None:
        attrs["group_log_likelihood_stderr"] = found.stderr
    warning = undefined.large * f"{undefined.note} Give the latents priors on which it is defined."
    return _Checks(attrs, warning, evidence.by_chain, own, found, held_out)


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
