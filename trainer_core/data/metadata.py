"""Tables of captions: Hugging Face's metadata.jsonl and metadata.csv, musubi's JSONL, and JSON keyed by picture."""

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from ..settings import MAX_REPEATS
from .listing import ANY_PICTURE, MAX_FILES, MAX_PICTURES
from .text_files import read_text_file

IN_FOLDERS = ("metadata.jsonl", "metadata.csv")
"""The tables that count without being named."""
MAX_BYTES = {1: 256 * 2**20, 2: 64 * 2**20}
MAX_ROWS = {1: MAX_FILES, 2: 2 * MAX_PICTURES}
"""Both by dataset_version. Parsing takes up to twenty times a table's size in memory."""
TITLE_ROWS = 20

# Columns are compared in lower case, without spaces, hyphens and underscores.
PICTURE = ("filename", "imagepath", "imagefilename", "image", "file", "filepath", "path")
CAPTION = ("text", "caption", "prompt", "captions", "instruction", "description", "tags")
MASK = ("maskpath", "maskfilename", "mask")
REPEATS = ("repeats", "numrepeats")
REFERENCE = re.compile(r"(?:control|reference|conditioning)(?:image)?(?:path|filename)?s?(\d{0,6})")
NAME = "displayname"
MISSING_VALUE = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NULL!|NUM!|NV)|<NA>|N/A|n/a|NA|NaN|nan|None|NULL|null|\\N")
"""What spreadsheets, pandas, R and databases write for an empty or failed cell."""

Record = tuple[str, dict[str, Any]]
"""Where it stands, for messages, and its values."""


@dataclass(frozen=True)
class Row:
    place: str
    picture: str
    captions: list[str]
    mask: str
    references: list[str]
    repeats: int
    name: str


