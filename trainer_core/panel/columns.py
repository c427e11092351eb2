"""Columns of numbers that grow at the end, and any stretch of them in few enough points to draw."""

import functools
import itertools
import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_POINTS = 512
STATISTICS = ("low", "mean", "high")


def _rounded(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None


class Columns:
    """Rows in rising order of `x`. An unknown value is NaN here, and None in a view."""

    def __init__(self, *names: str) -> None:
        self.names, self.x, self._values = names, array("d"), array("d")
        self._summary = functools.lru_cache(maxsize=4 * MAX_POINTS)(self._summarize)

    def __len__(self) -> int:
        return len(self.x)

    def rewind(self, x: float) -> None:
        """Forget the rows from `x` on."""
        if self.x and x <= self.x[-1]:
            kept = bisect_left(self.x, x)
            del self.x[kept:], self._values[kept * len(self.names) :]
            self._summary.cache_clear()

    def add(self, x: float, values: Sequence[float | None]) -> None:
        """A row at or before the last one takes the place of all that follow, as after a crash."""
        row = array("d", [math.nan if value is None else value for value in values])
        self.rewind(x)
        self.x.append(x)
        self._values += row

    def last(self, column: str) -> float | None:
        value = self._values[self.names.index(column) - len(self.names)] if self.x else math.nan
        return value if math.isfinite(value) else None

    def _summarize(self, start: int, stop: int) -> list[float | None]:
        """The lows, then the means, then the highs of the columns."""
        width = len(self.names)
        rows = np.frombuffer(self._values[start * width : stop * width]).reshape(-1, width)
        with np.errstate(invalid="ignore", over="ignore"):
            mean = np.nansum(rows, 0) / np.isfinite(rows).sum(0)
        return [_rounded(value) for value in np.concatenate([np.fmin.reduce(rows), mean, np.fmax.reduce(rows)])]

    def view(self, columns: Sequence[str], since: float, until: float, with_extremes: bool = True) -> dict[str, Any]:
        """Points that each stand for up to `stride` rows, and lie at the last of them.

        Groups start at multiples of a power of two, so a new row changes only the last point, and the others come
        from the cache.
        """
        first, end = bisect_left(self.x, since), bisect_right(self.x, until)
        stride = 1 << (max(end - first - 1, 0) // MAX_POINTS).bit_length()
        edges = [first, *range(first - first % stride + stride, end, stride), end] if first < end else []
        points = [self._summary(start, stop) for start, stop in itertools.pairwise(edges)]
        view: dict[str, Any] = {"x": [int(self.x[stop - 1]) for stop in edges[1:]], "stride": stride}
        for column in columns:
            view[column] = {
                statistic: [point[number * len(self.names) + self.names.index(column)] for point in points]
                for number, statistic in enumerate(STATISTICS)
                if statistic == "mean" or (with_extremes and stride > 1)
            }
        return view
