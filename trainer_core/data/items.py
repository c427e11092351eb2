"""A picture as it is trained: at one size, with its mask and references."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from ..settings import Settings
from .buckets import STEP, Size, bucket_for, kept_share, same_shape
from .captions import LONG_BYTES
from .entries import Entry
from .facts import Facts
from .pictures import SIDEWAYS
from .problems import Problem

MUCH_CROPPED = 0.8


@dataclass(frozen=True)
class View:
    """A file, turned and cropped."""

    path: Path
    content: str
    """A hash of the file."""
    bucket: Size
    turn: int = 0
    """The EXIF orientation that it takes from its picture."""
    decoder_version: int = 1


@dataclass(frozen=True, kw_only=True)
class Item(View):
    name: str
    size: Size
    """Of the upright file."""
    resolution: int
    captions: tuple[str, ...]
    trigger: str
    repeats: int
    regularisation: bool
    mask: View | None
    references: tuple[View, ...]
    held_out: bool = False

    @property
    def caption(self) -> str:
        return self.captions[0]

    @property
    def kept(self) -> float:
        return kept_share(self.size, self.bucket)


def _turned(picture: Facts, companion: Facts) -> tuple[int, Size]:
    """The turn and the upright size. A script that makes masks or references drops EXIF, and often ignores it too."""
    stored = (picture.height, picture.width) if picture.orientation in SIDEWAYS else picture.size
    if picture.orientation < 2 or companion.orientation or not same_shape(companion.size, stored):
        return 0, companion.size
    return picture.orientation, (companion.size[::-1] if picture.orientation in SIDEWAYS else companion.size)


def known_upright(entries: Iterable[Entry], facts: Mapping[Path, Facts]) -> dict[Path, Facts]:
    """Masks and references with no orientation, marked as upright where their folder shows that its tool heeds EXIF.

    A half turn does not show in a file's shape, but the quarter turns of its neighbours do.
    """
    untagged = [
        (facts[entry.path], path)
        for entry in entries
        for path in (entry.mask, *entry.references)
        if path and path in facts and entry.path in facts and not facts[path].orientation
    ]
    upright, as_stored = set(), set()
    for picture, path in untagged:
        if picture.orientation in SIDEWAYS and not same_shape(picture.size, picture.size[::-1]):
            if same_shape(facts[path].size, picture.size):
                upright.add(path.parent)
            elif _turned(picture, facts[path])[0]:
                as_stored.add(path.parent)
    upright -= as_stored
    return {path: facts[path]._replace(orientation=1) for _, path in untagged if upright and path.parent in upright}


def _require_size(path: Path, size: Size) -> None:
    if min(size) < STEP:
        raise UserError(
            f"{path} is only {size[0]}x{size[1]} px. Remove it, or use one with sides of {STEP} px or more."
        )


def _mask(path: Path, mask: Facts, picture: Facts, bucket: Size) -> View:
    turn, size = _turned(picture, mask)
    if mask.is_black:
        raise UserError(f"{path} is all black, so nothing of its picture would be learnt. Paint the subject white.")
    if not same_shape(size, picture.size):
        shapes = f"{size[0]}x{size[1]}, but its picture is {picture.width}x{picture.height}"
        raise UserError(f"{path} is {shapes}. Give a mask its picture's shape.")
    return View(path, mask.content, bucket, turn, mask.decoder_version)


def _reference(path: Path, reference: Facts, picture: Facts, bucket: Size, resolution: int) -> View:
    """ComfyUI's edit graphs render at the reference's size, so one of the picture's shape gets its size and crop."""
    turn, size = _turned(picture, reference)
    _require_size(path, size)
    reference_bucket = bucket if same_shape(size, picture.size) else bucket_for(size, resolution)
    return View(path, reference.content, reference_bucket, turn, reference.decoder_version)


def items_of(entry: Entry, facts: Mapping[Path, Facts], settings: Settings) -> list[Item]:
    """One for each resolution, the largest last. A small picture comes as often as any, if at one size."""
    picture = facts[entry.path]
    _require_size(entry.path, picture.size)
    return [
        Item(
            entry.path,
            picture.content,
            bucket := bucket_for(picture.size, resolution),
            decoder_version=picture.decoder_version,
            name=entry.name,
            size=picture.size,
            resolution=resolution,
            captions=tuple(entry.captions),
            trigger=settings.trigger.strip(),
            repeats=entry.repeats,
            regularisation=entry.regularisation,
            mask=_mask(entry.mask, facts[entry.mask], picture, bucket) if entry.mask else None,
            references=tuple(_reference(path, facts[path], picture, bucket, resolution) for path in entry.references),
        )
        for resolution in settings.resolutions
    ]


def remarks_on(item: Item, facts: Facts) -> Iterator[Problem]:
    def remark(kind: str, text: str) -> Problem:
        return Problem(item.path, f"{item.name} {text}", kind=kind)

    bucket = f"{item.bucket[0]}x{item.bucket[1]}"
    if 2 * facts.width * facts.height < item.resolution**2:
        yield remark("small", f"is small, so it is trained at {bucket}.")
    if item.kept < MUCH_CROPPED:
        yield remark("cropped", f"loses {1 - item.kept:.0%} in the crop to {bucket}.")
    if facts.is_animated:
        yield remark("frames", "has several frames or pages. Only the first is trained.")
    if any(len(caption.encode()) > LONG_BYTES for caption in item.captions):
        yield remark("long caption", "has a caption of about 512 tokens or more. It is trained whole, and more slowly.")
    for view in (item.mask, *item.references):
        # A mask's shape leaves no doubt about a quarter turn.
        if view and view.turn and (view is not item.mask or view.turn not in SIDEWAYS or same_shape(item.size, (1, 1))):
            yield remark("turned", f"is turned by its EXIF data, and {view.path.name}, which has none, turns with it.")
