"""Find BFL's layers in a model that diffusers saved."""

import dataclasses
import re

from .formats import FLOATS
from .stored import Catalogue, StoredWeight

MARKER = "double_stream_modulation_img.linear.weight"

OUTER = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in.in_layer": "time_guidance_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_guidance_embed.timestep_embedder.linear_2",
    "guidance_in.in_layer": "time_guidance_embed.guidance_embedder.linear_1",
    "guidance_in.out_layer": "time_guidance_embed.guidance_embedder.linear_2",
    "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
    "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
    "single_stream_modulation.lin": "single_stream_modulation.linear",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
    "final_layer.linear": "proj_out",
}
BLOCKS = {"double_blocks": "transformer_blocks", "single_blocks": "single_transformer_blocks"}
INNER = {
    "img_attn.qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "img_attn.proj": ("attn.to_out.0",),
    "img_attn.norm.query_norm": ("attn.norm_q",),
    "img_attn.norm.key_norm": ("attn.norm_k",),
    "img_mlp.0": ("ff.linear_in",),
    "img_mlp.2": ("ff.linear_out",),
    "txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    "txt_attn.proj": ("attn.to_add_out",),
    "txt_attn.norm.query_norm": ("attn.norm_added_q",),
    "txt_attn.norm.key_norm": ("attn.norm_added_k",),
    "txt_mlp.0": ("ff_context.linear_in",),
    "txt_mlp.2": ("ff_context.linear_out",),
    "linear1": ("attn.to_qkv_mlp_proj",),
    "linear2": ("attn.to_out",),
    "norm.query_norm": ("attn.norm_q",),
    "norm.key_norm": ("attn.norm_k",),
}


def diffusers_names(layer: str) -> list[str]:
    if match := re.fullmatch(r"(\w+_blocks)\.(\d+)\.(.*)", layer):
        return [f"{BLOCKS[match[1]]}.{match[2]}.{name}" for name in INNER[match[3]]]
    return [OUTER[layer]]


def diffusers_weight(catalogue: Catalogue, layer: str, shape: tuple[int, ...]) -> StoredWeight:
    names = diffusers_names(layer)
    parts = [catalogue.take(f"{name}.weight", (shape[0] // len(names), *shape[1:]), FLOATS) for name in names]
    if layer == "final_layer.adaLN_modulation.1":  # diffusers has the scale first and BFL the shift
        scale = dataclasses.replace(parts[0], shape=(shape[0] // 2, shape[1]), size=parts[0].size // 2)
        parts = [dataclasses.replace(scale, offset=scale.offset + scale.size), scale]
    return StoredWeight(parts[0].kind, shape, tuple(parts))
