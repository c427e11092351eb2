"""Group a LoRA file's tensors into adapters, and check their shapes against a model. Only the header is read."""

import dataclasses
import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from .architecture import FAMILIES, HEAD, Architecture
from .formats import FLOATS
from .header import Entry, read_header
from .lora_names import DOWN, LARGEST, UP, ParsedKey, Target, parse_key
from .lora_scale import read_peft_scale
from .stored import ATTENTION_CHOICE, FP8_KINDS

DTYPES = (*FLOATS, *FP8_KINDS.values())
PAIRS = [(DOWN, UP), *((f"{name}_a", f"{name}_b") for name in ("lokr_w1", "lokr_w2", "hada_w1", "hada_w2"))]
ALPHA_FORMATS = {"F64": "d", "F32": "f", "F16": "e", "BF16": "f", "I64": "q", "I32": "i", "I8": "b", "U8": "B"}
Shape = tuple[int, ...]


class LoraError(UserError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} cannot be used: {reason}. Choose another LoRA.")
        self.reason = reason


@dataclass(frozen=True)
class LoraModule:
    """One adapter of a file."""

    target: Target
    entries: Mapping[str, Entry]
    """By role, without the alpha."""
    alpha: float | None
    """None means a scale of 1."""
    needs_conversion: bool
    """Whether ComfyUI's own loader might skip it, or apply it at another scale."""

    @property
    def scale(self) -> float:
        rank = _get_rank(self.entries)
        return self.alpha / rank if self.alpha is not None and rank else 1


def _get_rank(entries: Mapping[str, Entry]) -> int:
    """Return the number that divides alpha. It is 0 for an adapter with no low-rank factor."""
    roles = (DOWN, "lokr_w2_b", "lokr_w1_b", "hada_w1_b")
    return next((entries[role].shape[0] for role in roles if role in entries and entries[role].shape), 0)


def _multiply_shapes(left: Shape, right: Shape) -> Shape:
    """Return the shape of a matrix product, or () if there is none."""
    return (left[0], right[1]) if len(left) == len(right) == 2 and 0 < left[1] == right[0] else ()


def _fits_shape(entries: Mapping[str, Entry], expected: Shape) -> bool:
    shapes = {role: entry.shape for role, entry in entries.items()}

    def pop_product(left: str, right: str) -> Shape:
        return _multiply_shapes(shapes.pop(left, ()), shapes.pop(right, ()))

    def pop_factor(name: str) -> Shape:
        return shapes.pop(name) if name in shapes else pop_product(f"{name}_a", f"{name}_b")

    if set(shapes) in ({"diff"}, {"set_weight"}):
        return expected in shapes.values()
    if len(expected) != 2:
        return False
    rows, columns = expected
    if shapes.pop("dora_scale", (rows, 1)) not in ((rows, 1), (1, columns)):
        return False
    if DOWN in shapes:
        fits = pop_product(UP, DOWN) == expected
    elif "hada_w1_a" in shapes:
        fits = pop_factor("hada_w1") == pop_factor("hada_w2") == expected
    elif "oft_blocks" in shapes:
        blocks = shapes.pop("oft_blocks")
        shapes.pop("rescale", None)
        fits = len(blocks) in (3, 4) and blocks[-1] == blocks[-2] and blocks[-3] * blocks[-2] == rows
    elif "a1.weight" in shapes:  # GLoRA has been saved with its factors in either order
        a1, a2, b1, b2 = (shapes.pop(f"{name}.weight", ()) for name in ("a1", "a2", "b1", "b2"))
        products = [(_multiply_shapes(a1, a2), _multiply_shapes(b1, b2))]
        products.append((_multiply_shapes(a2, a1), _multiply_shapes(b2, b1)))
        fits = ((columns, columns), expected) in products
    else:
        first = pop_factor("lokr_w1")
        second = pop_factor("lokr_w2")
        fits = len(first) == len(second) == 2 and (first[0] * second[0], first[1] * second[1]) == expected
    return fits and not shapes


