"""`flux2-trainer diagnose`: replay a log through the detector."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from . import advice
from .detector import STEADY, Episode, episodes_in
from .telemetry import Log, Sample

SENSORS = {"power_w": "power", "clock_mhz": "clock", "load_pct": "load", "memory_load_pct": "memory activity"}
SENSORS |= {"temp_c": "temperature", "spill_mib": "spill", "other_pct": "other programs", "step_s": "step time"}
MOST_LISTED = 50


class Survey:
    """Passes a log's samples on, and notes what the report needs."""

    def __init__(self, log: Log) -> None:
        self._log, self.missing = log, set(SENSORS)
        self.first = self.last = Sample(0)
        self.working = self.backwards = self.bursts = 0

    def __iter__(self) -> Iterator[Sample]:
        for sample in self._log:
            if self._log.samples == 1:
                self.first = sample
            self.missing -= {name for name in self.missing if getattr(sample, name) is not None}
            self.working += sample.phase in STEADY
            self.backwards += sample.t < self.last.t
            self.bursts += sample.phase == "burst" != self.last.phase
            self.last = sample
            yield sample


def diagnose(path: Path) -> dict[str, Any]:
    survey = Survey(log := Log(path))
    found = [_described(episode, survey.last.t) for episode in episodes_in(survey)]

    def span(seconds: float) -> timedelta:
        return timedelta(seconds=min(abs(round(seconds)), 10**9))

    lines = [
        f"{log.samples} samples over {span(survey.last.t - survey.first.t)}{f' of the {log.card}' * bool(log.card)}."
    ]
    missing = ", ".join(label for name, label in SENSORS.items() if name in survey.missing)
    remarks = {
        f"Bursts: {survey.bursts}.": survey.bursts,
        f"Lines skipped as cut off or damaged: {log.unreadable}.": log.unreadable,
        f"Places where time runs backwards, after which the judging starts anew: {survey.backwards}.": survey.backwards,
        f"Never known: {missing}.": missing,
        "No sample has the phase train or render, so there was little to judge.": not survey.working,
        advice.ON_THE_CPU: log.card == "CPU",
        "No episode was found.": not found,
    }
    lines += [remark for remark, applies in remarks.items() if applies]
    for each in found[:MOST_LISTED]:
        length = f"{span(each['end'] - each['start'])}{', until the log ends' * each['ongoing']}"
        lines.append(f"{each['kind']} at {span(each['start'] - survey.first.t)}, for {length}")
    lines += [f"and {len(found) - MOST_LISTED} more, which --json lists."] * (len(found) > MOST_LISTED)
    lines += [f"{advice.NAMES[kind]}. {advice.FIXES[kind]}" for kind in dict.fromkeys(each["kind"] for each in found)]
    return {
        "episodes": [each for each in found if each["kind"] != "slow"],
        "unexplained": [each for each in found if each["kind"] == "slow"],
        "samples": log.samples,
        "unreadable": log.unreadable,
        "card": log.card,
        "report": "\n".join(lines),
    }


def _described(episode: Episode, last_t: float) -> dict[str, Any]:
    end = last_t if episode.end is None else episode.end
    times = {"start": episode.start, "end": end, "called": episode.called, "ongoing": episode.end is None}
    return {"kind": episode.kind, **times, "advice": advice.FIXES[episode.kind]}
