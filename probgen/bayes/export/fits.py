"""From other fits to ArviZ, and from ArviZ to predictions."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.infer import MCMC
from pyro.infer.autoguide import AutoLaplaceApproximation
from torch import Tensor

from probgen.bayes.export import container, enumerated, groups
from probgen.bayes.export.simulation import batcher_of, simulate
from probgen.bayes.model.program import Program, seeded_program
from probgen.bayes.model.sites import Site
from probgen.bayes.model.tape import Values
from probgen.checks import check_int
from probgen.tasks.importance import pareto_k
from probgen.tasks.scoring.estimate import BAD_K


def to_arviz(
    model: Callable[..., Any],
    fit: Callable[..., Any] | MCMC,
    *args: Any,
    draws: int = 1000,
    model_kwargs: Mapping[str, Any] | None = None,
    coords: container.Coords = None,
    dims: container.Dims = None,
    seed: int | None = None,
) -> Any:
    """Build ArviZ's container, as `posterior` returns it, from a fit of `model(*args)`.

    Args:
        fit: A guide that SVI has trained, or a Pyro `MCMC` that has run.
        draws: How many to take from a guide. They make one chain, and `posterior.attrs` holds the
            Pareto k of their importance weights. Above 0.7 the guide is far off, and this warns.
    """
    if not isinstance(fit, MCMC) and not callable(fit):
        raise ValueError(
            f"to_arviz takes the model and then its guide or its MCMC, got {type(fit).__name__}."
        )
    with seeded_program(model, args, model_kwargs, seed) as program:
        labels, log_q = container.Labels(program, coords, dims), None
        if isinstance(fit, MCMC):
            latents, stats = _mcmc_draws(fit)
        else:
            guide = fit
            if isinstance(fit, AutoLaplaceApproximation):  # By itself it is only the mode.
                guide = fit.laplace_approximation(*args, **(model_kwargs or {}))
            latents, log_q = _guide_draws(
                program, lambda: guide(*args, **(model_kwargs or {})), draws
            )
            stats = {}
        latents, summed_out = _match_latents(program, latents)
        values = latents | (
            enumerated.completed(program, latents, summed_out) if summed_out else {}
        )
        local_latents = groups.observation_level_latents(program, values)
        notes = groups.omission_notes(program, local_latents)
        if summed_out:
            local_latents = dict.fromkeys(program.sites, "")
            notes = [
                f"There is no log-likelihood, since loo would be too high given {summed_out[0]!r}."
            ]
        notes += ["probgen.posterior integrates it out."] * bool(local_latents)
        arviz_groups = groups.collect(program, batcher_of(program), values, local_latents)
        attrs: dict[str, Any] = {
            "inference_method": "mcmc",
            "log_likelihood_note": " ".join(notes),
            "prior_note": arviz_groups.prior_note,
        }
        if log_q is not None:
            log_p = (
                enumerated.log_marginal(program, latents) if summed_out else arviz_groups.log_joint
            )
            attrs |= {"inference_method": "variational", "pareto_k": _pareto_k(log_p[0], log_q)}
    labels.observation_masks = arviz_groups.observation_masks
    return container.build(
        labels, arviz_groups.draws, stats | {"lp": arviz_groups.log_joint}, attrs
    )


def predict(
    model: Callable[..., Any],
    idata: Any,
    *args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    coords: container.Coords = None,
    dims: container.Dims = None,
    seed: int | None = None,
) -> Any:
    """Run `model(*args)` at each posterior draw, with new inputs or None for the observations.

    Returns:
        ArviZ's container. Its `posterior_predictive` has a draw of every site that is observed, or
        that `idata.posterior` lacks, and each deterministic site at the new inputs.
    """
    if not hasattr(idata, "posterior"):
        raise ValueError("predict takes the model and then what posterior or to_arviz returned.")
    fitted = idata.posterior
    shape = torch.Size(fitted.sizes[d] for d in ("chain", "draw"))
    with seeded_program(model, args, model_kwargs, seed) as program:
        given = {
            site.name: _to_site_shape(site, torch.tensor(_draws_first(fitted[site.name]))).flatten(
                0, 1
            )
            for site in program.of("latent")
            if site.name in fitted.data_vars
        }
        if not set(program.sites) & set(fitted.data_vars):
            raise ValueError("No site of this model is in idata.posterior. Pass its own.")
        labels = container.Labels(program, coords, dims)
        kinds = ("latent", "deterministic", "observed")
        simulated = simulate(program, batcher_of(program), given, shape.numel(), kinds)
    new = {name: v.unflatten(0, shape) for name, v in simulated.items() if name not in given}
    if not new:
        raise ValueError("Every site of the model is in idata.posterior: none is left to predict.")
    return container.build(labels, {"posterior_predictive": new}, {}, {})


def _draws_first(variable: Any) -> np.ndarray:
    return np.ascontiguousarray(variable.transpose("chain", "draw", ...))


def _mcmc_draws(mcmc: MCMC) -> tuple[Values, Values]:
    if mcmc._samples is None:
        raise ValueError("This MCMC has not run yet. Call its run method first.")
    latents = mcmc.get_samples(group_by_chain=True)
    diverging = torch.zeros(next(iter(latents.values())).shape[:2], dtype=torch.bool)
    for chain, report in enumerate(mcmc._diagnostics):
        diverging[chain, (report or {}).get("divergences", [])] = True
    return latents, {"diverging": diverging}


def _guide_draws(program: Program, guide: Callable[[], Any], draws: int) -> tuple[Values, Tensor]:
    """Return one chain of a guide's sites, and its log density at each draw."""
    # A Messenger guide runs the model, so its trace has the observations too.
    others = {site.name for site in program.of("observed", "factor", "deterministic")}
    samples, log_q = [], []
    with torch.no_grad(), poutine.block():
        for _ in range(check_int("draws", draws, 25)):
            trace = poutine.util.prune_subsample_sites(poutine.trace(guide).get_trace())
            samples.append({name: site["value"] for name, site in trace.iter_stochastic_nodes()})
            log_q.append(float(trace.log_prob_sum(lambda name, _: name not in others)))
    latents = {name: torch.stack([sample[name] for sample in samples])[None] for name in samples[0]}  # type: ignore[misc]
    return latents, torch.tensor(log_q, dtype=torch.float64)


