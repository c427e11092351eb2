"""What a run trains on: names of cache entries."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CACHE_VERSION = 1
"""Part of every key. Raise it when the same inputs would give other tensors."""


@dataclass(frozen=True, order=True)
class Sample:
    """A picture at one size. An empty key means that there is no such entry."""

    latent: str
    text: str
    width: int
    height: int
    held_out: bool
    repeats: int = 1
    other_texts: tuple[str, ...] = ()
    """Alternative captions, each as likely as `text`."""
    dropped_text: str = ""
    """What is left when the caption is dropped."""
    class_text: str = ""
    """The caption with the class in place of the trigger."""
    mask: str = ""
    """A weight from 0 to 1 for each of the latent's rows and columns."""
    references: tuple[str, ...] = ()
    reference_tokens: int = 0
    flipped: tuple[str, ...] = ()
    """The latent, the mask and the references of the mirror image."""
    regularisation: bool = False
    name: str = field(default="", compare=False)
    """The picture's name for people. It is no part of what defines the run."""

    @property
    def texts(self) -> list[str]:
        return [key for key in (self.text, *self.other_texts, self.dropped_text, self.class_text) if key]

    def stored(self) -> dict[str, Any]:
        """As JSON would give it back. Defaults are left out, so a run that uses no newer field is still found."""
        values = ((each, getattr(self, each.name)) for each in dataclasses.fields(self) if each.compare)
        return {each.name: list(x) if isinstance(x, tuple) else x for each, x in values if x != each.default}

    @classmethod
    def from_stored(cls, values: dict[str, Any]) -> "Sample":
        fields: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in values.items()}
        return cls(**fields)


def entries_folder(cache_dir: Path) -> Path:
    return cache_dir / "encoded"


def entry_path(cache_dir: Path, key: str) -> Path:
    return entries_folder(cache_dir) / f"{key}.safetensors"
