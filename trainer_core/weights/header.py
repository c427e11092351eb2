"""Where each tensor lies in a safetensors or GGUF file.

The formats' own readers are not used. safetensors maps the whole file copy-on-write, which Windows charges
against RAM and pagefile, and gguf builds arrays for every token of a text encoder's vocabulary.
"""

import json
import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

from ..errors import UserError

MAX_HEADER_BYTES, MAX_VALUES, MAX_TENSORS = 32 * 2**20, 10**6, 2**15
"""Room for a text encoder's vocabulary in a GGUF, and for kohya's tag counts and cover pictures in a LoRA."""
MAX_NAME_BYTES, MAX_DIMENSIONS, MAX_SIZE = 512, 8, 2**48
ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I8": 1, "U8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1}

GGUF_STRING, GGUF_ARRAY = 8, 9
GGUF_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


@dataclass(frozen=True)
class Entry:
    """One stored tensor. `kind` is the file's name for its type, such as BF16 or Q4_K."""

    path: Path
    kind: str
    shape: tuple[int, ...]
    offset: int
    size: int
    checksum: int | None = None
    """If set, `read_tensor` verifies it."""

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


@dataclass(frozen=True)
class Header:
    path: Path
    entries: dict[str, Entry]
    metadata: dict[str, str]
    is_gguf: bool


