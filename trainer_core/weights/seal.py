"""The checksum file beside a cached quantized model. Each tensor is verified while it is loaded."""

import json
import zlib
from contextlib import suppress
from pathlib import Path

from ..files import write_bytes
from ..progress import Progress, tracked
from .header import read_header
from .tensor_files import compute_checksum, read_tensor

SEAL_VERSION = 2
BLOCK_BYTES = 2**24
PROGRESS_LABEL = "Checking the quantized model"


def seal_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.seal")


def write_checksums(model_path: Path, checksum_path: Path, progress: Progress) -> None:
    entries = tracked(read_header(model_path).entries.items(), PROGRESS_LABEL, progress)
    checksums = {name: compute_checksum(read_tensor(entry)) for name, entry in entries}
    write_bytes(checksum_path, json.dumps({"format_version": SEAL_VERSION, "checksums": checksums}).encode())


def read_checksums(model_path: Path) -> dict[str, int]:
    """Return the checksum of each tensor by name. The result is empty if the checksum file is missing or corrupted."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        fields = json.loads(seal_path(model_path).read_bytes())
        if fields["format_version"] == SEAL_VERSION:
            return {name: int(checksum) for name, checksum in fields["checksums"].items()}
    return {}


def matches_version_1_checksum(model_path: Path, progress: Progress) -> bool:
    """Version 1 stored one CRC-32 of the file, and allowed deleting it. A model without one passes."""
    try:
        expected = json.loads(seal_path(model_path).read_bytes())["crc32"]
    except (OSError, ValueError, TypeError, KeyError):
        return True
    checksum = 0
    with model_path.open("rb") as file:
        for _ in tracked(range(0, model_path.stat().st_size, BLOCK_BYTES), PROGRESS_LABEL, progress):
            checksum = zlib.crc32(file.read(BLOCK_BYTES), checksum)
    return bool(checksum == expected)
