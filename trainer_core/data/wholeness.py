"""Whether a picture file is all there, told from its structure without decoding it. A "no" only means: decode it."""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from PIL import Image
from PIL.TiffImagePlugin import STRIPBYTECOUNTS, STRIPOFFSETS


def _jpeg(file: BinaryIO, length: int, picture: Image.Image) -> bool:
    file.seek(-2, os.SEEK_END)
    return file.read() == b"\xff\xd9"


def _png(file: BinaryIO, length: int, picture: Image.Image) -> bool:
    """A chunk after the pixels could hold their orientation."""
    file.seek(8)
    in_pixels = False
    while len(head := file.read(8)) == 8:
        size, name = struct.unpack(">I4s", head)
        if name == b"IEND" or not name.isalpha() or (in_pixels and name != b"IDAT"):
            return bool(name == b"IEND")
        in_pixels = name == b"IDAT"
        file.seek(size + 4, os.SEEK_CUR)
    return False


def _boxes(file: BinaryIO, length: int, picture: Image.Image) -> bool:
    """HEIC and AVIF are boxes end to end. A size of 1 stands for the eight bytes after the name."""
    end, has_pixels = 0, False
    while len(head := file.read(16)) == 16:
        short, name, long = struct.unpack(">I4sQ", head)
        if not 8 <= (size := long if short == 1 else short) <= length:
            return False
        end, has_pixels = file.seek(end + size), has_pixels or name == b"mdat"
    return has_pixels and end == length


def _bmp(file: BinaryIO, length: int, picture: Image.Image) -> bool:
    return int.from_bytes(file.read(6)[2:], "little") == length


def _tiff(file: BinaryIO, length: int, picture: Image.Image) -> bool:
    starts, sizes = (getattr(picture, "tag_v2", {}).get(tag, ()) for tag in (STRIPOFFSETS, STRIPBYTECOUNTS))
    return 0 < max(map(sum, zip(starts, sizes, strict=False)), default=0) <= length


CHECKS: dict[str | None, Callable[[BinaryIO, int, Image.Image], bool]] = {
    "JPEG": _jpeg,
    "PNG": _png,
    "HEIF": _boxes,
    "AVIF": _boxes,
    "BMP": _bmp,
    "TIFF": _tiff,
    "WEBP": lambda *_: True,  # opening one checks its length
}


def is_plainly_whole(path: Path, picture: Image.Image) -> bool:
    with path.open("rb", buffering=0) as file:
        return picture.format in CHECKS and CHECKS[picture.format](file, os.fstat(file.fileno()).st_size, picture)
