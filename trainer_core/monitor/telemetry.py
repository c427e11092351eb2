"""telemetry.jsonl: a sample a line. It holds numbers and the card's name, and nothing of the user's."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

import webencodings

from ..errors import UserError
from ..events import append_line

FILE_NAME = "telemetry.jsonl"
VERSION = 1
CHUNK, LONGEST_SAMPLE = 2**16, 4096
MOST_BEFORE_A_SAMPLE = 2**20
"""Characters. A log may follow a mail's text, but a model file is refused without being read."""


class Sample(NamedTuple):
    """A value that is not known is None. docs/stalls.md describes each."""

    t: float
    phase: str | None = None
    step: float | None = None
    step_s: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    clock_mhz: float | None = None
    load_pct: float | None = None
    memory_load_pct: float | None = None
    temp_c: float | None = None
    spill_mib: float | None = None

    temp_limit_c: float | None = None
    throttled: bool | None = None
    other_pct: float | None = None
    vram_mib: float | None = None
    resident_mib: float | None = None
    dedicated_mib: float | None = None
    shared_mib: float | None = None
    full_power_w: float | None = None
    tokens: float | None = None
    work: str | None = None
    reports: float | None = None
    streams: bool | None = None
    pins_ram: bool | None = None
    slow_products: bool | None = None
    usual_step_s: float | None = None
    usual_tokens: float | None = None
    looks_stalled: bool | None = None


TYPES = {name: (get_args(hint) or [hint])[0] for name, hint in get_type_hints(Sample).items()}


class TelemetryFile:
    def __init__(self, path: Path, most_bytes: float = math.inf) -> None:
        """Past `most_bytes` the file takes the place of telemetry.old.jsonl, and a new one begins."""
        self.path, self._most_bytes = path, most_bytes
        self._heading: dict[str, Any] = {}

    def append(self, sample: Sample, **about: str) -> None:
        """`about` goes into the first line, and the first after it changes."""
        with suppress(OSError):
            if not self._heading:  # later, it would recreate a run directory that has been renamed
                self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.stat().st_size > self._most_bytes:
                os.replace(self.path, self.path.with_suffix(".old.jsonl"))
                self._heading = {}
        heading = {"version": VERSION, **about}
        known = {key: value for key, value in sample._asdict().items() if value is not None}
        append_line(self.path, known | (heading if heading != self._heading else {}))
        self._heading = heading


class Log:
    """The samples in a file as it reached us: cut off, saved by Notepad, wrapped by a mail program, or huge."""

    def __init__(self, path: Path) -> None:
        self.path = path / FILE_NAME if path.is_dir() else path
        self.samples = self.unreadable = 0
        self.card: str | None = None
        if not self.path.is_file():
            raise UserError(f"{self.path} is not a file. Give the {FILE_NAME} of a run's folder.")

    def __iter__(self) -> Iterator[Sample]:
        for fields in self._objects():
            if "event" in fields:
                if not self.samples:
                    raise UserError(f"{self.path} holds a run's events. Give the {FILE_NAME} that lies beside them.")
            elif (_number(fields.get("version")) or 0) > VERSION:
                raise UserError(f"{self.path} was written by a newer version of the trainer. Update the trainer.")
            elif sample := sample_from(fields):
                self.samples += 1
                self.card = str(fields["card"]) if "card" in fields else self.card
                yield sample
            else:
                self.unreadable += 1
        if not self.samples:
            raise UserError(
                f'{self.path} holds no samples. Each line of a {FILE_NAME} is JSON, like {{"t": 12.5, ...}}.'
            )

    def _objects(self) -> Iterator[dict[str, Any]]:
        """Wherever they stand, since neither quoting nor wrapping leaves one object to a line."""
        decode, text, read = json.JSONDecoder(strict=False).raw_decode, "", 0
        with self.path.open("rb") as file:
            chunks = webencodings.iter_decode(iter(lambda: file.read(CHUNK), b""), "utf-8")[0]
            is_last = False
            while not is_last and (self.samples or read < MOST_BEFORE_A_SAMPLE):
                chunk = next(chunks, "")
                text, is_last, read, position = text + chunk, not chunk, read + len(chunk), 0
                whole = len(text) - LONGEST_SAMPLE * (not is_last)
                while (start := text.find("{", position, max(whole, 0))) >= 0:
                    try:
                        fields, length = decode(text[start : start + LONGEST_SAMPLE])
                    except (ValueError, RecursionError):
                        self.unreadable, position = self.unreadable + 1, start + 1
                    else:
                        position = start + length
                        yield fields
                text = text[max(position, whole) :]


def sample_from(fields: dict[str, Any]) -> Sample | None:
    known: dict[str, Any] = {}
    for key, value in fields.items():
        if (kind := TYPES.get(key)) is float:
            known[key] = _number(value)
        elif type(value) is kind:
            known[key] = value
    return None if known.get("t") is None else Sample(**known)


def _number(value: Any) -> float | None:
    """Drivers give -1 or 2**32 - 1 for what they do not know, and neither is a reading."""
    if type(value) is str:
        with suppress(ValueError):
            value = float(value)
    return value if type(value) in (int, float) and 0 <= value < 1e15 and value != 2**32 - 1 else None
