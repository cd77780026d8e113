"""Integrating each group's latents out, at given shared latents, by importance sampling.

The groups are independent given the shared latents, so each has its own small integral. Many values
of the shared latents use the same draws of the groups', so that whatever depends on those alone,
such as a learned prior's network, is run once.
"""

import math

import torch
from torch import Tensor

from probgen.bayes.kernels import proposal
from probgen.bayes.model.replay import Replayer
from probgen.bayes.model.tape import Values
from probgen.bayes.target import Target

MAX_GROUP_SIZE = 256
MAX_ROWS = 2000  # Of the draws that the proposals are fitted to.
MAX_TERMS = 1 << 20  # In one call of the model.
MAX_CELLS = 1 << 21  # In one stratified set of draws.
COMPONENTS, INFLATION = 4, 1.1
# Proposals are shifted by a regression on the shared latents only if its R^2 exceeds this.
MIN_R_SQUARED = 0.25


class Integrator:
    """Proposals for the groups, fitted to posterior draws u.

    Attributes:
        seconds_per_row: The nominal cost of one draw of the groups at one shared value.
    """

    def __init__(self, target: Target, u: Tensor) -> None:
        assert target.groups is not None
        self.target, self.groups, self.seconds_per_row = target, target.groups, 0.0
        shared, local = u[:: math.ceil(len(u) / MAX_ROWS)].tensor_split(
            [target.group_start or 0], 1
        )
        self._centre, self._slope = shared.mean(0), _regression(shared, local)
        if self._slope is not None:
            local = local - (shared - self._centre) @ self._slope
        self._proposal = proposal.fit(
            local.unflatten(1, (self.groups.count, -1)), COMPONENTS, INFLATION
        )
        self._rows = max(
            1, min(MAX_TERMS // len(self.groups.owners), 8 * target.marginal_batcher.chunk)
        )
        self._replayer = Replayer(self._log_sums)

    def __call__(self, shared: Tensor, n: int) -> Tensor:
        """Return the shared terms and each group's log integral, shape (len(shared), 1 + groups).

        Args:
            n: The number of draws, a power of two. The integrals are unbiased.
        """
        if n > 1 and n * self.target.dim > MAX_CELLS:
            return self(shared, n // 2).logaddexp(self(shared, n // 2)) - math.log(2)
        draws = self._proposal.sample(n, stratified=True)
        log_q = torch.nn.functional.pad(self._proposal.log_prob(draws), (1, 0))
        size, log_sums = 1 << max(1, self._rows // len(shared)).bit_length() - 1, []
        for chunk in shared.split(self._rows):
            pairs = zip(draws.flatten(1).split(size), log_q.split(size), strict=True)
            log_sums.append(torch.stack([self._run(chunk, *pair) for pair in pairs]).logsumexp(0))
        return torch.cat(log_sums) - math.log(n)

    def _run(self, shared: Tensor, local: Tensor, log_q: Tensor) -> Tensor:
        target, rows = self.target, len(shared) * len(local)
        inputs = {"shared": shared, "local": local, "log_q": log_q}
        outputs = self._replayer(inputs, ("sums",), record=not target.marginal_batcher.branching)
        if (tape := self._replayer.tape) is not None:
            self.seconds_per_row = sum(tape.cost(["sums"])[:2]) / rows
        else:
            self.seconds_per_row = self.seconds_per_row or target.seconds_per_row
        target.work += rows * self.seconds_per_row
        return outputs["sums"]

    def _log_sums(self, inputs: Values, _: bool) -> Values:
        target, joint = self.target, self.target.joint

        def per_draw(row: Values, local: Tensor) -> Values:
            free = joint.split(row["shared"], local + row["shift"] if "shift" in row else local)
            return {"terms": target.marginal(free, joint.zeros(0), joint.summaries)["terms"]}

        rows = {"shared": inputs["shared"]}
        if self._slope is not None:
            rows["shift"] = (inputs["shared"] - self._centre) @ self._slope
        terms = target.marginal_batcher.crossed(per_draw, rows, inputs["local"])["terms"]
        log_weights = self.groups.sum(terms) - inputs["log_q"]
        return {"sums": log_weights.nan_to_num(-math.inf, -math.inf, -math.inf).logsumexp(1)}


def _regression(shared: Tensor, local: Tensor) -> Tensor | None:
    """Return the least-squares slopes of local on shared latents, or None if R^2 is too low."""
    n, size = shared.shape
    if not 0 < size <= n / 20:
        return None
    x = shared - shared.mean(0)
    sds = x.std(0).clamp(min=1e-100)
    x = x / sds
    products = x.T @ local - x.sum(0)[:, None] * local.mean(0)
    slope = torch.linalg.solve(x.T @ x + 1e-6 * n * torch.eye(size).to(x), products)
    r_squared = ((slope * products).sum(0) / (n * local.var(0))).nan_to_num(0).mean() - size / n
    return slope / sds[:, None] if r_squared > MIN_R_SQUARED else None
