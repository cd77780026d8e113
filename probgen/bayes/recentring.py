"""Fitting a target's automatic non-centring to draws."""

import torch
from torch import Tensor

from probgen.bayes.model import centring
from probgen.bayes.model.tape import Values
from probgen.bayes.target import Target


def recentre(target: Target, u: Tensor, codes: Tensor, fitted: Tensor, beta: float = 1) -> Tensor:
    """Fit the summaries to the points with the indices `fitted`, and re-express all the points.

    Args:
        beta: The power to which the likelihood is tempered.
    """
    joint, codes, parts = target.joint, target.complete(u, codes), []

    def one(row: Values) -> Values:
        nudges = {name: row[f"/{name}"] for name in joint.summaries}
        run = joint.run(joint.split(row["u"]), row["codes"], joint.summaries, nudges)
        priors, rest = (sum(v.sum() for v in terms.values()) for terms in joint.site_terms(run))
        return {name: run.x[name] for name in nudges} | {"/": torch.as_tensor(priors + beta * rest)}

    for some in fitted.split(target.batcher.chunk):
        nudges = {
            f"/{name}": joint.zeros(len(some), *joint.shapes[name]).requires_grad_()
            for name in joint.summaries
        }
        with torch.enable_grad():
            found = target.batcher.once(one, {"u": u[some], "codes": codes[some]} | nudges)
            gradients = target.backward(found.pop("/"), list(nudges.values()))
        parts.append([*found.values(), *gradients])
    columns = [torch.cat(column).detach() for column in zip(*parts, strict=True)]
    pairs = zip(joint.summaries, columns, columns[len(joint.summaries) :], strict=False)
    summaries = {name: centring.summarise(x, gradient) for name, x, gradient in pairs}
    moved = joint.recentre(target.batcher, u, codes, summaries)
    if not moved.isfinite().all():
        return u
    joint.summaries = summaries
    return moved
