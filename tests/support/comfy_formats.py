"""Run by ComfyUI's Python in its folder: quantize a model with ComfyUI's code, and decode it with its loader.

    python comfy_formats.py BF16_MODEL OUT_FOLDER

Writes NAME.safetensors as a user would have it, and NAME.expected with the matrices that ComfyUI renders with.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

sys.path.insert(0, ".")
from comfy.cli_args import args

args.cpu = True
import comfy.sd  # noqa: E402
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor  # noqa: E402

VARIANTS = {
    "float8_e4m3fn": ({"format": "float8_e4m3fn"}, {"scale": "recalculate"}),
    "float8_e5m2": ({"format": "float8_e5m2"}, {"scale": "recalculate"}),
    "mxfp8": ({"format": "mxfp8"}, {}),
    "nvfp4": ({"format": "nvfp4"}, {}),
    "int8": ({"format": "int8_tensorwise"}, {}),
    "int8_rows": ({"format": "int8_tensorwise"}, {"per_channel": True}),
    "int8_rotated": (
        {"format": "int8_tensorwise", "convrot": True},
        {"per_channel": True, "convrot": True},
    ),
    "int8_rotated_64": (
        {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 64}},
        {"per_channel": True, "convrot": True, "convrot_groupsize": 64},
    ),
}
source, out = load_file(sys.argv[1]), Path(sys.argv[2])
matrices = [key.removesuffix(".weight") for key, tensor in source.items() if tensor.ndim == 2]
blocks = [layer for layer in matrices if "_blocks." in layer]


def quantized(variants, in_header, prefix=""):
    state, listed = dict(source), {}
    for layer, variant in variants.items():
        settings, options = VARIANTS[variant]
        layout = QUANT_ALGOS[settings["format"]]["comfy_tensor_layout"]
        state |= QuantizedTensor.from_float(source[f"{layer}.weight"], layout, **options).state_dict(f"{layer}.weight")
        if in_header:
            listed[prefix + layer] = settings
        else:
            state[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
    metadata = {"_quantization_metadata": json.dumps({"layers": listed})} if in_header else None
    return {prefix + key: tensor.contiguous() for key, tensor in state.items()}, metadata


def files():
    for index, variant in enumerate(VARIANTS):
        yield variant, *quantized(dict.fromkeys(blocks, variant), in_header=index % 2)
    names, wide = list(VARIANTS), [layer for layer in matrices if source[f"{layer}.weight"].shape[1] >= 256]
    yield "mixed", *quantized({layer: names[i % len(names)] for i, layer in enumerate(wide) if i % 5}, True)
    yield "prefixed", *quantized(dict.fromkeys(blocks, "float8_e4m3fn"), False, "model.diffusion_model.")
    yield "cast", {key: tensor.to(torch.float8_e4m3fn) for key, tensor in source.items()}, None

    state, _ = quantized(dict.fromkeys(blocks, "float8_e4m3fn"), True)
    old = {key.replace(".weight_scale", ".scale_weight"): tensor for key, tensor in state.items()}
    inputs = {f"{layer}.scale_input": torch.tensor(1.0) for layer in blocks}
    yield "old_scaled", old | inputs | {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}, None

    state, metadata = quantized(dict.fromkeys(blocks, "nvfp4"), True)
    scales = {f"{layer}.pre_quant_scale": 0.5 + torch.rand(source[f"{layer}.weight"].shape[1]) for layer in blocks}
    yield "nvfp4_smoothed", state | scales, metadata


for name, state, metadata in files():
    save_file(state, out / f"{name}.safetensors", metadata)
    model = comfy.sd.load_diffusion_model(str(out / f"{name}.safetensors"), {"dtype": torch.float32}).model
    expected = {}
    for layer in matrices:
        module = model.diffusion_model.get_submodule(layer)
        weight = module.weight.dequantize() if isinstance(module.weight, QuantizedTensor) else module.weight
        expected[layer] = (weight.detach().float() * getattr(module, "pre_quant_scale", 1)).contiguous()
    save_file(expected, out / f"{name}.expected")
