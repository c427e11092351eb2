"""Map the names of uploaded files to paths in a dataset directory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from ..data.captions import CAPTION_SUFFIXES
from ..data.listing import ANY_PICTURE, folded

UPLOAD_SUFFIXES = (*ANY_PICTURE, *CAPTION_SUFFIXES, ".csv", ".tsv", ".jsonl")


@dataclass(frozen=True)
class UploadTarget:
    path: str
    """Relative to the dataset directory, with forward slashes."""
    exists: bool = False
    error: str | None = None


def _index_image_directories(paths: Iterable[PurePosixPath]) -> dict[str, set[PurePosixPath]]:
    """Map each normalized image stem and image name to the directories that contain such an image."""
    directories = defaultdict(set)
    for path in paths:
        if path.suffix.lower() in ANY_PICTURE:
            directories[folded(path.stem)].add(path.parent)
            directories[folded(path.name)].add(path.parent)
    return directories


def _match_spelling(path: PurePosixPath, spellings: dict[str, PurePosixPath]) -> PurePosixPath:
    """Respell each component of `path` as the existing one that differs only in case or Unicode normalization."""
    matched = PurePosixPath()
    for part in path.parts:
        matched = spellings.get(folded(matched / part), matched / part)
    return matched


def resolve_upload_targets(names: Sequence[str], existing_names: Sequence[str]) -> list[UploadTarget]:
    """Return one target for each of `names`. A caption without a directory goes beside the image that it describes."""
    root = PurePosixPath()
    existing_paths = set(map(PurePosixPath, existing_names))
    spellings = {folded(prefix): prefix for path in sorted(existing_paths) for prefix in (path, *path.parents)}
    paths = [PurePosixPath(name) for name in names]
    paths = [path if path in existing_paths else _match_spelling(path, spellings) for path in paths]
    image_directories = _index_image_directories([*existing_paths, *paths])
    targets = []
    assigned: set[str] = set()
    for path in paths:
        error = None
        directories = image_directories.get(folded(path.stem), {root})
        if path.suffix.lower() not in UPLOAD_SUFFIXES:
            error = "not an image, a caption or a caption table"
        elif path.suffix.lower() in CAPTION_SUFFIXES and path.parent == root and root not in directories:
            if len(directories) == 1:
                path = _match_spelling(min(directories) / path, spellings)
            else:
                candidates = ", ".join(sorted(map(str, directories)))
                error = f"matches images in several directories ({candidates}). Drop it inside its directory"
        if not error and folded(path) in assigned:
            error = "another file of this upload has the same name"
        if not error:
            assigned.add(folded(path))
        targets.append(UploadTarget(str(path), path in existing_paths, error))
    return targets
