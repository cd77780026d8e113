"""Showing a plain module's weights to Pyro's global parameter store."""

from collections.abc import Iterable

import pyro
from torch import nn


def register(parameters: Iterable[tuple[str, nn.Parameter]], prefix: str) -> None:
    """Make `SVI` train exactly these tensors.

    `pyro.module` goes by name and keeps the first tensor under each, so a second model, or a
    copy, would silently never train. This goes by identity, and finds each a free name.
    """
    store = pyro.get_param_store()
    for name, parameter in parameters:
        if not parameter.requires_grad:  # pyro.param would unfreeze it.
            continue
        if not parameter.is_contiguous():  # The store would train a contiguous copy.
            parameter.data = parameter.data.contiguous()
        key = store.param_name(parameter)
        if key is None or key not in store:
            key, copies = f"{prefix}.{name}", 1
            while key in store:
                copies += 1
                key = f"{prefix}_{copies}.{name}"
        pyro.param(key, parameter)


def forget(module: nn.Module) -> None:
    """Drop the weak reference that the store leaves on each weight, which cannot be pickled."""
    for parameter in module.parameters():
        parameter.__dict__.pop("unconstrained", None)
