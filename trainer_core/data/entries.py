"""Each picture of a dataset with its captions, mask, references and repeats. No picture is opened here."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import UserError
from ..setting_paths import paths_in
from ..settings import Settings
from .captions import (
    CAPTION_PLACEHOLDER_PATTERNS,
    CAPTION_SUFFIXES,
    captions_in,
    fill_placeholder,
    remove_invisible_markup,
    with_trigger,
)
from .companions import Companions
from .listing import (
    ANY_PICTURE,
    MAX_PICTURES,
    TABLE_SUFFIXES,
    Guard,
    Listing,
    by_folder,
    folded,
    list_folder,
    name_in,
    namesakes,
    stem_of,
)
from .locating import locate
from .metadata import IN_FOLDERS, Row, read_table
from .problems import Problem
from .text_files import read_text_file

KOHYA_FOLDER = re.compile(r"(0|[1-9][0-9]{0,2})_(.*)")
"""01_beach and 2024_holiday are only names."""
MASK_LABEL, CONDITION_LABEL = "-masklabel", "-condlabel"
COMPANION_FOLDER = re.compile(r"(mask|control|reference|ref)s?[ _-]?\d?", re.IGNORECASE)
MAX_REFERENCES = 10
PLAIN = "Set plain_folder if that is not meant."


@dataclass
class Entry:
    path: Path
    name: str
    repeats: int
    regularisation: bool
    rows: list[Row] = field(default_factory=list)
    mask: Path | None = None
    references: list[Path] = field(default_factory=list)
    class_words: str = ""
    captions: list[str] = field(default_factory=list)
    """As they will be encoded. The list is empty only while the entry is unfinished."""


class Entries:
    """One dataset's files, paired up."""

    def __init__(self, settings: Settings, guard: Guard) -> None:
        if not settings.dataset:
            raise UserError("dataset is not set. Set it to the folder that holds your pictures.")
        guard(source := Path(os.path.abspath(settings.dataset)))
        self.settings, self.source, self._guard = settings, source, guard
        self._guard_file = by_folder(guard)
        self.beside = [
            Path(os.path.abspath(path))
            for key in ("masks", "references")
            for path in paths_in(key, getattr(settings, key))
        ]
        if source in self.beside:
            raise UserError(f"{source} is the dataset, so it cannot be its masks or references too.")
        self._is_table = source.suffix.lower() in TABLE_SUFFIXES and source.is_file()
        if not self._is_table and not source.is_dir():
            raise UserError(f"{source} is not a folder. Set dataset to the folder that holds your pictures.")
        self.folder = source.parent if self._is_table else source
        if self._is_table and settings.image_directory:
            self.folder = Path(os.path.abspath(settings.image_directory))
            guard(self.folder)
        excluded = [*self.beside, Path(os.path.abspath(settings.cache_path))]
        self.listing = Listing() if self._is_table else list_folder(source, guard, excluded)
        self.problems = list(self.listing.problems)
        self._unused = set(self.listing.others)
        self._listed = {str(path): path for path in self.listing.pictures}
        self._by_name = {folded(path): path for path in self.listing.pictures}
        self._by_stem = {stem_of(name): path for name, path in self._by_name.items()}
        self._texts: dict[str, list[str]] = defaultdict(list)
        for path_name in self.listing.others:
            self._texts[folded(path_name)].append(path_name)
        self.entries = self._from_tables()
        if len(self.entries) > MAX_PICTURES:
            raise UserError(f"{source} names more than {MAX_PICTURES:,} pictures. Use a part of them.")

    def files(self) -> list[str]:
        """All that the pairing and the audit depend on, but for the folders of masks and references.

        That holds for any caption_extension, which ComfyUI does not tell when it asks what has changed.
        """
        named = (path for entry in self.entries for path in (entry.path, entry.mask, *entry.references) if path)
        beside = namesakes(entry.path for entry in self.entries if str(entry.path) not in self._listed)
        return [*dict.fromkeys(map(str, [self.source, *self.listing.pictures, *named, *self.listing.others, *beside]))]

    def pair(self) -> list[Entry]:
        """The entries that are whole. What is wrong with the others is among the problems."""
        if not self.settings.plain_folder:
            self._take_labels()
            self._read_folder_names()
        if not self.entries and not any(problem.is_error for problem in self.problems):
            raise UserError(f"{self.source} holds no pictures. Put JPEG, PNG or WebP files in it.")
        names = [entry.name for entry in self.entries]
        masks = [Companions(path, "masks", names, self._guard) for path in self.beside[: bool(self.settings.masks)]]
        references = [Companions(path, "references", names, self._guard) for path in self.beside[len(masks) :]]
        for entry in self.entries:
            with self._blaming(entry.path):
                captions = self._captions(entry)
                self._add_companions(entry, masks, references)
                entry.captions = captions
        for folder in (*masks, *references):
            self.problems += folder.problems()
        self._remark()
        return [entry for entry in self.entries if entry.captions]

    @contextmanager
    def _blaming(self, file: Path) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError) as error:
            self.problems.append(Problem(file, str(error), is_error=True))

    def _say(self, file: Path, kind: str, message: str) -> None:
        self.problems.append(Problem(file, message, kind=kind))

    def _report_ansi(self, file: Path, text: str) -> None:
        """A few letters of another code page can be valid Windows-1252, so the user sees how they were decoded."""
        words = list(dict.fromkeys(word[:40] for word in text.split() if not word.isascii()))
        message = f"{file.name} is read as Windows-1252: {' '.join(words[:6])}. If that is wrong, save it as UTF-8."
        self._say(file, "encoding", message)

    def _entry(self, path: Path, name: str = "") -> Entry:
        return Entry(path, name or name_in(self.folder, path), self.settings.repeats, self.settings.regularisation)

    def _from_tables(self) -> list[Entry]:
        """Rows for one picture are alternative captions, unless they differ in mask or references."""
        inside = [Path(name) for name in self.listing.others if os.path.basename(name).lower() in IN_FOLDERS]
        found: dict[tuple[Path | None, ...], Entry] = {}
        for table in [self.source] if self._is_table else [] if self.settings.plain_folder else inside:
            self._unused.discard(str(table))
            self._guard(table)
            try:
                rows, unused, is_ansi = read_table(table, self.settings.dataset_version)
            except UserError as error:
                raise UserError(f"{error}{' Or set plain_folder to pass it over.' * (not self._is_table)}") from error
            if is_ansi:
                self._report_ansi(table, " ".join(caption for row in rows for caption in row.captions))
            if not rows:
                self._say(table, "columns", f"{table.name} has no rows.")
            if unused:
                self._say(table, "columns", f"These columns of {table.name} are not used: {', '.join(unused[:12])}.")
            for row in rows:
                with self._blaming(table):
                    picture, *references = (self._named(name, row, table) for name in (row.picture, *row.references))
                    mask = self._named(row.mask, row, table) if row.mask else None
                    entry = found.setdefault((picture, mask, *references), self._entry(picture, row.name))
                    entry.rows.append(row)
                    entry.mask, entry.references, entry.repeats = mask, references, self.settings.repeats * row.repeats
        taken = {path for paths in found for path in paths}
        entries = [*found.values(), *(self._entry(path) for path in self.listing.pictures if path not in taken)]
        return entries if self._is_table else sorted(entries, key=lambda entry: entry.name.split("/"))

    def _named(self, written: str, row: Row, table: Path) -> Path:
        base_directory = self.folder if self._is_table else table.parent
        name = os.path.normpath(os.path.join(base_directory, written.replace("\\", "/")))
        if path := self._listed.get(name) or self._by_name.get(folded(name)) or self._by_stem.get(folded(name)):
            return path
        try:
            for suffix in ("",) if written.lower().endswith(ANY_PICTURE) else ANY_PICTURE:  # kohya leaves it out
                if os.path.isfile(path := locate(written + suffix, base_directory, self._guard_file)):
                    return path
        except UserError as error:
            raise UserError(f"{row.place}: {error}") from error
        raise UserError(f"{row.place} names {written}, which is no picture there. Correct the row, or remove it.")

    def _take_labels(self) -> None:
        """OneTrainer keeps photo-masklabel.png beside photo.jpg."""
        stems = [stem_of(folded(entry.path)) for entry in self.entries]
        masks = {stem: entry.path for stem, entry in zip(stems, self.entries, strict=True) if stem.endswith(MASK_LABEL)}
        labelled, pictures = {stem + MASK_LABEL for stem in stems}, []
        for stem, entry in zip(stems, self.entries, strict=True):
            if stem.endswith(CONDITION_LABEL):
                self._say(entry.path, "not used", f"{entry.name} is OneTrainer's, for inpainting, and is not used.")
            elif stem not in masks:
                entry.mask = entry.mask or masks.get(stem + MASK_LABEL)
                pictures.append(entry)
            elif stem not in labelled:
                self._say(entry.path, "unpaired", f"{entry.name} belongs to no picture.")
        self.entries = pictures

    def _read_folder_names(self) -> None:
        """kohya's img/10_name is seen ten times, and reg/1_class holds regularisation pictures."""
        folders: dict[str, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            parts = [] if self._is_table else entry.name.split("/")[:-1]
            depth = next((at + 1 for at, part in enumerate(parts) if KOHYA_FOLDER.fullmatch(part)), 0)
            folders["/".join(parts[:depth])].append(entry)
        for name, entries in folders.items():
            *above, own = name.split("/")
            if not (match := KOHYA_FOLDER.fullmatch(own)):
                continue
            repeats, is_reg = int(match[1]), folded("".join(above[-1:])) == "reg"
            for entry in entries:
                entry.repeats, entry.class_words = entry.repeats * repeats, match[2]
                entry.regularisation |= is_reg
            effect = f"has {repeats} repeats{' as regularisation' * is_reg}" if repeats else "is left out"
            if repeats != 1 or is_reg:
                self._say(self.folder / name, "kohya", f"As in kohya's trainer, {name} {effect}. {PLAIN}")
            if not repeats:
                self._unused = {path for path in self._unused if not path.startswith(f"{self.folder / name}{os.sep}")}
        if len(folders) > 1 and (others := folders.get("")):
            message = (
                f"Pictures outside the numbered folders are trained too: {len(others):,}, such as {others[0].name}."
            )
            self._say(others[0].path, "unnumbered", message)
        self.entries = [entry for entry in self.entries if entry.repeats]

    def _caption_files(self, picture: Path) -> list[str]:
        """The one that counts comes first. Taggers write either photo.txt or photo.jpg.txt."""
        own = self.settings.caption_extension.strip().lstrip(".")
        suffixes = [f".{own}"] if own else CAPTION_SUFFIXES
        names = [stem + suffix for stem in (str(picture), stem_of(str(picture))) for suffix in suffixes]
        if str(picture) not in self._listed:
            return [] if re.search(r"[/\\]", own) else [name for name in names if os.path.isfile(name)]
        alike = ((name, self._texts.get(folded(name), [])) for name in names)
        return [name if name in files else files[0] for name, files in alike if files]

    def _written(self, entry: Entry) -> tuple[list[str], object]:
        """The picture's own captions, and where they stand."""
        by_line = self.settings.caption_lines
        sources: list[tuple[list[str], object]] = []
        for name in self._caption_files(entry.path):
            self._unused.discard(name)
            self._guard_file(Path(name))
            text, is_ansi = read_text_file(Path(name))
            if is_ansi:
                self._report_ansi(Path(name), text)
            sources.append((captions_in([text], by_line, name), name))
        if entry.rows:
            texts, place = (text for row in entry.rows for text in row.captions), entry.rows[0].place
            sources.insert(0 if self._is_table else len(sources), (captions_in(texts, by_line, place), place))
        first, *others = [source for source in sources if source[0] or not entry.rows] or [([], "")]
        if differing := [place for captions, place in others if captions and captions != first[0]]:
            self._say(entry.path, "two captions", f"{entry.name} has its caption from {first[1]}, not {differing[0]}.")
        return first

    def _captions(self, entry: Entry) -> list[str]:
        written, source = self._written(entry)
        trigger = self.settings.trigger
        if is_missing := not written:
            source = "default_caption"
            written = captions_in([self.settings.default_caption or entry.class_words], False, source) or [""]
        version = self.settings.dataset_version
        if version > 1:
            written = [remove_invisible_markup(text, source) for text in written]
        filled = (fill_placeholder(text, trigger, source, CAPTION_PLACEHOLDER_PATTERNS[version]) for text in written)
        prefix = "" if entry.regularisation else trigger
        captions = list(dict.fromkeys(with_trigger(text, prefix, version) for text in filled))
        if is_missing and not self.settings.default_caption:
            self._say(entry.path, "no caption", f"{entry.name} has no caption, so it is trained with {captions[0]!r}.")
        return captions

    def _add_companions(self, entry: Entry, masks: list[Companions], references: list[Companions]) -> None:
        entry.mask = next((path for folder in masks for path in folder.of(entry.name)), entry.mask)
        for folder in references:
            if not (found := folder.of(entry.name)):
                raise UserError(f"{entry.path} has no reference in {folder.folder}. Add one, named as the picture is.")
            entry.references += found
        if len(entry.references) > MAX_REFERENCES:
            raise UserError(f"{entry.path} has {len(entry.references)} references. Keep {MAX_REFERENCES} or fewer.")

    def _remark(self) -> None:
        """What may well be a slip, but can be trained."""
        has_masks = self.settings.masks or any(entry.mask for entry in self.entries)
        has_references = any(entry.references for entry in self.entries)
        stems: dict[str, Entry] = {}
        usual = Counter(len(entry.references) for entry in self.entries if entry.references).most_common(1)
        for entry in self.entries:
            if entry.references and (count := len(entry.references)) != usual[0][0]:
                self._say(entry.path, "references", f"{entry.name} has {count} references, not {usual[0][0]}.")
            if (first := stems.setdefault(stem_of(str(entry.path)), entry)).path != entry.path and not entry.rows:
                message = f"{first.name} and {entry.name} have one stem, so one caption file or mask serves both."
                self._say(entry.path, "one stem", message)
            if has_masks and entry.captions and not entry.mask and not entry.regularisation:
                self._say(entry.path, "no mask", f"{entry.name} has no mask, so all of it is learnt.")
            if has_references and entry.captions and not entry.references:
                self._say(
                    entry.path, "no reference", f"{entry.name} has no reference, so it is not trained as an edit."
                )
        for name in sorted({entry.name.partition("/")[0] for entry in self.entries if not entry.rows}):
            if COMPANION_FOLDER.fullmatch(name):
                message = f"The folder {name} is trained as pictures. Name it as masks or references if it holds those."
                self._say(self.folder / name, "folder", message)
        for path_name in sorted(self._unused):
            name = name_in(self.folder, path_name)
            if name.lower().endswith(CAPTION_SUFFIXES):
                self._say(Path(path_name), "unpaired", f"{name} is the caption of no picture.")
            else:
                fix = " If it lists captions, give it as the dataset." * name.lower().endswith(TABLE_SUFFIXES)
                self._say(
                    Path(path_name), "not used", f"{name} is neither a picture nor a caption, and is not used.{fix}"
                )
