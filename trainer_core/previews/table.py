"""Which cells a comparison has, and what its rows and columns are called."""

import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..data.captions import MAX_CHARACTERS, PLACEHOLDER, fill_placeholder
from ..errors import UserError
from .cells import MAX_CELLS, Cell
from .labels import shorten_labels
from .series import Checkpoint, Series
from .settings import MAX_SEED

NO_LORA = "no LoRA"
MAX_STRENGTH = 100


@dataclass(frozen=True)
class Row:
    prompt: str
    """It may still hold [trigger], since each run has its own."""
    seed: int
    strength: float


@dataclass(frozen=True)
class Column:
    label: str
    checkpoint: Checkpoint | None
    cells: list[Cell]

    @property
    def step(self) -> int:
        return (self.checkpoint and self.checkpoint.step) or 0


def parse_prompts(text: str, series: Sequence[Series]) -> list[str]:
    """What was typed, or else the runs' own preview prompts."""
    typed = [line.strip() for line in unicodedata.normalize("NFC", text).splitlines() if line.strip()]
    prompts = typed or [prompt for each in series if each.settings for prompt in each.settings.prompts]
    if not prompts:
        raise UserError("There are no prompts. Type some into prompts, one a line.")
    if (longest := max(map(len, prompts))) > MAX_CHARACTERS:
        raise UserError(f"A prompt has {longest:,} characters. Shorten it to {MAX_CHARACTERS:,} or fewer.")
    return list(dict.fromkeys(prompts))


def _words(text: str) -> list[str]:
    return re.sub(r"[,;]", " ", unicodedata.normalize("NFKC", text)).split()


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for word in _words(re.sub(r"\s*-\s*", "-", text)):
        match = re.fullmatch(r"(\d{1,16})(?:-(\d{1,16}))?", word)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span[-1] > MAX_SEED or len(seeds) + len(span) > MAX_CELLS:
            raise UserError(f"seeds has {word!r}. Type up to {MAX_CELLS} whole numbers, such as 1, 2, 10-13.")
        seeds += span
    return list(dict.fromkeys(seeds))


def parse_strengths(text: str) -> list[float]:
    refusal = UserError(f"strengths is {text!r}. Type numbers up to {MAX_STRENGTH}, such as 0.5, 0.75, 1.")
    try:
        strengths = [float(word) for word in _words(text)]
    except ValueError:
        raise refusal from None
    # "0,5" is a half to half the world, and would be rendered as 0 and as 5.
    if re.search(r"(?<![\d.])\d+,\d+(?![\d.])", text) or not all(abs(each) <= MAX_STRENGTH for each in strengths):
        raise refusal
    return list(dict.fromkeys(strengths))


def rows_of(prompts: Sequence[str], seeds: Sequence[int], strengths: Sequence[float]) -> list[Row]:
    if (count := math.prod(map(len, (prompts, seeds, strengths)))) > MAX_CELLS:
        raise UserError(f"That is {count} rows, and the limit is {MAX_CELLS}. Use fewer prompts, seeds or strengths.")
    return list(itertools.starmap(Row, itertools.product(prompts, seeds, strengths)))


def columns_of(
    chosen: Sequence[tuple[Series, Checkpoint]], rows: Sequence[Row], loose_folder: Path, with_plain: bool
) -> list[Column]:
    """A run's cells lie in its own folder, and those of other LoRAs in `loose_folder`."""

    def cells(checkpoint: Checkpoint, applied: bool) -> list[Cell]:
        folder = checkpoint.run.previews_folder if checkpoint.run else loose_folder
        source = f"A prompt for {checkpoint.path.name}"
        found = []
        for row in rows:
            lora = checkpoint.path if applied and row.strength else None
            step = (checkpoint.step if lora else 0) if checkpoint.run else None
            prompt = fill_placeholder(row.prompt, checkpoint.trigger, source)
            found.append(Cell(lora, row.strength if lora else 0, prompt, row.seed, folder, step))
        return found

    series_labels = shorten_labels([series.name for series, _ in chosen])
    checkpoint_labels = shorten_labels([checkpoint.label for _, checkpoint in chosen])
    columns = []
    for series, checkpoint in chosen:
        label = checkpoint_labels[checkpoint.label]
        if len(series_labels) > 1:
            label = f"{series_labels[series.name]}\n{label}"
        columns.append(Column(label, checkpoint, cells(checkpoint, True)))
    return [Column(NO_LORA, None, cells(chosen[0][1], False)), *columns] if with_plain and chosen else columns


def row_labels(rows: Sequence[Row], columns: Sequence[Column]) -> tuple[list[str], list[str]]:
    """What differs from row to row, and what all rows share."""
    triggers = {column.checkpoint.trigger.strip() for column in columns if column.checkpoint}
    trigger = triggers.pop() if len(triggers) == 1 else PLACEHOLDER
    parts = [
        (row.prompt.replace(PLACEHOLDER, trigger), f"seed {row.seed}", f"strength {row.strength:g}") for row in rows
    ]
    varies = [len(set(values)) > 1 for values in zip(*parts, strict=True)]
    varies[0] |= not any(varies)
    labels = ["\n".join(itertools.compress(part, varies)) for part in parts]
    return labels, [part for part, differs in zip(parts[0], varies, strict=True) if not differs]