def tensor_bytes(kind: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * ITEM_BYTES[kind]


class _PastLimit(ValueError):
    """Its text says what there is too much of."""


def _at_most(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise _PastLimit(f"more than {limit:,} {what}")
    return count


def parse_json(text: str) -> Any:
    """Counted first: three bytes of JSON can become a list of 64."""
    _at_most(sum(map(text.count, ",:[{")), MAX_VALUES, "values")
    return json.loads(text)


def read_header(path: Path) -> Header:
    """Read the table of contents, and refuse a file that is not whole."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Choose a .safetensors or .gguf file.")
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
        try:
            entries, metadata = _GgufReader(file).read(path) if is_gguf else _read_safetensors(path, file)
            needed = _checked_end(entries)
        except _PastLimit as error:
            raise UserError(f"{path} is damaged or no model: its header has {error}. Download it again.") from error
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, struct.error) as error:
            raise UserError(
                f"{path} is not a safetensors or GGUF file, or its header is cut off or damaged. Download it again."
            ) from error
    if (size := path.stat().st_size) < needed:
        raise UserError(f"{path} is cut off: it has {size:,} of {needed:,} bytes. Download it again.")
    return Header(path, entries, metadata, is_gguf)


def _checked_end(entries: dict[str, Entry]) -> int:
    """No two tensors share a byte, so loading them all takes no more memory than the file is long."""
    for name, entry in entries.items():
        _at_most(len(name.encode()) + len(entry.kind.encode()), MAX_NAME_BYTES, "bytes in a name")
    end = 0
    for offset, size in sorted((entry.offset, entry.size) for entry in entries.values()):
        if size and offset < end:
            raise ValueError("two tensors overlap")
        end = max(end, offset + size)
    return end


def _sizes(numbers: Sequence[Any]) -> tuple[int, ...]:
    if len(numbers) > MAX_DIMENSIONS or not all(type(each) is int and 0 <= each < MAX_SIZE for each in numbers):
        raise ValueError("a bad shape or offset")
    return tuple(numbers)


def _shape(sides: Sequence[Any]) -> tuple[int, ...]:
    """torch works out an empty tensor's strides from its other sides, so those count too."""
    _sizes([math.prod(filter(None, shape := _sizes(sides)))])
    return shape


def _take(file: BufferedReader, count: int) -> bytes:
    if len(data := file.read(count)) < count:
        raise ValueError("the header runs past the file's end")
    return data


def _read_safetensors(path: Path, file: BufferedReader) -> tuple[dict[str, Entry], dict[str, str]]:
    file.seek(0)
    length = int.from_bytes(_take(file, 8), "little")
    if not file.peek(1).startswith(b"{"):  # or any other kind of file would be said to have a long header
        raise ValueError("no JSON follows")
    table = parse_json(_take(file, _at_most(length, MAX_HEADER_BYTES, "bytes")).decode())
    metadata = table.pop("__metadata__", None) or {}
    for value in metadata.values():
        value.encode()  # refuses what is not text, and half of a surrogate pair
    _at_most(len(table), MAX_TENSORS, "tensors")
    start, entries = file.tell(), {}
    for name, fields in table.items():
        kind, shape, (first, last) = fields["dtype"], _shape(fields["shape"]), _sizes(fields["data_offsets"])
        if last < first or (kind in ITEM_BYTES and last - first != tensor_bytes(kind, shape)):
            raise ValueError(f"{name} has the wrong length for its shape")
        entries[name] = Entry(path, kind, shape, start + first, last - first)
    return entries, metadata


class _GgufReader:
    def __init__(self, file: BufferedReader) -> None:
        self._file, self._values = file, 0

    def read(self, path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
        from gguf import GGML_QUANT_SIZES

        known = {kind.value: (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
        if self._number("I") not in (2, 3):
            raise ValueError("unknown GGUF version")
        tensors, fields = (_at_most(self._number("Q"), MAX_TENSORS, what) for what in ("tensors", "fields"))
        metadata = {self._string().decode(): self._value(self._number("I")) for _ in range(fields)}
        rows = []
        for _ in range(tensors):
            name, rank = self._string().decode(), _at_most(self._number("I"), MAX_DIMENSIONS, "dimensions in a tensor")
            shape = _shape([self._number("Q") for _ in range(rank)][::-1])
            rows.append((name, shape, self._number("I"), self._number("Q")))
        if (alignment := int(metadata.get("general.alignment", 32))) not in range(1, MAX_SIZE):
            raise ValueError("bad alignment")
        start, entries = self._file.tell() + -self._file.tell() % alignment, {}
        for name, shape, code, offset in rows:
            # A type that is newer than the gguf package is refused by whatever would read it.
            kind, weights, size = known.get(code, (f"GGUF type {code}", 1, 0))
            if name in entries or math.prod(shape) % weights:
                raise ValueError(f"{name} comes twice, or is not made of whole blocks")
            entries[name] = Entry(path, kind, shape, start + offset, math.prod(shape) // weights * size)
        return entries, metadata

    def _number(self, code: str) -> int:
        value: int = struct.unpack("<" + code, _take(self._file, struct.calcsize(code)))[0]
        return value

    def _within_limit(self, count: int) -> int:
        _at_most(self._file.tell() + count, MAX_HEADER_BYTES, "bytes")
        return count

    def _string(self) -> bytes:
        return _take(self._file, self._within_limit(self._number("Q")))

    def _value(self, kind: int) -> str:
        """A metadata value as text. Arrays are stepped over. llama.cpp takes no array of arrays either."""
        if kind == GGUF_STRING:
            return self._string().decode(errors="replace")
        if kind != GGUF_ARRAY:
            return str(self._number(GGUF_SCALARS[kind]))
        item, count = self._number("I"), self._number("Q")
        if item == GGUF_STRING:
            self._values = _at_most(self._values + count, MAX_VALUES, "values")
            self._skip_strings(count)
        else:
            self._file.seek(self._within_limit(count * struct.calcsize(GGUF_SCALARS[item])), os.SEEK_CUR)
        return ""

    def _skip_strings(self, count: int) -> None:
        """Mistral's vocabulary has 400,000, so this loop makes no call of ours."""
        read, room = self._file.read, MAX_HEADER_BYTES - self._file.tell()
        for _ in range(count):
            length = int.from_bytes(read(8), "little")
            if (room := room - 8 - length) < 0:
                raise _PastLimit(f"more than {MAX_HEADER_BYTES:,} bytes")
            read(length)
