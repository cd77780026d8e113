"""Bringing an older model file up to date, by pure functions of its JSON and its tensors.

They name no class of the package, so the code can change while the formats stay as they were.
"""

from typing import Any

import torch
from torch import Tensor

File = tuple[dict[str, Any], dict[str, Tensor]]


def migrated(contents: dict[str, Any], tensors: dict[str, Tensor]) -> File:
    """Return a model as the newest format holds it. Its `format_version` stays that of the file."""
    for migration in _MIGRATIONS[contents["format_version"] - 1 :]:
        contents, tensors = migration(contents, tensors)
    return contents, tensors


def _to_2(contents: dict[str, Any], tensors: dict[str, Tensor]) -> File:
    """With no table, all columns are plain numbers."""
    return {"history": None, "table": None, "context_table": None} | contents, tensors


def _to_3(contents: dict[str, Any], tensors: dict[str, Tensor]) -> File:
    """Every model counted as trained, and no mixture depended on a context."""
    if contents["family"] == "DDPM":
        renamed = {"table.errors": "coefficients.errors"}
        tensors = {renamed.get(name, name): v for name, v in tensors.items()}
        tensors["base.members"] = torch.empty(0, dtype=torch.float64, device="cpu")
    return contents | {"untrained": False, "selection": None}, tensors


def _to_4(contents: dict[str, Any], tensors: dict[str, Tensor]) -> File:
    """The transforms of a codec were one set of "units"."""
    owners = {"space.units": "codec", "contexts.units": "contexts.codec"}
    places = {name: f"standardization.{name}" for name in ("shift", "scale", "bits")}
    places |= {"knots": "warp.knots", "centre": "whitening.centre", "whitening": "whitening.matrix"}
    renamed = {
        f"{old}.{name}": f"{new}.{place}"
        for old, new in owners.items()
        for name, place in places.items()
    }
    return contents, {renamed.get(name, name): v for name, v in tensors.items()}


def _to_5(contents: dict[str, Any], tensors: dict[str, Tensor]) -> File:
    """No identifier gave the groups, and no value was pooled."""
    tables = {key: contents[key] for key in ("table", "context_table")}
    return contents | {key: v and v | {"group": None} for key, v in tables.items()}, tensors


_MIGRATIONS = (_to_2, _to_3, _to_4, _to_5)
