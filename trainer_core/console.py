"""Events on a terminal. They go to standard error, which leaves standard output to the result."""

import shutil
import sys
import time

from .events import Event, describe, progress_event

PASSING = ("progress", "step")
LOG_PAUSE_S = 10


class Console:
    """A terminal shows progress on one line that is rewritten. A log file gets a line now and then."""

    def __init__(self) -> None:
        self._last_printed = time.monotonic()
        self._width = 0

    def __call__(self, event: Event) -> None:
        text = describe(event)
        if event["event"] not in PASSING:
            self.print(text)
        elif sys.stderr.isatty():
            text = text[: shutil.get_terminal_size().columns - 1]
            print(text.ljust(self._width), end="\r", file=sys.stderr, flush=True)
            self._width = len(text)
        elif time.monotonic() - self._last_printed > LOG_PAUSE_S:
            self.print(text)

    def progress(self, label: str, done: int, total: int) -> None:
        self(progress_event(label, done, total))

    def clear(self) -> None:
        if self._width:
            print(" " * self._width, end="\r", file=sys.stderr)
        self._width = 0

    def print(self, text: str) -> None:
        self.clear()
        print(text, file=sys.stderr, flush=True)
        self._last_printed = time.monotonic()
