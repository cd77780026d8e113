"""The density that the samplers see: batched, differentiable, and with the model's plates kept."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from probgen.bayes.kernels.state import State
from probgen.bayes.model.batching import Batcher
from probgen.bayes.model.enumeration import Enumeration
from probgen.bayes.model.joint import Joint
from probgen.bayes.model.program import Program
from probgen.bayes.model.replay import Replayer
from probgen.bayes.model.sites import is_out_of_memory
from probgen.bayes.model.structure import Groups
from probgen.bayes.model.tape import BelowAutograd, Tape, Values, aten, speedup
from probgen.runtime.chunks import pieces

MAX_BYTES = 1 << 27  # Held at once, for a backward pass.
GPU_MEMORY_FRACTION = 1 / 32  # The limit on a GPU, as a fraction of its memory.
PYTHON_SLOWDOWN = 8  # The cost of a call through Pyro, vmap and autograd, relative to a tape's.
FORWARD_COST = 0.4  # The cost of the density alone, relative to that with its gradient.


class Target:
    """The posterior of a program's latents, with the discrete ones marginalised where cheap.

    `planning.plan` makes one, and sets these attributes.

    Attributes:
        groups: The conditionally independent groups of continuous latents, if any.
        group_start: The index in u at which they begin, after the shared latents.
        enumeration: What marginalises the discrete latents. If None, `colours` has Gibbs blocks.
        batcher: For runs at given discrete latents. `marginal_batcher` is for the density.
        guarded: Whether a backward pass takes zero times infinity as zero.
        overhead, per_row: The nominal seconds of a call for gradients, and of each row in it.
        work: The nominal seconds spent so far.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.joint = program, Joint(program)
        self.dim, self.work, self.overhead, self.per_row = self.joint.dim, 0.0, 0.0, 0.0
        self.groups: Groups | None = None
        self.enumeration: Enumeration | None = None
        self.colours: list[Groups] = []
        self.group_start: int | None = None
        self.batcher = self.marginal_batcher = Batcher()
        self.differentiable, self.guarded = self.dim > 0, False
        self.clear_tapes()

    def clear_tapes(self) -> None:
        """Drop the tapes, once the density or its data have changed."""
        self._replayer = Replayer(self._density)

    @property
    def seconds_per_row(self) -> float:
        """The nominal cost of one more row in a large batch, with no gradient."""
        return FORWARD_COST * (
            self.per_row + self.marginal_batcher.looped * PYTHON_SLOWDOWN * self.overhead
        )

    def state(
        self, u: Tensor, codes: Tensor, *, gradient: bool = False, beta: Tensor | None = None
    ) -> State:
        names = ("log_p", "term_sums", "gradient")[: 2 + gradient]
        return State(u, codes, *self.evaluate(u, codes, names, beta).values())

    def gradient(self, u: Tensor, codes: Tensor) -> Tensor:
        return self.evaluate(u, codes, ("gradient",))["gradient"]

    def terms(self, u: Tensor, codes: Tensor) -> Tensor:
        return self.evaluate(u, codes, ("terms",))["terms"]

    def evaluate(
        self, u: Tensor, codes: Tensor, names: tuple[str, ...], beta: Tensor | None = None
    ) -> Values:
        """Return some of the results of `_density`, for any number of rows."""
        if len(u) > self.marginal_batcher.chunk:
            chunks = pieces(
                len(u), math.ceil(len(u) / math.ceil(len(u) / self.marginal_batcher.chunk))
            )
            by_chunk = [self.evaluate(u[rows], codes[rows], names, beta) for rows in chunks]
            return {name: torch.cat([chunk[name] for chunk in by_chunk]) for name in names}
        inputs, batcher = self._inputs(u, codes), self.marginal_batcher
        if beta is not None:
            inputs["beta"] = beta
        runs = batcher.runs
        outputs = self._replayer(inputs, names, record=not batcher.branching)
        calls = 1 if self._replayer.tape else PYTHON_SLOWDOWN * (batcher.runs - runs)
        relative_cost = 1 if "gradient" in names else FORWARD_COST
        self.work += relative_cost * (calls * self.overhead + len(u) * self.per_row)
        return outputs

    def marginal(self, free: Values, codes: Tensor, summaries: Values) -> Values:
        """Return the log-density terms of one draw, with any enumerated latents marginalised."""
        if self.enumeration is None:
            return self.joint.terms(free, codes, summaries)
        return self.enumeration(lambda codes: self.joint.terms(free, codes, summaries))

    def draw(self, n: int) -> tuple[Tensor, Tensor]:
        """Return u and the codes for n draws of the reference: the prior, where that is proper."""
        u, codes = self.joint.draw(self.batcher, n)
        return u, codes[:, :0] if self.enumeration else codes

    def complete(self, u: Tensor, codes: Tensor) -> Tensor:
        """Return all the codes, drawing any marginalised ones from their full conditional."""
        if self.enumeration is None:
            return codes
        chunks = pieces(len(u), self.marginal_batcher.chunk)
        logits = (self.evaluate(u[rows], codes[rows], ("logits",))["logits"] for rows in chunks)
        return torch.cat(list(map(self.enumeration.draw, logits)))

    def by_site(self, u: Tensor, codes: Tensor) -> Values:
        """Return the sum of each site's terms."""

        def per_draw(row: Values) -> Values:
            run = self.joint.run(self.joint.split(row["u"]), row["codes"], self.joint.summaries)
            priors, rest = self.joint.site_terms(run)
            terms = rest | priors
            return {name: terms[name].sum() for name in run.sites if name in terms}

        return self.batcher(per_draw, {"u": u, "codes": self.complete(u, codes)})

    def backward(self, log_p: Tensor, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        if not log_p.requires_grad or not inputs[0].requires_grad:
            return tuple(map(torch.zeros_like, inputs))
        with _ZeroTimesInfinity() if self.guarded else nullcontext():
            return torch.autograd.grad(log_p.sum(), inputs, materialize_grads=True)

    def profile(self, u: Tensor, codes: Tensor) -> None:
        """Find out whether there is a gradient, and what one evaluation costs."""
        batcher = self.marginal_batcher
        runs = batcher.runs
        try:
            tape = Tape(lambda inputs: self._density(inputs, True), self._inputs(u, codes))
        except (RuntimeError, ValueError) as error:  # As from numpy() on a latent.
            if not self.differentiable or is_out_of_memory(error):
                raise
            self.differentiable = False
            return self.profile(u, codes)
        cost = tape.cost(["gradient", "log_p"])
        self.overhead = cost.overhead / (batcher.runs - runs) + 2e-5
        self.per_row = cost.arithmetic / len(u) + 1e-8 * (self.dim + 1) / speedup(u)
        # Enough rows to amortise Python's overhead. More would only spill out of the cache.
        rows = min(
            _memory_limit(u.device) * len(u) / (cost.bytes + 1), 30 * self.overhead / self.per_row
        )
        batcher.chunk = int(min(max(1, rows), 256 if batcher.looped else 8192))
        return None

    def guard_gradient(self, u: Tensor, codes: Tensor) -> None:
        """Guard the backward pass, if the gradient is undefined where the density is not."""
        outputs = self._density(self._inputs(u, codes), True)
        self.guarded = bool(outputs["raw gradient"][outputs["log_p"].isfinite()].isnan().any())

    def _inputs(self, u: Tensor, codes: Tensor) -> Values:
        return {"u": u, "codes": codes} | {f"/{k}": v for k, v in self.joint.summaries.items()}

    def _density(self, inputs: Values, gradient: bool) -> Values:
        """Return "log_p", its "terms", and its "term_sums", one for each group.

        With a "beta", the density is reference * likelihood^beta, and the two term sums are the log
        reference and the log-likelihood.
        """
        summaries = {name[1:]: v for name, v in inputs.items() if name[0] == "/"}
        u = inputs["u"].detach().requires_grad_(gradient and self.differentiable)
        with torch.set_grad_enabled(u.requires_grad):
            outputs = self.marginal_batcher.run_batch(
                lambda row: self.marginal(self.joint.split(row["u"]), row["codes"], summaries),
                {"u": u, "codes": inputs["codes"]},
            )
            terms, reference = outputs["terms"], outputs.pop("reference")
            log_p = terms.sum(1)
            term_sums = (
                terms[:, :0] if self.groups is None else self.groups.sum(terms.detach())[:, 1:]
            )
            if "beta" in inputs:
                term_sums = torch.stack([reference.sum(1), log_p - reference.sum(1)], 1)
                log_p = term_sums[:, 0] + inputs["beta"] * term_sums[:, 1]
            if gradient:
                outputs["raw gradient"] = self.backward(log_p, [u])[0]
                outputs["gradient"] = outputs["raw gradient"].nan_to_num(0, 0, 0)
        return {
            k: v.detach() for k, v in (outputs | {"log_p": log_p, "term_sums": term_sums}).items()
        }


def _memory_limit(device: torch.device) -> float:
    """Go by the device's size and not by what is free, so that seeded runs repeat."""
    if device.type != "cuda":
        return MAX_BYTES
    return GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory


class _ZeroTimesInfinity(BelowAutograd):
    """Takes 0 * inf as 0 in a backward pass, so a zero-density branch gives no NaN gradient."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in (aten.mul, aten.div) and result.is_floating_point():
            return result.nan_to_num(0, math.inf, -math.inf)
        return result
