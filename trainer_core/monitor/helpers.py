"""The monitor's helper processes, seen from their parent. Whatever goes wrong in one stays there."""

import dataclasses
import json
import subprocess
import threading
import time
from contextlib import suppress
from typing import Any

from ..events import Event
from ..launch import start_worker
from . import timing
from .card import Card

MOST_SENSOR_STARTS = 3
EXIT_WAIT_S = 0.5


class Helper:
    """It exits by itself at its deadline, and when this process ends."""

    def __init__(self, name: str, deadline_s: float, **arguments: Any) -> None:
        self.reports: list[Event] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._outcome: str | None = None
        try:
            self._process = start_worker([name, str(deadline_s), json.dumps(arguments)], subprocess.STDOUT)
        except OSError as error:
            self._outcome = str(error)
        else:
            threading.Thread(target=self._read, args=[self._process], daemon=True).start()

    def _read(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout and process.stdin
        last_words = ""
        with process.stdin, process.stdout as lines:
            for line in lines:
                if line.startswith(b'{"event"'):
                    with suppress(ValueError):
                        self.reports.append(json.loads(line))
                elif line[:1].strip():  # not a traceback's indented lines
                    last_words = line.decode(errors="replace").strip()[:200].rstrip(".")
            code = process.wait()
        self._outcome = f"exit code {code}{f', {last_words}' * bool(last_words)}" if code else ""

    def outcome(self) -> str | None:
        """None while it runs, then nothing, or why it failed."""
        return self._outcome

    def kill(self, grace_s: float = 0) -> None:
        if (process := self._process) and process.stdin:
            process.stdin.close()  # on Windows, killing a virtual environment's launcher may not be enough
            for wait_s in (grace_s, EXIT_WAIT_S):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(wait_s)
                process.kill()


def start_burst(card: Card) -> Helper:
    deadline_s = timing.BURST_START_S + timing.BURST_S
    return Helper("burst", deadline_s, device=card.device, seconds=timing.BURST_S, report_s=timing.BURST_REPORT_S)


class Sensors:
    """A card's readings. They are taken in a process of their own, since a driver's library can crash or hang."""

    def __init__(self, card: Card, pid: int, **places: str) -> None:
        self._arguments = {"card": dataclasses.asdict(card), "pid": pid, "every_s": timing.SAMPLE_S, **places}
        self._helper: Helper | None = None
        self._starts_left = MOST_SENSOR_STARTS * bool(card.vendor)
        self._heard_at = 0.0

    def read(self) -> dict[str, Any]:
        """The latest, or nothing. It never waits."""
        helper, now = self._helper, time.time()
        if helper and helper.reports:
            del helper.reports[:-1]
            self._heard_at = helper.reports[0]["t"]
            if now - self._heard_at < timing.STALE_S:
                return dict(helper.reports[0]["values"])
        if self._starts_left and (not helper or helper.outcome() or now - self._heard_at > timing.BURST_START_S):
            self.close()
            self._helper = Helper("sensors", 0, **self._arguments)
            self._starts_left, self._heard_at = self._starts_left - 1, now
        return {}

    def close(self) -> None:
        if self._helper:
            self._helper.kill(EXIT_WAIT_S)  # ADL's log should be stopped
