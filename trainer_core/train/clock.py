"""Seconds a step, without warm-up."""

import statistics
from collections import deque
from collections.abc import Hashable, Iterable

WARM_UP_STEPS = 2
WINDOW = 50


class StepClock:
    """A process's first steps, and the first step of each shape, compile and allocate. They do not count."""

    def __init__(self) -> None:
        self._steps = 0
        self._shapes: set[Hashable] = set()
        self._recent: deque[float] = deque(maxlen=WINDOW)

    def is_new(self, shapes: Iterable[Hashable]) -> bool:
        return not self._shapes.issuperset(shapes)

    def record(self, seconds: float, shapes: Iterable[Hashable]) -> float | None:
        """The step's time if it counts."""
        self._steps += 1
        new_shapes = set(shapes) - self._shapes
        self._shapes |= new_shapes
        if new_shapes or self._steps <= WARM_UP_STEPS:
            return None
        self._recent.append(seconds)
        return seconds

    @property
    def median(self) -> float | None:
        return statistics.median(self._recent) if self._recent else None
