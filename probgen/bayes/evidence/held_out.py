"""Each observation's likelihood given the others, with the discrete latents marginalised.

Given a drawn label, PSIS cannot leave an observation out: without it, labels become possible that
no draw has. Given the continuous latents alone, the weights are exact.
"""

import torch
from torch import Tensor

from probgen.bayes.kernels.gibbs import IMPOSSIBLE
from probgen.bayes.model.rewrites import rewritten
from probgen.bayes.model.structure import segment_sum
from probgen.bayes.model.tape import Values
from probgen.bayes.target import Target


def conditional_log_likelihoods(
    target: Target, u: Tensor, variables: dict[str, list[str]]
) -> Values:
    """Return the log-likelihoods of each variable, which is one or more sites, at each row of u."""
    joint, enumeration = target.joint, target.enumeration
    assert enumeration is not None
    with rewritten(), torch.no_grad():
        run = joint.run(joint.split(u[0]), enumeration.codes[0], joint.summaries)
        priors, rest = joint.site_terms(run)
    sizes, clusters = [v.numel() for v in (*priors.values(), *rest.values())], enumeration.clusters
    indices = torch.arange(sum(sizes), device=u.device).split(sizes)
    term_indices, layouts = dict(zip(rest, indices[len(priors) :], strict=True)), {}
    for variable, names in variables.items():
        shape = run.sites[names[0]].observations(rest[names[0]]).shape
        terms = torch.cat([term_indices[name].view(shape.numel(), -1) for name in names], 1)
        # One key for each pair of an observation and a cluster that it depends on.
        rows = torch.arange(len(terms), device=u.device)[:, None]
        keys = rows * (1 + clusters.count) + 1 + clusters.owners[terms]
        keys, key_indices = keys.flatten().unique(return_inverse=True)
        layouts[variable] = shape, terms.flatten(), key_indices, keys

    def per_draw(row: Values) -> Values:
        free, log_likelihoods = joint.split(row["u"]), {}
        runs = enumeration.runs(lambda codes: joint.terms(free, codes, joint.summaries))
        joint_terms = runs["terms"].clamp(min=IMPOSSIBLE)
        possible = torch.nn.functional.pad(enumeration.possible, (1, 0), value=True)
        logits = clusters.sum(joint_terms).where(possible, -torch.inf)
        for variable, (shape, terms, key_indices, keys) in layouts.items():
            held_out = segment_sum(joint_terms[:, terms], key_indices, len(keys))
            total = logits[:, keys % (1 + clusters.count)]
            by_key = total.logsumexp(0) - (total - held_out).logsumexp(0)
            observations = keys // (1 + clusters.count)
            log_likelihoods[variable] = segment_sum(by_key, observations, shape.numel()).view(shape)
        return log_likelihoods

    return target.marginal_batcher(per_draw, {"u": u})
