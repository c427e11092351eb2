"""Each platform's sensors. A source's `read` gives a sample's fields, with None for what it does not know."""

from typing import Any

Readings = dict[str, Any]


def busiest_other(loads: dict[int, float], pid: int) -> Readings:
    """From each process's share of the card, in percent."""
    others = [(load, other) for other, load in loads.items() if other != pid]
    load, other = max(others, default=(0, None))
    return {"other_pct": round(min(load, 100)), "other_pid": other}
