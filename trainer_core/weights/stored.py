"""How one layer's weight is stored, from the header alone. Whatever would be misread is refused by name."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ..errors import UserError
from .architecture import Architecture
from .formats import FLOATS, GGUF, MXFP8_GROUP, NVFP4_GROUP, QUANTO, quanto_parts
from .header import ITEM_BYTES, Entry, Header, parse_json, tensor_bytes

READABLE = "Choose a bf16, fp8, mxfp8, nvfp4 or int8 file, or a GGUF from Q2_K to Q8_0 or of an IQ4 type."
FP8_KINDS = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
ROTATIONS = (4, 16, 64, 256, 1024, 4096)
MAX_SETTINGS_BYTES = 4096
ATTENTION_CHOICE = ".comfy_attention.config"
"""In models and LoRAs saved by a newer ComfyUI: which kernel to render with. It says nothing about any weight."""


@dataclass(frozen=True)
class StoredWeight:
    format: str
    shape: tuple[int, ...]
    parts: tuple[Entry, ...] = ()
    """The format's tensors. For plain floats, pieces to be joined row after row."""
    rotation: int = 0
    """The stored rows were turned by a Hadamard matrix of this size."""
    input_scale: Entry | None = None
    """The layer's input is multiplied by this."""
    rebuild: Callable[[], Mapping[str, "StoredWeight"]] | None = field(default=None, compare=False, repr=False)
    """Set in a cached model: replaces the corrupted file, and returns the new file's weights."""

    @property
    def float_format(self) -> str:
        """What it becomes when it is kept unpacked."""
        return self.format if self.format in FLOATS else "BF16"

    @property
    def size(self) -> int:
        """Bytes once loaded."""
        weights = math.prod(self.shape)
        if self.format in QUANTO:
            return sum(tensor_bytes(*part) for part in quanto_parts(self.format, self.shape).values())
        if layout := GGUF.get(self.format):
            return weights // layout.weights * layout.size
        scaled = {"fp8": 1, "int8": 1, "mxfp8": 1 + 2 / MXFP8_GROUP, "nvfp4": 0.5 + 1 / NVFP4_GROUP}
        return int(weights * (ITEM_BYTES | scaled)[self.format])


def imagined_weights(architecture: Architecture, format: str) -> dict[str, StoredWeight]:
    """A model that is in no file: block matrices in `format`, and the rest in bf16."""
    blocks = architecture.block_matrices()
    return {name: StoredWeight(format if name in blocks else "BF16", s) for name, s in architecture.layers().items()}


