"""Checks each Triton kernel, and prints the name of each format and product that passes."""

import dataclasses
import re
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from trainer_core.model.products import EIGHT_BIT_TYPES, product_named
from trainer_core.train.acceleration import use_triton
from trainer_core.weights.frozen import Weight
from trainer_core.weights.kernels import KERNELS
from trainer_core.weights.random_weights import random_weight

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
H100, RTX_3090 = GPUTarget("cuda", 90, 32), GPUTarget("cuda", 86, 32)
RX_7900_XTX, RX_9070_XT = GPUTarget("hip", "gfx1100", 32), GPUTarget("hip", "gfx1201", 32)
WIDE_MEMORY_ACCESS = r"st\.global\.v[24]|_store_(b64|b128|dwordx[24])|atom\.global|global_atomic|buffer_atomic"
HAS_FP8 = DEVICE.type == "cpu" or torch.cuda.get_device_capability() >= ((12, 0) if torch.version.hip else (8, 9))
TYPES = {name: dtype for name, dtype in EIGHT_BIT_TYPES.items() if HAS_FP8 or name != "fp8"}


def samples(format):
    """Shapes that fill no whole tile, and the variants that ComfyUI's formats have."""
    yield from (random_weight(format, shape, DEVICE) for shape in [(2, 256), (6, 768), (70, 256)])
    weight = random_weight(format, (4, 256), DEVICE)
    if format == "fp8":
        yield Weight(format, weight.shape, (weight.parts[0].to(torch.float8_e5m2), weight.parts[1]))
    if format == "int8":
        yield dataclasses.replace(weight, rotation=64)
    if format == "nvfp4":
        yield dataclasses.replace(weight, input_scale=torch.rand(256, device=DEVICE) + 0.5)


def assert_rounds_alike(ours, expected, share=0.02):
    """A value near a tie may land on the neighbouring code."""
    ours, expected = ours.float(), expected.float()
    assert ((ours - expected).abs() <= 1 + expected.abs() / 8).all()
    assert (ours != expected).float().mean() <= share


def agree(format):
    if format in TYPES:
        products_agree(format)
    for twin in samples(format):
        weight = dataclasses.replace(twin)
        if weight.shape == (2, 256):
            use_triton([weight], DEVICE, torch.float32)
            assert weight.kernel is KERNELS[format]
        weight.kernel = KERNELS[format]
        torch.testing.assert_close(weight.unpack(torch.float32), twin.unpack(torch.float32), rtol=1e-5, atol=1e-7)
        torch.testing.assert_close(weight.unpack(torch.bfloat16), twin.unpack(torch.bfloat16))
        for dtype, transposed in [(dtype, transposed) for dtype in TYPES.values() for transposed in (False, True)]:
            expected, factors = twin.operand(dtype, transposed)
            weight._factors[dtype] = factors
            ours = weight.operand(dtype, transposed)[0]
            assert ours.stride() == expected.stride()
            assert_rounds_alike(ours, expected, 0.2 if weight.rotation or weight.input_scale is not None else 0.02)


def operands(rows, rank, backward, dtype):
    weight = random_weight("qint4", (2304, 128), DEVICE)
    x, low = (torch.randn(rows, size, dtype=dtype, device=DEVICE) for size in (weight.shape[not backward], rank))
    tail = torch.randn(weight.shape[backward], rank, dtype=dtype, device=DEVICE).T / 16
    return x, weight, low, tail.contiguous() if backward else tail, backward


def products_agree(name):
    # The interpreter has no bf16 product.
    dtype = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
    for case in [(5, 4, False), (70, 40, False), (7, 16, True), (3, 0, False)]:
        x, *rest = operands(*case, dtype)
        x[1], x[2, 3] = 0, torch.nan
        ours, expected = (product_named(name, triton)(x, *rest).float() for triton in (True, False))
        assert not ours[2].isfinite().any()
        ours[2] = expected[2] = 0
        assert (ours - expected).norm() < 0.01 * expected.norm()


@contextmanager
def compiling_for(target):
    """Each launch is compiled to machine code in place of being run, which needs no card. It must store in runs."""
    card = SimpleNamespace(get_current_device=lambda: target, get_current_stream=id, get_current_target=lambda: target)
    launch = triton.JITFunction.run
    kernels = []

    def run(kernel, *arguments, warmup, **options):
        kernels.append(launch(kernel, *arguments, warmup=True, **options))
        code = kernels[-1].asm
        assert re.search(WIDE_MEMORY_ACCESS, code.get("ptx") or code["amdgcn"]), kernels[-1].name

    triton.runtime.driver.set_active(card)
    with patch.object(triton.JITFunction, "run", run):
        yield kernels


def compile(format):
    weight = random_weight(format, (256, 256), DEVICE)
    weight.kernel = KERNELS[format]
    weight._factors = dict.fromkeys(EIGHT_BIT_TYPES.values(), torch.ones(256))
    with compiling_for(RX_7900_XTX):
        weight.unpack(torch.bfloat16)
    with compiling_for(H100):
        weight.operand(torch.float8_e4m3fn, transposed=True)
    if format in EIGHT_BIT_TYPES:
        for target in (H100 if format == "fp8" else RTX_3090, RX_9070_XT):
            with compiling_for(target):
                weight.operand(EIGHT_BIT_TYPES[format], transposed=False)
                product_named(format, True)(*operands(32, 16, target is RX_9070_XT, torch.bfloat16))
                product_named(format, True)(*operands(32, 0, False, torch.bfloat16))


def convert_float(values, source, target, rounding, interpreters_own=interpreter._convert_float):
    """The interpreter truncates to bf16, and loses the carry when it rounds to fp8."""
    if source.is_fp32() and target.is_bf16():
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    if source.is_fp32() and target.is_fp8e4nv():
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    return interpreters_own(values, source, target, rounding)


interpreter._convert_float = convert_float
if __name__ == "__main__":
    torch.manual_seed(0)
    for name in KERNELS:
        {"agree": agree, "compile": compile}[sys.argv[1]](name)
        print(name, flush=True)
