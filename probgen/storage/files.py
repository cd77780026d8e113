"""Files on disk: tensors with a JSON description, as safetensors. Reading one never runs code.

The safetensors metadata holds "probgen", the description, and "sha256", a digest of the
description and the tensors, since safetensors itself would not notice a flipped bit.
"""

import hashlib
import json
import operator
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import safetensors.torch
import torch
from torch import Tensor

FORMAT_VERSION = 5
_DAMAGE = (safetensors.SafetensorError, json.JSONDecodeError, LookupError, TypeError, RuntimeError)
PARTIAL = ".probgen-{}.partial"
PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> Path:
    """Return where a write to path would land, or raise OSError if it cannot."""
    target = Path(path).resolve()  # Through a link, so that the link survives.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist. Create it first.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is a folder or a device. Give a file's name.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: its folder is read-only. Choose another.")
    return target


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that takes the place of path only once it is whole and on the disk."""
    target = check_writable(path)
    partial = target.with_name(PARTIAL.format(secrets.token_hex(8)))
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def digest(description: str, tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of a text and of tensors' names, types, shapes and bytes."""
    sha = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        sha.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        sha.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return sha.hexdigest()


def write(
    path: PathLike, kind: str, contents: dict[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Write a "model" or a "checkpoint", atomically."""
    description = json.dumps({"format_version": FORMAT_VERSION, "kind": kind, **contents})
    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    copies = {name: v.detach().to("cpu", copy=True).contiguous() for name, v in tensors.items()}
    metadata = {"probgen": description, "sha256": digest(description, copies)}
    with replacing(path) as file:
        file.write(safetensors.torch.save(copies, metadata))


def read(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return what `write` stored, or raise ValueError saying what is wrong with the file."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path of the {kind}.")
    remedy = f"Copy it again from its source, or fit and save the {kind} anew."
    try:
        with safetensors.safe_open(path, "pt", "cpu") as file:
            metadata = file.metadata() or {}
            if "probgen" not in metadata:
                raise ValueError(
                    f"{path} is a safetensors file, but no probgen {kind}. Pass a file written by "
                    "model.save or by `probgen fit`."
                )
            # Copies, so that nothing still points into the file once it is closed.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        contents = json.loads(metadata["probgen"])
        version = operator.index(contents["format_version"])
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is damaged, or is no probgen {kind} ({error}). {remedy}"
        ) from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this probgen reads up to "
            f"{FORMAT_VERSION}. Upgrade probgen to open it."
        )
    if metadata.get("sha256") != digest(metadata["probgen"], tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum. {remedy}")
    if contents.get("kind") != kind:
        raise ValueError(
            f"{path} holds a {contents.get('kind')}, not a {kind}. Pass the {kind}'s file."
        )
    return contents, tensors
