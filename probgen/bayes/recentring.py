"""Adapting a target's partial non-centring to draws."""

import torch
from torch import Tensor

from probgen.bayes.model import centring
from probgen.bayes.model.tape import Values
from probgen.bayes.target import Target


def recentre(target: Target, u: Tensor, codes: Tensor, fitted: Tensor, beta: float = 1) -> Tensor:
    """Fit the summaries to the points with the indices `fitted`, and re-express all the points.

    Args:
        beta: The inverse temperature: the power of the likelihood.
    """
    joint, codes, chunks = target.joint, target.complete(u, codes), []

    def per_draw(row: Values) -> Values:
        offsets = {name: row[f"/{name}"] for name in joint.summaries}
        run = joint.run(joint.split(row["u"]), row["codes"], joint.summaries, offsets)
        priors, rest = (sum(v.sum() for v in terms.values()) for terms in joint.site_terms(run))
        return {name: run.x[name] for name in offsets} | {
            "/": torch.as_tensor(priors + beta * rest)
        }

    for chunk in fitted.split(target.batcher.chunk):
        offsets = {
            f"/{name}": joint.zeros(len(chunk), *joint.shapes[name]).requires_grad_()
            for name in joint.summaries
        }
        with torch.enable_grad():
            outputs = target.batcher.run_batch(
                per_draw, {"u": u[chunk], "codes": codes[chunk]} | offsets
            )
            gradients = target.backward(outputs.pop("/"), list(offsets.values()))
        chunks.append([*outputs.values(), *gradients])
    columns = [torch.cat(column).detach() for column in zip(*chunks, strict=True)]
    pairs = zip(joint.summaries, columns, columns[len(joint.summaries) :], strict=False)
    summaries = {name: centring.summarise(x, gradient) for name, x, gradient in pairs}
    recentred = joint.recentre(target.batcher, u, codes, summaries)
    if not recentred.isfinite().all():
        return u
    joint.summaries = summaries
    return recentred
