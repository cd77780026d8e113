"""Planning a target: how the model batches, what can be marginalised, and its groups."""

import torch
from torch import Tensor

from probgen.bayes import inits
from probgen.bayes.model import structure
from probgen.bayes.model.batching import Batcher
from probgen.bayes.model.enumeration import Enumeration
from probgen.bayes.model.program import Program
from probgen.bayes.model.rewrites import rewritten
from probgen.bayes.model.structure import Groups
from probgen.bayes.model.tape import Values
from probgen.bayes.target import Target

MIN_GROUPS = 3
PROBES = 4


def plan(program: Program, *, probing: bool = True) -> Target:
    """Return a program's target. Without `probing`, all its latents are one block."""
    target = Target(program)
    target.batcher.strategy, target.batcher.chunk = "looped", 16
    u, codes = target.draw(2)
    u, target.batcher.strategy = inits.shrink_draws(u), "mapped"
    _choose_strategy(target, target.batcher, u, codes)
    target.profile(u, codes)
    u, codes = inits.candidates(target, 16 * PROBES, 8 * PROBES)
    if target.joint.discrete:
        codes = _plan_discrete(target, u, codes, probing)
        target.profile(u[:2], codes[:2])
    if probing and not target.colours:
        u = _plan_groups(target, u[: 2 * PROBES], codes[:PROBES])
    if target.differentiable:
        target.guard_gradient(u[:PROBES], codes[:PROBES])
    target.clear_tapes()
    return target


def verify(target: Target, u: Tensor, codes: Tensor) -> None:
    """Check the probed structure at these points, which may lie far from the probes.

    Raises:
        StructureError: If it does not hold there.
    """
    u, codes = (v[:: max(1, len(u) // 64)] for v in (u, codes))
    if target.groups is not None:
        structure.verify(_terms_of_u(target, codes), u, u.roll(1, 0), target.groups)
    if target.enumeration is not None and target.enumeration.clusters.count > 1:
        base = target.complete(u, codes)
        other = _other_codes(target, base)
        structure.verify(_terms_of_codes(target, u), base, other, target.enumeration.clusters)


def _choose_strategy(target: Target, batcher: Batcher, u: Tensor, codes: Tensor) -> None:
    def per_draw(row: Values) -> Values:
        marginal = target.marginal(
            target.joint.split(row["u"]), row["codes"], target.joint.summaries
        )
        return {"terms": marginal["terms"]}

    with torch.no_grad():
        expected = batcher.choose(per_draw, {"u": u, "codes": codes})["terms"][0]
        with rewritten():
            again = per_draw({"u": u[0], "codes": codes[0]})["terms"]
    if not torch.allclose(expected, again, equal_nan=True):
        raise ValueError(
            "The model's density differs between two runs on the same latents. Draw every "
            "random number with pyro.sample, and put any dropout in eval mode."
        )


def _plan_discrete(target: Target, u: Tensor, codes: Tensor, probing: bool) -> Tensor:
    """Set up enumeration of the discrete latents, or else Gibbs steps. Returns the codes left."""
    joint, terms = target.joint, _terms_of_codes(target, u)
    cells, other = codes.shape[1], _other_codes(target, codes)
    one_owner = torch.zeros_like(terms(codes[None])[0, 0], dtype=torch.long)
    one_cluster = Groups("", 1, one_owner.new_zeros(cells), one_owner)
    groups = None
    if probing:
        groups = structure.find_groups(terms, codes, other, joint.discrete, joint.shapes, 2)
    for clusters in (groups, one_cluster):
        if clusters is not None and Enumeration.affordable(clusters, joint.levels):
            target.enumeration = Enumeration(clusters, joint.levels)
            target.marginal_batcher = Batcher()
            target.enumeration.mapped = target.batcher.strategy == "mapped"
            _choose_strategy(target, target.marginal_batcher, u[:2], codes[:2, :0])
            target.clear_tapes()
            return codes[:, :0]
    ungrouped = list(range(cells))
    if groups is not None:
        indices = groups.members.argsort(stable=True)[-groups.count * groups.size :]
        for column in indices.view(groups.count, -1).T:
            target.colours.append(structure.of_cells(column.tolist(), cells, groups.owners))
        ungrouped = (groups.members < 0).nonzero()[:, 0].tolist()
    if probing and len(ungrouped) > PROBES:
        target.colours += structure.colour(terms, codes, other, ungrouped)
    else:
        target.colours += [structure.of_cells([cell], cells, one_owner) for cell in ungrouped]
    return codes


def _plan_groups(target: Target, u: Tensor, codes: Tensor) -> Tensor:
    """Look for groups of continuous latents. Returns the points in the layout that follows."""
    joint, terms, (base, other) = target.joint, _terms_of_u(target, codes), u.chunk(2)
    other = other + 0.1 * torch.randn_like(other) * (other == base)
    # Partial non-centring, as in sampling: the fully non-centred form could hide a dependence.
    summaries = joint.summaries
    joint.summaries = {name: v + 0.5 for name, v in summaries.items()}
    groups = structure.find_groups(terms, base, other, joint.continuous, joint.shapes, MIN_GROUPS)
    joint.summaries = summaries
    if groups is None:
        return u
    order = joint.regroup(groups.members)
    target.groups = groups._replace(members=groups.members[order])
    target.group_start = target.dim - groups.count * groups.size
    return u[:, order]


def _terms_of_u(target: Target, codes: Tensor) -> structure.Terms:
    return lambda u: target.terms(u.flatten(0, 1), codes.repeat(len(u), 1)).unflatten(
        0, u.shape[:2]
    )


def _terms_of_codes(target: Target, u: Tensor) -> structure.Terms:
    joint = target.joint

    def per_draw(row: Values) -> Values:
        return joint.terms(joint.split(row["u"]), row["codes"], joint.summaries)

    def terms(codes: Tensor) -> Tensor:
        rows = {"u": u.repeat(len(codes), 1), "codes": codes.flatten(0, 1)}
        flat = (
            target.batcher(per_draw, rows)["terms"] if target.enumeration else target.terms(**rows)
        )
        return flat.unflatten(0, codes.shape[:2])

    return terms


def _other_codes(target: Target, codes: Tensor) -> Tensor:
    levels, noise = target.joint.levels, torch.rand_like(codes)
    return torch.where(levels > 0, (noise * levels).floor(), codes + (3 * noise).floor())
