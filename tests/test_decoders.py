"""Each decoder against the library that defines its format."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from optimum import quanto
from optimum.quanto.tensor.packed import pack_weights
from optimum.quanto.tensor.qbits import QBitsDequantizer
from support.training import relative_error
from support.transformers import CPU

from trainer_core.weights.formats import FLOATS, GGUF, QUANTO, SCALED, quanto_parts
from trainer_core.weights.frozen import Weight
from trainer_core.weights.random_weights import random_weight
from trainer_core.weights.rounding import fit_grid, quantize_matrix


@pytest.mark.parametrize("format", GGUF)
@settings(max_examples=10)
@given(seed=st.integers(0, 2**31), rows=st.integers(1, 5), blocks=st.integers(1, 3))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gguf_decoders_agree_with_the_gguf_package_on_any_bytes(format, seed, rows, blocks):
    qtype = gguf.GGMLQuantizationType[format]
    weights, size = gguf.GGML_QUANT_SIZES[qtype]
    raw = torch.randint(256, (rows, blocks * size), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    expected = torch.from_numpy(gguf.quants.dequantize(raw.numpy(), qtype))
    before = raw.clone()
    unpacked = Weight(format, (rows, blocks * weights), (raw.flatten(),)).unpack(torch.float32)
    torch.testing.assert_close(unpacked, expected, rtol=1e-6, atol=0, equal_nan=True)
    assert raw.equal(before)


@pytest.mark.parametrize(("qtype", "group"), [("qint4", 128), ("qint4_g64", 64)])
def test_qint4_follows_quantos_formula(qtype, group):
    matrix = torch.randn(6, 384)
    packed, scale, shift = parts = quantize_matrix(matrix, qtype)
    codes = torch.ops.quanto.quantize_affine(matrix, 4, 0, group, scale.float(), shift.float())
    assert packed.equal(pack_weights(codes, 4))
    # Given unpacked codes, quanto dequantizes without its compiled extension.
    fields = {"_data": codes, "_scale": scale.float(), "_shift": shift.float(), "shape": matrix.shape}
    theirs = QBitsDequantizer.forward(None, SimpleNamespace(qtype=quanto.qint4, axis=0, **fields))
    torch.testing.assert_close(Weight(qtype, (6, 384), parts).unpack(torch.float32), theirs)


@given(seed=st.integers(0, 2**31), tails=st.floats(4, 50), size=st.floats(1e-4, 10))
def test_the_scale_search_beats_minimum_and_maximum(seed, tails, size):
    torch.manual_seed(seed)
    groups = size * torch.distributions.StudentT(tails).sample((64, 128))

    def error(scale, shift):
        return relative_error(((groups + shift) / scale).round().clamp(0, 15) * scale - shift, groups)

    assert error(*fit_grid(groups)) < error(*quanto.MaxOptimizer()(groups, quanto.qint4, 0))


def test_qint8_follows_quantos_formula():
    matrix = torch.randn(6, 384)
    parts = quantize_matrix(matrix, "qint8")
    theirs = quanto.quantize_weight(matrix, quanto.qint8, 0, parts[1].float(), optimized=False).dequantize()
    assert Weight("qint8", (6, 384), parts).unpack(torch.float32).equal(theirs)


@pytest.mark.parametrize(("qtype", "error"), [("qint4", 0.096), ("qint4_g64", 0.087), ("qint8", 0.01)])
def test_quantizing_is_close_and_survives_constant_rows(qtype, error):
    matrix = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    matrix[3], matrix[40] = 0, 0.5
    parts = quantize_matrix(matrix, qtype)
    assert [tuple(part.shape) for part in parts] == [shape for _, shape in quanto_parts(qtype, (64, 256)).values()]
    unpacked = Weight(qtype, (64, 256), parts).unpack(torch.float32)
    assert relative_error(unpacked, matrix) < error
    torch.testing.assert_close(unpacked[[3, 40]], matrix[[3, 40]], atol=2e-3, rtol=0)


@pytest.mark.parametrize("format", [*QUANTO, *GGUF, *SCALED, "BF16"])
def test_random_weights_keep_activations_in_range(format):
    unpacked = random_weight(format, (512, 1024), CPU).unpack(torch.float32) * 1024**0.5
    assert abs(unpacked.mean()) < 0.05
    assert abs(unpacked.std() - 1) < 0.1


@pytest.mark.parametrize("check", [pytest.param("agree", marks=pytest.mark.gpu), "compile"])
def test_triton_kernels(check):
    """In a process of their own, since Triton chooses between its interpreter and its compiler at import."""
    pytest.importorskip("triton")
    interpret = check == "agree" and not torch.cuda.is_available()
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.kernel_checks", check], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == {*QUANTO, *GGUF, *SCALED, *FLOATS}
