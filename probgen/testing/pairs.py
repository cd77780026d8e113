"""Checking that a Pyro model and guide give one valid bound, however it is estimated."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from pyro.poutine import Trace
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from probgen.checks import check_int
from probgen.seeding import seeded
from probgen.testing.search import STANDARD_ERRORS, require, search

Program = Callable[..., Any]
# The relative tolerance for rounding, when two estimates have no Monte Carlo error.
ROUNDING = 1e-4
PARTICLES = 7  # Unlikely to be the length of another axis, which would hide a mix-up.


def check_pair(
    model: Program,
    guide: Program,
    data: Any,
    *,
    log_evidence: Program | None = None,
    exact: bool = False,
    mean_field: bool = True,
    vectorized: bool = True,
    draws: int = 200,
    examples: int = 10,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless a model and guide match, and their estimates of the ELBO agree.

    Pyro's parameter store is as it was afterwards.

    Args:
        data: The programs' argument, or a tuple of arguments, or a strategy for either.
        log_evidence: Maps the same arguments to log p(x), in total or per row. The ELBO must not
            exceed it.
        exact: Also require that the ELBO equals `log_evidence`, as the exact posterior's does.
        mean_field: Require `TraceMeanField_ELBO` to agree with `Trace_ELBO`.
        vectorized: Require the same of vectorised particles.
        draws: How many draws each estimate gets.
    """
    draws = check_int("draws", draws, 30)
    if exact and log_evidence is None:
        raise ValueError("exact=True compares the ELBO with log_evidence=, so pass that too.")

    def check(case: Any) -> None:
        args = case if isinstance(case, tuple) else (case,)

        def estimate(elbo: Any) -> Tensor:
            with seeded(seed):  # Common random numbers, so that the estimators' noise cancels.
                losses = [elbo.loss(model, guide, *args) for _ in range(draws)]
            return -torch.tensor(losses, dtype=torch.float64)

        q, p = _traces(model, guide, args)
        _check_sites(q, p)
        elbos = estimate(Trace_ELBO())
        require(elbos.isfinite().all(), "The ELBO is NaN or infinite for some draws of the guide.")
        if log_evidence is not None:
            _check_bound(elbos, float(torch.as_tensor(log_evidence(*args)).sum()), exact)
        if mean_field and all(site["fn"].has_rsample for site in _latents(q).values()):
            _check_mean_field(elbos, estimate(TraceMeanField_ELBO()))
        if vectorized:
            _check_particles(model, guide, args, q, p)

    def isolated(case: Any) -> None:
        scope = store.scope(_copy(state))
        with scope, torch.no_grad(), pyro.validation_enabled(), warnings.catch_warnings():
            # Of these, what matters is measured above, and the rest is harmless.
            warnings.filterwarnings("ignore", "Failed to verify mean field|Encountered ")
            check(case)

    store = pyro.get_param_store()
    state = store.get_state()
    search(isolated, "data", data, examples, seed)


def _copy(state: Any) -> Any:
    return {key: dict(entries) for key, entries in state.items()}


def _traces(model: Program, guide: Program, args: tuple[Any, ...]) -> tuple[Trace, Trace]:
    q = poutine.trace(guide).get_trace(*args)
    return q, poutine.trace(poutine.replay(model, q)).get_trace(*args)


def _latents(trace: Trace) -> dict[str, Any]:
    sites: dict[str, Any] = dict(prune_subsample_sites(trace).iter_stochastic_nodes())
    return {name: site for name, site in sites.items() if not site["infer"].get("is_auxiliary")}


def _check_sites(guide_trace: Trace, model_trace: Trace) -> None:
    q, p = _latents(guide_trace), _latents(model_trace)
    require(
        p.keys() == q.keys(),
        f"The model's latent sites are {sorted(p)}, but the guide draws {sorted(q)}. Give both "
        "the same names.",
    )
    for name in p:
        shapes = [
            (tuple(s[name]["fn"].batch_shape), tuple(s[name]["fn"].event_shape)) for s in (p, q)
        ]
        require(
            shapes[0] == shapes[1],
            f"Site {name!r} has (batch, event) shapes {shapes[0]} in the model and {shapes[1]} in "
            "the guide. Use the same plates and to_event in both.",
        )


