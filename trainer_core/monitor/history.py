"""What is remembered of a card from one run to the next."""

import dataclasses
import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..files import digest, write_bytes
from .card import Card

VERSION = 1
PACES_KEPT = 100


class Pace(NamedTuple):
    """Of healthy steps of the largest size."""

    step_s: float
    tokens: float
    looks_stalled: bool


@dataclass
class History:
    stalled_at: float = 0.0
    full_power_w: float = 0.0
    """What it draws at full speed. ADL gives no power limit to tell a run that starts stalled by."""
    best_tflops: float = 0.0
    paces: dict[str, Pace] = field(default_factory=dict)
    """For each kind of work, the latest last."""

    def remember(self, work: str, pace: Pace | None) -> None:
        others = [each for each in self.paces.items() if each[0] != work][1 - PACES_KEPT :]
        self.paces = dict(others) | ({work: pace} if pace else {})


def history_path(cache: Path, card: Card) -> Path:
    return cache / "monitor" / f"{digest(card.name, card.pci)}-v{VERSION}.json"


def load_history(path: Path) -> History:
    with suppress(OSError, ValueError, TypeError):
        stored = dict(json.loads(path.read_bytes()))
        paces = {work: Pace(float(a), float(b), bool(c)) for work, (a, b, c) in dict(stored.pop("paces", {})).items()}
        return History(**{key: float(value) for key, value in stored.items()}, paces=paces)
    return History()


def save_history(history: History, path: Path) -> None:
    with suppress(OSError):
        write_bytes(path, json.dumps(dataclasses.asdict(history)).encode())
