"""What the probe chose for a run and from which step on, and what has crashed its worker."""

import dataclasses
import json
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..events import Event, read_events
from ..files import write_bytes
from ..runs import Run
from .shortcuts import Shortcuts

PROBE_VERSION = 1


@dataclass(frozen=True)
class Choice:
    step: int
    """The first step that is computed this way."""
    shortcuts: Shortcuts
    conditions: dict[str, Any]
    """The choice holds for as long as each of these stays the same."""
    findings: list[str]
    spent_s: float = 0
    """By the probe, its later checks included."""
    again_at: int | None = None
    """The step at which the probe searches again, since something was left open."""
    t: float = field(default_factory=time.time)

    def is_due(self, step: int) -> bool:
        return self.again_at is not None and step >= self.again_at


class Choices:
    """Earlier choices are kept, so that a run that goes back to a checkpoint takes the same steps again."""

    def __init__(self, run: Run) -> None:
        self._path = run.state_folder / "probe.json"
        manifest = run.definition()  # bench has none
        self._header = {"format_version": PROBE_VERSION, "run": manifest and manifest["run_id"]}
        self._all: list[Choice] = []
        with suppress(OSError, ValueError, TypeError, KeyError):  # whatever is missing or damaged is measured again
            stored = json.loads(self._path.read_bytes())
            if all(stored[key] == value for key, value in self._header.items()):
                self._all = [Choice(**c | {"shortcuts": Shortcuts(**c["shortcuts"])}) for c in stored["choices"]]

    def at(self, step: int) -> Choice | None:
        return next((choice for choice in reversed(self._all) if choice.step <= step), None)

    def add(self, choice: Choice) -> Choice:
        self._all = [*(earlier for earlier in self._all if earlier.step < choice.step), choice]
        choices = [dataclasses.asdict(each) for each in self._all]
        write_bytes(self._path, json.dumps(self._header | {"choices": choices}, indent=1).encode())
        return choice


def crash_log(run: Run) -> list[Event]:
    """The events that tell what the worker crashed in. Most runs have no crash, and their logs are not parsed."""
    has_crashed = any(map(_is_crash, read_events(run.events_path, "restart")))
    return read_events(run.events_path) if has_crashed else []


def crashed_in_probe(events: Iterable[Event], device: str, deaths: int) -> set[str]:
    """The shortcuts that were being tried on this device when the worker crashed, so many times or more."""
    counts, trying = Counter[str](), None
    for event in events:
        if event["event"] in ("phase", "trying"):
            trying = event.get("shortcut") if event.get("device") == device else None
        elif _is_crash(event) and trying:
            counts[trying], trying = counts[trying] + 1, None
    return {name for name, count in counts.items() if count >= deaths}


def dies_at_one_step(events: Iterable[Event], since: float) -> bool:
    """Whether the worker has crashed twice in the same training step, which chance would hardly do."""
    counts, step, phase = Counter[int](), 0, None
    for event in events:
        step, phase = event["step"] if event["event"] == "step" else step, event.get("phase", phase)
        if _is_crash(event):
            counts[step], phase = counts[step] + (phase in ("warmup", "train") and event["t"] > since), None
    return max(counts.values(), default=0) > 1


def _is_crash(event: Event) -> bool:
    return event["event"] == "restart" and not event.get("stalled") and not event.get("killed")