def _find_misfit(modules: Sequence[LoraModule], architecture: Architecture) -> str | None:
    layers = architecture.layers()
    for module in modules:
        layer = module.target.layer
        if layer not in layers:
            return f"this model has no {layer}"
        shape = (layers[layer][0] // module.target.count, *layers[layer][1:])
        if not _fits_shape(module.entries, shape):
            return f"{layer}.weight is {'x'.join(map(str, shape))} here"
    return None


def _list_architectures() -> Iterator[Architecture]:
    """Yield the released models, then reduced ones of every other width."""
    released = [family.architecture for name, family in FAMILIES.items() if name != "toy"]
    yield from released
    for width in sorted(set(range(HEAD, LARGEST.width, HEAD)) - {model.width for model in released}):
        for family in FAMILIES.values():
            yield dataclasses.replace(LARGEST, width=width, context=family.architecture.context)


def _validate_fit(path: Path, modules: Sequence[LoraModule], architecture: Architecture | None) -> None:
    if architecture is None:
        if all(_find_misfit(modules, candidate) for candidate in _list_architectures()):
            raise LoraError(path, "its shapes fit no FLUX.2 model")
        return
    misfit = _find_misfit(modules, architecture)
    if misfit:
        names = [family.name for family in FAMILIES.values() if not _find_misfit(modules, family.architecture)]
        owner = f" ({' or '.join(names)})" if names else ""
        raise LoraError(path, f"it does not fit this model. Its shapes are another model's{owner}: {misfit}")


def _read_alpha(path: Path, entries: dict[str, Entry]) -> float | None:
    """Remove the alpha from `entries`, and return its value if it takes effect."""
    entry = entries.pop("alpha", None)
    # ai-toolkit's full-rank LoKr stores an unused alpha of 9999999999, which is infinity in float16.
    if entry is None or ("lokr_w1" in entries and "lokr_w2" in entries):
        return None
    code = ALPHA_FORMATS.get(entry.kind)
    padding = bytes(2) if entry.kind == "BF16" else b""  # bfloat16 is the upper half of a float32
    if code is None or len(padding) + entry.size != struct.calcsize(f"<{code}"):
        raise LoraError(path, "an alpha of it is not one number")
    alpha = float(struct.unpack(f"<{code}", padding + entry.read())[0])
    if not math.isfinite(alpha):
        raise LoraError(path, "an alpha of it is NaN or infinity")
    return alpha


def _validate_entries(path: Path, keys: Mapping[str, ParsedKey], entries: Mapping[str, Entry]) -> None:
    for key, parsed in keys.items():
        if parsed.role != "alpha" and entries[parsed.role].kind not in DTYPES:
            raise LoraError(path, f"it stores {key} as {entries[parsed.role].kind}, which is not supported")
        for pair in PAIRS:
            if parsed.role in pair and not set(pair) <= entries.keys():
                (missing_role,) = set(pair) - entries.keys()
                raise LoraError(path, f"it lacks {parsed.target.comfyui_name}.{missing_role}")


def read_modules(path: Path, architecture: Architecture | None) -> list[LoraModule]:
    """Return every adapter in the file. Raise LoraError unless all of its tensors fit `architecture`.

    With `architecture` None, they must fit some FLUX.2 model.
    """
    try:
        header = read_header(path)
    except UserError as error:
        reason = "it is damaged, or is still being written" if path.is_file() else "it is not a file"
        raise LoraError(path, reason) from error
    try:
        peft_scale = read_peft_scale(header)
    except ValueError as error:
        raise LoraError(path, f"its peft configuration is invalid ({error})") from error

    keys = [key for key in header.entries if not key.endswith(ATTENTION_CHOICE)]
    if not keys:
        raise LoraError(path, "it is empty")
    layers = (architecture or LARGEST).layers()
    groups: dict[Target, dict[str, ParsedKey]] = defaultdict(dict)
    unmatched = []
    for key in keys:
        parsed = parse_key(key)
        if parsed and parsed.target.layer in layers:
            groups[parsed.target][key] = parsed
        else:
            unmatched.append(key)
    if unmatched:
        model = "this model" if architecture else "a FLUX.2 model"
        count = f"{len(unmatched)} of its {len(keys)} keys"
        raise LoraError(path, f"{count} match nothing in {model}, such as {min(unmatched)}")

    modules = []
    for target, group in groups.items():
        entries = {parsed.role: header.entries[key] for key, parsed in group.items()}
        if len(entries) < len(group):
            raise LoraError(path, f"it has a tensor of {target.layer} under two names")
        _validate_entries(path, group, entries)
        alpha = _read_alpha(path, entries)
        needs_conversion = not all(parsed.is_comfyui_key for parsed in group.values())
        rank = _get_rank(entries)
        if alpha is None and peft_scale and DOWN in entries and rank:
            alpha = rank * peft_scale.get_scale(next(iter(group.values())).module_name, rank)
            needs_conversion = needs_conversion or alpha != rank
        modules.append(LoraModule(target, entries, alpha, needs_conversion))
    _validate_fit(path, modules, architecture)
    return modules
