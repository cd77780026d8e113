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
TARGET_STDERR, ROUGH_STDERR, MAX_STDERR = 0.01, 0.1, 0.5  # Of one value, as an RMS.


class _Layout(NamedTuple):
    sites: list[str]  # Those whose data the groups hold.
    groups: Tensor  # Those that hold any.
    by_observation: Tensor | None  # If each has one observation of one site, its place in `groups`.


def leave_one_group_out(
    target: Target,
    draws: Draws,
    integrator: Callable[[], Integrator | None],
    excluded: Collection[str],
    budget: Budget,
) -> ByGroup | str:
    """Return the groups' log-likelihoods, or else why not. That is empty if there are no groups.

    Args:
        excluded: The observed sites that have no pointwise log-likelihood.
    """
    (u, codes, *_), chains = draws.state, draws.diagnostics.chains
    enumeration, groups, stderr = target.enumeration, target.groups, 0.0
    if groups is not None and (layout := _layout(target, u[0], groups, summed=False)):
        pointwise = layout.by_observation is not None or set(layout.sites) <= set(excluded)
        if budget.expired or not draws.finished:
            return "The run stopped before the groups' latents were integrated out."
        if (integrals := integrator()) is None:
            return "The groups have too many latents to integrate out."
        shared = u[:, : target.group_start].unflatten(0, (chains, -1))
        integrated = _integrated(integrals, shared, layout.groups, not pointwise, budget)
        if isinstance(integrated, str):
            return integrated
        values, stderr = integrated
    elif enumeration and (
        layout := _layout(target, u[0], groups := enumeration.clusters, summed=True)
    ):
        pointwise = layout.by_observation is not None or set(layout.sites) <= set(excluded)
        indices = len(enumeration.kept) + layout.groups
        chunks = zip(*(v.split(target.marginal_batcher.chunk) for v in (u, codes)), strict=True)
        values = torch.cat([target.terms(*rows)[:, indices] for rows in chunks])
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
    if target.enumeration is not None and not summed:
        owners = owners[target.enumeration.marginal_indices()]
    with rewritten(), torch.no_grad():
        run = joint.run(joint.split(u), joint.zeros(len(joint.levels)), joint.summaries)
        priors, rest = joint.site_terms(run)
    sizes = [v.numel() for v in (*priors.values(), *rest.values())]
    prior_owners, other_owners = (
        owners.split(sizes)[span] for span in (slice(len(priors)), slice(len(priors), None))
    )
    integrated = {site.name for site in joint.discrete + ([] if summed else joint.local)}
    for name, site_owners in zip(priors, prior_owners, strict=True):
        if (site_owners >= 0).any() and (name not in integrated or run.sites[name].flat):
            return None
    data: Values = {
        name: site_owners.view(rest[name].shape)
        for name, site_owners in zip(rest, other_owners, strict=True)
        if (site_owners >= 0).any()
    }
    if any(run.sites[name].kind == "latent" for name in data):
        return None
    with_data = torch.cat([owners[:0], *(v[v >= 0] for v in data.values())]).unique()
    if len(with_data) < 2:
        return None
    site, by_observation = run.sites[next(iter(data))], None
    if len(data) == 1 and site.kind == "observed":
        shape = site.observations(rest[site.name]).shape
        obs_owners = data[site.name].reshape(shape.numel(), -1).amax(1).view(shape)
        if (obs_owners >= 0).sum() == len(with_data) == site.observation_mask().sum():
            by_observation = torch.searchsorted(with_data, obs_owners[obs_owners >= 0])
    return _Layout(list(data), with_data, by_observation)


def _integrated(
    integrator: Integrator, shared: Tensor, groups: Tensor, may_thin: bool, budget: Budget
) -> tuple[Tensor, float] | str:
    """Return the log integrals at shared latents (chains, draws, size), and their RMS error."""
    target, (chains, draws, _) = integrator.target, shared.shape
    usual_work, max_work = max(0.15, target.work / 10), max(2.0, target.work / 3)
    usual_work, max_work = min(usual_work, budget.left / 2), min(max_work, budget.left / 2)

    def estimate_twice(points: Tensor, n: int) -> tuple[Tensor, Tensor]:
        """Return the estimates, and the sum of their variances over the points."""
        a, b = (integrator(points, n)[:, 1 + groups] for _ in range(2))
        return a.logaddexp(b) - math.log(2), ((a - b) / 2).square().nan_to_num(1, 1).sum(0)

    n, min_draws = MIN_INNER, math.ceil(MIN_DRAWS / chains) if may_thin else draws
    pilot = shared.flatten(0, 1)[:: math.ceil(chains * draws / BLOCK)]
    while True:
        total = sum(estimate_twice(pilot, n)[1] for _ in range(2))
        stderr = float(total.mean() / (2 * len(pilot))) ** 0.5  # type: ignore[union-attr]
        work_per_draw = 2 * n * chains * integrator.seconds_per_row
        allowed = max_work if stderr > ROUGH_STDERR else usual_work
        factor = 4 if stderr > 4 * TARGET_STDERR and 4 * work_per_draw * min_draws <= allowed else 2
        affordable = factor * work_per_draw * min_draws <= allowed
        if stderr <= TARGET_STDERR or n >= MAX_INNER or not affordable:
            break
        n *= factor
    stride = max(1, min(draws // min_draws, math.ceil(draws * work_per_draw / usual_work)))
    points = shared[:, ::stride].flatten(0, 1)
    values, variances = points.new_empty(len(points), len(groups)), points.new_zeros(len(groups))
    blocks = math.ceil(len(points) / BLOCK)
    budget.begin("integrating the groups out", blocks)
    for block in range(blocks):
        if budget.expired:
            return "The run stopped before the groups' latents were integrated out."
        values[block::blocks], block_variances = estimate_twice(points[block::blocks], n)
        variances += block_variances / len(points)
        budget.advance()
    stderr = float(variances.mean().sqrt())
    if stderr > MAX_STDERR or not values.isfinite().all():
        return "The groups' latents could not be integrated out accurately."
    # PSIS weights by 1 / likelihood, which noise biases upwards by a factor of about exp(variance).
    return values.add_(variances).unflatten(0, (chains, -1)), stderr
