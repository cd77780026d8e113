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

from probgen.algorithms.likelihood.estimate import BAD_K
from probgen.algorithms.likelihood.importance import summary
from probgen.bayes import container, groups
from probgen.bayes.batching import Batcher
from probgen.bayes.program import Program, Values, seeded_program
from probgen.bayes.sites import Site
from probgen.checks import whole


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
            latents, stats = _of_mcmc(fit)
        else:
            guide = fit
            if isinstance(fit, AutoLaplaceApproximation):  # By itself it is only the mode.
                guide = fit.laplace_approximation(*args, **(model_kwargs or {}))
            latents, log_q = _of_guide(lambda: guide(*args, **(model_kwargs or {})), draws)
            stats = {}
        found = groups.collect(Batcher(program), _matched(program, latents))
    attrs: dict[str, Any] = {"inference_method": "mcmc", "log_likelihood_note": found.left_out}
    if log_q is not None:
        attrs |= {"inference_method": "variational", "pareto_k": _judge(found.log_joint[0], log_q)}
    return container.build(labels, found.draws, stats | {"lp": found.log_joint}, attrs)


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
    known, shape = idata.posterior, torch.Size(idata.posterior.sizes[d] for d in ("chain", "draw"))
    with seeded_program(model, args, model_kwargs, seed) as program:
        given = {
            site.name: _shaped(site, torch.tensor(_draws_first(known[site.name]))).flatten(0, 1)
            for site in program.of("latent")
            if site.name in known.data_vars
        }
        if not set(program.sites) & set(known.data_vars):
            raise ValueError("No site of this model is in idata.posterior. Pass its own.")
        labels = container.Labels(program, coords, dims)
        found = groups.simulate(Batcher(program), given, shape)["value"]
    new = {name: values for name, values in found.items() if name not in given}
    if not new:
        raise ValueError("Every site of the model is in idata.posterior: none is left to predict.")
    return container.build(labels, {"posterior_predictive": new}, {}, {})


def _draws_first(variable: Any) -> np.ndarray:
    return np.ascontiguousarray(variable.transpose("chain", "draw", ...))


def _of_mcmc(mcmc: MCMC) -> tuple[Values, Values]:
    if mcmc._samples is None:
        raise ValueError("This MCMC has not run yet. Call its run method first.")
    latents = mcmc.get_samples(group_by_chain=True)
    diverging = torch.zeros(next(iter(latents.values())).shape[:2], dtype=torch.bool)
    for chain, report in enumerate(mcmc._diagnostics):
        diverging[chain, (report or {}).get("divergences", [])] = True
    return latents, {"diverging": diverging}


def _of_guide(guide: Callable[[], Any], draws: int) -> tuple[Values, Tensor]:
    """Return one chain of a guide's sites, and its log density at each draw."""
    found, log_q = [], []
    with torch.no_grad(), poutine.block():
        for _ in range(whole("draws", draws, 25)):
            trace = poutine.util.prune_subsample_sites(poutine.trace(guide).get_trace())
            found.append({name: site["value"] for name, site in trace.iter_stochastic_nodes()})
            log_q.append(float(trace.log_prob_sum()))
    latents = {name: torch.stack([one[name] for one in found])[None] for name in found[0]}  # type: ignore[misc]
    return latents, torch.tensor(log_q, dtype=torch.float64)


def _matched(program: Program, latents: Values) -> Values:
    sites = program.of("latent")
    if not sites:
        raise ValueError("The model has no latent site, so there is no posterior to export.")
    if missing := [site.name for site in sites if site.name not in latents]:
        raise ValueError(
            f"The fit has no draws of the latent site {missing[0]!r}. Pass the arguments that the "
            "model was fitted with. If the site was enumerated, sum it out in the model instead."
        )
    return {site.name: _shaped(site, latents[site.name]) for site in sites}


def _shaped(site: Site, draws: Tensor) -> Tensor:
    """Give draws (chains, draws, ...) the site's own shape, with Pyro's dims of length 1."""
    if [n for n in draws.shape[2:] if n > 1] != [n for n in site.value.shape if n > 1]:
        raise ValueError(
            f"The draws of {site.name!r} have shape {tuple(draws.shape[2:])}, but with these "
            f"arguments it has shape {tuple(site.value.shape)}. To predict for new members of its "
            "plate, delete it from a copy of idata.posterior, and it is drawn afresh."
        )
    return draws.reshape(draws.shape[:2] + site.value.shape).to(site.value)


def _judge(log_p: Tensor, log_q: Tensor) -> float:
    """Return the Pareto k of a guide's importance weights, with a warning if it is bad."""
    log_p = log_p.cpu().nan_to_num(-math.inf)
    k = float(summary((log_p - log_q)[:, None], torch.float64)["pareto_k"])
    # A point estimate has equal weights too, and is no posterior at all.
    k = math.inf if (log_p == log_p[0]).all() and (log_q == 0).all() else k
    if k > BAD_K:
        warnings.warn(
            f"The guide is far from the posterior: its Pareto k is {k:.2f}, above {BAD_K}. Its "
            "spreads may be badly off. Use probgen.posterior, or a richer guide.",
            stacklevel=3,
        )
    return k
