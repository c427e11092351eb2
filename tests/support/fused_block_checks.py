"""Compares the fused Triton blocks with autograd, or compiles them for other GPUs. Prints each case that passes.

It runs as a program, because Triton chooses between its interpreter and its compiler at import.
"""

import functools
import sys
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
from triton.backends.compiler import GPUTarget

from trainer_core.model.adapters import new_adapters, trained_tensors
from trainer_core.model.folding import join_texts
from trainer_core.model.fused import matmul, operand
from trainer_core.model.lora_buffers import LoRABuffers
from trainer_core.model.products import product_named
from trainer_core.model.transformer import Method, Transformer
from trainer_core.weights.adaptation import Adaptation
from trainer_core.weights.architecture import Architecture

from .kernel_checks import DEVICE, H100, HAS_FP8, RTX_3090, RX_7900_XTX, compiling_for, operands
from .transformers import random_model

SHARED_MEMORY_BYTES = {75: 65536, 86: 101376, 89: 101376, 120: 101376, 90: 232448}


class Case(NamedTuple):
    matmul_dtype: str = "bf16"
    caption_lengths: tuple = (5, 9)
    padding_token_count: int = 0
    rank: int = 4
    width: int = 128
    adapted_layer_suffixes: tuple = ("",)
    reference_count: int = 0
    method_options: dict = {}  # noqa: RUF012


CASES = {
    "checkpointed": Case(width=256, caption_lengths=(5,), reference_count=1, method_options={"unpack_once": True}),
    "compressed": Case(padding_token_count=7, rank=40, method_options={"held": 3}),
    "partly_adapted": Case(adapted_layer_suffixes=("qkv", "linear2"), method_options={"recompute": False}),
    "fp8": Case("fp8", method_options={"held": 1}),
    "int8": Case("int8", adapted_layer_suffixes=("qkv", "mlp.2", "linear1")),
}


def build_model(case, dtype):
    torch.manual_seed(0)
    architecture = Architecture(case.width, 1, 2, 128, guidance=True)
    matrices = architecture.block_matrices()
    matrices = {layer: shape for layer, shape in matrices.items() if layer.endswith(case.adapted_layer_suffixes)}
    adapters = new_adapters(Adaptation(matrices), case.rank, 1.5 * case.rank, torch.Generator(), DEVICE)
    for adapter in adapters.values():
        adapter.up.data.normal_(std=0.3 / case.rank**0.5)
    buffers = LoRABuffers(trained_tensors(adapters).values())
    return Transformer(architecture, random_model(architecture, "qint4", DEVICE), adapters, dtype), buffers


def compute_results(model, buffers, case, method):
    """Return the output, then the gradient of each adapter tensor."""
    torch.manual_seed(1)
    texts = [torch.randn(length, 128, device=DEVICE) for length in case.caption_lengths]
    if case.padding_token_count:
        text, fold = join_texts(texts, case.padding_token_count)
    else:  # without the 512 rows of padding, which the interpreter takes long for
        text = torch.stack([text[: min(case.caption_lengths)] for text in texts])
        fold = None
    latents, *references = torch.randn(1 + case.reference_count, len(texts), 128, 2, 3, device=DEVICE)
    modulation = model.modulation(torch.linspace(0.2, 0.9, len(texts)), 3.5)
    buffers.gradients.zero_()
    output = model.predict(latents, text, modulation, method, fold, references).float()
    output.square().mean().backward()
    return [output.detach(), *buffers.split(buffers.gradients.clone())]


def build_fused_method(case, buffers, dtype):
    product = product_named(case.matmul_dtype, triton=True)
    return Method(product=product, compute_weights=buffers.cast_weights(dtype), **case.method_options)


def check_agreement(case):
    dtype = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16  # the interpreter has no bf16 matmul
    model, buffers = build_model(case, dtype)
    reference_method = Method(product=product_named(case.matmul_dtype, triton=False))
    expected_results = compute_results(model, buffers, case, reference_method)
    actual_results = compute_results(model, buffers, case, build_fused_method(case, buffers, dtype))
    # A last-bit difference moves some 8-bit values to the neighbouring code.
    tolerances = {"bf16": 1e-4, "fp8": 0.08, "int8": 0.03}
    if dtype == torch.bfloat16:
        tolerances = {"bf16": 0.05, "fp8": 0.3, "int8": 0.1}
    errors = [(a - b).norm() / b.norm() for a, b in zip(actual_results, expected_results, strict=True)]
    assert torch.stack(errors).max() < tolerances[case.matmul_dtype], errors


def compile_blocks(target, matmul_dtype):
    case = Case(matmul_dtype, padding_token_count=32, rank=16, width=256)
    model, buffers = build_model(case, torch.bfloat16)
    with compiling_for(target):
        compute_results(model, buffers, case, build_fused_method(case, buffers, torch.bfloat16))


def compile_int8_matmul(capability):
    """Every tile that the autotuner offers on this GPU must fit its shared memory."""
    available_bytes = SHARED_MEMORY_BYTES[capability]
    major, minor = divmod(capability, 10)
    properties = SimpleNamespace(major=major, minor=minor, shared_memory_per_block_optin=available_bytes)
    with patch.object(torch.cuda, "get_device_properties", lambda device: properties):
        tiles = matmul.get_supported_tiles(DEVICE)
    assert bool(tiles) == (capability >= 80)
    x, weight = torch.zeros(2, 512, 512, dtype=torch.int8)
    lora_hidden, lora_weight = torch.zeros(2, 512, 16, dtype=torch.bfloat16)
    if not tiles:  # the kernels around the library's matmul must compile instead
        with compiling_for(GPUTarget("cuda", capability, 32)):
            product_named("int8", triton=True)(*operands(32, 16, False, torch.bfloat16))
    for tile in tiles:
        with compiling_for(GPUTarget("cuda", capability, 32)) as kernels:
            matmul.fused_matmul(x, weight.T, torch.ones(512), torch.ones(512), lora_hidden, lora_weight.T, tile=tile)
        assert kernels[0].metadata.shared <= available_bytes, (tile, kernels[0].metadata.shared)


CHECKS = {name: functools.partial(check_agreement, case) for name, case in CASES.items()}
CHECKS["compile_rtx_3090"] = functools.partial(compile_blocks, RTX_3090, "int8")
CHECKS["compile_h100"] = functools.partial(compile_blocks, H100, "fp8")
CHECKS["compile_rx_7900_xtx"] = functools.partial(compile_blocks, RX_7900_XTX, "bf16")
CHECKS |= {f"compile_int8_sm_{sm}": functools.partial(compile_int8_matmul, sm) for sm in SHARED_MEMORY_BYTES}

if __name__ == "__main__":
    operand.MIN_PROGRAM_COUNT = 2  # so that a program loops over several row tiles
    for check_name in sys.argv[1:]:
        if check_name != "fp8" or HAS_FP8:
            CHECKS[check_name]()
        print(check_name, flush=True)
