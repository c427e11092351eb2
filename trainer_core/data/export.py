"""`inspect`'s result, and the pictures as the model will see them."""

import re
from pathlib import Path
from typing import Any

from PIL import Image

from ..errors import UserError
from ..files import atomic_write, write_bytes
from ..progress import Progress, in_threads
from .buckets import crop_box
from .dataset import Dataset
from .facts import THREADS
from .items import Item
from .listing import ANY_PICTURE, folded, stem_of
from .pictures import load_mask, load_picture


def _write(item: Item, path: Path) -> None:
    pictures = {path: load_picture(item.path, item.bucket, 0, item.decoder_version)}
    if item.mask:
        levels = load_mask(item.mask.path, item.bucket, item.mask.turn, item.mask.decoder_version).convert("L")
        pictures[path.with_suffix(".mask.png")] = levels.resize(item.bucket, Image.Resampling.NEAREST)
    for number, view in enumerate(item.references, 1):
        reference = load_picture(view.path, view.bucket, view.turn, view.decoder_version)
        pictures[path.with_suffix(f".reference{number}.png")] = reference
    for target, picture in pictures.items():
        with atomic_write(target) as file:
            picture.save(file, "PNG", compress_level=1)
    write_bytes(path.with_suffix(".txt"), "".join(f"{caption}\n" for caption in item.captions).encode())


def export(dataset: Dataset, folder: Path, progress: Progress) -> list[Path]:
    """Write a PNG and a caption file for each item. A stem that occurs again gets a number."""
    views = (view for item in dataset.items for view in (item, item.mask, *item.references) if view)
    for own in {view.path.parent for view in views} | set(dataset.folders):
        if folder.resolve().is_relative_to(own.resolve()):
            raise UserError(f"--export {folder} lies inside the dataset. Choose a folder outside it.")
    targets = []
    last_numbers: dict[str, int] = {}
    for item in dataset.items:
        name = stem_of(item.name) if item.name.lower().endswith(ANY_PICTURE) else item.name
        stem = (
            "/".join(part for part in re.split(r"[/\\:]", name) if part.strip(". ")) or "image"
        )  # a table may give it
        unique_stem = stem
        while folded(unique_stem) in last_numbers:
            last_numbers[folded(stem)] += 1
            unique_stem = f"{stem}-{last_numbers[folded(stem)]}"
        last_numbers[folded(unique_stem)] = 1
        targets.append(folder / f"{unique_stem}.png")
    in_threads(lambda job: _write(*job), list(zip(dataset.items, targets, strict=True)), THREADS, "Exporting", progress)
    return targets


def described(item: Item, exported: Path | None) -> dict[str, Any]:
    return {
        "image": str(item.path),
        "name": item.name,
        "caption": item.caption,
        "other_captions": item.captions[1:],
        "repeats": item.repeats,
        "size": item.size,
        "crop": [round(edge) for edge in crop_box(item.size, item.bucket)],
        "bucket": item.bucket,
        "mask": item.mask and str(item.mask.path),
        "references": [{"image": str(view.path), "bucket": view.bucket} for view in item.references],
        "regularisation": item.regularisation,
        "held_out": item.held_out,
        "exported": exported and str(exported),
    }
