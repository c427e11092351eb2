"""Random LoRAs, as this trainer and others name their tensors."""

import torch
from safetensors.torch import save_file

STYLES = {
    "ours": ("diffusion_model.{}", ".lora_A.weight", ".lora_B.weight"),
    "kohya": ("lora_unet_{}", ".lora_down.weight", ".lora_up.weight"),
    "peft": ("base_model.model.{}", ".lora_A.weight", ".lora_B.weight"),  # which ComfyUI silently ignores
}


def random_lora(architecture, style="ours", seed=0, rank=4):
    rng, tensors = torch.Generator().manual_seed(seed), {}
    for layer, (outputs, inputs) in architecture.block_matrices().items():
        if style == "lokr":
            tensors[f"diffusion_model.{layer}.lokr_w1"] = torch.randn(4, 4, generator=rng) / 10
            tensors[f"diffusion_model.{layer}.lokr_w2"] = torch.randn(outputs // 4, inputs // 4, generator=rng) / 10
            continue
        pattern, down, up = STYLES[style]
        name = pattern.format(layer.replace(".", "_") if style == "kohya" else layer)
        tensors[name + down] = torch.randn(rank, inputs, generator=rng) / 10
        tensors[name + up] = torch.randn(outputs, rank, generator=rng) / 10
        if style == "kohya":
            tensors[name + ".alpha"] = torch.tensor(rank / 2)
    return tensors


def write_lora(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)
    return path
