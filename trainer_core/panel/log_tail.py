"""Follow a log of JSON lines that another process appends to."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..files import stamp

CHUNK_BYTES = 256 * 1024
"""Parsing holds the GIL, for about 2 ms a chunk. A longer line is no event, and is skipped."""
MARK_BYTES = 256

_decode = json.JSONDecoder(parse_constant=lambda _: None).decode


def _parse(lines: list[bytes]) -> list[Any]:
    # One call for all lines takes half the time of a call for each.
    with suppress(ValueError):
        return list(_decode(f"[{b','.join(lines).decode()}]"))
    return _parse(lines[: len(lines) // 2]) + _parse(lines[len(lines) // 2 :]) if len(lines) > 1 else []


class LogTail:
    """Reads each byte once. The file is opened only after a change, since Windows cannot delete an open file."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._stamp: tuple[int, int] | None = None
        self._mark = b""
        """The bytes before the offset. Lines carry the time, so another log differs there."""

    def _current_stamp(self) -> tuple[int, int] | None:
        return stamp(self._path) if self._path.is_file() else None

    def was_replaced(self) -> bool:
        """Whether what has been read is no longer the start of the file."""
        if not self._offset or (current := self._current_stamp()) == self._stamp:
            return False
        if not current:
            return True
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._mark))
            return file.read(len(self._mark)) != self._mark

    def read(self) -> Iterator[dict[str, Any]]:
        """The objects of the new whole lines. A line that is still being written waits for the next call."""
        if not (current := self._current_stamp()) or current == self._stamp:
            return
        with self._path.open("rb") as file:
            while True:
                file.seek(self._offset)
                chunk = file.read(CHUNK_BYTES)
                if not (taken := chunk[: chunk.rfind(b"\n") + 1] or chunk * (len(chunk) == CHUNK_BYTES)):
                    break
                self._offset, self._mark = self._offset + len(taken), (self._mark + taken)[-MARK_BYTES:]
                yield from (value for value in _parse(taken.splitlines()) if isinstance(value, dict))
        self._stamp = current
