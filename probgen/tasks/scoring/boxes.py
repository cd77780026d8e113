"""A mixture's likelihood of rows that are boxes: exact, unless a cell is an interval."""

from typing import Any

import torch
from torch import Tensor

from probgen.chains.mixture import MixtureChain
from probgen.checks import check_int
from probgen.maths import ghk
from probgen.maths.region import Region
from probgen.maths.weights import log_mean
from probgen.tasks.scoring.estimate import Estimate, per_row

SAMPLES = 64
# Rows whose standard error is above this get this many times the draws.
GOOD_ERROR, MORE = 0.05, 16
MAX_NUMBERS = 1 << 22  # In the means of a block of rows.


def log_likelihood(
    chain: MixtureChain, x: Any, context: Any, samples: int | None, seed: int | None, *, terms: bool
) -> Estimate:
    """With `terms`, it is given as the bound of the exact guide, which is equal to it."""
    chain.check_fitted()
    samples = SAMPLES if samples is None else check_int("samples", samples, 2)
    space, free = chain.space, chain.space.units.scale > 0

    def method(x: Tensor, context: Tensor | None) -> dict[str, Tensor]:
        law, boxes = (
            chain.base.warped_law(context, space.units),
            Region(space.region(x).planes[..., free]),
        )
        value, error = (x.new_zeros(len(x), dtype=torch.float64) for _ in range(2))
        posterior = value.new_zeros(len(x), law.weights.shape[-1])

        def integrate(chosen: Tensor, draws: int) -> None:
            if len(rows := chosen.nonzero()[:, 0]):
                found = ghk.draw(law.of_rows(rows), boxes[rows], draws)
                value[rows], posterior[rows] = log_mean(found.log_weights), found.posterior
                if draws > 1:
                    error[rows] = (found.log_weights - value[rows, None]).exp().std(1) / draws**0.5

        points, exact = boxes.point.all(1), boxes.exact.all(1)
        if points.any():
            joint = law.of_rows(points).log_joint(boxes.middle[points])
            value[points], posterior[points] = joint.logsumexp(1), joint.softmax(1)
        integrate(exact & ~points, 1)
        integrate(~exact, samples)
        integrate(error > GOOD_ERROR, MORE * samples)
        found = {"value": value + space.log_jacobian(x), "stderr": error}
        if terms:
            kl = (posterior.xlogy(posterior) - posterior * law.weights.clamp(min=1e-300).log()).sum(
                1
            )
            found |= {
                "reconstruction": found["value"] + kl,
                "prior": kl,
                "levels": posterior[:, :0],
            }
        return found

    name = "bound" if terms else "importance" if space.intervals else "exact"
    block = MAX_NUMBERS // chain.base.means.numel()
    return per_row(chain, x, context, seed, name, method, block, internal=False)
