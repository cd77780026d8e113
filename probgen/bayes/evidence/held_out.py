"""The likelihood of each observation given the others, with the discrete latents summed out.

Given a drawn label, PSIS cannot leave an observation out: without it, labels become possible that
no draw has. Given the continuous latents alone, the weights are exact.
"""

import torch
from torch import Tensor

from probgen.bayes.kernels.gibbs import IMPOSSIBLE
from probgen.bayes.model.rewrites import rewritten
from probgen.bayes.model.tape import Values
from probgen.bayes.target import Target


def given_the_others(target: Target, u: Tensor, variables: dict[str, list[str]]) -> Values:
    """Return the log-likelihoods of each variable, which is one or more sites, at each row of u."""
    joint, summation = target.joint, target.summation
    assert summation is not None
    with rewritten(), torch.no_grad():
        run = joint.run(joint.split(u[0]), summation.codes[0], joint.summaries)
        priors, rest = joint.site_terms(run)
    sizes, clusters = [v.numel() for v in (*priors.values(), *rest.values())], summation.clusters
    indices = torch.arange(sum(sizes), device=u.device).split(sizes)
    places, layouts = dict(zip(rest, indices[len(priors) :], strict=True)), {}
    for variable, names in variables.items():
        shape = run.sites[names[0]].observations(rest[names[0]]).shape
        terms = torch.cat([places[name].view(shape.numel(), -1) for name in names], 1)
        # An observation has a part in each cluster that it bears on.
        rows = torch.arange(len(terms), device=u.device)[:, None]
        keys = rows * (1 + clusters.count) + 1 + clusters.owners[terms]
        keys, parts = keys.flatten().unique(return_inverse=True)
        layouts[variable] = shape, terms.flatten(), parts, keys

    def one(row: Values) -> Values:
        free, found = joint.split(row["u"]), {}
        runs = summation.runs(lambda codes: joint.terms(free, codes, joint.summaries))
        each = runs["terms"].clamp(min=IMPOSSIBLE)
        possible = torch.nn.functional.pad(summation.possible, (1, 0), value=True)
        logits = clusters.sum(each).where(possible, -torch.inf)
        for variable, (shape, terms, parts, keys) in layouts.items():
            own = _added(each[:, terms], parts, len(keys))
            whole = logits[:, keys % (1 + clusters.count)]
            by_part = whole.logsumexp(0) - (whole - own).logsumexp(0)
            found[variable] = _added(by_part, keys // (1 + clusters.count), shape.numel()).view(
                shape
            )
        return found

    return target.marginal_batcher(one, {"u": u})


def _added(values: Tensor, places: Tensor, size: int) -> Tensor:
    zeros = values.new_zeros(*values.shape[:-1], size)
    return zeros.scatter_add(-1, places.expand(values.shape), values)
