"""Choosing between HMC and SMC, and running the one chosen."""

from typing import NamedTuple

from probgen.bayes import planning
from probgen.bayes.budget import Budget
from probgen.bayes.draws import Draws
from probgen.bayes.mcmc import run as mcmc
from probgen.bayes.mcmc.warmup import HMCUnsuitable
from probgen.bayes.model.structure import StructureError
from probgen.bayes.smc import run as smc
from probgen.bayes.target import Target
from probgen.bayes.threads import threads_for

METHODS = ("auto", "hmc", "smc")
MAX_SMC_DIM = 200  # Above it, no affordable number of particles keeps all the modes.
MAX_BRANCHING_SMC_DIM = 8


class Inference(NamedTuple):
    target: Target
    draws: Draws
    method: str
    reason: str


def infer(target: Target, method: str, chains: int, draws: int, budget: Budget) -> Inference:
    """Draw from the target. If its probed structure proves wrong, start again with none."""
    try:
        inference = _infer(target, method, chains, draws, budget)
        planning.verify(target, *inference.draws.state[:2])
        return inference
    except StructureError:
        inference = _infer(
            planning.plan(target.program, probing=False), method, chains, draws, budget
        )
    reason = f"{inference.reason}; the latents are one block, since their groups proved dependent"
    return inference._replace(reason=reason)


def _infer(target: Target, method: str, chains: int, draws: int, budget: Budget) -> Inference:
    chosen, reason = _choose(target, method)
    if chosen == "hmc":
        allow_fallback = method == "auto" and 0 < target.dim <= MAX_SMC_DIM and not target.colours
        try:
            with threads_for(target, mcmc.MAX_WALKERS):
                hmc_draws = mcmc.run(target, chains, draws, budget, allow_fallback=allow_fallback)
            return Inference(target, hmc_draws, "hmc", reason)
        except HMCUnsuitable as error:
            reason = str(error)
    with threads_for(target, chains * draws // 4):
        return Inference(target, smc.run(target, chains, draws, budget), "smc", reason)


def _choose(target: Target, method: str) -> tuple[str, str]:
    temperable = target.dim > 0 and not target.colours
    if method == "smc" and not temperable:
        raise ValueError(
            'method="smc" needs continuous latents, and discrete ones that can be summed out. '
            'Use method="auto" for this model.'
        )
    if method == "hmc" and target.dim and not target.differentiable:
        raise ValueError(
            'method="hmc" needs a gradient, and this model has none, as when it calls NumPy. Use '
            'method="auto".'
        )
    if method != "auto":
        return method, "it was asked for"
    if not target.dim:
        return "hmc", "all the latents are discrete, so only its discrete steps are needed"
    if not target.differentiable and temperable:
        return "smc", "the density has no gradient"
    if not target.differentiable:
        return "hmc", "there is no gradient, so its steps are a random walk"
    if not temperable or target.dim > MAX_SMC_DIM:
        return (
            "hmc",
            "the density has a gradient, and the model is too large or too discrete to temper",
        )
    if target.marginal_batcher.branching and target.dim <= MAX_BRANCHING_SMC_DIM:
        return "smc", "the model branches on its latents, and there are few of them"
    return "hmc", "the density has a gradient, and the warm-up found no separate modes"


def describe(inference: Inference) -> str:
    """Say what was chosen and why, and how the model's structure was used."""
    target, clauses = inference.target, [f"{inference.method.upper()}, since {inference.reason}"]
    if (groups := target.groups) is not None:
        where = f" in {groups.name!r}" if groups.name else ""
        latents = f"{groups.size} latent{'s' * (groups.size != 1)}"
        clauses.append(f"{groups.count} groups{where} with {latents} each")
    if names := _listed([site.name for site in target.joint.discrete]):
        clauses.append(
            f"{names} {'summed out' if target.enumeration else 'updated by Gibbs steps'}"
        )
    if names := _listed(list(target.joint.summaries)):
        clauses.append(f"{names} non-centred as far as the data call for")
    return "; ".join(filter(None, [*clauses, inference.draws.note])) + "."


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:4])) + f" and {len(names) - 4} more" * (len(names) > 4)