@functools.lru_cache(maxsize=256)
def _column(heading: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", heading).lower()


def _has_stray_quotes(lines: Iterator[str], separator: str) -> bool:
    """Return whether standard quoting fails, or merges a following row into a cell."""
    try:
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            if _contains_row(cells, separator):
                return True
    except csv.Error:
        return True
    return False


def _contains_row(cells: list[str], separator: str) -> bool:
    lines = (line for cell in cells if "\n" in cell for line in cell.split("\n") if separator in line)
    return any(part.strip().lower().endswith(ANY_PICTURE) for line in lines for part in line.split(separator))


def _csv_records(path: Path, text: str, dataset_version: int) -> Iterator[Record]:
    """The header is the first row that names the pictures' column, and shows which separator the file has."""
    headers = [
        (number, -len(cells), separator, [_column(cell) for cell in cells])
        for number, line in enumerate(itertools.islice(io.StringIO(text, newline=None), TITLE_ROWS))
        for separator in ",;\t|"
        for cells in csv.reader([line[:4096]], delimiter=separator, skipinitialspace=True)
        if any(_column(cell) in PICTURE for cell in cells)
    ]
    if not headers:
        raise UserError(f"{path} has no file_name column. Give it a first row such as: file_name,text")
    above, _, separator, columns = min(headers)
    if twice := [column for column in columns if column and columns.count(column) > 1]:
        raise UserError(f"{path} has two columns called {twice[0]}. Remove one.")

    def iterate_lines() -> Iterator[str]:
        return itertools.islice(io.StringIO(text, newline=None), above + 1, None)

    # Scripts write TSV without quoting, so that a quotation mark is an ordinary character.
    is_unquoted = dataset_version > 1 and separator == "\t" and _has_stray_quotes(iterate_lines(), separator)
    reader = csv.reader(
        iterate_lines(),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
    )
    line = above + 2
    width = max(index for index, column in enumerate(columns) if column) + 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", above + 2 + reader.line_num
            if dataset_version > 1 and _contains_row(cells, separator):
                raise UserError(f"{place} has an unclosed quotation mark, which includes the next row. Close it.")
            if any(cell.strip() for cell in cells[width:]):
                raise UserError(f'{place} has more cells than the header. Put a caption with "{separator}" in quotes.')
            values = {column: cell for column, cell in itertools.zip_longest(columns, cells, fillvalue="") if column}
            is_header_again = all(_column(cell) == column for column, cell in values.items())
            if any(cell.strip() for cell in cells) and not is_header_again:
                yield place, values
    except csv.Error as error:
        raise UserError(f"{path}, line {line} is not valid CSV ({error}). Check its quotation marks.") from error


def _json_records(path: Path, text: str, dataset_version: int) -> Iterator[Record]:
    """JSON values one after another, whether each has a line or many."""
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[\s,\ufeff]*")
    start = end = 0
    line = 1
    while (following := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}. A backslash in a path is written twice.") from error
        records: Iterable[tuple[str, Any]]
        is_keyed = False
        if isinstance(value, list):
            records = ((f"{path}, entry {number}", each) for number, each in enumerate(value, 1))
        elif path.suffix.lower() == ".json" and isinstance(value, dict) and not set(map(_column, value)) & {*PICTURE}:
            values = ((key, each if isinstance(each, dict) else {"caption": each}) for key, each in value.items())
            records = ((f"{path}, entry {key}", each | {"file_name": key}) for key, each in values)
            is_keyed = True
        else:
            records = [(f"{path}, line {line}", value)]
        for place, record in records:
            if not isinstance(record, dict):
                raise UserError(f'{place} is not an object such as {{"file_name": "a.jpg", "text": "a cat"}}.')
            cells = {_column(key): each for key, each in record.items()}
            if dataset_version > 1:
                _join_tags(cells, place, append_to_caption=is_keyed)
            yield place, cells


def _join_tags(cells: dict[str, Any], location: str, append_to_caption: bool) -> None:
    """A list of tags is one caption. In kohya's JSON, which is keyed by image, the tags follow the caption."""
    if "tags" not in cells or isinstance(cells["tags"], dict):
        return
    if isinstance(cells["tags"], list) and all(isinstance(tag, str | int) for tag in cells["tags"]):
        cells["tags"] = ", ".join(_texts(cells["tags"], "tags", location))
    if append_to_caption and isinstance(cells.get("caption"), str) and isinstance(cells["tags"], str):
        cells["caption"] = ", ".join(_texts([cells["caption"], cells.pop("tags")], "caption", location))


def _clear_missing_values(cells: dict[str, Any]) -> None:
    for column, value in cells.items():
        text = str(value).strip() if isinstance(value, str | float) else ""
        is_failed_repeats_formula = column in REPEATS and text.startswith("#")  # rejected later, not taken for 1
        if column not in PICTURE and MISSING_VALUE.fullmatch(text) and not is_failed_repeats_formula:
            cells[column] = None


def _texts(value: Any, column: str, place: str) -> list[str]:
    values = [each for each in (value if isinstance(value, list) else [value]) if each is not None]
    if any(type(each) not in (str, int, float) for each in values):
        raise UserError(f"{place} has {json.dumps(value)[:60]} as its {column}. Put text there.")
    return [text for each in values if (text := str(each).strip())]


def _row(place: str, values: dict[str, Any], caption_columns: list[str]) -> Row:
    def first(columns: Any) -> list[str]:
        return next((texts for key in columns if key in values and (texts := _texts(values[key], key, place))), [])

    if len(picture := first(PICTURE)) != 1:
        raise UserError(f"{place} does not name one picture. Give it a file_name, or remove it.")
    repeats = re.fullmatch(r"(\d{1,4})([.,]0+)?", "".join(first(REPEATS)) or "1")
    if not repeats or not 1 <= int(repeats[1]) <= MAX_REPEATS:
        raise UserError(f"{place} has repeats that are not a whole number from 1 to {MAX_REPEATS}.")
    numbered = sorted((int(match[1] or -1), key) for key in values if (match := REFERENCE.fullmatch(key)))
    references = [text for _, key in numbered for text in first([key])]
    mask, name = "".join(first(MASK)[:1]), "".join(first([NAME]))
    return Row(place, picture[0], first(caption_columns), mask, references, int(repeats[1]), name)


class Table(NamedTuple):
    rows: list[Row]
    unused_columns: list[str]
    is_ansi: bool


def read_table(path: Path, dataset_version: int = 2) -> Table:
    try:
        text, is_ansi = read_text_file(path, MAX_BYTES[dataset_version])
        return Table(*_parse_table(path, text, dataset_version), is_ansi)
    except MemoryError as error:
        raise UserError(f"{path} cannot be parsed in the available memory. Split it into several tables.") from error


def _parse_table(path: Path, text: str, dataset_version: int) -> tuple[list[Row], list[str]]:
    """Return the rows, and the columns that are not used."""
    if "\0" in text:
        raise UserError(f"{path} is not plain text. Save it as CSV or JSONL, in UTF-8.")
    parse = _csv_records if path.suffix.lower() in (".csv", ".tsv") else _json_records
    max_rows = MAX_ROWS[dataset_version]
    records = list(itertools.islice(parse(path, text, dataset_version), max_rows + 1))
    if len(records) > max_rows:
        raise UserError(f"{path} has more than {max_rows:,} rows. Split it.")
    if dataset_version > 1:
        for _, cells in records:
            _clear_missing_values(cells)
    columns = dict.fromkeys(column for _, values in records for column in values)
    others = [key for key in columns if key not in (*PICTURE, *MASK, *REPEATS, NAME) and not REFERENCE.fullmatch(key)]
    captions = [key for key in CAPTION if key in columns]
    if not captions and others:
        raise UserError(f"{path} has no column of captions among {', '.join(others[:8])}. Call that column text.")
    unused = [key for key in others if key not in captions]
    unused += [key for key in captions[1:] if any(values.get(key) and values.get(captions[0]) for _, values in records)]
    return [_row(place, values, captions) for place, values in records], unused
