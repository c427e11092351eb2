"""From samples to episodes. It reads no clock, file or sensor, so a log replays to what was said live."""

import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from . import signs, timing
from .baseline import Baseline, medians
from .telemetry import Sample

STEADY = ("train", "render")
STARTING = ("warmup", "probe")
PAUSES = ("load", "save", "burst")
LATE, SLOW, UNSIZED_SLOW, CRAWLING, DRAGGING = 2.0, 1.6, 3.0, 4.0, 1.3
"""Step times as multiples of the usual. Healthy steps of one size spread by 1.4 from the fastest to the slowest."""
HANG_STEPS = 15


@dataclass(frozen=True)
class Episode:
    kind: str
    """stall, spill, thermal, contention, hang, or slow when the sensors give no cause."""
    start: float
    called: float
    end: float | None = None
    ending: str = ""
    """over, cut short by the end of the work, or mistaken: it was something else from its first moment, or nothing."""


class Evidence:
    """For how many seconds a sign has held. A second without it takes two off, so noise neither calls nor clears."""

    def __init__(self) -> None:
        self.seconds = self.since = 0.0
        self.gone: float | None = None
        """When it was last seen to stop."""

    def add(self, holds: bool, t: float, seconds: float) -> None:
        if holds:
            self.since = self.since if self.seconds else t
            self.seconds, self.gone = min(self.seconds + seconds, timing.SIGN_S), None
        elif self.seconds:
            self.seconds, self.gone = max(0.0, self.seconds - 2 * seconds), self.gone or t


