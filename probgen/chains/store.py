"""Showing a plain module's weights to Pyro's global parameter store."""

import weakref
from collections.abc import Iterable

import pyro
from torch import nn

# The keys of models that are gone. A finalizer may run at any time, so it only notes them.
_dead: list[tuple[str, weakref.ref[nn.Parameter]]] = []


def register(owner: nn.Module, parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
    """Make `SVI` train exactly these tensors.

    `pyro.module` goes by name and keeps the first tensor under each, so a second model, or a
    copy, would silently never train. This goes by identity, and finds each a free name.
    """
    store, prefix = pyro.get_param_store(), type(owner).__name__.lower()
    while _dead:
        dead, weight = _dead.pop()
        if dead in store and store.param_name(weight()) == dead:  # type: ignore[arg-type]
            del store[dead]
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
            weakref.finalize(owner, _dead.append, (key, weakref.ref(parameter)))
        pyro.param(key, parameter)


def forget(module: nn.Module) -> None:
    """Drop the weak reference that the store leaves on each weight, which cannot be pickled."""
    for parameter in module.parameters():
        parameter.__dict__.pop("unconstrained", None)
