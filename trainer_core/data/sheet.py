"""Pictures in a labelled grid."""

import functools
import math
from collections.abc import Sequence

from PIL import Image, ImageOps

from ..progress import Progress, in_threads, silent
from .buckets import Size
from .dataset import Dataset
from .facts import THREADS
from .items import Item, View
from .lettering import BACKGROUND, INK, letter
from .pictures import load_mask, load_picture

CELL, GAP, LINE, INSET = 192, 8, 16, 64
MAX_CONTACTS = 48


def labelled_grid(cells: Sequence[tuple[Image.Image, str]], columns: int) -> Image.Image:
    """Each label may have two lines. What is too long for its cell is cut."""
    width, height = CELL + GAP, CELL + 2 * LINE + 2 * GAP
    sheet = Image.new("RGB", (columns * width + GAP, math.ceil(len(cells) / columns) * height + GAP), BACKGROUND)
    for index, ((picture, _), label) in enumerate(zip(cells, letter([c[1] for c in cells], CELL, 12, 2), strict=True)):
        x, y = GAP + index % columns * width, GAP + index // columns * height
        sheet.paste(ImageOps.pad(picture, (CELL, CELL), Image.Resampling.LANCZOS, BACKGROUND), (x, y))
        sheet.paste(label, (x, y + CELL))
    return sheet


def _scaled(size: Size, side: int) -> Size:
    return round(size[0] * side / max(size)), round(size[1] * side / max(size))


@functools.lru_cache(maxsize=8 * MAX_CONTACTS)
def _cell(view: View, mask: View | None, references: tuple[View, ...]) -> Image.Image:
    """What a mask leaves out is dimmed, and the first references lie along the foot.

    Kept, at 150 KB each, since an edited caption and each further dataset of a chain draw the sheet again.
    """
    picture = load_picture(view.path, _scaled(view.bucket, CELL), 0, view.decoder_version)
    if mask:
        levels = load_mask(mask.path, view.bucket, mask.turn, mask.decoder_version).convert("L")
        dimmed = Image.blend(picture, Image.new("RGB", picture.size, BACKGROUND), 0.75)
        picture = Image.composite(picture, dimmed, levels.resize(picture.size, Image.Resampling.NEAREST))
    picture = ImageOps.pad(picture, (CELL, CELL), color=BACKGROUND)
    for index, each in enumerate(references[: CELL // INSET]):
        reference = load_picture(each.path, _scaled(each.bucket, INSET - 4), each.turn, each.decoder_version)
        inset = ImageOps.expand(reference, 1, INK)
        picture.paste(inset, (index * INSET, CELL - inset.height))
    return picture


def _contact(item: Item) -> tuple[Image.Image, str]:
    picture = _cell(View(item.path, item.content, item.bucket, 0, item.decoder_version), item.mask, item.references)
    marks = ["HELD OUT"] * item.held_out + ["REG"] * item.regularisation + [f"x{item.repeats}"] * (item.repeats > 1)
    heading = "  ".join([f"{item.bucket[0]}x{item.bucket[1]}", *marks, item.name.rpartition("/")[2]])
    return picture, f"{heading}\n{item.caption[:60]}"


def contact_sheet(dataset: Dataset, progress: Progress = silent) -> Image.Image:
    """The crops that will be trained. Of a large dataset, an even selection."""
    shown = dataset.pictures[:: math.ceil(len(dataset.pictures) / MAX_CONTACTS)]
    cells = in_threads(_contact, shown, THREADS, "Drawing the contact sheet", progress)
    return labelled_grid(cells, math.ceil(math.sqrt(len(cells))))