class Detector:
    def __init__(self) -> None:
        self.episode: Episode | None = None
        """The one that is going on."""
        self.ended: list[Episode] = []
        self.healthy_step_at = -math.inf
        """When a whole, undisturbed step last ended in its usual time."""
        self.smoothed = self._last = Sample(-math.inf)
        self._baselines: dict[tuple[str, str | None], Baseline] = defaultdict(Baseline)
        self._job, self._judged_at, self._last_end = "train", -math.inf, -math.inf
        self._start_over(-math.inf)

    @property
    def baseline(self) -> Baseline:
        return self._baselines[self._job, self._last.work]

    @property
    def is_stalled_now(self) -> bool:
        """An episode outlasts a burst or a save until the sensors have been seen again."""
        return self._starved.gone is None and self._judged_at - self._disturbed_at >= timing.CONFIRMED_SIGN_S

    def finish(self) -> None:
        self._start_over(self._last.t)

    def _start_over(self, t: float) -> None:
        """For another process, or after a long break. Only the baselines stay."""
        self._close(self._last.t if self.episode and self.episode.kind == "hang" else self._judged_at, "cut short")
        self._last_end = min(self._last_end, t)
        self._recent: deque[Sample] = deque(maxlen=64)
        self._starved, self._spilled, self._hot, self._shared, self._crowded = (Evidence() for _ in range(5))
        self._disturbed_at = self._progress_at = self._slow_since = t
        self._quiet_s = self._last_step_s = self._slowness = 0.0
        self._slow_steps, self._keeps_pace = 0, False
        self._phase: str | None = None
        self.pace: float | None = None
        """Seconds a token in the last undisturbed step."""

    def feed(self, sample: Sample) -> None:
        seconds, phase = sample.t - self._last.t, sample.phase
        job = "render" if phase == "render" else "train" if phase in ("train", *STARTING) else self._job
        is_new_worker = phase in ("load", "encode") and self._phase != phase
        has_rested = phase not in (*STEADY, *STARTING, *PAUSES) and sample.t - self._judged_at > timing.BREAK_S
        if not 0 <= seconds <= timing.BREAK_S or job != self._job or is_new_worker or has_rested:
            self._start_over(sample.t)
        if not 0 <= seconds <= timing.GAP_S:
            seconds, self._disturbed_at = 0.0, sample.t
        before, self._last, self._job = self._last, sample, job
        if sample.usual_step_s and not self.baseline.longest_step_s:
            self.baseline.recall(sample.usual_step_s, sample.usual_tokens)
        self._follow_progress(before, sample, seconds)
        # Compiling leaves the card idle, so a start can be judged too, in a log that is known to mark it rightly.
        if phase in STEADY or (phase in STARTING and sample.reports is not None):
            self._weigh(sample, min(seconds, timing.STALE_S))
            self._conclude(sample, *self._cause(sample))
            return
        self._recent.clear()
        self._disturbed_at = sample.t
        if self._is_hung(sample):
            self._conclude(sample, "hang", self._progress_at)
        elif self.episode and self.episode.kind == "hang" and not self._quiet_s:
            self._close(sample.t, "over")

    def _follow_progress(self, before: Sample, sample: Sample, seconds: float) -> None:
        stepped = (sample.step, sample.step_s) != (before.step, before.step_s)
        phase = self._phase if sample.phase == "burst" else sample.phase
        if stepped or sample.reports != before.reports or phase != self._phase:
            self._quiet_s, self._progress_at, self._phase = 0.0, sample.t, phase
        elif sample.phase != "burst":
            self._quiet_s += seconds
        if stepped and sample.step_s and sample.phase in STEADY:
            self._last_step_s = sample.step_s
            self._judge_step(sample, sample.step_s)

    def _judge_step(self, sample: Sample, step_s: float) -> None:
        began, usual = sample.t - step_s, self.baseline.step_s(sample.tokens)
        if began < self._disturbed_at:
            return
        self._slowness, self.pace = step_s / usual if usual else 0.0, step_s / (sample.tokens or 1)
        is_on_time = self._slowness < SLOW if usual else step_s < timing.FAST_STEP_S
        # Sensors that look starved through a whole step of the usual length are no stall.
        looks_starved = self._starved.seconds > timing.SMOOTHING_S
        throughout = self._starved.since <= began + 0.3 * step_s and self._starved.gone is None
        self._keeps_pace = looks_starved and is_on_time and throughout
        if looks_starved and not self._keeps_pace:
            return
        is_unsized_bucket = not sample.tokens and signs.is_working_hard(self.smoothed, self.baseline.usual)
        if self._slowness >= (SLOW if sample.tokens else UNSIZED_SLOW) and not is_unsized_bucket:
            self._slow_since = self._slow_since if self._slow_steps else began
            self._slow_steps += 1
            return
        self._slow_steps = 0
        if not self.episode:
            self.healthy_step_at = sample.t
            self.baseline.learn_step(step_s, sample.tokens)

    def _weigh(self, sample: Sample, seconds: float) -> None:
        self._judged_at, baseline = sample.t, self.baseline
        self._recent.append(sample)
        while sample.t - self._recent[0].t > timing.SMOOTHING_S:
            self._recent.popleft()
        now = self.smoothed = medians(self._recent)
        self._starved.add(signs.is_starved(now, baseline.usual, self._is_late(sample)), now.t, seconds)
        self._spilled.add(signs.is_spilling(now, baseline.usual), now.t, seconds)
        self._hot.add(signs.is_overheating(now, baseline.usual), now.t, seconds)
        self._shared.add(signs.is_shared(now), now.t, seconds)
        self._crowded.add(signs.is_shared(now, signs.HEAVY_OTHER_PCT), now.t, seconds)
        self._keeps_pace &= bool(self._starved.seconds) and not self._is_late(sample)
        is_healthy = not (self.episode or baseline.is_recalled) and (not self._starved.seconds or self._keeps_pace)
        if now.phase in STEADY and is_healthy:
            baseline.learn_sensors(sample, seconds)

    def _due_s(self, sample: Sample) -> float:
        """What the step in progress may take, or 0 if nothing says. In training its size is not known yet."""
        return max(self.baseline.longest_step_s or 0, self.baseline.step_s(sample.tokens) or 0)

    def _is_late(self, sample: Sample) -> bool:
        is_overdue = self._quiet_s > 2 * timing.SAMPLE_S and 0 < LATE * self._due_s(sample) < self._quiet_s
        return sample.phase in STEADY and (self._slowness >= LATE or is_overdue)

    def _is_hung(self, sample: Sample) -> bool:
        if self._quiet_s <= timing.HANG_S:
            return False
        step_s = max(self._due_s(sample) or self._last_step_s, self._last_step_s / 5)
        if sample.phase in STEADY and step_s and sample.step:  # a render's first step may load or compile
            # A spilling step takes 25 times as long, and still ends.
            return self._quiet_s > max(timing.HANG_S, HANG_STEPS * step_s) * (2 if self._starved.seconds else 1)
        return sample.reports is not None and sample.phase is not None and self._quiet_s > timing.SILENCE_S

    def _cause(self, sample: Sample) -> tuple[str | None, float]:
        """What is wrong now, and since when. With nothing wrong, since when that has been so."""
        kind, late = self.episode and self.episode.kind, self._is_late(sample)

        def shows(evidence: Evidence, *kinds: str, needs: float = timing.SIGN_S) -> bool:
            return evidence.seconds > 0 if kind in kinds else evidence.seconds >= needs

        if self._is_hung(sample) or (kind == "hang" and self._quiet_s):
            return "hang", self._progress_at
        is_sure = sample.slow_products or signs.is_fully_sensed(self.smoothed, self.baseline.usual)
        needs = timing.CONFIRMED_SIGN_S if late else timing.SIGN_S if is_sure else math.inf
        if shows(self._starved, "stall", "spill", "contention", needs=needs) and not self._keeps_pace:
            for cause, evidence in ("spill", self._spilled), ("contention", self._crowded):
                if shows(evidence, cause, needs=timing.SMOOTHING_S):
                    return cause, self._starved.since
            if kind in (None, "stall") or self._starved.gone is None:
                return "stall", self._starved.since
        drags = self._slowness >= DRAGGING or late
        if shows(self._spilled, "spill") and (late or self._slow_steps):
            return "spill", self._spilled.since
        if shows(self._hot, "thermal"):
            return "thermal", self._hot.since
        if (shows(self._shared, "contention") and (drags or kind == "contention")) or shows(self._crowded):
            return "contention", self._shared.since
        if kind in (None, "slow", "contention") and self._has_slow_steps():
            # Where no sensor names other programs: the card works as hard as ever, but not for us.
            is_elsewhere = sample.other_pct is None and signs.is_working_hard(self.smoothed, self.baseline.usual)
            if kind != "contention" or not self._shared.gone:
                return kind or ("contention" if is_elsewhere else "slow"), self._slow_since
        faded = {"stall": self._starved, "spill": self._spilled, "thermal": self._hot, "contention": self._shared}
        gone = faded[kind].gone if kind in faded else None
        return None, gone if gone and self.episode and gone > self.episode.start else sample.t

    def _has_slow_steps(self) -> bool:
        enough = self._slow_steps >= 3 or (self._slow_steps > 0 and self._slowness >= CRAWLING)
        return enough and self._progress_at - self._slow_since >= timing.SLOW_S

    def _conclude(self, sample: Sample, kind: str | None, since: float) -> None:
        if kind == (self.episode and self.episode.kind):
            return
        if self.episode:
            # The signs went with nothing changed: the card was seen at its full power, or is known to look like this.
            is_as_before = sample.looks_stalled or (signs.has_idle_memory(self.smoothed) and not sample.streams)
            looks_so = not self.baseline.longest_step_s and is_as_before
            is_no_stall = self.episode.kind == "stall" and not kind and (looks_so or self._keeps_pace)
            self._close(since, "mistaken" if is_no_stall or (kind and since <= self.episode.start) else "over")
            if not kind:  # the step in progress began in the episode
                self._disturbed_at, self._slow_steps, self._slowness = since, 0, 0.0
        if kind:
            self.episode = Episode(kind, min(max(since, self._last_end), sample.t), sample.t)

    def _close(self, t: float, ending: str) -> None:
        if self.episode:
            self._last_end = self.episode.start if ending == "mistaken" else max(t, self.episode.start)
            self.ended.append(dataclasses.replace(self.episode, end=self._last_end, ending=ending))
            self.episode = None


def episodes_in(samples: Iterable[Sample]) -> list[Episode]:
    """The last has no end if the samples stop in the middle of it."""
    detector = Detector()
    for sample in samples:
        detector.feed(sample)
    return [episode for episode in (*detector.ended, detector.episode) if episode and episode.ending != "mistaken"]
