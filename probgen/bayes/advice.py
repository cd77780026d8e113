"""The reasons not to trust a run's draws, each with what to do about it for this model."""

import math

from probgen.bayes.budget import Budget
from probgen.bayes.diagnostics import MAX_R_HAT
from probgen.bayes.draws import Draws
from probgen.bayes.inference import Inference

RUNAWAY = 1e6  # How far out, in unconstrained coordinates, a flat prior's latent looks lost.


def faults(inference: Inference, budget: Budget) -> list[str]:
    """Return one or two sentences for each fault."""
    draws, diagnostics = inference.draws, inference.draws.diagnostics
    stopped = "The run was interrupted" if budget.interrupted else "The time ran out"
    longer = "Let it run longer." if budget.interrupted else "Allow more max_seconds."
    if not draws.finished:
        stage = "warm-up" if inference.method == "hmc" else "tempering"
        return [f"{stopped} during the {stage}, so the run was cut short. {longer}"]
    found, n = [], len(draws.state.u)
    shown = (
        f"R-hat is {diagnostics.r_hat:.3f} (at most {MAX_R_HAT} passes) and the effective sample "
        f"size is {min(diagnostics.ess_bulk, diagnostics.ess_tail):.0f} (at least "
        f"{diagnostics.min_ess} passes), with {diagnostics.worst!r} the worst."
    )
    if draws.drifting:
        found.append(
            "The particles were still drifting at the end, in all chains alike. Allow more "
            'max_seconds, or try method="hmc" if the posterior has a single mode.'
        )
    elif diagnostics.chains < 2:
        found.append("One chain is too few to judge convergence by. Ask for chains=4.")
    elif not draws.mixed and budget.expired:
        found.append(f"{stopped} after {n} draws. {shown} {_lost(inference) or longer}")
    elif not draws.mixed and diagnostics.hopeless(n) and not draws.separate:
        enough = math.ceil(4 * diagnostics.min_ess / diagnostics.chains)
        found.append(
            f"{n} draws in all are too few to judge by. Ask for draws={enough} in each chain."
        )
    elif not draws.mixed:
        found.append(f"{shown} {_lost(inference) or _remedy(inference, budget)}")
    if draws.divergences and not _lost(inference):
        found.append(
            f"{draws.divergences} draws followed a divergent trajectory, even with shorter steps. "
            f"{_where(draws)}Look for a scale that can reach zero, or a jump in the density, and "
            "use a prior that keeps away from it."
        )
    return found


def _lost(inference: Inference) -> str:
    """Blame a flat prior, if the chains have not mixed and its latent is at fault."""
    draws = inference.draws
    flat = [site.name for site in inference.target.program.of("latent") if site.flat]
    lost = [name for name in flat if not draws.values[name].abs().max() < RUNAWAY]
    lost += [name for name in flat if draws.values[name].abs().median() < 1 / RUNAWAY**2]
    lost += [name for name in flat if name == draws.diagnostics.worst]
    if lost and not draws.mixed:
        return (
            f"{lost[0]!r} has a flat prior and does not settle, so the posterior may be improper. "
            "Give it a proper prior, or allow more max_seconds if you know that it is proper."
        )
    return ""


def _remedy(inference: Inference, budget: Budget) -> str:
    target, draws = inference.target, inference.draws
    if target.colours and draws.diagnostics.worst in {site.name for site in target.joint.discrete}:
        return (
            "Its values are too entangled to change one at a time. Sum it out in the model, as "
            "DiscreteHMM does for a chain."
        )
    if draws.separate or draws.diagnostics.r_hat > 1.2:
        tempering = inference.method == "hmc" and not target.colours
        return (
            "The chains stay in different places, as with separate modes. If labels or signs can "
            "be swapped without changing the fit, order them or fix one."
            + tempering
            * ' method="smc" weighs modes against each other.'
        )
    more = "Allow more max_seconds" if budget.timed else "Set max_seconds to let it run longer"
    return f"{more}, or tighten the priors of latents that the data can hardly tell apart."


def _where(draws: Draws) -> str:
    """Name the variable that is most unusual at the divergent draws, if any stands out."""
    diverging, scores = draws.stats["diverging"].flatten(), {}
    for name, values in draws.values.items():
        if values[0, 0].numel() <= 16:
            ranks = values.flatten(0, 1).reshape(len(diverging), -1).argsort(0).argsort(0)
            shifts = (ranks[diverging] / len(diverging)).mean(0) - 0.5
            scores[name] = float(shifts[shifts.abs().argmax()])
    name = max(scores, key=lambda name: abs(scores[name]), default="")
    if not name or abs(scores[name]) < 0.25:
        return ""
    return f"They lie where {name!r} is {'large' if scores[name] > 0 else 'small'}. "
