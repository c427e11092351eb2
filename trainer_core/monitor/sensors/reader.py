"""Find a card's sensors and read them all. As a helper process, do so once a second."""

import os
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Protocol

import psutil

from ...events import new_event, to_line
from ..card import Card
from . import Readings
from .adl import Adl
from .pdh import MEMORY, Pdh
from .sysfs import PCI_DEVICES, Sysfs

SYSTEM32 = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32")


class Source(Protocol):
    def read(self) -> Readings: ...

    def close(self) -> None: ...


def _nvml(card: Card, pid: int) -> Source:
    from .nvml import Nvml  # an installation from before it was required lacks the package

    return Nvml(card, pid)


class Reader:
    def __init__(self, card: Card, pid: int, devices: str = PCI_DEVICES, libraries: str = str(SYSTEM32)) -> None:
        wanted: dict[str, Callable[[], Source]] = {}
        if card.vendor == "NVIDIA":
            wanted["NVML"] = lambda: _nvml(card, pid)
        elif card.vendor and card.system == "win32":
            wanted["ADL"] = lambda: Adl(card, str(Path(libraries, "atiadlxx.dll")))
        elif card.vendor:
            wanted["sysfs"] = lambda: Sysfs(card, devices)
        if card.vendor and card.system == "win32":
            wanted["Windows' counters"] = lambda: Pdh(pid, str(Path(libraries, "pdh.dll")))
        self._card = card
        self.sources: dict[str, Source] = {}
        self.failures: dict[str, str] = {}
        for name, open_source in wanted.items():
            try:
                self.sources[name] = open_source()
            except Exception as error:
                self.failures[name] = str(error)

    def read(self) -> Readings:
        """Only what is known."""
        readings: Readings = {}
        for source in self.sources.values():
            with suppress(Exception):  # one source's failure leaves the others
                readings |= {key: value for key, value in source.read().items() if value is not None}
        if self._card.integrated:  # it works in system RAM by design
            readings = {key: value for key, value in readings.items() if key not in MEMORY}
        if pid := readings.pop("other_pid", None):
            with suppress(psutil.Error):
                readings["other_program"] = psutil.Process(pid).name()
        return readings

    def close(self) -> None:
        for source in self.sources.values():
            source.close()


def main(
    write: Callable[[bytes], object],
    stop: threading.Event,
    card: dict[str, Any],
    pid: int,
    every_s: float,
    **places: str,
) -> None:
    with closing(Reader(Card(**card), pid, **places)) as reader:
        while reader.sources and not stop.is_set():
            write(to_line(new_event("readings", values=reader.read())))
            stop.wait(every_s)
