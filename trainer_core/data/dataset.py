"""A run's datasets, with every file checked before any model loads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import UserError
from ..files import digest
from ..progress import Progress, silent
from ..settings import DATASET_KEYS, Settings
from .audit import by_kind, figures
from .duplicates import find_duplicates
from .entries import Entries, Entry
from .facts import MASK, PIXELS, STRUCTURE, Facts, examine_all
from .items import Item, items_of, known_upright, remarks_on
from .listing import Guard, anywhere, name_in
from .problems import Problem, first_few

MAX_EPOCH_SIZE = 2_000_000
MAX_DECODED = 500
"""More pictures than this are hashed and checked for being whole. They are first decoded when they are cached."""


@dataclass
class Dataset:
    items: list[Item] = field(default_factory=list)
    """Each picture at each of its resolutions."""
    pictures: list[Item] = field(default_factory=list)
    """Each at its largest."""
    problems: list[Problem] = field(default_factory=list)
    clutter: list[str] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    is_decoded: bool = True
    parts: dict[str, "Part"] = field(default_factory=dict)
    """What it was joined from, by each dataset's settings."""

    def require_sound(self) -> "Dataset":
        if errors := [problem.message for problem in self.problems if problem.is_error]:
            raise UserError(first_few(errors))
        return self

    def summary(self, shown: int = 2) -> str:
        """The audit. It names `shown` problems of each kind, and counts the others."""
        notes = [f"Clutter, passed over: {first_few(self.clutter, 4, ', ')}"] * bool(self.clutter)
        notes += [f"Above {MAX_DECODED} pictures, only exact duplicates are looked for."] * (not self.is_decoded)
        counts, *details = figures(self.pictures, self.items)
        counts += f" {len(self.problems):,} to look at:" * bool(self.problems)
        return "\n".join([counts, *by_kind(self.problems, shown), *details, *notes])


@dataclass(frozen=True)
class Part:
    own: Dataset
    thumbnails: list[str]
    """One, or "", for each picture."""


def scan_dataset(
    settings: Settings, progress: Progress = silent, guard: Guard = anywhere, earlier: Dataset | None = None
) -> Dataset:
    """`earlier` is known to be current, and those datasets that it has too are not read again."""
    # Here, so that the command line starts without numpy.
    from .validation_split import DuplicateIndex, select_validation_images

    wanted = [
        (digest(own.dataset_version, *(getattr(own, key) for key in DATASET_KEYS)), own) for own in settings.datasets()
    ]
    parts = {key: earlier.parts[key] for key, _ in wanted if earlier and key in earlier.parts}
    paired = {key: (found := Entries(own, guard), found.pair()) for key, own in wanted if key not in parts}
    count = sum(len(parts[key].own.pictures if key in parts else paired[key][1]) for key, _ in wanted)
    dataset = Dataset(is_decoded=count <= MAX_DECODED, parts=parts)
    parts |= {key: _part(found, entries, dataset.is_decoded, progress) for key, (found, entries) in paired.items()}
    thumbnails: list[str] = []
    for part in (parts[key] for key, _ in wanted):
        for name in ("items", "pictures", "problems", "clutter", "folders"):
            getattr(dataset, name).extend(getattr(part.own, name))
        thumbnails += [each * dataset.is_decoded for each in part.thumbnails]
    contents = (image.content for image in dataset.pictures)
    duplicates = DuplicateIndex(dict(zip(contents, thumbnails, strict=True)) if settings.dataset_version > 1 else {})
    held_out: set[str] = set()
    for key, dataset_settings in wanted:
        held_out |= select_validation_images(parts[key].own.pictures, dataset_settings, duplicates, dataset.problems)
    # By content, so that no copy is trained on, at any size or in any dataset.
    for items in (dataset.items, dataset.pictures):
        items[:] = [replace(i, held_out=True) if i.content in held_out and not i.regularisation else i for i in items]
    dataset.problems += find_duplicates(list(zip(dataset.pictures, thumbnails, strict=True)))
    if settings.dataset_version > 1:
        dataset.problems += _validate_epoch_size(dataset.items, settings)
    dataset.problems = list(dict.fromkeys(dataset.problems))
    return dataset


def _part(found: Entries, entries: list[Entry], is_decoded: bool, progress: Progress) -> Part:
    dataset = Dataset()
    depths = {
        path: PIXELS if is_decoded else STRUCTURE for entry in entries for path in (entry.path, *entry.references)
    }
    depths |= {entry.mask: MASK for entry in entries if entry.mask}
    examined = examine_all(depths, [found.source, *found.beside], found.settings.cache_path, progress)
    facts = {path: each for path, each in examined.items() if isinstance(each, Facts)}
    is_version_1 = found.settings.dataset_version == 1
    if is_version_1:
        facts = {path: info._replace(decoder_version=1) for path, info in facts.items()}
    # A version 1 run has been trained on these files, and could not continue without them.
    dataset.problems += [
        Problem(path, info.defect, is_error=not is_version_1, kind="defect")
        for path, info in facts.items()
        if info.defect
    ]
    facts |= known_upright(entries, facts)
    broken = {path: each for path, each in examined.items() if isinstance(each, str)}
    dataset.problems += [Problem(path, cause, is_error=True) for path, cause in broken.items()]
    dataset.problems += [each for each in found.problems if each.is_error or each.file not in broken]
    dataset.clutter += sorted(name_in(found.folder, name) for name in found.listing.clutter)
    dataset.folders.append(found.folder)
    thumbnails = []
    for entry in entries:
        if all(path in facts for path in (entry.path, entry.mask, *entry.references) if path):
            try:
                items = items_of(entry, facts, found.settings)
            except UserError as error:
                dataset.problems.append(Problem(entry.path, str(error), is_error=True))
                continue
            dataset.items += items
            dataset.pictures.append(items[-1])
            dataset.problems += remarks_on(items[-1], facts[entry.path])
            thumbnails.append(facts[entry.path].thumbnail)
    return Part(dataset, thumbnails)


def _validate_epoch_size(items: Sequence[Item], settings: Settings) -> list[Problem]:
    """The batch sampler lists every repeat of every image, after dividing the repeats by their common factor."""
    for is_regularisation in (False, True):
        repeats = [item.repeats for item in items if item.regularisation == is_regularisation and not item.held_out]
        epoch_size = sum(repeats) // (math.gcd(*repeats) or 1)
        if epoch_size > MAX_EPOCH_SIZE:
            message = (
                f"Images times repeats come to {epoch_size:,} in an epoch, above the limit of {MAX_EPOCH_SIZE:,}. "
                "Lower repeats: only their ratios between datasets matter."
            )
            return [Problem(Path(settings.dataset), message, is_error=True)]
    return []
