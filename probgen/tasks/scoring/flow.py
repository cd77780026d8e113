"""The log density of a diffusion's flow: the noise's that a row is carried to, plus the log
of the volume that it gains on the way, which is the integral of the velocity's divergence.
"""

import math

import torch
from torch import Tensor

from probgen.chains.diffusion import DiffusionChain
from probgen.checks import check_int
from probgen.maths import solvers
from probgen.maths.likelihoods import LOG_ROOT_2PI
from probgen.runtime.chunks import take
from probgen.seeding import seeded
from probgen.tasks.multistep import Multistep, estimate

# The trace is exact if a row has no more cells than there are probes.
PROBES = 32
CALLS = (32, 64, 128, 256, 512)
# A row is solved again with twice the calls, until that changes it by less than this many nats.
TOLERANCE = 0.02
# Two solutions may agree by chance, and neither sees that the network stops short of the ends.
MIN_ERROR_PER_CELL = 5e-4


class Flow:
    """Solves for the log density of internal rows: the model's, or its base mixture's `alone`."""

    def __init__(self, chain: DiffusionChain, samples: int | None, *, alone: bool = False) -> None:
        probes = PROBES if samples is None else check_int("samples", samples, 2)
        self.checked = self.alone = alone
        self.chain, self.probes, self.dim = chain, probes, chain.codec.dim
        self.exact, self.moves = self.dim <= probes, dict[int, list[solvers.Move]]()
        free = chain.codec.mask
        self.free = (chain.like.new_ones(chain.shape) if free is None else free).to(chain.like)

    def __call__(self, x: Tensor, context: Tensor | None) -> dict[str, Tensor]:
        # With a random trace, one probe is held fixed to compare the solutions free of its noise.
        hutchinson_probe = self._signs(x)
        _, _, before = self._solve(x, context, hutchinson_probe, CALLS[0], fresh=0)
        moves = self.moves[CALLS[0]]
        # Below step 1 the velocity is extrapolated. That is right to first order in the volume that
        # it changes, which is not small for detail as fine as the first step's noise.
        traces = self._differentiate(x, moves[0], context, hutchinson_probe, 0)[1]
        unresolved = (math.asin(moves[0].at.noise) * traces[0].double()).square()
        value, variance, change = (torch.empty_like(before) for _ in range(3))
        rows = torch.arange(len(x), device=x.device)
        for calls in CALLS[1:]:
            value[rows], variance[rows], now = self._solve(
                x[rows], take(context, rows), hutchinson_probe[rows], calls, self.probes
            )
            change[rows] = (now - before[rows]).abs()
            before[rows] = now
            # There is no use in solving far more finely than the trace is known.
            rows = rows[~(change[rows] <= variance[rows].sqrt().clamp(min=TOLERANCE))]
            if len(rows) == 0:
                break
        error = change + unresolved + MIN_ERROR_PER_CELL * self.dim
        return {"value": value, "stderr": (variance + error**2).sqrt()}

    def coarsely(
        self, x: Tensor, context: Tensor | None, calls: int = CALLS[0], seed: int | None = None
    ) -> Tensor:
        """Return the log density from one coarse solution, with no estimate of its error."""
        with seeded(seed, x.device):
            return self._solve(x, context, self._signs(x), calls, self.probes)[0]

    def _solve(
        self, x: Tensor, context: Tensor | None, hutchinson_probe: Tensor, calls: int, fresh: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log density, its Monte Carlo variance, and the probe's value."""
        chain = self.chain
        if calls not in self.moves:
            options = {"to_data": False, "whole_steps": chain.whole_steps}
            self.moves[calls] = solvers.flow(
                chain.schedule, chain.coefficients.reverse, calls, **options
            )
        if not self.checked:
            middle = self.moves[calls][len(self.moves[calls]) // 2]
            with seeded(0, x.device):
                self._check_gradient(torch.randn_like(x), middle, context)
            self.checked = True
        state, volume = Multistep(x), Multistep(x.new_zeros((), dtype=torch.float64))
        for move in self.moves[calls]:
            velocity, traces = self._differentiate(state.x, move, context, hutchinson_probe, fresh)
            state.advance(move, velocity)
            volume.advance(move, traces.double())
        z = state.x.double()
        totals = volume.x + chain.codec.sum_cells(-z.square() / 2 - LOG_ROOT_2PI)
        if len(totals) == 1:
            return totals[0], torch.zeros_like(totals[0]), totals[0]
        return totals[1:].mean(0), totals[1:].var(0) / fresh, totals[0]

    def _differentiate(
        self,
        x: Tensor,
        move: solvers.Move,
        context: Tensor | None,
        hutchinson_probe: Tensor,
        fresh: int,
    ) -> tuple[Tensor, Tensor]:
        """Return the velocity, and estimates of its divergence, shape (estimates, N).

        The volume never acts on the state, so probes can be new at every call, and their noise
        averages out along the way.
        """
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            if self.alone:
                output = self.chain.base.law(context, x.dtype).denoise(x, move.at)
            else:
                output, _ = self.chain.outputs(x, move.t, context, move.at)
            velocity = estimate(self.chain, move, x, output) + 0 * x  # It may not depend on x.

        def along(probe: Tensor) -> Tensor:
            (gradient,) = torch.autograd.grad(velocity, x, probe.expand_as(x), retain_graph=True)
            return self.chain.codec.sum_cells(gradient * probe)

        if self.exact:
            axes = self.free.flatten().diag()[self.free.flatten() > 0]
            traces = torch.stack([along(axis.view(self.chain.shape)) for axis in axes]).sum(0)[None]
        else:
            traces = torch.stack(
                [along(hutchinson_probe), *(along(self._signs(x)) for _ in range(fresh))]
            )
        return velocity.detach(), traces

    def _signs(self, x: Tensor) -> Tensor:
        return torch.empty_like(x).bernoulli_().mul_(2).sub_(1).mul_(self.free)

    def _check_gradient(self, x: Tensor, move: solvers.Move, context: Tensor | None) -> None:
        """Refuse a network that depends on x in a way that autograd cannot see."""
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            output, _ = self.chain.outputs(x, move.t, context, move.at)
            (gradient,) = torch.autograd.grad(output + 0 * x, x, torch.randn_like(x))
        moved, _ = self.chain.outputs(x + 1, move.t, context, move.at)
        if not gradient.any() and not torch.equal(output, moved):
            raise ValueError(
                "The flow's density needs the network's gradient in x_t, but its output has none. "
                'Take no_grad and detach out of the network, or pass method="bound".'
            )
