"""Each picture's own loss, from the steps that a run took anyway, so that a bad picture or caption stands out."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from .events import Event, read_events
from .files import write_bytes
from .runs import Run

KEY_DIGITS = 12
BANDS, PER_BAND = 12, 10
"""Bands of noise levels, and the fewest losses in one."""
STANDS_OUT, LEAST_SEEN = 1.5, 5
LEAST_PICTURES = 4
HEADING = """Each picture's loss in the later half of the run, beside the usual one at its noise levels.

  loss seen  picture
"""


class PictureLoss(NamedTuple):
    ratio: float
    seen: int
    name: str


def picture_losses(events: Iterable[Event], names: Mapping[str, str]) -> list[PictureLoss]:
    """The highest first. A loss depends more on the noise level than on the picture, so like is set beside like."""
    steps = {event["step"]: event.get("pictures", []) for event in events if event["event"] == "step"}
    half = max(steps, default=0) // 2
    seen = sorted((t, loss, key) for step in steps if step > half for key, t, loss in steps[step] if loss)
    bands, logs = max(1, min(BANDS, len(seen) // PER_BAND)), defaultdict(list)
    for index in range(bands if seen else 0):
        band = seen[index * len(seen) // bands : (index + 1) * len(seen) // bands]
        usual = statistics.median(loss for _, loss, _ in band)
        for _, loss, key in band:
            logs[names.get(key, key)].append(math.log(loss / usual))
    found = (PictureLoss(math.exp(statistics.fmean(each)), len(each), name) for name, each in logs.items())
    return sorted(found, reverse=True)


def get_outlier_threshold(ratios: Sequence[float]) -> float:
    """Return Tukey's upper fence on a log scale, but at least STANDS_OUT: valid images also differ in their loss."""
    if len(ratios) < LEAST_PICTURES:
        return math.inf
    lower_quartile, _, upper_quartile = statistics.quantiles(ratios, n=4, method="inclusive")
    return max(STANDS_OUT, upper_quartile * math.pow(upper_quartile / lower_quartile, 1.5))


def write_picture_losses(run: Run) -> str:
    """Returns a remark if any picture stands out."""
    names = {key[:KEY_DIGITS]: name for key, name in run.names().items()}
    losses = picture_losses(read_events(run.events_path, "step"), names)
    rows = "".join(f"{each.ratio:5.2f}x {each.seen:4d}  {each.name}\n" for each in losses)
    with suppress(OSError):  # it may be open in another program, and the run is saved already
        write_bytes(run.picture_losses_path, (HEADING + rows).encode(errors="backslashreplace"))
    threshold = get_outlier_threshold([loss.ratio for loss in losses])
    high = [
        f"{each.name} ({each.ratio:.1f}x)" for each in losses if each.ratio >= threshold and each.seen >= LEAST_SEEN
    ]
    if not high:
        return ""
    advice = f"Check these pictures and their captions. {run.picture_losses_path.name} lists all."
    return f"The loss stands out for {', '.join(high[:5])}. {advice}"
