"""One step of training: a batch's gradient, and the update.

Each half has fixed shapes and never waits for the device, so on CUDA each is replayed as a graph.
Between them the processes average their gradients.
"""

from typing import Any

from torch import Tensor

from probgen.runtime.graphs import captured
from probgen.training.objectives import Objective
from probgen.training.optimizer import Optimizer
from probgen.training.sources import Batches


class Step:
    def __init__(self, objective: Objective, optimizer: Optimizer, batches: Batches) -> None:
        self.objective, self.optimizer, self.draws = objective, optimizer, batches.draws
        chain, device = objective.chain, objective.chain.like.device

        def differentiate(bfloat16: bool, *draw: Any) -> tuple[()]:
            optimizer.receive(*objective.gradient(batches.rows(*draw), bfloat16))
            return ()

        state = [optimizer.message, *objective.tensors().values()]
        self._differentiate = (
            captured(differentiate, device, state=state, networks=chain)
            if objective.pure
            else differentiate
        )
        state = [optimizer.message, *optimizer.tensors().values()]
        self._update = captured(optimizer.update, device, state=state)

    def __call__(self, rate: float) -> Tensor:
        """Train on the next batch, and return its loss, which is NaN if the step was skipped."""
        draw = next(self.draws)
        self._differentiate(self.objective.bfloat16, *draw)
        self.optimizer.prepare(len(draw[0]), rate)
        (loss,) = self._update()
        self.optimizer.accumulate()
        assert loss is not None
        return loss