def _check_bound(elbos: Tensor, evidence: float, exact: bool) -> None:
    mean, stderr = _mean_and_stderr(elbos)
    tolerance = STANDARD_ERRORS * stderr + ROUNDING * (1 + abs(evidence))
    comparison = f"The ELBO is {mean:.6g} ± {stderr:.2g} and the log evidence is {evidence:.6g}"
    require(
        mean <= evidence + tolerance,
        f"{comparison}, so it is no lower bound. Look for a density that is not normalised, or a "
        "site that is scaled.",
    )
    # With the exact posterior as the guide, every single draw gives the evidence.
    worst = (elbos - evidence).abs().max()
    require(
        not exact or worst <= ROUNDING * (1 + abs(evidence)),
        f"{comparison}, and single draws miss it by up to {worst:.3g}. The guide is not the "
        "posterior.",
    )


def _check_mean_field(elbos: Tensor, mean_field: Tensor) -> None:
    require(
        mean_field.isfinite().all(),
        "A KL from the guide to the prior is infinite, so the guide can draw what the model rules "
        "out. Give it the prior's support.",
    )
    gap, stderr = _mean_and_stderr(mean_field - elbos)
    require(
        abs(gap) <= STANDARD_ERRORS * stderr + ROUNDING * (1 + elbos.mean().abs()),
        f"Trace_ELBO gives {elbos.mean():.6g}, but TraceMeanField_ELBO gives {gap:.3g} ± "
        f"{stderr:.2g} more. Draw the guide's sites in the model's order, or pass "
        "mean_field=False.",
    )


def _check_particles(
    model: Program, guide: Program, args: tuple[Any, ...], q: Trace, p: Trace
) -> None:
    """Run several particles at once, then each alone on the same values."""
    advice = "Index and reduce from the right, as in z.sum(-1), or pass vectorized=False."
    frames = (f for site in p.nodes.values() for f in site.get("cond_indep_stack", ()))
    dim = min((frame.dim for frame in frames if frame.dim), default=0) - 1

    def in_plate(program: Program) -> Program:
        return pyro.plate("_particles", PARTICLES, dim=dim)(program)

    try:
        vectorized = _traces(in_plate(model), in_plate(guide), args)
        totals = [float(trace.log_prob_sum()) for trace in vectorized]
    except (ValueError, RuntimeError, IndexError) as error:
        raise AssertionError(f"Vectorised particles fail. {advice}\n{error}") from error

    for program, single, trace, total in zip(
        (guide, model), (q, p), vectorized, totals, strict=True
    ):
        sequential, latents = 0.0, prune_subsample_sites(single).stochastic_nodes
        for i in range(PARTICLES):
            values = {}
            for name, site in single.iter_stochastic_nodes():
                value: Any = trace.nodes[name]["value"]
                if name not in latents:  # A plate's subsample, which the particles share.
                    values[name] = value
                elif not isinstance(site["fn"], Delta):  # That is worked out from the others.
                    values[name] = value[i].reshape_as(site["value"])
            replayed = poutine.trace(poutine.condition(program, values)).get_trace(*args)
            sequential += float(replayed.log_prob_sum())
        require(
            abs(total - sequential) <= ROUNDING * (PARTICLES + abs(sequential)),
            f"The {'model' if program is model else 'guide'}'s log density is {total:.6g} for "
            f"{PARTICLES} vectorised particles, but {sequential:.6g} for the same one by one. "
            f"{advice}",
        )


def _mean_and_stderr(values: Tensor) -> tuple[float, float]:
    return float(values.mean()), float(values.std()) / math.sqrt(len(values))
