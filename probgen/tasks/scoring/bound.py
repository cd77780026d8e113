"""The evidence lower bound of each row, with its Monte Carlo error."""

import torch
from torch import Tensor

from probgen.chains.diffusion import DiffusionChain
from probgen.chains.learned import LearnedChain
from probgen.checks import check_int
from probgen.maths.cells import Cells
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.tasks.scoring import step_plans
from probgen.tasks.scoring.rows import Scorer, Scores, of_cells

VAE_SAMPLES = 64


def _parts(reconstruction: Tensor, prior: Tensor, levels: Tensor, variance: Tensor) -> Scores:
    terms = {"reconstruction": reconstruction, "prior": prior, "levels": levels}
    return {"value": reconstruction - prior - levels.sum(-1), "stderr": variance.sqrt(), **terms}


class Draws:
    """A VAE's bound: the mean of independent draws from the guide."""

    def __init__(self, chain: LearnedChain, samples: int | None) -> None:
        self.chain, self.block = chain, chunk_rows(chain)
        self.samples = VAE_SAMPLES if samples is None else check_int("samples", samples, 2)

    def scorer(self) -> Scorer:
        return of_cells(self.chain, "bound", self.at, self.block // self.samples)

    def at(self, cells: Cells, context: Tensor | None) -> Scores:
        stacks = []
        for chunk in pieces(self.samples, self.block):
            terms = self.chain.terms(cells, context, chunk.stop - chunk.start)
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

    def scorer(self) -> Scorer:
        def run(cells: Cells, context: Tensor | None) -> Scores:
            return self.at(cells.middle, context)

        return of_cells(self.chain, "bound", run, self.block // self.samples)

    def at(self, x: Tensor, context: Tensor | None) -> Scores:
        chain = self.chain
        t, weight = self.plan.draw(chain.coefficients, len(x))
        steps, costs = t.flatten(), []
        for chunk in pieces(len(steps), self.chunk):
            row = torch.arange(chunk.start, chunk.stop, device=x.device) // self.samples
            x_0 = x[row]
            step = chain.try_step(x_0, steps[chunk], torch.randn_like(x_0), take(context, row))
            costs.append(chain.excess(step))
        terms = weight * torch.cat(costs).view(t.shape)
        constants = chain.codec.dim * chain.coefficients.everywhere().constant
        by_step = constants.expand(len(x), -1).scatter_add(1, t - 1, terms)
        variance = (terms[:, 0::2] - terms[:, 1::2]).square().sum(-1)
        return _parts(-by_step[:, 0], chain.prior_kl(x).double(), by_step[:, 1:], variance)
