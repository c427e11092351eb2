"""The files of a dataset, sorted into those that count, clutter, and those to ask about."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import UserError
from ..runs import Run
from .captions import CAPTION_SUFFIXES
from .pictures import CONVERT_SUFFIXES, PICTURE_SUFFIXES
from .problems import Problem

ANY_PICTURE = (*PICTURE_SUFFIXES, *CONVERT_SUFFIXES)
TABLE_SUFFIXES = (".jsonl", ".csv", ".tsv", ".json")
SUFFIXES = (*ANY_PICTURE, *CAPTION_SUFFIXES, *TABLE_SUFFIXES)
MAX_FILES = 1_000_000
MAX_PICTURES = 200_000
CLUTTER = (
    *("_latent_cache", "_t_e_cache", "_clip_vision_cache", "_controls"),
    *("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"),
)
CLUTTER_ENDINGS = (
    *(".npz", ".npy", ".pt", ".safetensors", ".arrow", ".bin", ".toml", ".yaml", ".yml", ".bak"),
    *(".db", ".ini", ".xmp", ".aae", ":zone.identifier"),
)

Guard = Callable[[Path], object]
"""Raises a UserError for a path that may not be read. It sees a path before anything else looks at it."""


def anywhere(path: Path) -> None:
    """The command line reads whatever its user can."""


def by_folder(guard: Guard) -> Guard:
    """For thousands of files: one that is no link is allowed if its folder is, which is asked once."""

    @functools.cache
    def is_allowed(folder: str) -> bool:
        try:
            guard(Path(folder))
        except UserError:
            return False
        return True

    return lambda path: (is_allowed(os.path.dirname(path)) and not os.path.islink(path)) or guard(path)


def folded(name: object) -> str:
    """A name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", str(name)).lower()


@dataclass
class Listing:
    pictures: list[Path] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    """Captions, tables, and whatever else is not known to be clutter."""
    clutter: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def list_folder(folder: Path, guard: Guard = anywhere, without: Collection[Path] = ()) -> Listing:
    listing, waiting, count = Listing(), [folder], 0
    guard(folder)
    run_outputs = _get_run_outputs(folder)
    while waiting:
        guard(parent := waiting.pop())  # a Windows junction passes for a plain folder
        try:
            with os.scandir(parent) as entries:
                for entry in entries:
                    count += 1
                    if count > MAX_FILES or len(listing.pictures) > MAX_PICTURES:
                        raise UserError(
                            f"{folder} holds more than {MAX_PICTURES:,} pictures or {MAX_FILES:,} files. "
                            "Choose a smaller folder."
                        )
                    if entry.path in run_outputs or (entry.is_dir(follow_symlinks=False) and _is_run(entry.path)):
                        listing.clutter.append(entry.path)
                    elif _sort(entry, listing, guard) and parent / entry.name not in without:
                        waiting.append(parent / entry.name)
        except OSError as error:
            raise UserError(f"{parent} cannot be listed ({error.strerror}). Allow reading it, or move it.") from error
    listing.pictures.sort(key=str)
    listing.others.sort()
    return listing


def _is_run(directory: Path | str) -> bool:
    return os.path.isfile(Run(Path(directory)).definition_path)


def _get_run_outputs(directory: Path) -> set[str]:
    """Return what a run has written into `directory`, if the dataset is itself a run directory."""
    if not _is_run(directory):
        return set()
    run = Run(directory)
    logs = (run.events_path, run.log_path, run.picture_losses_path, directory / "telemetry.jsonl")
    return set(map(str, (run.state_folder, run.previews_folder, *logs)))


def _sort(entry: os.DirEntry[str], listing: Listing, guard: Guard) -> bool:
    """Whether it is a folder to look into."""
    name = entry.name.lower()
    if name.startswith(".") or entry.name in CLUTTER:
        listing.clutter.append(entry.path)
    elif entry.is_dir(follow_symlinks=False):
        return True
    elif name.endswith(CLUTTER_ENDINGS):
        listing.clutter.append(entry.path)
    elif not entry.is_file():
        is_error = name.endswith(SUFFIXES)
        what = "links to a folder, which is not followed. Add it as a dataset" if entry.is_dir() else "leads to no file"
        listing.problems.append(Problem(Path(entry.path), f"{entry.path} {what}.", is_error, "not used"))
    elif name.endswith(ANY_PICTURE):
        listing.pictures.append(path := Path(entry.path))
        if entry.is_symlink():
            guard(path)
    else:
        listing.others.append(entry.path)  # guarded if it is ever read
    return False


def namesakes(files: Iterable[Path]) -> Iterator[str]:
    """The files beside these whose names are the same up to the first dot. Each folder is listed once."""
    wanted = defaultdict(set)
    for file in files:
        wanted[os.path.dirname(file)].add(folded(file.name).partition(".")[0])
    for folder, starts in wanted.items():
        with os.scandir(folder) as entries:
            yield from sorted(e.path for e in entries if folded(e.name).partition(".")[0] in starts and e.is_file())


def name_in(folder: Path, path: Path | str) -> str:
    """The path below the folder, with forward slashes. For a file elsewhere, its own name."""
    text, prefix = str(path), os.path.join(folder, "")
    return text[len(prefix) :].replace(os.sep, "/") if text.startswith(prefix) else os.path.basename(text)


def stem_of(name: str) -> str:
    return name.rpartition(".")[0]
