"""Finding out how to run a model: how it batches, what can be summed out, and its groups."""

import torch
from torch import Tensor

from probgen.bayes import starts
from probgen.bayes.model import structure
from probgen.bayes.model.batching import Batcher
from probgen.bayes.model.program import Program
from probgen.bayes.model.rewrites import rewritten
from probgen.bayes.model.structure import Groups
from probgen.bayes.model.summation import Summation
from probgen.bayes.model.tape import Values
from probgen.bayes.target import Target

MIN_GROUPS = 3
PROBES = 4


def plan(program: Program, *, probing: bool = True) -> Target:
    """Return a program's target. Without `probing`, all its latents are one block."""
    target = Target(program)
    target.batcher.way, target.batcher.chunk = "looped", 16
    u, codes = target.draw(2)
    u, target.batcher.way = starts.moderate(u), "mapped"
    _choose_way(target, target.batcher, u, codes)
    target.measure(u, codes)
    u, codes = starts.candidates(target, 16 * PROBES, 8 * PROBES)
    if target.joint.discrete:
        codes = _plan_discrete(target, u, codes, probing)
        target.measure(u[:2], codes[:2])
    if probing and not target.colours:
        u = _plan_groups(target, u[: 2 * PROBES], codes[:PROBES])
    if target.differentiable:
        target.guard(u[:PROBES], codes[:PROBES])
    target.forget()
    return target


def verify(target: Target, u: Tensor, codes: Tensor) -> None:
    """Check the probed structure at these points, which may lie far from the probes.

    Raises:
        StructureError: If it does not hold there.
    """
    u, codes = (v[:: max(1, len(u) // 64)] for v in (u, codes))
    if target.groups is not None:
        structure.verify(_terms_of_u(target, codes), u, u.roll(1, 0), target.groups)
    if target.summation is not None and target.summation.clusters.count > 1:
        base = target.complete(u, codes)
        other = _other_codes(target, base)
        structure.verify(_terms_of_codes(target, u), base, other, target.summation.clusters)


def _choose_way(target: Target, batcher: Batcher, u: Tensor, codes: Tensor) -> None:
    def one(row: Values) -> Values:
        found = target.marginal(target.joint.split(row["u"]), row["codes"], target.joint.summaries)
        return {"terms": found["terms"]}

    with torch.no_grad():
        first = batcher.choose(one, {"u": u, "codes": codes})["terms"][0]
        with rewritten():
            again = one({"u": u[0], "codes": codes[0]})["terms"]
    if not torch.allclose(first, again, equal_nan=True):
        raise ValueError(
            "The model's density differs between two runs on the same latents. Draw every "
            "random number with pyro.sample, and put any dropout in eval mode."
        )


def _plan_discrete(target: Target, u: Tensor, codes: Tensor, probing: bool) -> Tensor:
    """Set up the sum over the discrete latents, or else Gibbs steps. Returns the codes left."""
    joint, terms = target.joint, _terms_of_codes(target, u)
    cells, other = codes.shape[1], _other_codes(target, codes)
    everything = torch.zeros_like(terms(codes[None])[0, 0], dtype=torch.long)
    single = Groups("", 1, everything.new_zeros(cells), everything)
    found = None
    if probing:
        found = structure.find_groups(terms, codes, other, joint.discrete, joint.shapes, 2)
    for clusters in (found, single):
        if clusters is not None and Summation.affordable(clusters, joint.levels):
            target.summation, target.marginal_batcher = Summation(clusters, joint.levels), Batcher()
            target.summation.mapped = target.batcher.way == "mapped"
            _choose_way(target, target.marginal_batcher, u[:2], codes[:2, :0])
            target.forget()
            return codes[:, :0]
    rest = list(range(cells))
    if found is not None:
        places = found.members.argsort(stable=True)[-found.count * found.size :]
        for column in places.view(found.count, -1).T:
            target.colours.append(structure.of_cells(column.tolist(), cells, found.owners))
        rest = (found.members < 0).nonzero()[:, 0].tolist()
    if probing and len(rest) > PROBES:
        target.colours += structure.colour(terms, codes, other, rest)
    else:
        target.colours += [structure.of_cells([cell], cells, everything) for cell in rest]
    return codes


def _plan_groups(target: Target, u: Tensor, codes: Tensor) -> Tensor:
    """Look for groups of continuous latents. Returns the points in the layout that follows."""
    joint, terms, (base, other) = target.joint, _terms_of_u(target, codes), u.chunk(2)
    other = other + 0.1 * torch.randn_like(other) * (other == base)
    # Non-centring at its usual strength, so that it hides no dependence.
    summaries = joint.summaries
    joint.summaries = {name: v + 0.5 for name, v in summaries.items()}
    found = structure.find_groups(terms, base, other, joint.continuous, joint.shapes, MIN_GROUPS)
    joint.summaries = summaries
    if found is None:
        return u
    order = joint.regroup(found.members)
    target.groups = found._replace(members=found.members[order])
    target.start = target.dim - found.count * found.size
    return u[:, order]


def _terms_of_u(target: Target, codes: Tensor) -> structure.Terms:
    return lambda u: target.terms(u.flatten(0, 1), codes.repeat(len(u), 1)).unflatten(
        0, u.shape[:2]
    )


def _terms_of_codes(target: Target, u: Tensor) -> structure.Terms:
    joint = target.joint

    def one(row: Values) -> Values:
        return joint.terms(joint.split(row["u"]), row["codes"], joint.summaries)

    def terms(codes: Tensor) -> Tensor:
        rows = {"u": u.repeat(len(codes), 1), "codes": codes.flatten(0, 1)}
        found = target.batcher(one, rows)["terms"] if target.summation else target.terms(**rows)
        return found.unflatten(0, codes.shape[:2])

    return terms


def _other_codes(target: Target, codes: Tensor) -> Tensor:
    levels, noise = target.joint.levels, torch.rand_like(codes)
    return torch.where(levels > 0, (noise * levels).floor(), codes + (3 * noise).floor())
