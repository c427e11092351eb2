"""What happens in a run, as JSON objects, one a line. docs/formats.md lists them."""

import json
import math
import os
import re
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock

Event = dict[str, Any]
LOCK_WAIT_S = 5


def new_event(kind: str, **fields: Any) -> Event:
    """NaN and infinity become null, since JSON has neither."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in fields.items()}
    return {"event": kind, "t": round(time.time(), 3), **finite}


def progress_event(label: str, done: int, total: int) -> Event:
    return new_event("progress", label=label, done=done, total=total)


def to_line(event: Event) -> bytes:
    return json.dumps(event).encode() + b"\n"


def append_event(path: Path, event: Event) -> None:
    if not path.parent.is_dir():  # the lock would recreate a run directory that has been renamed
        return
    # The worker and its parent both write, and on Windows two appends can land on the same place.
    with suppress(OSError), FileLock(path.parent / "state" / "events.lock", timeout=LOCK_WAIT_S):
        append_line(path, event)


def append_line(path: Path, event: Event) -> None:
    # A log that is held open by another program, or has no room, must not end the run.
    with suppress(OSError), path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            is_torn = file.read(1) != b"\n"
            file.write(b"\n" * is_torn)
        file.write(to_line(event))


def read_events(path: Path, *kinds: str) -> list[Event]:
    """Every whole line, or those of some kinds, and then no other is parsed.

    After a crash some steps appear twice, and the later one counts.
    """
    events, wanted = [], re.compile("|".join(f'"{kind}"' for kind in kinds).encode())
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in filter(wanted.search, lines):
            with suppress(ValueError, TypeError, KeyError):  # torn by a kill, or zeros after a power cut
                if (event := json.loads(line))["event"] in kinds or not kinds:
                    events.append(event)
    return events


def describe(event: Event) -> str:
    """The event as a line for people."""

    def figure(label: str, key: str, form: str) -> list[str]:
        return [] if event.get(key) is None else [label.format(format(event[key], form))]

    timing = figure("{} s a step", "median_step_s", ".2f")
    match event["event"]:
        case "progress":
            return f"{event['label']}: {event['done']} of {event['total']}" if event["total"] > 1 else event["label"]
        case "step":
            if timing:
                timing.append(
                    f"{timedelta(seconds=round(event['median_step_s'] * (event['steps'] - event['step'])))} left"
                )
            return ", ".join([f"Step {event['step']} of {event['steps']}", *figure("loss {}", "loss", ".4f"), *timing])
        case "checkpoint":
            saved = f"Saved {event['lora']}" if event["lora"] else "Before training"
            return ", ".join([saved, *figure("held-out loss {}", "held_out_loss", ".4f"), *timing])
        case "state":
            return f"Saved the state of step {event['step']}"
        case "preview":
            return f"{'Quick preview' if event['quick'] else 'Preview'} of step {event['step']} is ready"
        case _:
            return str(event["message"])
