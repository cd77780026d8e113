"""A mixture's likelihood of rows that are boxes: exact, unless a cell is an interval."""

import torch
from torch import Tensor

from probgen.chains.mixture import MixtureChain
from probgen.checks import check_int
from probgen.maths import ghk
from probgen.tasks.importance import Candidates, Precision, Round, importance
from probgen.tasks.scoring.rows import Scorer, Scores, shifted

SAMPLES = 64
PRECISION, MORE = Precision(stderr=0.05), 16  # Rows that miss it get this many times the draws.
MAX_NUMBERS = 1 << 22  # In the means, or the draws, of a block of rows.


def likelihood(chain: MixtureChain, samples: int | None, *, terms: bool) -> Scorer:
    """With `terms`, it is given as the bound of the exact guide, which is equal to it."""
    chain.check_fitted()
    samples = SAMPLES if samples is None else check_int("samples", samples, 2)
    codec = chain.codec

    def run(x: Tensor, context: Tensor | None) -> Scores:
        law, cells = chain.base.warped_law(context, codec), codec.boxes(x).columns(codec.free)
        value, stderr = (x.new_zeros(len(x), dtype=torch.float64) for _ in range(2))
        posterior = value.new_zeros(len(x), law.weights.shape[-1])

        def propose(rows: Tensor, n: int) -> Candidates:
            _, log_weights, posterior[rows] = ghk.draw(law.of_rows(rows), cells[rows], n)
            return Candidates(log_weights)

        points, exact = cells.point.all(1), cells.exact.all(1)
        if points.any():
            joint = law.of_rows(points).log_joint(cells.middle[points])
            value[points], posterior[points] = joint.logsumexp(1), joint.softmax(1)
        for chosen, sizes in ((exact & ~points, [1]), (~exact, [samples, MORE * samples])):
            if len(rows := chosen.nonzero()[:, 0]):
                rounds = [Round(propose, n) for n in sizes]
                value[rows], stderr[rows], *_ = importance(rounds, rows, PRECISION)
        scores = {"value": value, "stderr": stderr}
        if terms:
            log_prior = law.weights.clamp(min=1e-300).log()
            kl = (posterior.xlogy(posterior) - posterior * log_prior).sum(1)
            scores |= {"reconstruction": value + kl, "prior": kl, "levels": posterior[:, :0]}
        return shifted(scores, cells.log_jacobian)

    method = "bound" if terms else "importance" if codec.has_intervals else "exact"
    per_row = max(chain.base.means.numel(), codec.has_intervals * samples * codec.dim)
    return Scorer(method, run, MAX_NUMBERS // per_row)
