"""What the panel shows of a run, kept up to date from the two logs."""

import itertools
import math
import uuid
from array import array
from bisect import bisect_left
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..events import Event, describe
from .columns import Columns
from .log_tail import LogTail

FEWEST_AVERAGED, MOST_AVERAGED = 5, 100
MAX_MESSAGES, MAX_MARKS, MAX_SETUP_NOTES = 100, 200, 5
SETTING_UP = ("load", "probe", "warmup")
SENSORS = ("power_w", "clock_mhz", "step_s")
SPAN = ("start", "end")
MALFORMED = (KeyError, TypeError, ValueError, OverflowError)


def _figure(value: Any) -> float | None:
    return None if value is None or not math.isfinite(value) else float(value)


class History:
    """`answer` costs what the logs have gained since the last call, however long they are. Not thread-safe."""

    def __init__(self, events: Path, telemetry: Path) -> None:
        self._paths = events, telemetry
        self._forget()

    def _forget(self) -> None:
        self._events, self._telemetry = map(LogTail, self._paths)
        self._identity, self._revision = uuid.uuid4().hex[:8], 0
        self._changed: dict[str, int] = {}
        """The revision at which each view last changed."""
        self._steps = Columns("loss", "average", "step_s", "vram_gib")
        self._held_out = Columns("held_out")
        self._sensors, self._times = Columns(*SENSORS), array("d")
        """Counted by line, not by time, so that a night's pause takes no room in the chart."""
        self._previews: dict[tuple[int, bool, str], tuple[int, Event]] = {}
        self._verdicts: dict[tuple[str, float], Event] = {}
        self._bursts: list[Event] = []
        self._messages: deque[Event] = deque(maxlen=MAX_MESSAGES)
        self._now: dict[str, Any] = {"step": 0, "saved": 0, "setup": ()}
        self._last_t, self._goes_on = 0.0, False

    def answer(self, view: str, cursor: str = "", since: float = -math.inf, until: float = math.inf) -> dict[str, Any]:
        """The run's state. The previews and the view only as far as they are new since the answer with `cursor`."""
        self._catch_up()
        identity, revision, seen_view = cursor.split(":") if cursor else ("", "", "")
        this_view = f"{view},{since},{until}"
        seen = int(revision) if identity == self._identity else -1
        newest_first = reversed(self._previews.values())
        previews = [preview for _, preview in itertools.takewhile(lambda entry: entry[0] > seen, newest_first)]
        figures = {"average": self._steps.last("average"), "held_out": self._held_out.last("held_out")}
        answer = {
            "cursor": f"{self._identity}:{self._revision}:{this_view}",
            "fresh": seen < 0,
            "now": self._now | figures | {"verdict": self._latest_verdict()},
            "previews": previews[::-1],
        }
        if this_view != seen_view or self._changed.get(view, 0) > seen:
            answer["view"] = self._view(view, since, until)
        return answer

    def _view(self, view: str, since: float, until: float) -> dict[str, Any]:
        match view:
            case "loss":
                # A step's loss is mostly its noise level, so the extremes of many would only hide the trend.
                tables = (self._steps, ("loss", "average")), (self._held_out, ("held_out",))
                return {"tables": [table.view(names, since, until, with_extremes=False) for table, names in tables]}
            case "speed":
                return {"tables": [self._steps.view(("step_s", "vram_gib"), since, until)]}
            case "gpu":
                table = self._sensors.view(SENSORS, since, until)
                times = [round(self._times[line]) for line in table["x"]]
                return {"tables": [table], "times": times, "marks": self._marks(since, until)}
            case "log":
                return {"messages": list(self._messages)}
        raise ValueError(f"There is no view called {view}.")

    def _marks(self, since: float, until: float) -> list[Event]:
        """The latest verdicts and bursts in the range, with their times turned into lines of telemetry."""
        marks: list[Event] = []
        for events in (self._verdicts.values(), self._bursts):
            placed = (
                event | {key: bisect_left(self._times, math.inf if event[key] is None else event[key]) for key in SPAN}
                for event in reversed(events)
            )
            marks += itertools.islice((m for m in placed if m["end"] >= since and m["start"] <= until), MAX_MARKS)
        return marks

    def _latest_verdict(self) -> Event | None:
        """One that still holds comes before one that is over."""
        recent = list(itertools.islice(reversed(self._verdicts.values()), MAX_MESSAGES))
        return next((verdict for verdict in recent if verdict["end"] is None), recent[0] if recent else None)

    def _catch_up(self) -> None:
        if self._events.was_replaced() or self._telemetry.was_replaced():
            self._forget()
        self._revision += 1
        for tail, take in ((self._events, self._take_event), (self._telemetry, self._take_sample)):
            for line in tail.read():
                with suppress(*MALFORMED):
                    take(line)

    def _take_sample(self, sample: dict[str, Any]) -> None:
        time = float(sample["t"])
        self._sensors.add(len(self._times), [sample.get(sensor) for sensor in SENSORS])
        self._times.append(time)
        self._now["bursting"], self._changed["gpu"] = sample.get("phase") == "burst", self._revision

    def _take_event(self, event: Event) -> None:
        kind, now, time = event["event"], self._now, float(event["t"])
        match kind:
            case "step":
                self._take_step(event)
            case "phase":
                now |= {"phase": str(event["phase"]), "doing": str(event["message"])}
                if event["phase"] == "load":
                    self._take_new_worker()
            case "preview":
                self._take_preview(event)
            case "checkpoint":
                self._take_checkpoint(event)
            case "verdict" | "burst":
                self._take_mark(event)
            case "plan" | "probe" | "error":
                now[kind] = str(event["message"])
            case "note" if now.get("phase") in SETTING_UP:
                now["setup"] = (*now["setup"], str(event["message"]))[-MAX_SETUP_NOTES:]
            case "note" | "restart":
                now["note"] = {"t": time, "message": str(event["message"])}
            case "end" | "state":
                now["saved"] = int(event["step"])
        if kind in ("end", "error", "restart"):
            now["phase"] = now["doing"] = None
            self._goes_on = kind == "restart" or bool(event.get("paused"))
        if kind != "phase" and "message" in event:
            self._log(event, str(event["message"]))
        self._last_t = time

    def _take_checkpoint(self, event: Event) -> None:
        step = self._now["saved"] = int(event["step"])
        if (loss := event.get("held_out_loss")) is not None:
            self._held_out.add(step, [loss])
            self._changed["loss"] = self._revision
        if event["lora"]:
            self._log(event, describe(event))

    def _take_step(self, event: Event) -> None:
        step, steps, now = int(event["step"]), int(event["steps"]), self._now
        loss, vram = _figure(event.get("loss")), (event.get("vram_bytes") or 0) / 2**30 or None
        self._steps.rewind(step)
        self._held_out.rewind(step)
        average = self._steps.last("average")
        if loss is not None:
            # Exponential, over a tenth of the steps so far: a fixed span would lag far behind the early fall.
            rows = len(self._steps) + 1
            count = min(rows, max(FEWEST_AVERAGED, rows / 10), MOST_AVERAGED)
            average = loss if average is None else average + (loss - average) / count
        self._steps.add(step, (loss, average, event.get("step_s"), vram))
        now["step"], now["steps"], now["vram_gib"] = step, steps, vram
        now["step_s"] = _figure(event.get("median_step_s")) or now.get("step_s")
        self._changed["loss"] = self._changed["speed"] = self._revision

    def _take_preview(self, event: Event) -> None:
        """Merge the event's images into the preview of its step and group. Events of 0.2.0 have no group."""
        step = int(event["step"])
        quick = bool(event.get("quick"))
        group = str(event.get("group", ""))
        images = [{name: str(image[name]) for name in ("file", "prompt", "seed")} for image in event["images"]]
        if not images:
            return
        key = step, quick, group
        _, previous = self._previews.pop(key, (0, {"images": []}))  # so that they stay in order of revision
        merged_images = {(image["prompt"], image["seed"]): image for image in previous["images"] + images}
        preview = {"step": step, "quick": quick, "t": float(event["t"]), "images": list(merged_images.values())}
        preview |= {"group": group, "group_label": str(event.get("group_label", ""))}
        self._previews[key] = self._revision, preview

    def _take_mark(self, event: Event) -> None:
        mark = {"start": float(event["start"]), "end": _figure(event["end"]), "message": str(event["message"])}
        if event["event"] == "burst":
            self._bursts.append(mark | {"kind": "dud" if event.get("dud") else "burst"})
        else:
            kind, _ = key = str(event["kind"]), float(event["start"])
            if mark["end"] is not None and key in self._verdicts:  # the advice came with its start
                mark |= {"message": self._verdicts[key]["message"], "ending": mark["message"]}
            self._verdicts[key] = mark | {"kind": kind}
            if mark["end"] == mark["start"]:  # a false alarm
                del self._verdicts[key]
        self._changed["gpu"] = self._revision

    def _take_new_worker(self) -> None:
        """Unless it follows a preview or a restart, earlier troubles are over, even if nobody lived to say so."""
        self._now["setup"] = ()
        if not self._goes_on:
            self._now["error"] = self._now["note"] = None
            while (verdict := self._latest_verdict()) and verdict["end"] is None:
                verdict["end"], self._changed["gpu"] = self._last_t, self._revision
        self._goes_on = False

    def _log(self, event: Event, message: str) -> None:
        self._messages.append({"t": float(event["t"]), "kind": str(event["event"]), "message": message})
        self._changed["log"] = self._revision
