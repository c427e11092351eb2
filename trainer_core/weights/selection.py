"""Which of the blocks' matrices get an adapter, from the settings `layers` and `blocks`."""

import re

from ..errors import UserError
from .architecture import FAMILIES, Architecture, block_of

ALL = "all"


def _inner_name(layer: str) -> str:
    return layer.split(".", 2)[2]


LAYER_NAMES = tuple(dict.fromkeys(map(_inner_name, FAMILIES["toy"].architecture.block_matrices())))


def _entries(text: str) -> list[str]:
    entries = [entry.strip().lower() for entry in re.split(r"[,;\n]", text) if entry.strip()]
    return [] if ALL in entries else entries


def parse_layers(text: str) -> set[str]:
    """Each word takes the layers that have it in their name."""
    words = [word for entry in _entries(text) for word in entry.split()]
    for word in words:
        if not any(word in name for name in LAYER_NAMES):
            raise UserError(f"layers has {word!r}. Give {ALL}, or any parts of these names: {', '.join(LAYER_NAMES)}.")
    return {name for name in LAYER_NAMES if not words or any(word in name for word in words)}


def parse_blocks(text: str) -> list[tuple[str, range | None]]:
    """Kinds of block, each with its numbers or with None for all. Bare numbers go on with the kind before them."""
    chosen: list[tuple[str, range | None]] = []
    for entry in _entries(text) or ["double", "single"]:
        match = re.fullmatch(r"(double|single)?(?:[_ ]blocks?)?[ .]*(?:(\d{1,3})(?: *[-\u2013] *(\d{1,3}))?)?", entry)
        if not match or not (match[1] or (chosen and match[2])) or int(match[3] or 999) < int(match[2] or 0):
            raise UserError(f"blocks has {entry!r}. Give {ALL}, or a list such as: double, single 0-15, 20.")
        numbers = range(int(match[2]), int(match[3] or match[2]) + 1) if match[2] else None
        chosen.append((match[1] or chosen[-1][0], numbers))
    return chosen


def chosen_matrices(architecture: Architecture, layers: str, blocks: str) -> dict[str, tuple[int, int]]:
    counts, wanted = {"double": architecture.doubles, "single": architecture.singles}, set[str]()
    for kind, numbers in parse_blocks(blocks):
        if numbers and numbers[-1] >= counts[kind]:
            raise UserError(f"blocks has {kind} {numbers[-1]}, but this model's run from 0 to {counts[kind] - 1}.")
        wanted |= {f"{kind}_blocks.{number}" for number in numbers or range(counts[kind])}
    names, matrices = parse_layers(layers), architecture.block_matrices()
    if chosen := {
        key: shape for key, shape in matrices.items() if block_of(key) in wanted and _inner_name(key) in names
    }:
        return chosen
    raise UserError(f"The blocks {blocks!r} have no layers {layers!r}. Single blocks have only linear1 and linear2.")