def _match_latents(program: Program, latents: Values) -> tuple[Values, list[str]]:
    """Return the draws of the model's latents, and the names of those that were enumerated."""
    sites = program.of("latent")
    if not sites:
        raise ValueError("The model has no latent site, so there is no posterior to export.")
    missing = [site for site in sites if site.name not in latents]
    for site in missing:
        if not site.fn.has_enumerate_support or len(missing) == len(sites):
            raise ValueError(
                f"The fit has no draws of the latent site {site.name!r}. Pass the model and the "
                "arguments that were fitted."
            )
    given = {
        site.name: _to_site_shape(site, latents[site.name])
        for site in sites
        if site.name in latents
    }
    return given, [site.name for site in missing]


def _to_site_shape(site: Site, draws: Tensor) -> Tensor:
    """Give draws (chains, draws, ...) the site's own shape, with Pyro's dims of length 1."""
    if [n for n in draws.shape[2:] if n > 1] != [n for n in site.value.shape if n > 1]:
        raise ValueError(
            f"The draws of {site.name!r} have shape {tuple(draws.shape[2:])}, but with these "
            f"arguments it has shape {tuple(site.value.shape)}. To predict for new members of its "
            "plate, delete it from a copy of idata.posterior, and it is drawn afresh."
        )
    dtype = (
        draws.dtype
        if draws.is_floating_point() == site.value.is_floating_point()
        else site.value.dtype
    )
    return draws.reshape(draws.shape[:2] + site.value.shape).to(site.value.device, dtype)


def _pareto_k(log_p: Tensor, log_q: Tensor) -> float:
    """Return the Pareto k of a guide's importance weights, with a warning if it is bad."""
    log_p = log_p.cpu().nan_to_num(-math.inf)
    k = float(pareto_k((log_p - log_q)[None]))
    # A point estimate has equal weights too, and is no posterior at all.
    k = math.inf if (log_p == log_p[0]).all() and (log_q == 0).all() else k
    if k > BAD_K:
        warnings.warn(
            f"The guide is far from the posterior: its Pareto k is {k:.2f}, above {BAD_K}. Its "
            "spreads may be badly off. Use probgen.posterior, or a richer guide.",
            stacklevel=3,
        )
    return k
