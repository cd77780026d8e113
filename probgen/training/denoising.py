"""Training a DDPM from one step per row: which steps, with what noise, and on what loss."""

import torch
from torch import Tensor

from probgen.chains.chain import Chain
from probgen.chains.diffusion import DiffusionChain, stratified
from probgen.maths.cells import Cells
from probgen.training.objectives import Objective

STRATA = 32
# The share of draws left as the table's chances have them, so that no stratum is starved.
EVEN_SHARE = 0.25
WITHHELD_SHARE = 0.1


class StepObjective(Objective):
    """The bound, the simplified loss or the hybrid one.

    On the bound, steps are importance-sampled (Nichol and Dhariwal, 2021). The table's chances are
    cut into equal strata, and each is drawn in proportion to the root mean square of its costs.

    Attributes:
        sums: Each stratum's recent sum of squared costs, and their number.
        shares: The chance of each stratum.
    """

    chain: DiffusionChain

    def __init__(self, chain: Chain, name: str, samples: int, bfloat16: bool = False) -> None:
        super().__init__(chain, name, samples, bfloat16=False)
        self.in_nats = name == "elbo"
        self.sums = chain.like.new_zeros(2, STRATA, dtype=torch.float64)
        self.shares = torch.full_like(self.sums[0], 1 / STRATA)
        # Products with these take the place of cumsum and index_add, whose order varies on a GPU.
        self._one_hot = torch.eye(STRATA).to(self.sums)
        self._running = torch.ones_like(self._one_hot).tril()

    def next_check(self, last: int, usual: int) -> int:
        # The mixture alone may be best, and a small table is overfitted within a few steps.
        return min(usual, max(4, 2 * last)) if self.chain.base.fitted else usual

    def tensors(self) -> dict[str, Tensor]:
        return {"sums": self.sums, "shares": self.shares}

    def adapt(self, batch_size: int) -> None:
        squares, counts = self.sums
        if (counts > 0).all() and (sizes := (squares / counts).sqrt()).sum() > 0:
            self.shares.copy_((1 - EVEN_SHARE) * sizes / sizes.sum() + EVEN_SHARE / STRATA)
            self.sums.mul_(0.5)

    def training_cost(self, cells: Cells, context: Tensor | None) -> Tensor:
        chain, x = self.chain, cells.middle
        # A row's draws come in pairs with opposite noise. At small steps the noise swamps what
        # there is to learn, and between the two it cancels.
        twins = 2 - self.samples % 2
        u = stratified(len(x) // twins, x.device)
        eps = torch.randn_like(x[::twins])
        if twins == 2:
            u, eps = u.repeat_interleave(2), torch.stack([eps, -eps], 1).flatten(0, 1)
        if context is not None and chain.guidable:
            context = context * (torch.rand_like(context[:, :1]) >= WITHHELD_SHARE)
            chain.saw_no_context.fill_(True)
        if not self.in_nats:
            return self._simplified(x, u, eps, context)

        ends = self._running @ self.shares
        stratum = torch.searchsorted(ends[:-1], u)
        share = self.shares[stratum]
        t = chain.coefficients.draw((stratum + 1 + (u - ends[stratum]) / share) / STRATA)
        cost = chain.excess(chain.try_step(x, t, eps, context)) / chain.coefficients.chance(t).to(
            x.dtype
        )
        squares = cost.detach().double().square().nan_to_num(0, 0)
        self.sums.addmm_(torch.stack([squares, torch.ones_like(squares)]), self._one_hot[stratum])
        return cost / (STRATA * share).to(x.dtype) + chain.fixed_cost(x)

    def validation_cost(self, cells: Cells, context: Tensor | None) -> Tensor:
        if self.in_nats:
            return self.chain.cost(cells, context)
        x = cells.middle
        return self._simplified(x, stratified(len(x), x.device), torch.randn_like(x), context)

    def _simplified(self, x: Tensor, u: Tensor, eps: Tensor, context: Tensor | None) -> Tensor:
        chain = self.chain
        step = chain.try_step(
            x, (u * chain.depth).long().clamp(max=chain.depth - 1) + 1, eps, context
        )
        return chain.hybrid_cost(step) if self.name == "hybrid" else chain.noise_error(step)
