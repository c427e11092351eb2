"""The watch, given a clock, real processes and files. It runs on a thread, and its failure ends nothing else."""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..events import Event, append_event, new_event
from ..runs import Run
from ..settings import Settings
from . import timing
from .bursts import Burst
from .card import Card
from .helpers import Sensors, start_burst
from .history import History, history_path, load_history, save_history
from .telemetry import FILE_NAME, TelemetryFile
from .watch import Order, Watch

MOST_LOOSE_BYTES = 8 * 2**20
"""Of a log outside any run folder: about eight hours."""


class Watchdog:
    """Watches one process at a time: a worker, or this one while it renders."""

    def __init__(
        self, settings: Settings, run: Run | None = None, on_event: Callable[[Event], None] = lambda event: None
    ) -> None:
        """`on_event` gets verdicts, bursts and notes, on any thread."""
        self.watch, self._run = Watch(settings, self._start_burst, self._emit), run
        self.on_event = on_event
        loose = settings.cache_path / "monitor" / FILE_NAME
        self.telemetry = TelemetryFile(run.folder / FILE_NAME) if run else TelemetryFile(loose, MOST_LOOSE_BYTES)
        self._lock = threading.RLock()
        self._stop: threading.Event | None = None
        self._sensors: Sensors | None = None
        self._watched: tuple[Card, int] | None = None
        self._saved, self._idle_since, self._has_failed = History(), time.monotonic(), False

    @property
    def order(self) -> Order | None:
        return self.watch.order

    @contextmanager
    def reporting_to(self, on_event: Callable[[Event], None]) -> Iterator[None]:
        before, self.on_event = self.on_event, on_event
        try:
            yield
        finally:
            self.on_event = before

    def observe(self, event: Event) -> None:
        """Give it every event of the watched process. The watch runs from the first until `close`, or a long idle."""
        with self.guarded():
            if event["event"] == "device":
                self._attach(Card(**event["card"]), event["pid"])
            self.watch.observe(event)
            self._idle_since = time.monotonic()
            if not self._stop:
                self._stop = threading.Event()
                threading.Thread(target=self._loop, args=[self._stop], daemon=True).start()

    def close(self) -> None:
        """End the thread and the helpers. A later event starts them again."""
        with self.guarded():
            if self._stop:
                self._stop.set()
            if self._sensors:
                self._sensors.close()
            self._stop = self._sensors = self._watched = None
            self.watch.stop(time.time())

    def _attach(self, card: Card, pid: int) -> None:
        if self._watched != (card, pid):
            self.watch.card, self._saved = card, load_history(self._history_path(card))
            self.watch.history = dataclasses.replace(self._saved)
            if self._sensors:
                self._sensors.close()
            self._watched, self._sensors = (card, pid), Sensors(card, pid)

    def _history_path(self, card: Card) -> Path:
        return history_path(self.watch.settings.cache_path, card)

    def _loop(self, stop: threading.Event) -> None:
        while not stop.wait(timing.SAMPLE_S):
            with self.guarded():
                if not stop.is_set():
                    self._tick()

    def _tick(self) -> None:
        watch, card = self.watch, self.watch.card
        is_idle = not watch.activity.fields["phase"] and not watch.is_bursting
        if is_idle and time.monotonic() - self._idle_since > timing.LINGER_S:
            self.close()
            return
        burst_now = bool(card and self._run and self._run.take_request("BURST_NOW"))
        sample = watch.tick(round(time.time(), 3), self._sensors.read() if self._sensors else {}, burst_now)
        self.telemetry.append(sample, **{"card": card.name, "system": card.system} if card else {})
        if card and watch.history != self._saved:
            self._saved = dataclasses.replace(watch.history)
            save_history(self._saved, self._history_path(card))

    def _start_burst(self) -> Burst:
        assert self.watch.card
        return start_burst(self.watch.card)

    def _emit(self, event: Event) -> None:
        if self._run:
            append_event(self._run.events_path, event)
        self.on_event(event)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A failure inside is reported once, and goes no further."""
        with self._lock:
            try:
                yield
            except Exception as error:
                if not self._has_failed:
                    self._has_failed = True
                    logging.exception("The stall monitor failed. The work goes on.")
                    with self.guarded():
                        self._emit(
                            new_event("note", message=f"The stall monitor failed, and may miss stalls: {error!r}")
                        )
