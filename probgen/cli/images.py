"""Folders of images, and grids of them. In memory they are bytes of shape (N, C, H, W)."""

import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from probgen.data.schema import MAX_CELLS

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif")
UNREADABLE = (".heic", ".heif")
MAX_BYTES = 1 << 33


def read_folder(folder: Path) -> np.ndarray:
    """Return a folder's images, its subfolders' too, in the order of their names."""
    paths = sorted(_images_in(folder))
    if not paths:
        raise ValueError(f"it holds no image ({', '.join(SUFFIXES)})")
    grey = True
    for path in paths:
        with Image.open(path) as image:
            _check(image, path.name)
            grey &= image.mode in ("1", "L", "LA")
            cells = math.prod(image.size) * (1 if grey else 3)
        if cells > MAX_CELLS:
            raise ValueError(f"{path.name} exceeds the limit of {MAX_CELLS} cells. Shrink it")
        if cells * len(paths) > MAX_BYTES:
            raise ValueError(f"its images exceed the limit of {MAX_BYTES >> 30} GiB. Use a .npy")
    rows = np.empty(0, np.uint8)
    for i, path in enumerate(paths):
        row = np.atleast_3d(np.asarray(_as_seen(path, grey))).transpose(2, 0, 1)
        rows = rows if i else np.empty((len(paths), *row.shape), np.uint8)
        if row.shape != rows.shape[1:]:
            sizes = ["x".join(map(str, shape[:-3:-1])) for shape in (row.shape, rows.shape)]
            raise ValueError(
                f"{path.name} is {sizes[0]} and {paths[0].name} {sizes[1]}. Resize them"
            )
        rows[i] = row
    return rows


def _images_in(folder: Path) -> Iterator[Path]:
    """Follow links, into each folder once, and pass over what is hidden."""
    seen = set[Path]()
    for parent, folders, names in folder.walk(follow_symlinks=True):
        if parent.resolve() in seen:
            folders.clear()
            continue
        seen.add(parent.resolve())
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (parent / name for name in names if not name.startswith(".")):
            if path.suffix.lower() in UNREADABLE:
                raise ValueError(f"{path.name} is in a format that is not read. Save it as a .png")
            if path.suffix.lower() in SUFFIXES:
                yield path


def _check(image: Any, name: str) -> None:
    """Refuse an image of which Pillow would silently read a part."""
    if image.mode.startswith(("I", "F")) or re.search(r"(RGB[AXa]?|LA|CMYK);16", str(image.tile)):
        raise ValueError(f"{name} has more than 8 bits a channel. Save the images as a .npy")
    # The further frames of a camera's JPEG are previews.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise ValueError(f"{name} has {image.n_frames} pages or frames. Give each its own file")


def _as_seen(path: Path, grey: bool) -> Image.Image:
    """Return an image upright, and on white where it is transparent."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except OSError as error:
        raise ValueError(f"{path.name} is damaged ({error})") from None
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
        if np.ptp(np.asarray(layer)[..., 3]) and not np.ptp(np.asarray(image)):
            raise ValueError(f"{path.name} is white on transparency. Give it a background")
    return image.convert("L" if grey else "RGB")


def picture(cells: np.ndarray) -> Image.Image:
    return Image.fromarray(cells[0] if len(cells) == 1 else cells.transpose(1, 2, 0))


def write_folder(folder: Path, rows: np.ndarray) -> None:
    """Write a new folder of PNG files, whole or not at all."""
    with tempfile.TemporaryDirectory(dir=folder.resolve().parent, prefix=".probgen-") as scratch:
        (partial := Path(scratch) / "images").mkdir()
        for i, cells in enumerate(rows):
            picture(cells).save(partial / f"{i:0{len(str(len(rows)))}}.png")
        partial.rename(folder)
