"""The evidence lower bound of each row, with its Monte Carlo error."""

from typing import Any

import torch
from torch import Tensor

from probgen.chains.diffusion import DiffusionChain
from probgen.chains.learned import LearnedChain
from probgen.checks import check_int
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.tasks.scoring import step_plans
from probgen.tasks.scoring.estimate import Estimate, per_row

VAE_SAMPLES = 64


def elbo(
    kind: type[Draws | Steps],
    chain: Any,
    x: Any,
    context: Any,
    samples: int | None,
    seed: int | None,
) -> Estimate:
    """Estimate each row's bound, in bounded working memory."""
    method = kind(chain, None if samples is None else check_int("samples", samples, 2))
    return per_row(chain, x, context, seed, "bound", method, method.block // method.samples)


def _parts(
    reconstruction: Tensor, prior: Tensor, levels: Tensor, variance: Tensor
) -> dict[str, Tensor]:
    terms = {"reconstruction": reconstruction, "prior": prior, "levels": levels}
    return {"value": reconstruction - prior - levels.sum(-1), "stderr": variance.sqrt(), **terms}


class Draws:
    """A VAE's bound: the mean of independent draws from the guide."""

    def __init__(self, chain: LearnedChain, samples: int | None) -> None:
        self.chain, self.samples, self.block = chain, samples or VAE_SAMPLES, chunk_rows(chain)

    def __call__(self, x: Tensor, context: Tensor | None) -> dict[str, Tensor]:
        stacks = []
        for some in pieces(self.samples, self.block):
            terms = self.chain.terms(x, context, some.stop - some.start)
            stacks.append(torch.stack([terms.reconstruction, terms.prior, *terms.levels], -1))
        draws = torch.cat(stacks).double()
        mean, totals = draws.mean(0), draws[..., 0] - draws[..., 1:].sum(-1)
        return _parts(mean[:, 0], mean[:, 1], mean[:, 2:], totals.var(0) / len(draws))


class Steps:
    """A DDPM's bound: a weighted sum of single steps' costs, laid out in pairs.

    The two draws of a pair are independent and have the same mean, so their squared difference
    estimates the variance of their sum.
    """

    def __init__(self, chain: DiffusionChain, samples: int | None) -> None:
        self.chain, self.chunk = chain, chunk_rows(chain)
        self.plan = step_plans.plan(chain, samples)
        self.samples, self.block = len(self.plan.first), 16 * self.chunk

    def __call__(self, x: Tensor, context: Tensor | None) -> dict[str, Tensor]:
        chain = self.chain
        t, weight = self.plan.draw(chain.coefficients, len(x))
        steps, costs = t.flatten(), []
        for some in pieces(len(steps), self.chunk):
            row = torch.arange(some.start, some.stop, device=x.device) // self.samples
            x_0 = x[row]
            step = chain.try_step(x_0, steps[some], torch.randn_like(x_0), take(context, row))
            costs.append(chain.excess(step))
        shares = weight * torch.cat(costs).view(t.shape)
        constants = chain.space.units.dim * chain.coefficients.everywhere().constant
        by_step = constants.expand(len(x), -1).scatter_add(1, t - 1, shares)
        variance = (shares[:, 0::2] - shares[:, 1::2]).square().sum(-1)
        return _parts(-by_step[:, 0], chain.prior_kl(x).double(), by_step[:, 1:], variance)
