"""What the audit needs to know of each picture file. It is remembered in the cache folder for the next visit."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from ..errors import UserError
from ..files import content_of, digest, write_bytes
from ..progress import Progress, in_threads
from .buckets import Size
from .color import UnsupportedColorSpaceError, read_color_space
from .jpeg_integrity import has_zero_filled_region
from .pictures import (
    SIDEWAYS,
    describe_unsupported_color_space,
    fitted,
    is_jpeg,
    mask_levels,
    opened,
    refusing_cut_off_files,
    requires_decoder_version_2,
)
from .unused import mark_used, unused
from .wholeness import is_plainly_whole

FACTS_VERSION = 2
THREADS = min(8, os.cpu_count() or 1)
STRUCTURE, PIXELS, MASK = "structure", "pixels", "mask"
"""How a file is examined. Decoding a PNG takes ten times as long as hashing it and checking that it is whole."""
SETTLED_NS = 2 * 10**9
"""A file may be written again within one tick of its file system's clock, which on FAT is 2 s, and keep its stamp."""


class Facts(NamedTuple):
    content: str
    """A hash of the file."""
    width: int
    height: int
    orientation: int
    """From EXIF, or 0 if the file does not say. Width and height are those of the upright picture."""
    is_animated: bool
    thumbnail: str
    """16 x 16 colours in hex, if the pixels were examined."""
    is_black: bool
    decoder_version: int
    """The lowest version that decodes the file correctly."""
    defect: str
    """An error message if the file can be decoded, but only to wrong pixels."""

    @property
    def size(self) -> Size:
        return self.width, self.height


def change_stamp(path: Path | str) -> list[int]:
    """Copying tools restore the time of the last write, but neither the inode nor the time of its last change."""
    status = os.stat(path)
    return [status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino]


def _examine(path: Path, depth: str) -> Facts:
    with opened(path) as picture:
        content = content_of(path)  # first, since a disk reads straight through fastest
        is_whole = depth == STRUCTURE and is_plainly_whole(path, picture)
        # PNG's own getexif decodes the picture.
        exif = Image.Image.getexif(picture) if is_whole and picture.format == "PNG" else picture.getexif()
        orientation = tag if (tag := exif.get(ExifTags.Base.Orientation)) in range(1, 9) else 0
        is_turned = orientation in SIDEWAYS and picture.format != "TIFF"  # Pillow gives a TIFF's upright size
        width, height = reversed(picture.size) if is_turned else picture.size
        orientation = picture.info.get("original_orientation") or orientation  # HEIC's decoder has turned it
        is_animated = picture.format != "HEIF" and getattr(picture, "is_animated", False)
        decoder_version = 2 if requires_decoder_version_2(picture) else 1
        defect = ""
        try:
            if depth != MASK and read_color_space(path, picture):
                decoder_version = 2
        except UnsupportedColorSpaceError as error:
            defect = describe_unsupported_color_space(path, error)
        if is_jpeg(picture) and has_zero_filled_region(path):
            defect = f"{path} is corrupted: part of its image data is zeros. Restore it or remove it."
        is_black = depth == MASK and not any(mask_levels(picture).histogram()[2:])
        thumbnail = "" if is_whole or depth == MASK else fitted(picture, (64, 64)).reduce(4).tobytes().hex()
        return Facts(
            content, width, height, int(orientation or 0), is_animated, thumbnail, is_black, decoder_version, defect
        )


def audits_folder(cache_dir: Path) -> Path:
    return cache_dir / "audits"


def examine_all(
    depths: Mapping[Path, str], sources: Sequence[Path], cache_dir: Path, progress: Progress
) -> dict[Path, Facts | str]:
    """Each file's facts, or what is wrong with it. Only files that have changed since the last visit are opened."""
    memory = audits_folder(cache_dir) / f"{digest(FACTS_VERSION, *map(str, sources))}.json"
    known: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        known = json.loads(memory.read_bytes())
        mark_used(memory)
    found: dict[Path, Facts | str] = {}
    kept = {}
    for path, depth in depths.items():
        with suppress(OSError, KeyError, TypeError, ValueError):
            was_depth, stamp, facts = known[str(path)]
            if stamp == change_stamp(path) and (was_depth == depth or (was_depth, depth) == (PIXELS, STRUCTURE)):
                found[path], kept[str(path)] = Facts(*facts), known[str(path)]

    def examine(path: Path) -> Facts | str:
        try:
            now, stamp = time.time_ns(), change_stamp(path)
            facts = _examine(path, depths[path])
        except UserError as error:
            return str(error)
        except OSError as error:
            return f"{path} cannot be read ({error.strerror}). Restore it or remove it."
        if all(abs(now - moment) > SETTLED_NS for moment in stamp[:2]):
            kept[str(path)] = [depths[path], stamp, facts]
        return facts

    if new := [path for path in depths if path not in found]:
        with refusing_cut_off_files():
            results = in_threads(examine, new, THREADS, "Checking pictures", progress)
        found.update(zip(new, results, strict=True))
        if kept and kept != known:
            with suppress(OSError):  # the next visit is then as slow as this one
                write_bytes(memory, json.dumps(kept).encode())
                for path in unused(memory.parent, "*.json"):
                    path.unlink()
    return found
