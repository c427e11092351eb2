"""The comparison as one picture."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from ..data.lettering import BACKGROUND, letter
from .cells import load_cell

MIN_SIDE, MAX_PIXELS = 192, 2**25
"""Smaller cells are enlarged to make room for labels. All are reduced if together they would have more pixels."""
WARNING = "#ff9d8a"


def draw_grid(
    title: str,
    column_labels: Sequence[str],
    row_labels: Sequence[str],
    columns: Sequence[Sequence[Path | str]],
    size: tuple[int, int],
) -> Image.Image:
    """A cell is a picture's file, or the reason why there is none."""
    count = len(columns) * len(row_labels)
    scale = min(max(1, MIN_SIDE / min(size)), (MAX_PIXELS / (count * size[0] * size[1])) ** 0.5)
    width, height = (max(1, round(side * scale)) for side in size)
    # A wide grid is seen from further away, so its letters are larger.
    font = max(8, round(min(width, height) / (13 if len(columns) > 4 else 16)))
    gap, left, lines = font // 3, 13 * font, max(1, int(height / (1.3 * font)) - 1)
    full_width = left + len(columns) * (width + gap) + 2 * gap

    (heading,) = letter([title], full_width - 4 * gap, font, 4)
    tops, sides = letter(column_labels, width, font, 4, centred=True), letter(row_labels, left - 3 * gap, font, lines)
    reasons = sorted({cell for column in columns for cell in column if isinstance(cell, str)})
    notices = dict(zip(reasons, letter(reasons, max(1, width - 2 * gap), font, lines, True, WARNING), strict=True))
    top = heading.height + max(label.height for label in tops) + 4 * gap

    sheet = Image.new("RGB", (full_width, top + len(row_labels) * (height + gap) + gap), BACKGROUND)
    sheet.paste(heading, (2 * gap, gap))
    for row, label in enumerate(sides):
        sheet.paste(label, (2 * gap, top + row * (height + gap) + (height - label.height) // 2))
    for index, (label, column) in enumerate(zip(tops, columns, strict=True)):
        x = left + gap + index * (width + gap)
        sheet.paste(label, (x, top - label.height - gap))
        for row, cell in enumerate(column):
            y = top + row * (height + gap)
            if isinstance(cell, str):
                sheet.paste(notices[cell], (x + gap, y + (height - notices[cell].height) // 2))
            else:
                sheet.paste(load_cell(cell).resize((width, height), Image.Resampling.LANCZOS), (x, y))
    return sheet
