"""What one sample statement of a user's model means."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pyro.distributions import Delta, ImproperUniform, MaskedDistribution, Unit
from torch import Tensor
from torch.distributions import Independent
from torch.linalg import LinAlgError

from probgen.bayes.model.densities import log_density, sum_last


class Site:
    """A Pyro message, with its distribution taken out of `to_event` and `mask`.

    Attributes:
        kind: "latent", "observed", "factor" or "deterministic".
        base: The distribution of single cells, or of whole events if they are dependent.
        plates: The names of the plates around it, by their dims.
        loop_indices: For each sequential plate around it, the index of its iteration.
        masks: Those that `base` was under, each aligned with its batch dims.
    """

    value: Tensor

    def __init__(self, message: Any) -> None:
        self.name, self.fn, self.infer = message["name"], message["fn"], message["infer"]
        self.scale, self.mask = message["scale"], message["mask"]
        self.plates = {f.dim: f.name for f in message["cond_indep_stack"] if f.vectorized}
        self.loop_indices = {
            f.name: f.counter for f in message["cond_indep_stack"] if not f.vectorized
        }
        base, self.masks = self.fn, list[Tensor]()
        while isinstance(base, Independent | MaskedDistribution):
            if isinstance(base, MaskedDistribution):
                self.masks.append(torch.as_tensor(base._mask))
            else:
                inner = (1,) * base.reinterpreted_batch_ndims
                self.masks = [mask.reshape(mask.shape + inner) for mask in self.masks]
            base = base.base_dist
        self.base = base
        if isinstance(base, Unit):
            self.kind = "factor"
        elif isinstance(base, Delta) and (self.masks or not message["is_observed"]):
            self.kind = "deterministic"
        else:
            self.kind = "observed" if message["is_observed"] else "latent"

    @property
    def discrete(self) -> bool:
        return self.base.support.is_discrete

    @property
    def flat(self) -> bool:
        """Whether it is a latent with no normalised prior, in at least some cells."""
        masked = bool(self.masks) or self.mask is False
        return self.kind == "latent" and (masked or isinstance(self.base, ImproperUniform))

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Add the site's name to an error that torch raises about its values or parameters."""
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, NotImplementedError | LinAlgError) or is_out_of_memory(error):
                raise
            raise ValueError(
                f"At the site {self.name!r}: {error}. Check that its data are floats, and that its "
                "parameters are valid at every draw of the prior."
            ) from error

    def cell_mask(self) -> Tensor | None:
        """Return the product of all the masks, by cell. None if there is no mask."""
        masks = self.masks
        # A latent keeps its prior in the cells that poutine.mask hides, as obs_mask= needs.
        if self.mask is not None and (self.kind != "latent" or self.mask is False):
            masks = [*masks, self._by_cell(torch.as_tensor(self.mask))]
        return math.prod(m.to(self.value.device) for m in masks) > 0 if masks else None  # type: ignore[return-value]

    def cell_log_probs(self) -> Tensor:
        """Return the log density of each cell: -inf outside the support, and 0 if it is masked."""
        value, cell_mask = self.value, self.cell_mask()
        if cell_mask is not None and value.is_floating_point():
            value = value.nan_to_num(1.0)  # A NaN would reach the gradient even from behind a mask.
        with self.naming_errors():
            log_probs = log_density(self.base, value)
        return log_probs if cell_mask is None else torch.where(cell_mask, log_probs, 0)

    def observations(self, cells: Tensor) -> Tensor:
        """Sum cells into observations: the entries of the plates, if there are any."""
        return sum_last(cells, self._summed if self.plates else 0)

    @property
    def cell_shape(self) -> torch.Size:
        """With no plate, one distribution may serve many observed values."""
        observed = self.value.shape[: self.value.ndim - len(self.base.event_shape)]
        return torch.broadcast_shapes(observed, self.base.batch_shape)

    def expanded(self) -> Tensor:
        return self.value.expand(self.cell_shape + self.base.event_shape)

    def observation_mask(self) -> Tensor:
        """Mark the observations of which any cell is unmasked."""
        every, cell_mask = self.value.new_ones(self.cell_shape, dtype=torch.bool), self.cell_mask()
        return self.observations(every if cell_mask is None else every & cell_mask) > 0

    @property
    def scaled(self) -> bool:
        return isinstance(self.scale, Tensor) or self.scale != 1

    def terms(self) -> Tensor:
        """Return each cell's term of the model's log density."""
        if not self.scaled:
            return self.cell_log_probs()
        return self.cell_log_probs() * self._by_cell(torch.as_tensor(self.scale))

    def _by_cell(self, by_event: Tensor) -> Tensor:
        return by_event.reshape(by_event.shape + (1,) * self._summed * bool(by_event.ndim))

    @property
    def _summed(self) -> int:
        """How many batch dims of `base` are event dims of the site."""
        return len(self.fn.event_shape) - len(self.base.event_shape)


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch raises a plain RuntimeError for it."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate" in str(error)
