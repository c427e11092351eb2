"""The datasets of a kohya or musubi config."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.entries import KOHYA_FOLDER, Entries
from ..data.listing import ANY_PICTURE
from ..errors import UserError
from ..settings import Settings
from . import unsupported
from .draft import RUN_WIDE, Draft
from .sections import Section, as_type

MUSUBI_SOURCE_KEYS = ("image_jsonl_file", "image_directory")
MUSUBI_DEFAULT_RESOLUTION = (960, 544)
NUMBERED_DIRECTORY = re.compile(r"([0-9]{1,9})(?:_(.*))?")
WILDCARD = re.compile(r"\{[^}]*\|[^}]*\}")


def read_datasets(root: Section, dataset_configs: list[Section], draft: Draft) -> None:
    for config in (root, *dataset_configs):
        general = config.table("general", parent=root)
        for dataset in config.tables("datasets", general):
            for subset in dataset.tables("subsets", dataset) or [dataset]:
                _read_subset(subset, draft)
    if draft.datasets:
        return
    if root.peek("in_json"):
        _read_subset(root, draft, metadata_key="in_json", directory_key="train_data_dir")
        return
    for key in ("train_data_dir", "reg_data_dir"):
        for directory in draft.paths(root, key):
            _read_numbered_directories(root, Path(directory), draft, is_regularisation=key == "reg_data_dir")


def _get_caption_extension(section: Section) -> str:
    """kohya also accepts the misspelt key."""
    extension: str = section.get("caption_extention", str) or section.get("caption_extension", str, "txt")
    return extension


def _read_common_keys(section: Section, draft: Draft) -> dict[str, Any]:
    values: dict[str, Any] = {}
    location = section.place("resolution")
    sides = [
        as_type(side, int, location) for text in section.each("resolution", str) for side in re.split("[,x]", text)
    ]
    if not sides and any(map(section.peek, MUSUBI_SOURCE_KEYS)):
        sides = list(MUSUBI_DEFAULT_RESOLUTION)
    if sides:
        values["resolution"] = draft.resolution(sides, location)
        if not section.get("enable_bucket", bool):
            draft.warnings.append("enable_bucket is off, but images keep their aspect ratio instead of being cropped.")
    draft.copy(section, values, batch_size="batch_size", caption_dropout="caption_dropout_rate", flip="flip_aug")
    draft.copy(section, values, caption_lines="enable_wildcard")
    if section.get("validation_split", float):
        values["held_out"] = 1
        draft.warn(section, "validation_split", "one image is held out, not that fraction: set held_out")
    draft.warn_about_unsupported(section, unsupported.KOHYA_DATASET)
    return values | _read_conditioning(section, draft)


def _read_conditioning(section: Section, draft: Draft) -> dict[str, str]:
    """conditioning_data_dir holds masks under --masked_loss, which is often given on the command line."""
    references = draft.paths(section, "control_directory")
    conditioning = draft.paths(section, "conditioning_data_dir")
    has_masks = section.get("masked_loss", bool)
    if conditioning and has_masks is None:
        raise UserError(
            f"{section.place('conditioning_data_dir')} can hold masks or edit references. At the top of the file, add "
            "masked_loss = true for masks, or masked_loss = false for references."
        )
    if conditioning and has_masks:
        return {"masks": conditioning[0], "references": "\n".join(references)}
    return {"references": "\n".join(references + conditioning)}


def _read_subset(
    section: Section, draft: Draft, metadata_key: str = "metadata_file", directory_key: str = "image_dir"
) -> None:
    keys = (*MUSUBI_SOURCE_KEYS, metadata_key, directory_key)
    source = next((path for key in keys for path in draft.paths(section, key)), None)
    repeats_key = "num_repeats" if section.peek("num_repeats") is not None else "dataset_repeats"
    if not source:
        draft.warnings.append(f"{section.prefix.rstrip('.')} names no images, and is left out.")
        return
    if section.get(repeats_key, int) == 0:
        draft.notes.append(f"{source} has 0 repeats, and is left out.")
        return
    values = _read_common_keys(section, draft) | {"plain_folder": True}
    if section.peek(metadata_key):
        values["image_directory"] = "".join(draft.paths(section, directory_key)[:1])
    draft.copy(section, values, repeats=repeats_key, regularisation="is_reg", default_caption="class_tokens")
    draft.add_dataset(source, values, _get_caption_extension(section))


def _read_numbered_directories(root: Section, directory: Path, draft: Draft, is_regularisation: bool) -> None:
    """kohya trains only the subdirectories whose names start with a number, which is their repeats."""
    values = _read_common_keys(root, draft) | {"regularisation": is_regularisation}
    extension = _get_caption_extension(root)
    children = sorted(directory.glob("[!.]*"))
    subdirectories = [path for path in children if path.is_dir()]
    matches = {path: match for path in subdirectories if (match := NUMBERED_DIRECTORY.fullmatch(path.name))}
    has_loose_images = any(path.name.lower().endswith(ANY_PICTURE) for path in children)
    scan_is_equivalent = not has_loose_images and all(KOHYA_FOLDER.fullmatch(path.name) for path in subdirectories)
    if scan_is_equivalent or not matches:
        draft.add_dataset(str(directory), values, extension)
        return
    draft.notes.append(f"As in kohya's trainer, only the numbered subdirectories of {directory} are trained.")
    for path, match in matches.items():
        if int(match[1]):
            subset_values = values | {"plain_folder": True, "default_caption": match[2] or ""}
            draft.set("repeats", int(match[1]), str(path), subset_values)
            draft.add_dataset(str(path), subset_values, extension)


def count_images_per_epoch(draft: Draft, is_musubi: bool) -> int:
    """Count with repeats, or return 0 on an error. Warn about files that the other trainer reads differently."""
    image_count = 0
    for values in draft.datasets:
        # Any trigger will do, to count captions that ask for one.
        settings = Settings(trigger="x", **{key: value for key, value in values.items() if key not in RUN_WIDE})
        try:
            scan = Entries(replace(settings, caption_lines=not is_musubi), draft.guard)
            entries = scan.pair()
        except UserError:  # dataset validation reports it
            return 0
        name = os.path.basename(settings.dataset)
        if settings.plain_folder and scan.source.is_dir() and any("/" in entry.name for entry in entries):
            draft.warnings.append(f"{name} has images in subdirectories, which are trained too.")
        if is_musubi and any(problem.kind == "no caption" for problem in scan.problems):
            draft.warnings.append(f"{name} has images without a caption. musubi skips them, but they are trained here.")
        if not settings.caption_lines and any(len(entry.captions) > 1 for entry in entries) and not is_musubi:
            draft.warnings.append(f"{name} has captions of several lines. All are used, where kohya takes the first.")
        if settings.caption_lines and any(WILDCARD.search(text) for entry in entries for text in entry.captions):
            draft.warnings.append(f"{name} has captions with wildcards such as {{a|b}}, which are not expanded.")
        image_count += sum(entry.repeats for entry in entries if not entry.regularisation)
    has_regularisation = any(values.get("regularisation") for values in draft.datasets)
    return 2 * image_count if has_regularisation else image_count
