"""What the audit has to say about a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Problem:
    file: Path
    message: str
    is_error: bool = False
    kind: str = ""
    """Problems of one kind are counted together, so that a thousand of them hide no other."""


def first_few(messages: Sequence[str], shown: int = 5, between: str = "\n") -> str:
    return between.join([*messages[:shown], *[f"... and {len(messages) - shown:,} more."] * (len(messages) > shown)])
