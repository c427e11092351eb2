"""Burst processes, one after another, until one of them runs at a healthy rate."""

import statistics
from collections.abc import Callable
from typing import Protocol

from ..events import Event, new_event
from . import timing

MOST_PROCESSES = 8
"""Half of them are born slow, so one round in 256 finds no good one."""
DUD_SHARE = 0.25
"""Of the card's best. Duds reach 0.09 to 0.14 of it, and a good burst beside a healthy run about half."""


class Burst(Protocol):
    """One fresh process."""

    @property
    def reports(self) -> list[Event]:
        """Each has `t`, `tflops`, and `least_tflops` for a healthy card of its size."""

    def outcome(self) -> str | None:
        """None while it runs, then nothing, or why it failed."""

    def kill(self) -> None: ...


class Round:
    def __init__(self, reason: str, t: float, launch: Callable[[], Burst], best_tflops: float) -> None:
        self.reason, self._launch, self._best_tflops = reason, launch, best_tflops
        self._burst, self._started, self._processes = launch(), t, 1
        self.is_over, self.tflops = False, 0.0
        """The rate of the burst that ran its full time, if one did."""

    @property
    def is_at_full_speed(self) -> bool:
        return len(self._burst.reports) > 3 and not self._is_slow()

    def _is_slow(self) -> bool:
        recent = self._burst.reports[-3:]
        return all(each["tflops"] < max(each["least_tflops"], DUD_SHARE * self._best_tflops) for each in recent)

    def tick(self, t: float) -> Event | None:
        """The event of a process that has just ended."""
        outcome, reports = self._burst.outcome(), self._burst.reports
        if reports and self._is_slow() and (outcome == "" or t - reports[0]["t"] >= timing.DUD_S):
            self.is_over = self._processes == MOST_PROCESSES
            fate = f"So were all {MOST_PROCESSES}." if self.is_over else "Another takes its place."
            event = self._end(t, "was a dud at {rate}. " + fate, dud=True)
            if not self.is_over:
                self._burst, self._started, self._processes = self._launch(), t, self._processes + 1
            return event
        if outcome is None and t - self._started > timing.BURST_START_S + timing.BURST_S:
            outcome = "it did not end in time"
        if outcome is None:
            return None
        self.is_over = True
        if outcome or not reports:
            return self._end(t, "failed: {why}.", why=outcome or "it gave no rate")
        event = self._end(t, "ran at {rate}.")
        self.tflops = event["tflops"]
        return event

    def cut_short(self, t: float) -> Event:
        self.is_over = True
        return self._end(t, "was cut short, as the work is over.")

    def _end(self, t: float, what: str, dud: bool = False, why: str = "") -> Event:
        self._burst.kill()
        rates = [report["tflops"] for report in self._burst.reports[-3 if dud else 0 :]]
        tflops = float(f"{statistics.median(rates):.3g}") if rates else None
        message = f"A {self.reason} burst " + what.format(rate=f"{tflops} TFLOP/s", why=why)
        return new_event(
            "burst", start=self._started, end=t, reason=self.reason, tflops=tflops, dud=dud, message=message
        )
