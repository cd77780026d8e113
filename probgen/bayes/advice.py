"""Convergence warnings: each reason not to trust a run's draws, with a remedy for this model."""

import math

from probgen.bayes.budget import Budget
from probgen.bayes.diagnostics import MAX_R_HAT
from probgen.bayes.draws import Draws
from probgen.bayes.inference import Inference

RUNAWAY = 1e6  # A flat prior's latent of this magnitude suggests an improper posterior.


def convergence_problems(inference: Inference, budget: Budget) -> list[str]:
    """Return one or two sentences for each problem."""
    draws, diagnostics = inference.draws, inference.draws.diagnostics
    stopped = "The run was interrupted" if budget.interrupted else "The time ran out"
    run_longer = "Let it run longer." if budget.interrupted else "Allow more max_seconds."
    if not draws.finished:
        stage = "warm-up" if inference.method == "hmc" else "tempering"
        return [f"{stopped} during the {stage}, so the run was cut short. {run_longer}"]
    problems, n, improper = [], len(draws.state.u), _improper_posterior_warning(inference)
    summary = (
        f"R-hat is {diagnostics.r_hat:.3f} (at most {MAX_R_HAT} passes) and the effective sample "
        f"size is {min(diagnostics.ess_bulk, diagnostics.ess_tail):.0f} (at least "
        f"{diagnostics.min_ess} passes), with {diagnostics.worst!r} the worst."
    )
    if draws.drifting:
        problems.append(
            "The particles were still drifting at the end, in all chains alike. Allow more "
            'max_seconds, or try method="hmc" if the posterior has a single mode.'
        )
    elif diagnostics.chains < 2:
        problems.append("One chain is too few to judge convergence by. Ask for chains=4.")
    elif not draws.mixed and budget.expired:
        problems.append(f"{stopped} after {n} draws. {summary} {improper or run_longer}")
    elif not draws.mixed and diagnostics.too_few_draws(n) and not draws.separate_modes:
        min_draws = math.ceil(4 * diagnostics.min_ess / diagnostics.chains)
        problems.append(
            f"{n} draws in all are too few to judge by. Ask for draws={min_draws} in each chain."
        )
    elif not draws.mixed:
        problems.append(f"{summary} {improper or _remedy(inference, budget)}")
    if draws.divergences and not improper:
        problems.append(
            f"{draws.divergences} draws followed a divergent trajectory, even with shorter steps. "
            f"{_locate_divergences(draws)}Look for a scale that can reach zero, or a jump in the "
            "density, and use a prior that keeps away from it."
        )
    return problems


def _improper_posterior_warning(inference: Inference) -> str:
    """Return a warning of an improper posterior, if a flat prior's latent has not converged."""
    draws = inference.draws
    if draws.mixed:
        return ""
    flat = [site.name for site in inference.target.program.of("latent") if site.flat]
    suspects = [name for name in flat if not draws.values[name].abs().max() < RUNAWAY]
    suspects += [name for name in flat if draws.values[name].abs().median() < 1 / RUNAWAY**2]
    suspects += [name for name in flat if name == draws.diagnostics.worst]
    if suspects:
        return (
            f"{suspects[0]!r} has a flat prior and does not settle, so the posterior may be "
            "improper. Give it a proper prior, or allow more max_seconds if you know that it is "
            "proper."
        )
    return ""


def _remedy(inference: Inference, budget: Budget) -> str:
    target, draws = inference.target, inference.draws
    if target.colours and draws.diagnostics.worst in {site.name for site in target.joint.discrete}:
        return (
            "Its values are too entangled to change one at a time. Sum it out in the model, as "
            "DiscreteHMM does for a chain."
        )
    if draws.separate_modes or draws.diagnostics.r_hat > 1.2:
        suggest_smc = inference.method == "hmc" and not target.colours
        return (
            "The chains stay in different places, as with separate modes. If labels or signs can "
            "be swapped without changing the fit, order them or fix one."
            + suggest_smc
            * ' method="smc" weighs modes against each other.'
        )
    extend = "Allow more max_seconds" if budget.timed else "Set max_seconds to let it run longer"
    return f"{extend}, or tighten the priors of latents that the data can hardly tell apart."


def _locate_divergences(draws: Draws) -> str:
    """Name the variable that is most unusual at the divergent draws, if any stands out."""
    diverging, scores = draws.stats["diverging"].flatten(), {}
    for name, values in draws.values.items():
        if values[0, 0].numel() <= 16:
            ranks = values.flatten(0, 1).reshape(len(diverging), -1).argsort(0).argsort(0)
            rank_shifts = (ranks[diverging] / len(diverging)).mean(0) - 0.5
            scores[name] = float(rank_shifts[rank_shifts.abs().argmax()])
    name = max(scores, key=lambda name: abs(scores[name]), default="")
    if not name or abs(scores[name]) < 0.25:
        return ""
    return f"They lie where {name!r} is {'large' if scores[name] > 0 else 'small'}. "
