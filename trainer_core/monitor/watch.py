"""The monitor's decisions. It is told the time and the readings, so a simulated card can drive it too."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..events import Event, new_event
from ..migrations import to_version_1_settings
from ..settings import Settings
from . import advice, signs, timing
from .activity import Activity
from .bursts import DUD_SHARE, Burst, Round
from .card import Card, prevents, rescues
from .detector import LATE, STEADY, Detector, Episode
from .history import History, Pace
from .ladder import Ladder
from .telemetry import Sample, sample_from


@dataclass(frozen=True)
class Order:
    """What only the owner of the watched process can do."""

    action: str
    """restart, or abandon: end the run or the render."""
    kind: str
    message: str
    patience_s: float = math.inf
    """How long a hung worker is given to wake up and save."""


def _deciding_pace(settings: Settings) -> object:
    values = to_version_1_settings(settings.definition()) | {"name": "", "seed": 0}
    return settings.model, settings.triton, settings.compile, values


class Watch:
    def __init__(self, settings: Settings, launch: Callable[[], Burst], emit: Callable[[Event], None]) -> None:
        self.settings, self._launch, self._emit = settings, launch, emit
        self.card: Card | None = None
        self.order: Order | None = None
        self.history = History()
        self.activity, self.detector = Activity(_deciding_pace(settings)), Detector()
        self._ladders = {"train": Ladder(can_restart=True), "render": Ladder(can_restart=False)}
        self._round: Round | None = None
        self._burst_powers: list[float] = []
        self._burst_ended = -math.inf
        self._preventive_at: float | None = None
        self._said: tuple[Episode, str | None] | None = None
        self._finding, self._awaits_start, self._said_cpu = "", True, False
        self._remedied: str | None = None
        """The kind of episode that was last acted on, until a step shows that speed is back."""
        self._suspect_pace: float | None = None
        self._accepted: set[str | None] = set()

    @property
    def is_bursting(self) -> bool:
        return self._round is not None

    def observe(self, event: Event) -> None:
        job = self.activity.job
        self.activity.observe(event)
        if event["event"] in ("worker", "sampler"):
            self.order = None
            self._said = self._said and (self._said[0], "")  # the next render may be another node's, and must hear too
            if event["event"] == "worker":  # it must find the card's memory as it will be
                self._end_burst(event["t"])
            if event["event"] == "worker" or job == "train":
                self._awaits_start, self._preventive_at = True, None
                self._remedied = self._remedied if job == self.activity.job else None
        elif event["event"] == "rate" and event["tflops"] >= event["least_tflops"]:
            self.history.best_tflops = max(self.history.best_tflops, event["tflops"])
        elif event["event"] == "checkpoint" and event["lora"] and self._preventive_at is None:
            self._preventive_at = event["t"] + timing.PREVENTIVE_DELAY_S
        elif event["event"] == "device" and job == "train" and Card(**event["card"]).is_cpu and not self._said_cpu:
            self._said_cpu = True
            self._say(Episode("cpu", event["t"], event["t"]), advice.ON_THE_CPU)

    def tick(self, t: float, readings: Mapping[str, Any], burst_now: bool = False) -> Sample:
        fields = {"t": t, **readings, **self.activity.fields, **self._recalled()}
        if not self.card or self.card.is_cpu:  # there a first step may take hours
            fields["reports"] = None
        sample = sample_from(fields | ({"phase": "burst"} if self._round else {}))
        assert sample
        self.detector.feed(sample)
        if self.card:
            self._follow_burst(sample)
            self._report_ends()
            self._learn(sample)
            self._respond(sample, self.card, readings.get("other_program"))
            if burst_now and not self._round:
                self._burst("manual", t)
            self._prevent(sample, self.card)
        return sample

    def _recalled(self) -> dict[str, Any]:
        """What the detector should know from earlier. It goes into the sample, so that a log replays the same."""
        work, rate = self.activity.fields.get("work"), self.activity.rate
        known: dict[str, Any] = {"full_power_w": self.history.full_power_w or None}
        if pace := self.history.paces.get(work or ""):
            known |= {"usual_step_s": pace.step_s, "usual_tokens": pace.tokens}
        if work in self._accepted or (pace and pace.looks_stalled):
            known["looks_stalled"] = True
        # A card without bf16 units is always under the fixed bar, so that alone counts only where stalls are known.
        is_suspect = rate and rate["tflops"] < rate["least_tflops"] and self.card and self.card.is_stall_prone
        if self._is_far_below_its_best() or (
            is_suspect and not self.history.best_tflops and work not in self._accepted
        ):
            known["slow_products"] = True
        return known

    def _is_far_below_its_best(self) -> bool:
        rate = self.activity.rate
        return bool(rate and rate["tflops"] < min(rate["least_tflops"], DUD_SHARE * self.history.best_tflops))

    def _is_proven(self) -> bool:
        """Whether something healthy has been seen that this stall falls short of."""
        paces = sorted(filter(None, [self.detector.pace, self._suspect_pace]))
        has_changed = bool(paces) and paces[-1] > LATE * paces[0]
        baseline = self.detector.baseline
        return bool(baseline.longest_step_s or baseline.usual or has_changed or self._is_far_below_its_best())

    def stop(self, t: float) -> None:
        """The work is over for now. What was learnt stays."""
        self._end_burst(t)
        self.detector.finish()
        self._report_ends()
        self._awaits_start, self._preventive_at = True, None

    def _end_burst(self, t: float) -> None:
        round, self._round = self._round, None
        if round:
            self._emit(round.cut_short(t))

    def _burst(self, reason: str, t: float) -> None:
        self._round, self._burst_powers = Round(reason, t, self._launch, self.history.best_tflops), []

    def _follow_burst(self, sample: Sample) -> None:
        if not (round := self._round):
            return
        if round.is_at_full_speed and sample.power_w:
            self._burst_powers.append(sample.power_w)
        if event := round.tick(sample.t):
            self._emit(event)
        if not round.is_over:
            return
        self._round, self._burst_ended = None, sample.t
        if round.tflops:
            self.history.best_tflops = max(self.history.best_tflops, round.tflops)
            self.history.full_power_w = statistics.median(self._burst_powers or [self.history.full_power_w])

    def _learn(self, sample: Sample) -> None:
        ladder, usual = self._ladders[self.activity.job], self.detector.baseline.usual
        if self.detector.episode:
            ladder.troubled_at = sample.t
        elif self.detector.healthy_step_at == sample.t:
            ladder.saw_healthy_step(sample.t)
            if self._remedied:
                self.history.stalled_at = sample.t if self._remedied == "stall" else self.history.stalled_at
                self._emit(new_event("note", message=f"Speed is back, at {sample.step_s:.3g} s a step."))
            self._remedied = self._suspect_pace = None
            self._remember_pace(sample)
            # A small model's power says nothing about a large one's.
            is_loaded = usual and (usual.load_pct or 0) >= signs.BUSY_PCT and not signs.has_idle_memory(usual)
            if usual and is_loaded and (usual.power_w or 0) > 1.05 * self.history.full_power_w:
                self.history.full_power_w = usual.power_w or 0

    def _remember_pace(self, sample: Sample) -> None:
        baseline, before = self.detector.baseline, self.history.paces.get(sample.work or "")
        if (
            not (sample.work and baseline.longest_step_s and baseline.longest_tokens)
            or not self.card
            or self.card.is_cpu
        ):
            return
        looks_stalled = signs.has_idle_memory(baseline.usual) if baseline.usual else bool(sample.looks_stalled)
        pace = Pace(baseline.longest_step_s, baseline.longest_tokens, looks_stalled)
        if not before or before[1:] != pace[1:] or not math.isclose(before.step_s, pace.step_s, rel_tol=0.1):
            self.history.remember(sample.work, pace)

    def _report_ends(self) -> None:
        while self.detector.ended:
            episode = self.detector.ended.pop(0)
            self._say(episode, advice.ended(episode, self.activity.job))
            if episode.ending == "mistaken":
                self._remedied = None
            elif (episode.kind, episode.ending) == ("stall", "over"):
                self.history.stalled_at = episode.called
            if self.order and self.activity.job == "render":
                self.order = None

    def _respond(self, sample: Sample, card: Card, program: str | None) -> None:
        if not (episode := self.detector.episode) or not sample.phase:
            return
        if not self._said or self._said[0] != episode:
            self._finding = advice.finding(episode, self.detector.smoothed, self.detector.baseline.usual, program)
            if episode.kind == "stall" and self._is_proven():
                self.history.stalled_at = sample.t
            elif episode.kind != "stall" and self.detector.baseline.is_recalled and sample.work:
                self.history.remember(sample.work, None)  # the machine may have changed: the next run learns anew
        elif self._round or self.order or (episode.kind == "stall" and not self.detector.is_stalled_now):
            return
        ladder, kind = self._ladders[self.activity.job], episode.kind
        may_act = self.settings.rescue != "off" if kind == "hang" else rescues(card, self.settings)
        remedy = ladder.remedy(kind, self._is_proven()) if may_act else None
        if remedy == "accept" and not self.detector.pace:  # the pace may yet prove it
            remedy = "wait"
        message = f"{self._finding} {advice.plan(kind, remedy, card, ladder)}"
        if self._said != (episode, remedy):
            self._said = episode, remedy
            self._say(episode, message)
        patience_s = max(timing.HUNG_STOP_S, sample.t - episode.start) if kind == "hang" else math.inf
        if remedy == "burst" and not self._round and sample.t - self._burst_ended >= timing.COOL_DOWN_S:
            ladder.failed_bursts += 1  # until a healthy step
            self._remedied, self._suspect_pace = kind, self._suspect_pace or self.detector.pace
            self._burst("rescue", sample.t)
        elif remedy == "restart":
            ladder.restarted()
            self._remedied, self._suspect_pace = kind, self._suspect_pace or self.detector.pace
            self.order = Order("restart", kind, self._finding, patience_s)
        elif remedy == "accept":
            self._accepted.add(sample.work)
            self._remedied = None
            if rate := self.activity.rate:
                self.history.best_tflops = max(self.history.best_tflops, rate["tflops"])
        elif remedy == "give up":
            ladder.has_given_up = True
            if kind == ("hang" if ladder.can_restart else "stall"):  # a slow run is better than none
                self.order = Order("abandon", kind, message, patience_s)

    def _say(self, episode: Episode, message: str) -> None:
        self._emit(new_event("verdict", start=episode.start, end=episode.end, message=message) | {"kind": episode.kind})

    def _prevent(self, sample: Sample, card: Card) -> None:
        if sample.phase not in STEADY:
            return
        if self._awaits_start:
            self._awaits_start, self._preventive_at = False, sample.t + timing.PREVENTIVE_DELAY_S
        if self._preventive_at is None or sample.t < self._preventive_at:
            return
        self._preventive_at = None
        has_stalled = bool(self.history.stalled_at) and sample.t - self.history.stalled_at < timing.PRONE_S
        is_free = not (self._round or self.detector.episode or signs.is_shared(sample, signs.HEAVY_OTHER_PCT))
        is_due = sample.t - self._burst_ended >= timing.PREVENTIVE_GAP_S
        if is_free and is_due and prevents(card, self.settings, has_stalled):
            self._burst("preventive", sample.t)
