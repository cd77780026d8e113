"""A folder's images are read as a person sees them, or refused."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from probgen.cli.images import read_folder

INK = np.eye(4, dtype=np.uint8) * 255


def test_ink_on_transparency_is_on_white(tmp_path):
    Image.fromarray(np.dstack([0 * INK, INK]), "LA").save(tmp_path / "a.png")
    assert np.array_equal(read_folder(tmp_path), [[255 - INK]])
    Image.fromarray(INK // 255, "P").save(tmp_path / "b.gif", transparency=0, palette=bytes(6))
    assert np.array_equal(read_folder(tmp_path), [[255 - INK] * 3] * 2)


def test_linked_folders_are_read_once(tmp_path):
    for name in ("in", "other"):
        (tmp_path / name).mkdir()
        Image.fromarray(INK).save(tmp_path / name / "a.png")
    (tmp_path / "in" / "link").symlink_to(tmp_path / "other")
    (tmp_path / "other" / "back").symlink_to(tmp_path / "in")
    assert read_folder(tmp_path / "in").shape == (2, 1, 4, 4)


def png(path, side, bits):
    """Write the start of a colour image, which Pillow cannot in 16 bits."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, bits, 2, 0, 0, 0), b"IDAT", b"IEND"]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def pages(path):
    Image.fromarray(INK).save(path, save_all=True, append_images=[Image.fromarray(INK)] * 19)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.png", lambda path: png(path, 4, 16), "more than 8 bits"),
        ("a.png", Image.fromarray(INK.astype(np.uint16)).save, "more than 8 bits"),
        ("a.png", lambda path: png(path, 5000, 8), "exceeds the limit"),
        ("a.png", lambda path: png(path, 4, 8), "is damaged"),
        ("a.tif", pages, "has 20 pages"),
        ("a.png", Image.fromarray(np.dstack([0 * INK + 255, INK]), "LA").save, "white on"),
        ("a.heic", lambda path: path.touch(), "not read"),
    ],
)
def test_an_image_that_would_be_misread_is_refused_by_name(name, write, message, tmp_path):
    write(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        read_folder(tmp_path)
