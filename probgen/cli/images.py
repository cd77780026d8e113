"""Folders of images, and grids of them. In memory they are bytes of shape (N, C, H, W)."""

import math
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
MAX_BYTES = 1 << 33


def read_folder(folder: Path) -> np.ndarray:
    """Return a folder's images, its subfolders' too, in the order of their names."""
    images = (path for path in sorted(folder.rglob("*")) if path.suffix.lower() in SUFFIXES)
    paths = [p for p in images if not any(n.startswith(".") for n in p.relative_to(folder).parts)]
    if not paths:
        raise ValueError(f"it holds no image ({', '.join(SUFFIXES)})")
    grey, pixels = True, 0
    for path in paths:
        with Image.open(path) as image:
            if image.mode.startswith(("I", "F")):
                raise ValueError(f"{path.name} has more than 8 bits a channel. Save it as a .npy")
            grey, pixels = grey and image.mode in ("1", "L", "LA"), pixels + math.prod(image.size)
    if pixels * (1 if grey else 3) > MAX_BYTES:
        raise ValueError(f"its images exceed the limit of {MAX_BYTES >> 30} GiB. Use a .npy file")
    rows = np.empty(0, np.uint8)
    for i, path in enumerate(paths):
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image).convert("L" if grey else "RGB")
        cells = np.atleast_3d(np.asarray(upright)).transpose(2, 0, 1)
        rows = rows if i else np.empty((len(paths), *cells.shape), np.uint8)
        if cells.shape != rows.shape[1:]:
            sizes = ["x".join(map(str, shape[:-3:-1])) for shape in (cells.shape, rows.shape)]
            raise ValueError(
                f"{path.name} is {sizes[0]} and {paths[0].name} {sizes[1]}. Resize them"
            )
        rows[i] = cells
    return rows


def picture(cells: np.ndarray) -> Image.Image:
    return Image.fromarray(cells[0] if len(cells) == 1 else cells.transpose(1, 2, 0))


def write_folder(folder: Path, rows: np.ndarray) -> None:
    """Write a new folder of PNG files, whole or not at all."""
    with tempfile.TemporaryDirectory(dir=folder.resolve().parent, prefix=".probgen-") as scratch:
        (partial := Path(scratch) / "images").mkdir()
        for i, cells in enumerate(rows):
            picture(cells).save(partial / f"{i:0{len(str(len(rows)))}}.png")
        partial.rename(folder)
