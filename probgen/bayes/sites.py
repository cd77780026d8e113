"""What one sample statement of a user's model means."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from pyro.distributions import Delta, MaskedDistribution, Unit
from torch import Tensor
from torch.distributions import Independent, VonMises, biject_to, constraints
from torch.distributions.transforms import Transform


class Site:
    """A Pyro message, with its distribution taken out of `to_event` and `mask`.

    Attributes:
        kind: "latent", "observed", "factor" or "deterministic".
        base: The distribution of single cells, or of whole events if they are dependent.
        masks: Those that `base` was under, each aligned with its batch dims.
    """

    value: Tensor

    def __init__(self, message: Any) -> None:
        self.name, self.fn, self.infer = message["name"], message["fn"], message["infer"]
        self.scale, self.mask = message["scale"], message["mask"]
        self.plates = {f.dim: f.name for f in message["cond_indep_stack"] if f.vectorized}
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

    @cached_property
    def transform(self) -> Transform:
        """The map from the real numbers onto a latent's support."""
        circle = constraints.interval(-math.pi, math.pi)  # Its declared support is the whole line.
        return biject_to(circle if isinstance(self.base, VonMises) else self.fn.support)

    @contextmanager
    def named(self) -> Iterator[None]:
        """Say which site it was, if torch refuses its values or its parameters."""
        try:
            yield
        except NotImplementedError:
            raise
        except RuntimeError as error:
            raise ValueError(
                f"At the site {self.name!r}: {error}. Check that its data are floats, and that its "
                "parameters are valid at every draw of the prior."
            ) from error

    def counted(self) -> Tensor | None:
        """Mark the cells that no mask hides. None if there is no mask."""
        masks = self.masks
        if self.mask is not None:
            mask = torch.as_tensor(self.mask)
            masks = [*masks, mask.reshape(mask.shape + (1,) * self._summed)]
        return math.prod(m.to(self.value.device) for m in masks) > 0 if masks else None  # type: ignore[return-value]

    def cells(self) -> Tensor:
        """Return the log density of each cell: -inf outside the support, and 0 if it is masked."""
        value, counted = self.value, self.counted()
        if counted is not None and value.is_floating_point():
            value = value.nan_to_num(1.0)  # A NaN would reach the gradient even from behind a mask.
        with self.named():
            cells = self.base.log_prob(value)
        support = getattr(self.base, "support", constraints.real)
        if self.kind == "observed" and support is not constraints.real:
            cells = torch.where(support.check(value), cells, -math.inf)
        return cells if counted is None else torch.where(counted, cells, 0)

    def pointwise(self) -> Tensor:
        """Return the log density of each observation: an entry of the plates, or else a cell."""
        cells = self.cells()
        return cells.sum(tuple(range(-self._summed, 0))) if self.plates and self._summed else cells

    def log_prob(self) -> Tensor:
        """Return the site's term of the model's log density, summed in float64."""
        cells = self.cells()
        if isinstance(self.scale, Tensor):
            cells = cells * self.scale.reshape(self.scale.shape + (1,) * self._summed)
        elif self.scale != 1:
            cells = cells * self.scale
        return cells.sum(dtype=torch.float64)

    @property
    def _summed(self) -> int:
        """How many batch dims of `base` are event dims of the site."""
        return len(self.fn.event_shape) - len(self.base.event_shape)
