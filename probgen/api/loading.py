"""Opening a saved model."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
lazy from pandas import DataFrame

from probgen.api.base import Family
from probgen.api.ddpm import DDPM
from probgen.api.mixture import Mixture
from probgen.api.vae import VAE, HierarchicalVAE
from probgen.chains.diffusion import BETAS
from probgen.data.table import Table
from probgen.maths.precision import KeepsPrecision
from probgen.maths.schedule import Schedule
from probgen.runtime.devices import choose_device
from probgen.storage import files, migrations
from probgen.training.history import History

FAMILIES: dict[str, Any] = {kind.family: kind for kind in (DDPM, VAE, HierarchicalVAE, Mixture)}
NETWORKS = ("network", "encoder", "decoder", "priors")
DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}


def load(path: files.PathLike, *, device: Any = "cpu", **networks: Any) -> Family:
    """Open a file that `model.save` wrote.

    Args:
        device: Where to put the model.
        networks: A file holds weights but no code. If the model was built with the user's own
            networks, pass ones of the same architecture by the same names (`network=`,
            `encoder=`, `decoder=`, `priors=`). The saved weights are loaded into them.
    """
    contents, tensors = _read(path)
    with _as_damage(path):
        needed = sorted(set(contents["own_networks"]) & set(NETWORKS))
    if sorted(networks) != needed:
        call = ", ".join(["path", *(f"{name}=..." for name in needed)])
        built = f"your own {' and '.join(needed)}, which a file holds only the weights of"
        raise ValueError(
            f"{path} was built with {built if needed else 'built-in networks only'}. "
            f"Open it in Python with probgen.load({call})."
        )
    with _as_damage(path):
        model = _built(contents, tensors, networks)
    _check_fits(model, tensors, path)
    target = choose_device(model, device)
    with _as_damage(path):
        model.to(target, DTYPES[contents["dtype"]])
        model.load_state_dict(tensors)
        _label(model, contents)
        model.mark_trained(not contents["untrained"])
    return model.eval()


def describe(path: files.PathLike) -> dict[str, Any]:
    """Return the facts about a saved model, without needing the user's networks."""
    contents, tensors = _read(path)
    networks = tuple(f"{name}." for name in NETWORKS)
    with _as_damage(path):
        table, given = _tables(contents)
        facts = {
            "family": contents["family"],
            **contents["options"],
            "unet": "of diffusers" if contents["options"].get("unet") else None,
            "timesteps": len(tensors[BETAS]) if BETAS in tensors else None,
            "own networks": contents["own_networks"] or None,
            "weights": sum(v.numel() for name, v in tensors.items() if name.startswith(networks)),
            "dtype": contents["dtype"],
            "format version": contents["format_version"],
            "selection": contents["selection"]
            and DataFrame.from_dict(contents["selection"], "index").round(3).to_string(),
            "given": given or contents["context_columns"],
            "columns": table or contents["columns"],
        }
        return {name: str(value) for name, value in facts.items() if value is not None}


def _read(path: files.PathLike) -> migrations.File:
    stored = files.read(path, "model")
    with _as_damage(path):
        return migrations.migrated(*stored)


def _built(
    contents: dict[str, Any], tensors: dict[str, Tensor], networks: dict[str, Any]
) -> Family:
    """Build the model that a file describes, but never a larger one than the file holds."""
    options, room = contents["options"], sum(v.numel() for v in tensors.values())
    if list(tensors["codec.standardization.shift"].shape) != options["shape"]:
        raise ValueError("its shape is not that of its units")
    if BETAS in tensors:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This schedule stops short")  # Said when built.
            options["schedule"] = Schedule(tensors.pop(BETAS))
    thread = threading.get_ident()

    def count(module: nn.Module, name: str, weight: Tensor) -> None:
        """A layer registers its weights before it fills them, which is what takes the memory."""
        nonlocal room
        if threading.get_ident() == thread and (room := room - weight.numel()) < 0:
            raise ValueError("it describes larger networks than it holds")

    # Any seed will do: it only keeps the discarded first weights off the global generator.
    with nn.modules.module.register_module_parameter_registration_hook(count):
        return FAMILIES[contents["family"]](**options, **networks, seed=0)


def _tables(contents: dict[str, Any]) -> tuple[Table | None, ...]:
    stored = (contents[key] for key in ("table", "context_table"))
    return tuple(Table.from_json(table) if table else None for table in stored)


def _label(model: Family, contents: dict[str, Any]) -> None:
    """Give a model its columns and its history, and see that it can write a row with them."""
    table, given = _tables(contents)
    model.codec = codec = model.codec.replace(schema=model.schema.typed(table, contents["columns"]))
    model.contexts = model.contexts.replace(table=given, columns=contents["context_columns"])
    model.history = History(**contents["history"]) if contents["history"] else None
    if contents["selection"] is not None:
        model.selection = DataFrame.from_dict(contents["selection"], "index")
    if codec.schema.columns is not None:
        codec.schema.write(codec.decode(model.like.new_zeros(1, *model.shape)))


@contextmanager
def _as_damage(path: files.PathLike) -> Iterator[None]:
    """A checksum shows that a file is as it was written, but not that probgen wrote it."""
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error)[:200]}"
        raise ValueError(
            f"{path} does not describe a model that can be built ({reason})."
        ) from None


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
