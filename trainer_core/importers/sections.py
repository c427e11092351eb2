"""A config's tables, which remember what was read so that the rest can be listed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..settings import MAX_DATASETS
from ..specs import TYPE_NAMES

TRUTHS = {"true": True, "yes": True, "false": False, "no": False, "1": True, "0": False}


def as_type(value: Any, kind: type, place: str) -> Any:
    """YAML reads 1e-4 as text, and forms write numbers in quotes."""
    if isinstance(value, str | int | float):
        with contextlib.suppress(ValueError, KeyError, OverflowError):
            if kind is bool:
                return TRUTHS[str(value).strip().lower()]
            if kind is str or (not isinstance(value, bool) and (kind is float or float(value).is_integer())):
                return kind(value if kind is str else float(value))
    shown = repr(value)[:60] if isinstance(value, str | int | float) else f"a {type(value).__name__}"
    raise UserError(f"{place} must be {TYPE_NAMES[kind]}, not {shown}.")


class Section:
    def __init__(self, file: Path, values: Any, prefix: str = "", parent: "Section | None" = None) -> None:
        """A key that is absent here is looked for in `parent`."""
        if not isinstance(values, dict):
            raise UserError(f"{file}: {prefix.rstrip('.') or 'the whole file'} must be a table of keys and values.")
        self.file, self.prefix, self._parent = file, prefix, parent
        self.values = {str(key): value for key, value in values.items() if value not in (None, "", [], {})}
        self._read: set[str] = set()
        self._reasons: dict[str, str] = {}
        self._children: list[Section] = []
        self.replacements: dict[str, str] = {}
        """Applied to every text value that is read from this section, and from those created from it afterwards."""

    def _holder(self, key: str) -> "Section":
        return self._parent._holder(key) if key not in self.values and self._parent else self

    def place(self, key: str) -> str:
        return f"{self._holder(key).file}: {self.format_key(key)}"

    def format_key(self, key: str) -> str:
        return self._holder(key).prefix + key

    def peek(self, key: str) -> Any:
        """The key is still listed as ignored."""
        return self._holder(key).values.get(key)

    def raw(self, key: str) -> Any:
        self._holder(key)._read.add(key)
        return self.peek(key)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        return default if (value := self.raw(key)) is None else self._convert(value, kind, key)

    def _convert(self, value: Any, kind: type, key: str) -> Any:
        if isinstance(value, str):
            for placeholder, replacement in self.replacements.items():
                value = value.replace(placeholder, replacement)
        return as_type(value, kind, self.place(key))

    def each(self, key: str, kind: type) -> list[Any]:
        """A list, of which one value may stand alone."""
        values = value if isinstance(value := self.raw(key), list) else [value]
        return [self._convert(each, kind, key) for each in values if each not in (None, "")]

    def ignore(self, key: str, reason: str) -> None:
        if key in (holder := self._holder(key)).values:
            holder._reasons[key] = reason

    def table(self, key: str, parent: "Section | None" = None) -> "Section":
        self._children.append(child := Section(self.file, self.raw(key) or {}, f"{self.prefix}{key}.", parent))
        child.replacements = self.replacements
        return child

    def tables(self, key: str, parent: "Section | None" = None) -> list["Section"]:
        self._read.add(key)
        if not isinstance(values := self.values.get(key, []), list) or len(values) > MAX_DATASETS:
            raise UserError(f"{self.place(key)} must be a list of up to {MAX_DATASETS} tables.")
        children = [Section(self.file, each, f"{self.prefix}{key}[{n}].", parent) for n, each in enumerate(values)]
        for child in children:
            child.replacements = self.replacements
        self._children += children
        return children

    def ignored(self) -> Iterator[str]:
        """Keys only: a value may be a password."""
        for key in self.values:
            if key in self._reasons or key not in self._read:
                yield self.prefix + key + (f": {self._reasons[key]}" if key in self._reasons else "")
        for child in self._children:
            yield from child.ignored()
