"""Paths in tables and configs, which may have been written on another machine."""

import os
import re
from pathlib import Path, PurePosixPath, PureWindowsPath

from ..errors import UserError
from .listing import SUFFIXES, Guard

SHARED_DIRECTORY_NAME = re.compile(r"inputs?|datasets|downloads|desktop|documents|pictures|workspace", re.IGNORECASE)
GENERIC_DIRECTORY_NAME = re.compile(
    r"(input|output|data|dataset|image|img|photo|picture|pic|train|training|reg|mask|control|reference|target)"
    r"s?[ _-]?\d*",
    re.IGNORECASE,
)


def as_written(written: str, base: Path) -> Path:
    """A path that a file in `base` names. One with a drive stays relative on a system that has no drives."""
    if "\0" in (text := _with_slashes(written)) or len(text) > 4096:
        raise UserError(f"{text[:80]!r} is not a path.")
    return Path(text) if _is_foreign(text) else Path(os.path.normpath(base / os.path.expanduser(text)))


def _with_slashes(written: str) -> str:
    return written.strip().strip('"').replace("\\", "/")


def _is_foreign(text: str) -> bool:
    """Not //server/share: on other systems that is the folder /server/share, so it needs the guard."""
    return PureWindowsPath(text).drive[1:] == ":" and os.name != "nt"


def _is_shared_directory(directory: Path, guard: Guard) -> bool:
    """Return whether it holds unrelated datasets, as a root that `guard` allows does."""
    try:
        guard(directory.parent)
    except UserError:
        return True
    return bool(SHARED_DIRECTORY_NAME.fullmatch(directory.name))


def locate(written: str, base: Path, guard: Guard) -> Path:
    """A path that a file in `base` names, on any system.

    If nothing is there, the whole may have come from another machine: the path's last parts are then looked for in
    `base`. A file keeps at least its folder's name, or control/1.png could be taken for images/1.png. A generic
    name alone, such as `input`, identifies only a subdirectory of a `base` that belongs to one dataset.
    """
    text, literal, refusal = _with_slashes(written), as_written(written, base), None
    try:
        if not _is_foreign(text):
            guard(literal)
            if os.path.exists(literal):
                return literal
    except UserError as error:
        refusal = error
    parts = [part for part in PurePosixPath(text).parts[-8:] if part.strip("./ ") and ":" not in part]
    for first in range(len(parts) - literal.name.lower().endswith(SUFFIXES)):
        for moved in (
            base.joinpath(*parts[first:]),
            *[base.joinpath(*parts[first + 1 :])] * (parts[first] == base.name),
        ):
            is_generic_match = first == len(parts) - 1 and GENERIC_DIRECTORY_NAME.fullmatch(parts[-1])
            if is_generic_match and (_is_shared_directory(base, guard) or (moved == base and len(parts) > 1)):
                continue
            if os.path.exists(moved):
                guard(moved)
                return moved
    if refusal:
        raise refusal
    return literal
