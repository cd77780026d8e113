"""What `fit` minimises, and how it gets a gradient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import pyro
import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from torch import Tensor, nn

from probgen.chains.chain import Chain
from probgen.chains.learned import LearnedChain
from probgen.maths.cells import Cells
from probgen.maths.precision import mixed_precision
from probgen.runtime.chunks import chunk_rows, pieces, take
from probgen.runtime.devices import has_bfloat16, multiply_adds
from probgen.training.sources import Rows

# Below this many multiply-adds a step, waking other threads costs more than they save.
THREADED_WORK = 10_000_000
# And below this many, casting to bfloat16 costs more than it saves.
BFLOAT16_WORK = {"cpu": 3e7, "cuda": 2e9}
# bfloat16 keeps two or three digits, so it serves while the decoder's noise is well above that.
BFLOAT16_FINEST_SCALE = 0.05


class Objective:
    """The closed-form loss: the mean over a batch of internal rows of the chain's cost.

    Attributes:
        internal: Whether `gradient` takes internal rows, or rows in the data's units.
        in_nats: Whether the cost is minus a bound, and so depends on the data's units.
        pure: Whether `gradient` has fixed shapes, and never waits for the device.
        bfloat16: Whether the networks are to run in bfloat16 while training.
    """

    internal = True
    pure = True
    in_nats = True

    def __init__(self, chain: Chain, name: str, samples: int, bfloat16: bool) -> None:
        self.chain, self.name, self.samples, self.bfloat16 = chain, name, samples, bfloat16
        self.parameters: Sequence[nn.Parameter] = [p for p in chain.parameters() if p.requires_grad]

    def training_cost(self, cells: Cells, context: Tensor | None) -> Tensor:
        """Return the cost of each row, where each comes `samples` times over."""
        return self.chain.cost(cells, context)

    def validation_cost(self, cells: Cells, context: Tensor | None) -> Tensor:
        return self.chain.cost(cells, context)

    def next_check(self, last: int, usual: int) -> int:
        """Return the step of the check after the last one."""
        return usual

    def tensors(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint must keep."""
        return {}

    def gradient(self, rows: Rows, bfloat16: bool) -> tuple[Tensor, Sequence[Tensor]]:
        """Return a batch's loss and its gradient."""
        x, context = repeated(rows, self.samples)
        with mixed_precision(self.chain.like.device) if bfloat16 else nullcontext():
            loss = self.training_cost(x, context).mean()
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return loss.detach(), gradients

    def evaluate(self, rows: Rows) -> Tensor:
        """Return the summed loss of internal rows, in full precision."""
        x, context = rows
        parts = pieces(len(x), max(1, chunk_rows(self.chain) // self.samples))
        costs = torch.cat([self.validation_cost(x[chunk], take(context, chunk)) for chunk in parts])
        return costs.double().sum()

    def adapt(self, batch_size: int) -> None:
        """Decide how to train until the next check.

        bfloat16 is given up for good, unless this is a large, coarse VAE on a device with it.
        A denoiser never uses it: early in the chain the noise is smaller than bfloat16's rounding.
        """
        chain = self.chain
        # Values that were never standardised may need any number of digits.
        codecs = filter(None, (chain.codec, chain.contexts.codec))
        raw = any(codec.learns_units and not codec.fitted for codec in codecs)
        if raw or chain.like.dtype != torch.float32:
            self.bfloat16 = False
            return
        device = chain.like.device
        pays = has_bfloat16(device) and self._work(batch_size) >= BFLOAT16_WORK[device.type]
        self.bfloat16 &= pays and chain.finest_scale() > BFLOAT16_FINEST_SCALE

    @contextmanager
    def threads(self, batch_size: int) -> Iterator[None]:
        """Run a block on one thread if the networks are small."""
        before = torch.get_num_threads()
        if before == 1 or self._work(batch_size) >= THREADED_WORK:
            yield
            return
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def _work(self, batch_size: int) -> int:
        """Return roughly how many multiply-adds a forward pass takes."""
        return batch_size * self.samples * multiply_adds(self.chain)


class WeightedObjective(Objective):
    """A VAE's importance-weighted bound, with `samples` draws for each row."""

    chain: LearnedChain

    def training_cost(self, cells: Cells, context: Tensor | None) -> Tensor:
        once = slice(None, None, self.samples)
        return self.validation_cost(cells[once], take(context, once))

    def validation_cost(self, cells: Cells, context: Tensor | None) -> Tensor:
        return self.chain.weighted_cost(cells, context, self.samples)


class PyroObjective(Objective):
    """A Pyro ELBO of the user's, on the model's Pyro pair. Validation stays in closed form."""

    internal = pure = False

    def __init__(self, chain: Chain, loss: Any) -> None:
        super().__init__(chain, "elbo", 1, bfloat16=False)
        self.loss = loss
        self.pair: tuple[Any, Any] = (chain.model, chain.guide)
        # One step per row is right only for an estimator that is linear in the log density.
        # Importance weights, as in RenyiELBO, need the whole chain.
        if type(loss) in (Trace_ELBO, TraceMeanField_ELBO):
            self.pair = chain.cheap_pair()

    def gradient(self, rows: Rows, bfloat16: bool) -> tuple[Tensor, Sequence[Tensor]]:
        for p in self.parameters:
            p.grad = None
        with pyro.validation_enabled(False):  # The rows are checked already.
            total = self.loss.loss_and_grads(*self.pair, *rows)
        n = len(rows[0])
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad / n for p in self.parameters]
        return self.chain.like.new_tensor(total / n), gradients


def repeated(rows: Rows, times: int) -> Rows:
    """Return each row that many times in a row."""
    if times == 1:
        return rows
    x, context = rows
    context = None if context is None else context.repeat_interleave(times, 0)
    return x.repeat_interleave(times, 0), context
