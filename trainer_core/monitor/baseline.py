"""What healthy work looks like on this card, learnt from the run itself."""

import math
import operator
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

from . import timing
from .telemetry import Sample

SENSORS: tuple[str, ...] = ("power_w", "clock_mhz", "load_pct", "memory_load_pct", "temp_c", "spill_mib", "other_pct")
SENSORS += ("resident_mib", "vram_mib")
BLOCKS_KEPT, STEPS_KEPT, STEPS_NEEDED = 360, 40, 3
SIZE_CLASS = 1.1
"""Steps whose token counts lie within this factor are timed together."""

_read_sensors = operator.attrgetter(*SENSORS)


def medians(samples: Sequence[Sample]) -> Sample:
    """The last sample, with each sensor's median."""
    found: dict[str, Any] = {}
    for name, column in zip(SENSORS, zip(*map(_read_sensors, samples), strict=True), strict=True):
        values = sorted([value for value in column if value is not None] if None in column else column)
        found[name] = values[len(values) // 2] if values else None
    return samples[-1]._replace(**found)


def _quantile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[int(share * len(ordered))]


class Baseline:
    def __init__(self) -> None:
        self.usual: Sample | None = None
        """The sensors' healthy values."""
        self.longest_step_s: float | None = None
        """What the largest bucket takes."""
        self.longest_tokens: float | None = None
        self.is_recalled = False
        """Whether its step time is still an earlier run's."""
        self._block: list[Sample] = []
        self._block_s = 0.0
        self._blocks: dict[str, deque[float]] = {name: deque(maxlen=BLOCKS_KEPT) for name in SENSORS}
        self._steps: dict[int | None, deque[float]] = defaultdict(lambda: deque(maxlen=STEPS_KEPT))
        self._step_s: dict[int | None, float] = {}

    def learn_sensors(self, sample: Sample, seconds: float) -> None:
        self._block += [sample] * bool(seconds)
        self._block_s += seconds
        if self._block_s < timing.BASELINE_BLOCK_S:
            return
        block, usual = medians(self._block), dict[str, Any]()
        for name, values in self._blocks.items():
            if 2 * sum(getattr(each, name) is not None for each in self._block) > len(self._block):
                values.append(getattr(block, name))
            # A card heats up over many minutes. The median clock would follow it down, and hide the throttling.
            usual[name] = _quantile(values, 0.8 if name == "clock_mhz" else 0.49) if values else None
        self.usual, self._block, self._block_s = block._replace(**usual), [], 0.0

    def recall(self, seconds: float, tokens: float | None) -> None:
        for _ in range(STEPS_NEEDED):
            self.learn_step(seconds, tokens)
        self.is_recalled = True

    def learn_step(self, seconds: float, tokens: float | None) -> None:
        self.is_recalled = False
        (steps := self._steps[size := _size_class(tokens)]).append(seconds)
        # With no token counts, buckets of all sizes are mixed, and only the larger ones can set the mark.
        self._step_s[size] = _quantile(steps, 0.9) if size is None else statistics.median_high(steps)
        if sum(map(len, self._steps.values())) >= STEPS_NEEDED:
            size, self.longest_step_s = max(self._step_s.items(), key=lambda each: each[1])
            self.longest_tokens = None if size is None else round(SIZE_CLASS**size)

    def step_s(self, tokens: float | None) -> float | None:
        """What a healthy step of this size takes at most."""
        size, sizes = _size_class(tokens), [size for size in self._step_s if size is not None]
        if not self.longest_step_s or size is None or not sizes:
            return self.longest_step_s
        nearest = min(sizes, key=lambda known: abs(known - size))
        return self._step_s[nearest] * SIZE_CLASS ** (2 * max(0, size - nearest))  # attention grows with the square


def _size_class(tokens: float | None) -> int | None:
    return round(math.log(tokens, SIZE_CLASS)) if tokens else None
