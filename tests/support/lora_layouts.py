"""Random LoRAs in other trainers' layouts, with the weight change that each trainer means by them."""

import json

import torch
from safetensors.torch import save_file

from .oracle import to_diffusers

RANK = 3
LAYOUTS = ("fal", "peft", "diffusers", "onetrainer", "comfyui-extract", "ai-toolkit-lokr")
SWAPPED_LAYER = "final_layer.adaLN_modulation.1"


def list_diffusers_names(layer, row_count):
    return [key.removesuffix(".weight") for key in to_diffusers({f"{layer}.weight": torch.empty(row_count, 1)})]


def factorize(size):
    """Return the two closest factors, as LoKr does with its default factor of -1."""
    smaller = max(divisor for divisor in range(1, int(size**0.5) + 1) if size % divisor == 0)
    return smaller, size // smaller


def write_layout(path, architecture, layout):
    """Return the intended change of each layer's weight."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    deltas = {}

    def draw(*shape):
        return torch.randn(shape, generator=generator) / 8

    def add_lora(name, shape, suffixes=("lora_A", "lora_B"), scale=1):
        down = draw(RANK, shape[1])
        up = draw(shape[0], RANK)
        tensors[f"{name}.{suffixes[0]}.weight"] = down
        tensors[f"{name}.{suffixes[1]}.weight"] = up
        return scale * up @ down

    def add_diffusers_lora(layer, shape):
        names = list_diffusers_names(layer, shape[0])
        parts = []
        for name in names:
            part_shape = shape[0] // len(names), shape[1]
            if layout == "onetrainer":
                parts.append(add_lora(f"transformer.{name}", part_shape, ("lora_down", "lora_up"), 2 / RANK))
                tensors[f"transformer.{name}.alpha"] = torch.tensor(2.0)
            elif layout == "peft":
                parts.append(add_lora(f"base_model.model.{name}", part_shape, ("lora_A.default", "lora_B.default")))
            else:
                alpha = 1 if name.endswith("to_k") else 6
                parts.append(add_lora(f"transformer.{name}", part_shape, scale=alpha / RANK))
        if layer == SWAPPED_LAYER:
            parts = parts[0].chunk(2)[::-1]
        return torch.cat(parts)

    for layer, shape in architecture.layers().items():
        is_block_matrix = layer in architecture.block_matrices()
        if len(shape) == 1:
            if layout == "comfyui-extract":
                deltas[layer] = tensors[f"diffusion_model.{layer}.diff"] = draw(*shape)
        elif layout == "fal":
            deltas[layer] = add_lora(f"base_model.model.{layer}", shape)
        elif layout == "comfyui-extract":
            deltas[layer] = add_lora(f"diffusion_model.{layer}", shape, ("lora_down", "lora_up"))
        elif layout == "ai-toolkit-lokr" and is_block_matrix:
            first, second = (draw(*sides) for sides in zip(*map(factorize, shape), strict=True))
            tensors[f"diffusion_model.{layer}.lokr_w1"] = first
            tensors[f"diffusion_model.{layer}.lokr_w2"] = second
            tensors[f"diffusion_model.{layer}.alpha"] = torch.tensor(9999999999.0).half()
            deltas[layer] = torch.kron(first, second)
        elif layout == "onetrainer" or (layout in ("peft", "diffusers") and is_block_matrix):
            deltas[layer] = add_diffusers_lora(layer, shape)

    config = {"transformer.r": RANK, "transformer.lora_alpha": 6, "transformer.alpha_pattern": {"to_k": 1}}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, {"lora_adapter_metadata": json.dumps(config)} if layout == "diffusers" else None)
    return deltas
