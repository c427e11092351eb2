"""Resolve the keys of a LoRA file, under any trainer's naming, to FLUX.2 layers and tensor roles."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from .architecture import FAMILIES
from .diffusers_layout import diffusers_names

LARGEST = FAMILIES["dev"].architecture
"""Every layer name of every FLUX.2 model occurs in it."""
PREFIXES = re.compile(
    r"^((base_model|model|diffusion_model|transformer|unet)\.|lora_unet_|lora_transformer_|lycoris_)+"
)
VERBATIM_ROLES = (
    *("alpha", "diff", "set_weight", "dora_scale", "oft_blocks", "rescale"),
    *("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b"),
    *("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"),
)
DOWN, UP = "lora_A.weight", "lora_B.weight"
SUFFIXES = {
    DOWN: r"\.(lora_A|lora_down|lora\.down|lora_linear_layer\.down)(\.\w+)?\.weight|_lora\.down\.weight|\.lora_A",
    UP: r"\.(lora_B|lora_up|lora\.up|lora_linear_layer\.up)(\.\w+)?\.weight|_lora\.up\.weight|\.lora_B",
    **{role: rf"\.{role}" for role in VERBATIM_ROLES},
    **{f"{role}.weight": rf"\.{role}\.weight" for role in ("a1", "a2", "b1", "b2")},
}
"""The patterns of each role. A role's name is a suffix that ComfyUI reads. peft inserts the adapter's name."""
SUFFIX_PATTERNS = {role: re.compile(f"(?:{pattern})$") for role, pattern in SUFFIXES.items()}
COMFYUI_SUFFIX = re.compile(r"\.(lora_[AB](\.default)?|lora_down|lora_up|lora\.down|lora\.up)\.weight$")
RENAMED = {
    "ff.linear_in": "ff.net.0.proj",
    "ff.linear_out": "ff.net.2",
    "ff_context.linear_in": "ff_context.net.0.proj",
    "ff_context.linear_out": "ff_context.net.2",
    "time_guidance_embed": "time_text_embed",
}
"""diffusers' names in FLUX.2 and in FLUX.1. ComfyUI reads both."""
SWAPPED_LAYER = "final_layer.adaLN_modulation.1"


@dataclass(frozen=True)
class Target:
    """The rows of a layer that one adapter changes: part `index` of `count` equal parts."""

    layer: str
    comfyui_name: str
    index: int = 0
    count: int = 1
    is_swapped: bool = False
    """If true, the two halves of the rows are in diffusers' order: scale, then shift."""

    def get_rows(self, row_count: int) -> slice:
        return slice(self.index * row_count // self.count, (self.index + 1) * row_count // self.count)


def _list_names(layer: str) -> Iterator[tuple[str, Target]]:
    whole = Target(layer, f"diffusion_model.{layer}")
    yield layer, whole
    if layer.endswith("_norm"):
        yield f"{layer}.scale", whole
    names = diffusers_names(layer)
    if len(names) > 1:
        fused_name = "qkv" if "img_attn" in layer else "added_qkv"  # OneTrainer's
        yield f"{names[0].rpartition('.')[0]}.{fused_name}", whole
        for index, name in enumerate(names):
            yield name, Target(layer, f"transformer.{name}", index, len(names))
        return
    name = names[0]
    yield name, Target(layer, f"transformer.{name}", is_swapped=True) if layer == SWAPPED_LAYER else whole
    for current, earlier in RENAMED.items():
        if current in name:
            yield name.replace(current, earlier), whole
    block = name.partition(".attn.")[0]
    if layer.endswith(".linear2"):
        yield f"{block}.proj_out", whole
    if layer.endswith(".linear1"):  # its rows are queries, keys, values, and six widths of the MLP
        yield f"{layer}_qkv", Target(layer, f"diffusion_model.{layer}_qkv", 0, 3)
        for index, part in enumerate(("to_q", "to_k", "to_v")):
            yield f"{block}.attn.{part}", Target(layer, f"transformer.{block}.attn.{part}", index, 9)


@functools.cache
def _get_targets() -> dict[str, Target]:
    """Names have underscores for dots, since kohya's keep no more."""
    return {name.replace(".", "_"): target for layer in LARGEST.layers() for name, target in _list_names(layer)}


@dataclass(frozen=True)
class ParsedKey:
    target: Target
    role: str
    module_name: str
    """The module's name in the file, without any prefix."""
    is_comfyui_key: bool
    """Whether ComfyUI's own loader is known to read the key."""


def parse_key(key: str) -> ParsedKey | None:
    """Return None if `key` is no adapter tensor of a FLUX.2 layer."""
    for role, pattern in SUFFIX_PATTERNS.items():
        suffix = pattern.search(key)
        if suffix is None:
            continue
        full_name = key[: suffix.start()]
        module_name = PREFIXES.sub("", full_name)
        target = _get_targets().get(module_name.replace(".", "_"))
        if target is None:
            return None
        has_comfyui_suffix = role not in (DOWN, UP) or bool(COMFYUI_SUFFIX.fullmatch(suffix[0]))
        return ParsedKey(target, role, module_name, has_comfyui_suffix and full_name in _list_comfyui_names(target))
    return None


def _list_comfyui_names(target: Target) -> list[str]:
    names = [target.comfyui_name]
    if target.count == 1 and not target.is_swapped:
        names.append(f"lora_unet_{target.layer.replace('.', '_')}")
        block_names = diffusers_names(target.layer)
        if "_blocks." in target.layer and len(block_names) == 1:
            names.append(f"transformer.{block_names[0]}")
    return names
