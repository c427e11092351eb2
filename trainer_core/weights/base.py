"""Recognise a base model from its header."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from ..files import read_text
from . import diffusers_layout
from .architecture import HEAD, Architecture, Family, family_of, tensor_key
from .formats import FLOATS, QUANTO, SCALED, quanto_parts
from .header import Header
from .model_files import model_files, read_model
from .stored import Catalogue, StoredWeight

QUANTIZED_VERSION = "1"
PREFIX = "model.diffusion_model."
CHOOSE = "Choose the transformer of FLUX.2 dev or klein."
WORTHWHILE = 0.85
"""A format is offered only if it takes at most this share of the file's own size."""


@dataclass(frozen=True)
class BaseFile:
    path: Path
    family: Family
    architecture: Architecture
    weights: dict[str, StoredWeight]
    looks_distilled: bool = False

    @property
    def block_formats(self) -> list[str]:
        """How the block matrices are stored, the most common format first."""
        counts = Counter(self.weights[layer].format for layer in self.architecture.block_matrices())
        return [name for name, _ in counts.most_common()]

    def stored_as(self, storage: str) -> dict[str, StoredWeight]:
        """The weights as they will be once quantized."""
        blocks = self.architecture.block_matrices() if storage != "none" else {}
        return self.weights | {layer: StoredWeight(storage, shape) for layer, shape in blocks.items()}

    def storages(self, wanted: str = "auto") -> list[str]:
        """What the quantization setting allows for this file, the most exact first. A GGUF trains as it is."""

        def size(storage: str) -> int:
            weights = self.stored_as(storage)
            return sum(weights[layer].size for layer in self.architecture.block_matrices())

        can_shrink = all(name in (*FLOATS, *SCALED) for name in self.block_formats)
        offered = ["none", *(qtype for qtype in QUANTO if can_shrink and size(qtype) <= WORTHWHILE * size("none"))]
        return offered if wanted == "auto" else [wanted if wanted in offered else "none"]

    def describe(self, wanted: str) -> str:
        shape, storages = self.architecture, self.storages(wanted)
        size = f" (width {shape.width}, {shape.doubles} + {shape.singles} blocks)"
        name = self.family.name + ("" if shape == self.family.architecture else size)
        plan = "trained as it is" if storages == ["none"] else f"quantized to {storages[0]} on first use"
        plan = "quantized if the card needs it" if len(storages) > 1 else plan
        warning = (
            "\nWARNING: this looks like the 4-step klein, which breaks under training. Train on klein base, and use "
            "the LoRA with either."
        ) * self.looks_distilled
        return f"{name}, {' + '.join(self.block_formats)}, {plan}. Text encoder: {self.family.text_encoder}.{warning}"


def open_base(path: Path) -> BaseFile:
    header = read_model(path)
    catalogue = Catalogue(header, PREFIX)
    is_diffusers = diffusers_layout.MARKER in catalogue.entries
    if not is_diffusers and "double_stream_modulation_img.lin.weight" not in catalogue.entries:
        raise UserError(f"{path} is {_what_else(catalogue)}. {CHOOSE}")
    architecture = _architecture(catalogue, is_diffusers)
    if not (family := family_of(architecture.context)):
        raise UserError(f"{path} takes text {architecture.context} wide, which no FLUX.2 model does. {CHOOSE}")
    qtype, blocks = _own_quantization(header), architecture.block_matrices()

    def find(layer: str, shape: tuple[int, ...]) -> StoredWeight:
        key = tensor_key(layer)
        if qtype and layer in blocks:
            parts = quanto_parts(qtype, shape).items()
            return StoredWeight(qtype, shape, tuple(catalogue.take(key + end, s, (kind,)) for end, (kind, s) in parts))
        if is_diffusers:
            return diffusers_layout.diffusers_weight(catalogue, layer, shape)
        # ComfyUI saves the norms' `.scale` as `.weight`.
        return catalogue.weight(layer, shape, key if key in catalogue.entries else None)

    weights = {layer: find(layer, shape) for layer, shape in architecture.layers().items()}
    catalogue.require_all_used(tuple({key.partition(".")[0] + "." for key in catalogue.used}))
    return BaseFile(path, family, architecture, weights, not architecture.guidance and _looks_distilled(header))


def _what_else(catalogue: Catalogue) -> str:
    if any("lora" in name for name in catalogue.entries):
        return "a LoRA, not a base model"
    if "double_blocks.0.img_mod.lin.weight" in catalogue.entries:
        return "FLUX.1, not FLUX.2"
    return "not a FLUX.2 transformer"


def _architecture(catalogue: Catalogue, is_diffusers: bool) -> Architecture:
    def shape(layer: str) -> tuple[int, ...]:
        return catalogue.shape(diffusers_layout.OUTER[layer] if is_diffusers else layer)

    def count(blocks: str) -> int:
        start = (diffusers_layout.BLOCKS[blocks] if is_diffusers else blocks) + "."
        return len({name.split(".")[1] for name in catalogue.entries if name.startswith(start)})

    doubles, singles, text_in = count("double_blocks"), count("single_blocks"), shape("txt_in")
    if len(text_in) != 2 or not doubles or not singles:
        raise UserError(f"{catalogue.header.path} holds only a part of a FLUX.2 transformer. {CHOOSE}")
    width, context = text_in
    if not width or width % HEAD:
        catalogue.refuse(f"has its text input in the shape {text_in}, in a packing that cannot be read")
    return Architecture(width, doubles, singles, context, bool(shape("guidance_in.in_layer")))


def _own_quantization(header: Header) -> str | None:
    qtype = header.metadata.get("flux2_trainer.quantization")
    version = header.metadata.get("flux2_trainer.format_version")
    if qtype and (version != QUANTIZED_VERSION or qtype not in QUANTO):
        raise UserError(f"{header.path} was quantized by a newer version of the trainer. Update the trainer.")
    return qtype


def _looks_distilled(header: Header) -> bool:
    """The tensors cannot tell. Base models say "base" in their names, and diffusers has a flag."""
    file = model_files(header.path)[0]
    if (index := file.parent.parent / "model_index.json").is_file():
        return bool(re.search(r'"is_distilled"\s*:\s*true', read_text(index)))
    titles = [str(header.metadata.get(key, "")) for key in ("general.name", "modelspec.title")]
    names = [file.name, *titles, *([file.parent.parent.name] if file.parent.name == "transformer" else [])]
    words = " ".join(names).lower()
    return bool(re.search(r"(?<!un)(?<!non-)distill", words)) or ("klein" in words and "base" not in words)
