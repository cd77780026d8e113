"""The groups of an ArviZ container, worked out from a program and draws of its latents."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probgen.bayes.export.container import ByGroup
from probgen.bayes.export.precision import map_downcast
from probgen.bayes.export.simulation import simulate, why_no_prior_draws
from probgen.bayes.model.batching import Batcher
from probgen.bayes.model.program import Program
from probgen.bayes.model.rewrites import rewritten
from probgen.bayes.model.sites import Site
from probgen.bayes.model.tape import Values

MAX_PRIOR_DRAWS, MIN_PRIOR_DRAWS = 1000, 100
MAX_PRIOR_CELLS = 1 << 23


class ArvizGroups(NamedTuple):
    """The contents of ArviZ's groups. Draws have shape (chains, draws, ...).

    Attributes:
        log_joint: The model's log density at each draw.
        observation_masks: For each partly masked site, which observations are not masked.
        predictive_pvalues: For each observed site of a model with a learned prior, the posterior
            predictive p-value, with the log density as the test statistic.
        prior_note: Why there are no draws of the prior, if there are none.
    """

    draws: dict[str, Values]
    log_joint: Tensor
    observation_masks: Values
    predictive_pvalues: dict[str, float]
    prior_note: str


def collect(
    program: Program,
    batcher: Batcher,
    values: Values,
    excluded: Collection[str],
    by_group: ByGroup | None = None,
    held_out: Values | None = None,
) -> ArvizGroups:
    """Run the model at each draw, and from its prior.

    Args:
        values: Draws of the latent sites, and of any deterministic ones that are known already.
        excluded: The observed sites that get no log-likelihood given all the latents.
        held_out: Log-likelihoods to use in place of those given all the latents.
    """
    variables = {} if held_out else likelihood_variables(program, excluded)
    shape, observed = next(iter(values.values())).shape[:2], program.of("observed")
    latents = {site.name: values[site.name].flatten(0, 1) for site in program.of("latent")}
    lacking = [site.name for site in program.of("deterministic") if site.name not in values]
    learned = any("noise_of" in site.infer for site in program.of("latent"))
    masked = [site.name for site in observed if site.cell_mask() is not None]

    def score(row: Values) -> Values:
        sites = program.run(lambda site: row.get(site.name))
        outputs, by_observation = {name: sites[name].value for name in lacking}, {}
        joint = torch.stack([sites[name].terms().sum() for name in latents]).sum()
        for name, site in sites.items():
            if site.kind in ("observed", "factor"):
                cells = site.cell_log_probs()
                outputs[f"total/{name}"] = total = cells.sum()
                joint = joint + (site.terms().sum() if site.scaled else total)
                by_observation[name] = site.observations(cells)
        for variable, names in variables.items():
            terms = [by_observation[name] for name in names]
            outputs[f"pointwise/{variable}"] = torch.stack(terms).sum(0)
        outputs |= {f"mask/{name}": sites[name].observation_mask() for name in masked}
        return outputs | {"joint/": joint}

    dtypes = {f"pointwise/{variable}": torch.get_default_dtype() for variable in variables}
    scored = _shaped(map_downcast(batcher, score, latents, program.dtypes | dtypes), shape)
    masks = {name: scored.pop(f"mask/{name}").any(0).any(0) for name in masked}
    pointwise = {variable: scored[f"pointwise/{variable}"] for variable in variables}
    pointwise |= _shaped(held_out or {}, shape)
    if by_group is not None and by_group.by_observation is not None:
        name = by_group.sites[0]
        observed_mask = masks.get(name, program.sites[name].observation_mask())
        pointwise[name] = by_group.values.new_zeros(shape + observed_mask.shape)
        pointwise[name][:, :, observed_mask] = by_group.values[..., by_group.by_observation]
    replicates = _shaped(
        simulate(program, batcher, latents, shape.numel(), ("observed",), scored=learned), shape
    )
    prior, note = _prior(program, batcher, shape.numel())
    latent_names, observed_names = (
        [s.name for s in program.of(*k)] for k in (("latent", "deterministic"), ("observed",))
    )
    draws = {
        "posterior": {name: (values | scored)[name] for name in latent_names},
        "posterior_predictive": {
            name: replicates[name] for name in observed_names if name in replicates
        },
        "log_likelihood": pointwise,
        "prior": {name: prior[name] for name in latent_names if name in prior},
        "prior_predictive": {name: prior[name] for name in observed_names if name in prior},
    }
    pvalues = {
        name: float((replicates[f"/{name}"] <= scored[f"total/{name}"]).double().mean())
        for name in observed_names
        if f"/{name}" in replicates
    }
    masks = {name: mask for name, mask in masks.items() if not mask.all()}
    return ArvizGroups(draws, scored["joint/"], masks, pvalues, note)


def likelihood_variables(program: Program, excluded: Collection[str]) -> dict[str, list[str]]:
    """Return the sites of each variable of the pointwise log-likelihood.

    A factor with an entry for each of a site's observations is a part of them, as for censoring.
    """
    variables: list[list[Site]] = []
    for site in _pointwise_sites(program):
        alike = [sites for sites in variables if _layout(sites[0]) == _layout(site)]
        if site.kind == "factor" and len(alike) == 1:
            alike[0].append(site)
        else:
            variables.append([site])
    names = ([site.name for site in sites] for sites in variables)
    return {"+".join(group): group for group in names if not set(group) & set(excluded)}


def observation_level_latents(program: Program, values: Values) -> dict[str, str]:
    """Return the observed sites that have an observation-level latent, with its name."""
    draw = {site.name: values[site.name][0, 0] for site in program.of("latent")}
    by_site = {
        s.name: _observation_level_latent(program, s.name, draw) for s in _pointwise_sites(program)
    }
    return {name: latent for name, latent in by_site.items() if latent}


def omission_notes(program: Program, local_latents: dict[str, str]) -> list[str]:
    """Say what the pointwise log-likelihood lacks."""
    scalar_factors = [
        site.name for site in program.of("factor") if site not in _pointwise_sites(program)
    ]
    return [
        f"The factor {name!r} is one number, so it counts as a part of the prior. If it holds "
        "data, give it an entry for each observation."
        for name in scalar_factors[:1]
    ] + [
        f"Each observation of {name!r} has its own latent in {latent!r}, so loo on "
        f"p({name} | {latent}) would be a harmonic-mean estimate, and far too high."
        for name, latent in local_latents.items()
    ]


def _pointwise_sites(program: Program) -> list[Site]:
    factors = [site for site in program.of("factor") if site.observation_mask().numel() > 1]
    return program.of("observed") + factors


def _layout(site: Site) -> tuple[Any, ...]:
    return site.plates, site.observation_mask().shape


def _prior(program: Program, batcher: Batcher, n: int) -> tuple[Values, str]:
    if reason := why_no_prior_draws(program):
        return {}, f"There are no draws of the prior, since {reason}."
    cells = sum(site.value.numel() for site in program.sites.values())
    n = min(n, MAX_PRIOR_DRAWS, max(MIN_PRIOR_DRAWS, MAX_PRIOR_CELLS // cells))
    try:
        draws = simulate(program, batcher, {}, n, ("latent", "deterministic", "observed"))
    except ValueError as error:
        return {}, f"There are no draws of the prior. {error}"
    return _shaped(draws, torch.Size([1, n])), ""


def _observation_level_latent(program: Program, name: str, draw: Values) -> str | None:
    observed = program.sites[name]
    plates, n = set(observed.plates.values()), observed.observation_mask().numel()
    for site in (site for site in program.of("latent") if site.mask is None):
        noise = "noise_of" in site.infer  # A decoder's noise in each cell is too small to matter.
        entries = site.fn.batch_shape.numel() if noise or site.plates else site.value.numel()
        shared = plates and plates <= set(site.plates.values())
        if shared or (entries == n > 1 and _is_local(program, name, site.name, draw)):
            return site.infer.get("noise_of", site.name)
    return None


def _is_local(program: Program, name: str, latent: str, draw: Values) -> bool:
    """Whether some cell of a latent affects the first observation and no other."""
    try:
        value = draw[latent].clone().requires_grad_()
        with torch.enable_grad(), rewritten():
            site = program.run(lambda site: (draw | {latent: value}).get(site.name))[name]
            terms = site.observations(site.cell_log_probs()).flatten()
            outputs = (terms[0], terms[1:] @ torch.rand_like(terms[1:]))
        first, others = (torch.autograd.grad(v, value, retain_graph=True)[0] for v in outputs)
    except RuntimeError:  # There is no gradient.
        return False
    return bool(((first != 0) & (others == 0)).any())


def _shaped(flat: Values, shape: torch.Size) -> Values:
    return {name: values.unflatten(0, shape) for name, values in flat.items()}
