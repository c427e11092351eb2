"""The formats that a frozen weight can be stored in, as data. The torch and Triton decoders both read this."""

import math
from enum import IntEnum
from typing import NamedTuple

FLOATS = ("BF16", "F16", "F32")
QINT4_GROUPS = {"qint4_g64": 64, "qint4": 128}
"""Weights that share a scale and a shift."""
QUANTO = ("qint8", *QINT4_GROUPS)
"""What we quantize to, the most exact first."""
SCALED = ("fp8", "int8", "mxfp8", "nvfp4")
"""ComfyUI's quantized layers."""
MXFP8_GROUP, NVFP4_GROUP = 32, 16
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Bits(NamedTuple):
    """Values of `bits` bits each, packed from byte `at` of a block.

    `run` consecutive values lie in the lowest bits of `run` consecutive bytes. The following values fill the
    next bits of those same bytes, and when these are full, the next `run` bytes begin.
    """

    at: int
    bits: int
    run: int


class Scales(IntEnum):
    """How a K-quant stores the small integer scale, and minimum, of each group in a block."""

    NONE = 0
    NIBBLES = 1  # a byte a group: the scale below, the minimum above
    SPLIT = 2  # six bits less 32: sixteen low nibbles, then sixteen high pairs of bits
    PAIRS = 3  # eight six-bit scales and eight six-bit minimums in twelve bytes
    BYTES = 4  # a signed byte a group
    HIGH_FIRST = 5  # six bits less 32: eight high pairs of bits, then eight low nibbles


class Blocks(NamedTuple):
    """A GGUF block format: weight = d * scale * (code - zero) + m * minimum.

    `d` and `m` are float16, one each to a block. A K-quant subtracts its minimum where the others add it.
    """

    weights: int
    size: int
    d_at: int
    low: Bits
    high: Bits | None = None
    zero: int = 0
    m_at: int | None = None
    group: int = 32
    scales: Scales = Scales.NONE
    scales_at: int = 0
    nonlinear: bool = False
    """A code is an index into `IQ4_VALUES`."""


GGUF = {
    "Q4_0": Blocks(32, 18, 0, Bits(2, 4, 16), zero=8),
    "Q4_1": Blocks(32, 20, 0, Bits(4, 4, 16), m_at=2),
    "Q5_0": Blocks(32, 22, 0, Bits(6, 4, 16), Bits(2, 1, 1), zero=16),
    "Q5_1": Blocks(32, 24, 0, Bits(8, 4, 16), Bits(4, 1, 1), m_at=2),
    "Q8_0": Blocks(32, 34, 0, Bits(2, 8, 32)),  # its codes are signed
    "Q2_K": Blocks(256, 84, 80, Bits(16, 2, 32), m_at=82, group=16, scales=Scales.NIBBLES),
    "Q3_K": Blocks(256, 110, 108, Bits(32, 2, 32), Bits(0, 1, 32), 4, group=16, scales=Scales.SPLIT, scales_at=96),
    "Q4_K": Blocks(256, 144, 0, Bits(16, 4, 32), m_at=2, scales=Scales.PAIRS, scales_at=4),
    "Q5_K": Blocks(256, 176, 0, Bits(48, 4, 32), Bits(16, 1, 32), m_at=2, scales=Scales.PAIRS, scales_at=4),
    "Q6_K": Blocks(256, 210, 208, Bits(0, 4, 64), Bits(128, 2, 32), 32, group=16, scales=Scales.BYTES, scales_at=192),
    "IQ4_NL": Blocks(32, 18, 0, Bits(2, 4, 16), nonlinear=True),
    "IQ4_XS": Blocks(256, 136, 0, Bits(8, 4, 16), scales=Scales.HIGH_FIRST, scales_at=2, nonlinear=True),
}


def quanto_parts(qtype: str, shape: tuple[int, ...]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The tensors that optimum-quanto stores for one matrix: the key's suffix, then kind and shape."""
    if qtype == "qint8":
        return {"._data": ("I8", shape), "._scale": ("BF16", (shape[0], 1))}
    groups = math.prod(shape) // QINT4_GROUPS[qtype]
    per_group = ("BF16", (groups, 1))
    return {"._data._data": ("U8", (groups // 2, QINT4_GROUPS[qtype])), "._scale": per_group, "._shift": per_group}