@dataclass
class Catalogue:
    """A file's tensors by name, and which of them have been accounted for."""

    header: Header
    prefix: str = ""
    used: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.entries = {name.removeprefix(self.prefix): entry for name, entry in self.header.entries.items()}
        listed = self._json(self.header.metadata.get("_quantization_metadata", "{}")).get("layers", {})
        self._listed = {name.removeprefix(self.prefix): value for name, value in self._mapping(listed).items()}

    def refuse(self, what: str) -> NoReturn:
        raise UserError(f"{self.header.path} {what}. {READABLE}")

    def take(self, key: str, shape: tuple[int, ...] | None, kinds: tuple[str, ...]) -> Entry:
        if not (entry := self.entries.get(key)):
            self.refuse(f"has no tensor {key}")
        if entry.kind not in kinds:
            self.refuse(f"stores {key} as {entry.kind}, which cannot be read")
        if shape is not None and entry.shape != shape:
            self.refuse(f"has {key} in the shape {entry.shape}, where {shape} is expected")
        if not entry.size:
            self.refuse(f"has nothing in {key}")
        self.used.add(key)
        return entry

    def require_all_used(self, prefixes: tuple[str, ...]) -> None:
        """A bias or a scale that nothing reads would make the result silently wrong."""
        for key in self.entries:
            if key not in self.used and key.startswith(prefixes) and not key.endswith(ATTENTION_CHOICE):
                self.refuse(f"has a tensor {key} that is not understood")

    def shape(self, layer: str) -> tuple[int, ...]:
        """Of a layer's weight once unpacked: nvfp4 stores two weights to a byte. Empty if there is no such layer."""
        shape = entry.shape if (entry := self.entries.get(f"{layer}.weight")) else ()
        return (shape[0], 2 * shape[1]) if len(shape) == 2 and f"{layer}.weight_scale_2" in self.entries else shape

    def weight(self, layer: str, shape: tuple[int, ...], key: str | None = None) -> StoredWeight:
        key = key or f"{layer}.weight"
        if key in self.entries and len(shape) not in (1, 2):
            self.refuse(f"has {key} in the shape {shape}, which is neither a norm's nor a matrix's")
        # How ComfyUI rounds activations while rendering says nothing about the weight.
        self.used |= {f"{layer}.input_scale", f"{layer}.scale_input"}
        settings, kind = self._settings(layer), self.entries[key].kind if key in self.entries else ""
        name = settings.get("format") or next((name for name in FP8_KINDS if FP8_KINDS[name] == kind), None)
        if name is None:
            entry = self.take(key, shape, (*FLOATS, *GGUF) if self.header.is_gguf else FLOATS)
            return StoredWeight(entry.kind, shape, (entry,))
        if len(shape) != 2 and not settings:  # a norm in a file that was cast to fp8 whole
            return StoredWeight("fp8", shape, (self.take(key, shape, (kind,)),))
        if len(shape) != 2 or not isinstance(name, str):
            self.refuse(f"describes {layer} in a way that cannot be read")
        extra = f"{layer}.pre_quant_scale"
        input_scale = self.take(extra, shape[1:], FLOATS) if name == "nvfp4" and extra in self.entries else None
        format, parts = self._scaled_parts(layer, name, shape)
        return StoredWeight(format, shape, parts, self._rotation(layer, name, settings, shape[1]), input_scale)

    def _scaled_parts(self, layer: str, name: str, shape: tuple[int, ...]) -> tuple[str, tuple[Entry, ...]]:
        (rows, width), weight = shape, f"{layer}.weight"
        scale = f"{layer}.scale_weight" if f"{layer}.scale_weight" in self.entries else f"{layer}.weight_scale"

        def codes(kind: str, columns: int) -> Entry:
            entry = self.take(weight, (rows, columns), (kind, "U8"))
            return Entry(entry.path, kind, entry.shape, entry.offset, entry.size)

        def per_row(key: str) -> Entry:
            entry = self.take(key, None, FLOATS)
            return entry if math.prod(entry.shape) == 1 else self.take(key, (rows, 1), FLOATS)

        def tiled(group: int, kind: str) -> Entry:
            entry = self.take(scale, None, (kind, "U8"))
            if rows % 128 or width % (4 * group) or entry.size != rows * width // group:
                self.refuse(f"has {scale} in the shape {entry.shape}, which does not fit its weight")
            return entry

        if name in FP8_KINDS:
            return "fp8", (codes(FP8_KINDS[name], width), *([per_row(scale)] if scale in self.entries else []))
        if name == "int8_tensorwise":
            return "int8", (self.take(weight, shape, ("I8",)), per_row(scale))
        if name == "mxfp8":
            return name, (codes("F8_E4M3", width), tiled(MXFP8_GROUP, "F8_E8M0"))
        if name == "nvfp4":
            return name, (codes("U8", width // 2), tiled(NVFP4_GROUP, "F8_E4M3"), per_row(f"{layer}.weight_scale_2"))
        return self.refuse(f"stores {layer} in the format {name[:40]}, which cannot be read")

    def _rotation(self, layer: str, name: str, settings: dict[str, Any], width: int) -> int:
        if not settings.get("convrot"):
            return 0
        size = settings.get("convrot_groupsize", 256)
        if name != "int8_tensorwise" or size not in ROTATIONS or width % size:
            self.refuse(f"rotates {layer} in a way that cannot be read")
        return int(size)

    def _settings(self, layer: str) -> dict[str, Any]:
        """ComfyUI describes a quantized layer in the header or in a tensor beside it. The header wins."""
        settings, marker = {}, f"{layer}.comfy_quant"
        if marker in self.entries and (entry := self.take(marker, None, ("U8",))):
            settings = self._json(entry.read().decode(errors="replace") if entry.size <= MAX_SETTINGS_BYTES else "")
        settings = self._mapping(self._listed.get(layer, settings))
        return self._mapping(settings.get("params") or {}) | settings

    def _json(self, text: str) -> dict[str, Any]:
        try:
            return self._mapping(parse_json(text))
        except (ValueError, RecursionError):
            return self._mapping(None)

    def _mapping(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            self.refuse("has a damaged description of its quantized layers")
        return value
