"""Which file in a folder of masks or references belongs to which picture."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError
from .listing import Guard, folded, list_folder, name_in, stem_of
from .problems import Problem

NUMBERED = re.compile(r"(.+)_(\d{1,4})")


class Companions:
    """The folder may have the dataset's subfolders, or be flat where no two pictures share a name."""

    def __init__(self, folder: Path, role: str, picture_names: Sequence[str], guard: Guard) -> None:
        guard(folder)
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Set {role} to the folder that holds them.")
        self.folder, self._listing = folder, list_folder(folder, guard)
        self._unused = set(self._listing.pictures)
        stems = {stem_of(folded(name)) for name in picture_names}
        self._sharing = Counter(stem.rpartition("/")[2] for stem in stems)
        self._files: dict[str, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for path in self._listing.pictures:
            stem = stem_of(folded(name_in(folder, path)))
            # With the pictures a.png and a_1.png, the file a_1.png is the second's and not also the first's.
            is_whole_name = role == "masks" or stem in stems or stem in self._sharing
            match = None if is_whole_name else NUMBERED.fullmatch(stem)
            owner, number = (match[1], int(match[2])) if match else (stem.removesuffix("-masklabel"), -1)
            self._files[owner][number].append(path)

    def of(self, name: str) -> list[Path]:
        """In the order of their numbers."""
        stem, file_name = stem_of(folded(name)), folded(name).rpartition("/")[2]
        flat = [stem_of(file_name)] * (self._sharing[stem_of(file_name)] == 1)
        numbered = next((self._files[key] for key in (folded(name), stem, *flat) if key in self._files), {})
        found = []
        for _, paths in sorted(numbered.items()):
            self._unused.difference_update(paths)
            if len(paths) > 1 and len(same := [path for path in paths if folded(path.name) == file_name]) == 1:
                paths = same
            if len(paths) > 1:
                raise UserError(f"{paths[0]} and {paths[1].name} could both belong to {name}. Remove one.")
            found += paths
        return found

    def problems(self) -> list[Problem]:
        unused = [Problem(path, f"{path} belongs to no picture.", kind="unpaired") for path in sorted(self._unused)]
        return self._listing.problems + unused
