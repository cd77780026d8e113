"""Opening a saved model."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from probgen.algorithms import files
from probgen.algorithms.devices import choose_device
from probgen.families.base import Family
from probgen.families.ddpm import BETAS, DDPM
from probgen.families.vae import VAE, HierarchicalVAE
from probgen.maths.precision import KeepsPrecision
from probgen.maths.schedule import Schedule
from probgen.space.table import Table

FAMILIES: dict[str, Any] = {kind.family: kind for kind in (DDPM, VAE, HierarchicalVAE)}


def load(path: files.PathLike, *, device: Any = "cpu", **networks: Any) -> Family:
    """Open a file that `model.save` wrote.

    Args:
        device: Where to put the model.
        networks: A file holds weights but no code. If the model was built with the user's own
            networks, pass ones of the same architecture by the same names (`network=`,
            `encoder=`, `decoder=`, `priors=`). The saved weights are loaded into them.
    """
    contents, tensors = files.read(path, "model")
    if sorted(networks) != sorted(needed := contents["own_networks"]):
        call = ", ".join(["path", *(f"{name}=..." for name in needed)])
        built = f"your own {' and '.join(needed)}, which a file holds only the weights of"
        raise ValueError(
            f"{path} was built with {built if needed else 'built-in networks only'}. "
            f"Open it in Python with probgen.load({call})."
        )
    options = contents["options"]
    if BETAS in tensors:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This schedule stops short")  # Said when built.
            options["schedule"] = Schedule(tensors.pop(BETAS))
    # Any seed will do: it only keeps the discarded first weights off the global generator.
    model: Family = FAMILIES[contents["family"]](**options, **networks, seed=0)
    _check_fits(model, tensors, path)
    model.to(choose_device(model, device), getattr(torch, contents["dtype"]))
    model.load_state_dict(tensors)
    model.space.columns, model.contexts.columns = contents["columns"], contents["context_columns"]
    if contents.get("table"):  # Version 1 has no tables: its columns are all plain numbers.
        model.space.set_table(Table.from_json(contents["table"]))
    if contents.get("context_table"):
        model.contexts.table = Table.from_json(contents["context_table"])
    return model.eval()


def describe(path: files.PathLike) -> dict[str, Any]:
    """Return the facts about a saved model, without needing the user's networks."""
    contents, tensors = files.read(path, "model")
    networks = ("network.", "encoder.", "decoder.", "priors.")
    facts = {
        "family": contents["family"],
        **contents["options"],
        "unet": "of diffusers" if contents["options"].get("unet") else None,
        "timesteps": len(tensors[BETAS]) if BETAS in tensors else None,
        "columns": contents["columns"],
        "own networks": contents["own_networks"] or None,
        "weights": sum(v.numel() for name, v in tensors.items() if name.startswith(networks)),
        "dtype": contents["dtype"],
        "format version": contents["format_version"],
    }
    return {name: value for name, value in facts.items() if value is not None}


def _check_fits(model: nn.Module, tensors: dict[str, Tensor], path: files.PathLike) -> None:
    """Refuse a mismatch before loading, which would change the user's network halfway."""
    built = {name: tuple(v.shape) for name, v in model.state_dict().items()}
    saved = {name: tuple(v.shape) for name, v in tensors.items()}
    tables = [(key, m) for key, m in model.named_modules() if isinstance(m, KeepsPrecision)]
    resizable = {f"{key}.{name}" for key, table in tables for name in table.resizable}
    for name in sorted(built | saved):
        if built.get(name) != saved.get(name) and not (name in resizable and name in saved):
            raise ValueError(
                f"The network does not match {path}: {name} is {saved.get(name, 'absent')} in the "
                f"file and {built.get(name, 'absent')} in the network. Pass a network of the "
                "architecture that was saved."
            )
