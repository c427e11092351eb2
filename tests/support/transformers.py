"""Small random FLUX.2 transformers, in the files that users have."""

import json
import math

import gguf
import torch
from safetensors.torch import save_file

from trainer_core.weights.architecture import Architecture, tensor_key
from trainer_core.weights.loading import load_weights
from trainer_core.weights.random_weights import random_layer, random_weight
from trainer_core.weights.stored import imagined_weights
from trainer_core.weights.tensor_files import TensorWriter

CPU = torch.device("cpu")
DEV = Architecture(256, 1, 2, 15360, guidance=True)
KLEIN = Architecture(256, 1, 2, 7680, guidance=False)
TINY = Architecture(128, 1, 1, 128, guidance=True)
"""Takes the toy's encoders, and is the quickest model that can be trained."""


def random_model(architecture, format, device):
    """Block matrices in `format`, and the rest in bf16."""
    return {layer: random_layer(stored, device) for layer, stored in imagined_weights(architecture, format).items()}


def weights_of(base):
    return load_weights(base.weights, lambda layer: CPU)


def random_state(architecture, seed=0):
    torch.manual_seed(seed)
    return {tensor_key(layer): weight.parts[0] for layer, weight in random_model(architecture, "BF16", CPU).items()}


def write_safetensors(path, architecture, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(random_state(architecture, seed), path)
    return path


def write_gguf(path, state, kinds):
    """Block matrices take `kinds` in turn. The gguf package cannot encode K- and IQ-quants, so those are random."""
    writer = gguf.GGUFWriter(path, "flux")
    for index, (key, tensor) in enumerate(state.items()):
        kind = "F32" if tensor.ndim == 1 else kinds[index % len(kinds)] if "_blocks." in key else "BF16"
        qtype = gguf.GGMLQuantizationType[kind]
        if kind.endswith("_K") or kind.startswith("IQ"):
            data = random_weight(kind, tuple(tensor.shape), CPU).parts[0].view(len(tensor), -1).numpy()
        else:
            data = gguf.quants.quantize(tensor.float().numpy(), qtype)
        writer.add_tensor(key, data, raw_dtype=qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_fp8(path, state):
    """ComfyUI's mixed fp8: scaled, listed in the header, and with the double blocks' attention left in bf16."""
    layers = [
        key.removesuffix(".weight")
        for key in state
        if key.endswith(("linear1.weight", "linear2.weight")) or "_mlp." in key
    ]
    for layer in layers:
        scale = state[f"{layer}.weight"].float().abs().max() / 448
        state[f"{layer}.weight"], state[f"{layer}.weight_scale"] = (
            (state[f"{layer}.weight"] / scale).to(torch.float8_e4m3fn),
            scale,
        )
    listed = {"layers": {layer: {"format": "float8_e4m3fn"} for layer in layers}}
    save_file(state, path, {"_quantization_metadata": json.dumps(listed)})


def write_sparse(path, architecture):
    """A bf16 model of zeros, which takes no room on disk."""
    layout = {tensor_key(layer): ("BF16", shape) for layer, shape in architecture.layers().items()}
    with path.open("wb") as file:
        TensorWriter(file, layout, {})
        file.truncate(file.tell() + sum(2 * math.prod(shape) for _, shape in layout.values()))
    return path
