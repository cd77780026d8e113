"""The likelihood of each group's data, with the group's own latents integrated out.

With these, PSIS estimates leave-one-group-out cross-validation (Merkle et al., 2019). With the
latents left in, it would be a harmonic-mean estimate.
"""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from probgen.bayes.budget import Budget
from probgen.bayes.draws import Draws
from probgen.bayes.evidence.integrator import Integrator
from probgen.bayes.export.container import ByGroup
from probgen.bayes.model.rewrites import rewritten
from probgen.bayes.model.structure import Groups
from probgen.bayes.model.tape import Values
from probgen.bayes.target import Target

BLOCK = 128  # Posterior draws that use the same draws of the groups' latents.
MIN_INNER, MAX_INNER = 8, 2048  # In each of two independent sets.
MIN_DRAWS = 1000  # Where the draws may be thinned to save work.
AIM, ROUGH, MAX_STDERR = 0.01, 0.1, 0.5  # Of one value, as a root mean square.


class _Layout(NamedTuple):
    sites: list[str]  # Those whose data the groups hold.
    groups: Tensor  # Those that hold any.
    by_observation: Tensor | None  # If each has one observation of one site, its place in `groups`.


def leave_one_group_out(
    target: Target,
    draws: Draws,
    integrator: Callable[[], Integrator | None],
    own: Collection[str],
    budget: Budget,
) -> ByGroup | str:
    """Return the groups' log-likelihoods, or else why not. That is empty if there are no groups.

    Args:
        own: The observed sites that have no pointwise log-likelihood.
    """
    (u, codes, *_), chains = draws.state, draws.diagnostics.chains
    summation, groups, stderr = target.summation, target.groups, 0.0
    if groups is not None and (layout := _layout(target, u[0], groups, summed=False)):
        pointwise = layout.by_observation is not None or set(layout.sites) <= set(own)
        if budget.expired or not draws.finished:
            return "The run stopped before the groups' latents were integrated out."
        if (integrals := integrator()) is None:
            return "The groups have too many latents to integrate out."
        shared = u[:, : target.start].unflatten(0, (chains, -1))
        found = _integrated(integrals, shared, layout.groups, not pointwise, budget)
        if isinstance(found, str):
            return found
        values, stderr = found
    elif summation and (layout := _layout(target, u[0], groups := summation.clusters, summed=True)):
        pointwise = layout.by_observation is not None or set(layout.sites) <= set(own)
        places = len(summation.kept) + layout.groups
        chunks = zip(*(v.split(target.marginal_batcher.chunk) for v in (u, codes)), strict=True)
        values = torch.cat([target.terms(*rows)[:, places] for rows in chunks])
        values = values.unflatten(0, (chains, -1))
    else:
        return ""
    plate = (groups and groups.name) or "group"
    return ByGroup(
        layout.sites, plate, layout.groups, values, layout.by_observation, pointwise, stderr
    )


def _layout(target: Target, u: Tensor, groups: Groups, *, summed: bool) -> _Layout | None:
    """Find the data of each group. None if the groups' integrals are not likelihoods of data."""
    joint, owners = target.joint, groups.owners
    if target.summation is not None and not summed:
        owners = owners[target.summation.places()]
    with rewritten(), torch.no_grad():
        run = joint.run(joint.split(u), joint.zeros(len(joint.levels)), joint.summaries)
        priors, rest = joint.site_terms(run)
    sizes = [v.numel() for v in (*priors.values(), *rest.values())]
    of_priors, of_rest = (
        owners.split(sizes)[part] for part in (slice(len(priors)), slice(len(priors), None))
    )
    inside = {site.name for site in joint.discrete + ([] if summed else joint.local)}
    for name, own in zip(priors, of_priors, strict=True):
        if (own >= 0).any() and (name not in inside or run.sites[name].flat):
            return None
    data: Values = {
        name: own.view(rest[name].shape)
        for name, own in zip(rest, of_rest, strict=True)
        if (own >= 0).any()
    }
    if any(run.sites[name].kind == "latent" for name in data):
        return None
    held = torch.cat([owners[:0], *(own[own >= 0] for own in data.values())]).unique()
    if len(held) < 2:
        return None
    site, by_observation = run.sites[next(iter(data))], None
    if len(data) == 1 and site.kind == "observed":
        shape = site.observations(rest[site.name]).shape
        each = data[site.name].reshape(shape.numel(), -1).amax(1).view(shape)
        if (each >= 0).sum() == len(held) == site.kept().sum():
            by_observation = torch.searchsorted(held, each[each >= 0])
    return _Layout(list(data), held, by_observation)


def _integrated(
    integrator: Integrator, shared: Tensor, groups: Tensor, may_thin: bool, budget: Budget
) -> tuple[Tensor, float] | str:
    """Return the log integrals at shared latents (chains, draws, size), and their typical error."""
    target, (chains, draws, _) = integrator.target, shared.shape
    cheap, dear = max(0.15, target.work / 10), max(2.0, target.work / 3)
    cheap, dear = min(cheap, budget.left / 2), min(dear, budget.left / 2)

    def both(points: Tensor, n: int) -> tuple[Tensor, Tensor]:
        """Return the estimates, and the sum of their variances over the points."""
        a, b = (integrator(points, n)[:, 1 + groups] for _ in range(2))
        return a.logaddexp(b) - math.log(2), ((a - b) / 2).square().nan_to_num(1, 1).sum(0)

    n, least = MIN_INNER, math.ceil(MIN_DRAWS / chains) if may_thin else draws
    pilot = shared.flatten(0, 1)[:: math.ceil(chains * draws / BLOCK)]
    while True:
        stderr = float(sum(both(pilot, n)[1] for _ in range(2)).mean() / (2 * len(pilot))) ** 0.5  # type: ignore[union-attr]
        per_draw = 2 * n * chains * integrator.seconds_per_row
        allowed = dear if stderr > ROUGH else cheap
        factor = 4 if stderr > 4 * AIM and 4 * per_draw * least <= allowed else 2
        if stderr <= AIM or n >= MAX_INNER or factor * per_draw * least > allowed:
            break
        n *= factor
    stride = max(1, min(draws // least, math.ceil(draws * per_draw / cheap)))
    points = shared[:, ::stride].flatten(0, 1)
    values, variances = points.new_empty(len(points), len(groups)), points.new_zeros(len(groups))
    blocks = math.ceil(len(points) / BLOCK)
    budget.begin("integrating the groups out", blocks)
    for block in range(blocks):
        if budget.expired:
            return "The run stopped before the groups' latents were integrated out."
        values[block::blocks], summed = both(points[block::blocks], n)
        variances += summed / len(points)
        budget.advance()
    stderr = float(variances.mean().sqrt())
    if stderr > MAX_STDERR or not values.isfinite().all():
        return "The groups' latents could not be integrated out accurately."
    # PSIS uses the reciprocal of a likelihood, which noise raises by this much.
    return values.add_(variances).unflatten(0, (chains, -1)), stderr
