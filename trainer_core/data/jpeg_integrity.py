"""Detect zero-filled regions in a JPEG, as an interrupted download or a failed disk leaves them.

libjpeg decodes such a file with only a warning, which Pillow discards. A run of zeros alone is no proof: with optimized
Huffman tables it is how a flat background is encoded. In an intact file, however, each entropy-coded segment holds
exactly the data that its blocks need, and that can be tested by changing bytes and decoding again.
"""

import hashlib
import io
import re
from pathlib import Path

from PIL import Image

from .pictures import open_jpeg

ZERO_RUN = bytes(256)
MARKER = re.compile(rb"\xff[^\x00]")
START_OF_SCAN = 0xDA
END_OF_IMAGE = b"\xff\xd9"
NOISE = hashlib.shake_128(b"noise").digest(16384).replace(b"\xff", b"\x55")
"""Contains no marker."""
NOISE_OFFSETS = (0, 1000, 2000, 3000)
"""Noise can be clipped away in a black or white area, so several are tried."""
MAX_UNREAD_BYTES = 24
MAX_TESTED_SEGMENTS = 4
MIN_DECODED_SIZE = (1024, 1024)


def has_zero_filled_region(path: Path) -> bool:
    data = path.read_bytes()
    scan_start = _find_first_scan(data)
    if bytes(4) not in data[scan_start :: len(ZERO_RUN) // 4]:  # far faster than searching every byte
        return False
    image_end = data.find(END_OF_IMAGE, scan_start)
    if image_end < 0:
        return ZERO_RUN in data[scan_start:]
    data = data[: image_end + len(END_OF_IMAGE)]
    segment_end = scan_start
    for _ in range(MAX_TESTED_SEGMENTS):
        run_start = data.find(ZERO_RUN, segment_end)
        marker = MARKER.search(data, run_start)
        if run_start < 0 or marker is None:
            break
        segment_end = marker.start()
        is_ac_scan, is_refinement = _read_scan_header(data, run_start)
        if is_ac_scan and not is_refinement:
            return True  # such a progressive scan encodes flat areas as run lengths, never as zeros
        if is_refinement and not is_ac_scan:
            continue  # one low bit for each block, which may have no effect on any pixel
        try:
            if _is_segment_corrupted(data, run_start, segment_end):
                return True
        except OSError:
            return True
    return False


def _find_first_scan(data: bytes) -> int:
    """Skip the metadata segments, which may contain padding and a thumbnail with its own markers."""
    offset = 2
    while (marker := MARKER.search(data, offset)) is not None:
        offset = marker.start()
        if data[offset + 1] == START_OF_SCAN:
            return offset
        if data[offset + 1] == 0xFF:
            offset += 1
        else:
            offset += 2 + int.from_bytes(data[offset + 2 : offset + 4], "big")
    return len(data)


def _read_scan_header(data: bytes, offset: int) -> tuple[bool, bool]:
    """Return whether the scan that contains `offset` holds only AC coefficients, and whether it refines another."""
    header_start = data.rfind(bytes([0xFF, START_OF_SCAN]), 0, offset) + 2
    header_end = header_start + int.from_bytes(data[header_start : header_start + 2], "big")
    first_coefficient, _, bit_positions = data[header_end - 3 : header_end].ljust(3, b"\0")
    return first_coefficient > 0, bit_positions >> 4 > 0


def _is_segment_corrupted(data: bytes, run_start: int, segment_end: int) -> bool:
    def decode(content: bytes) -> Image.Image:
        image = open_jpeg(io.BytesIO(content))
        image.draft(None, MIN_DECODED_SIZE)
        image.load()
        return image

    original_pixels = decode(data).tobytes()

    def changes_pixels(start: int, end: int, noise_offset: int = 0) -> bool:
        return decode(data[:start] + NOISE[noise_offset:] + data[end:]).tobytes() != original_pixels

    if changes_pixels(segment_end, segment_end):
        return True  # the decoder ran out of data before the last block
    tail_start = segment_end - MAX_UNREAD_BYTES
    if any(changes_pixels(tail_start, segment_end, offset) for offset in NOISE_OFFSETS):
        return False
    # The last block ended before the data did. That is harmless only if the rest is padding.
    is_trailing_run = not data[run_start:segment_end].strip(b"\0")
    return not is_trailing_run or changes_pixels(run_start + len(ZERO_RUN) // 2, segment_end)
