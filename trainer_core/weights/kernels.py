"""Triton twins of the decoders in `unpack`: each reads the packed bytes once and writes the weight once.

A kernel writes floats or, given a factor for each row, an 8-bit operand, and its output may be transposed. Its tile has
three axes: rows, groups of weights that share a scale, and the weights in a group. What a group shares has only the
first two until it is used, or Triton before 3.9 loads it once for each weight.

Strides must not be annotated as `int`. Triton would then not notice a stride of 1, and would store weight by weight.
"""

import struct
from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formats import FLOATS, GGUF, IQ4_VALUES, MXFP8_GROUP, NVFP4_GROUP, QINT4_GROUPS, SCALED, Bits, Blocks, Scales
from .frozen import Kernel

ROW_MAJOR_TILE = 32, 256, 8
COLUMN_MAJOR_TILE = 32, 256, 8
"""Rows, columns and warps, by the output's layout."""
FP8_EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}

NIBBLES = tl.constexpr(Scales.NIBBLES.value)
SPLIT = tl.constexpr(Scales.SPLIT.value)
PAIRS = tl.constexpr(Scales.PAIRS.value)
BYTES = tl.constexpr(Scales.BYTES.value)
HIGH_FIRST = tl.constexpr(Scales.HIGH_FIRST.value)
# The sixteen IQ4 values as the bytes of four integers, which keeps the table in registers.
IQ4_0, IQ4_1, IQ4_2, IQ4_3 = map(tl.constexpr, struct.unpack("<4i", struct.pack("16b", *IQ4_VALUES)))


@triton.jit
def rounded(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """To the nearest value of `dtype`, which may have 8 bits."""
    if dtype == tl.int8:
        # At this size a float's last bit counts ones, so adding rounds. A GPU converts at a quarter of that rate.
        value = (tl.clamp(value, -127.0, 127.0) + 12582912.0).to(tl.int32, bitcast=True)
    elif dtype == tl.float8e4nv:
        value = tl.clamp(value, -448.0, 448.0)
    return value.to(dtype)


@triton.jit
def _small_integer(code: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """`code - ZERO` as a float, by the same means."""
    return (code.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)


@triton.jit
def _tile(
    rows: int, width: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each group's row, its first column, and whether it exists."""
    row, first = tl.broadcast(
        tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None],
        tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS // GROUP)[None, :] * GROUP,
    )
    return row, first, (row < rows) & (first < width)


@triton.jit
def _run_from(at: tl.tensor, places: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(at[:, :, None] + places[None, None, :], live[:, :, None])


@triton.jit
def _store(
    code: tl.tensor,
    step: tl.tensor,
    low: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    live: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
) -> None:
    """Write `code * step + low`."""
    if factors is not None:
        factor = tl.load(factors + row, live)
        step *= factor
        low *= factor
    weight = rounded(code * step[:, :, None] + low[:, :, None], out.dtype.element_ty)
    column = first[:, :, None] + tl.arange(0, code.shape[2])[None, None, :]
    tl.store(out + row[:, :, None] * row_stride + column * column_stride, weight, live[:, :, None])


@triton.jit
def qint4_kernel(
    packed: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    rows: int,
    width: int,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    # A byte holds one weight from each half of the matrix, and `rows` counts one half.
    row, first, live = _tile(rows, width, ROWS, COLUMNS, 64)
    byte = _run_from(packed + row * width + first, tl.arange(0, 64), live)
    for half in tl.static_range(2):
        group = (row + half * rows) * (width // GROUP) + first // GROUP
        step = tl.load(scale + group, live).to(tl.float32)
        low = tl.load(shift + group, live).to(tl.float32)
        code = _small_integer((byte >> (4 * half)) & 15, 0)
        _store(code, step, -low, out, factors, row + half * rows, first, live, row_stride, column_stride)


@triton.jit
def _small_float(byte: tl.tensor, EXPONENT_BITS: tl.constexpr) -> tl.tensor:
    """Read through a float16, since many cards have no fp8 type."""
    bits = byte.to(tl.uint16)
    bits = ((bits & 128) << 8) | ((bits & 127) << (3 + EXPONENT_BITS))
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * (1 << (16 - (1 << (EXPONENT_BITS - 1))))


@triton.jit
def scaled_kernel(
    codes: tl.tensor,
    row_scale: tl.tensor,
    group_scale: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    rows: int,
    width: int,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    EXPONENT_BITS: tl.constexpr,
) -> None:
    """Integers, floats, or small floats with so many exponent bits. Either scale may be missing."""
    row, first, live = _tile(rows, width, ROWS, COLUMNS, GROUP)
    place, step = tl.arange(0, GROUP), tl.full(row.shape, 1, tl.float32)
    if EXPONENT_BITS == 2:  # two to a byte, the first above
        byte = _run_from(codes + row * (width // 2) + first // 2, tl.arange(0, GROUP // 2), live)
        nibble = tl.join(byte >> 4, byte).reshape(ROWS, COLUMNS // GROUP, GROUP)
        code = _small_float(((nibble & 8) << 4) | ((nibble & 7) << 2), 4) * 64
    elif EXPONENT_BITS > 0:
        code = _small_float(_run_from(codes + row * width + first, place, live), EXPONENT_BITS)
    else:
        code = _run_from(codes + row * width + first, place, live).to(tl.float32)
    if group_scale is not None:
        scale = tl.load(group_scale + row * (width // GROUP) + first // GROUP, live)
        step *= _small_float(scale, 4) if scale.dtype == tl.uint8 else scale.to(tl.float32)
    if row_scale is not None:
        step *= tl.load(row_scale + row, live).to(tl.float32)
    _store(code, step, tl.zeros_like(step), out, factors, row, first, live, row_stride, column_stride)


@triton.jit
def _field(start: tl.tensor, index: tl.tensor, live: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    run = index // RUN
    byte = tl.load(start + run // (8 // BITS) * RUN + index % RUN, live).to(tl.int32)
    return (byte >> (run % (8 // BITS) * BITS).to(tl.int32)) & ((1 << BITS) - 1)


@triton.jit
def _word(at: tl.tensor, live: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """Some formats' blocks are aligned to two bytes only."""
    if ALIGNED:
        word = tl.load(at.to(tl.pointer_type(tl.uint32)), live)
    else:
        halves = at.to(tl.pointer_type(tl.uint16))
        word = tl.load(halves, live).to(tl.uint32) | (tl.load(halves + 1, live).to(tl.uint32) << 16)
    return word


@triton.jit
def _four_words(at: tl.tensor, live: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """Joined, which leaves them in one thread with the address that they share."""
    even = tl.join(_word(at, live, ALIGNED), _word(at + 8, live, ALIGNED))
    odd = tl.join(_word(at + 4, live, ALIGNED), _word(at + 12, live, ALIGNED))
    return tl.join(even, odd).reshape(at.shape[0], at.shape[1], 4)


@triton.jit
def _after(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.join(first, second).permute(0, 1, 3, 2).reshape(first.shape[0], first.shape[1], 8)


@triton.jit
def _group_fields(
    start: tl.tensor,
    group: tl.tensor,
    live: tl.tensor,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """`_field` for a whole group, four values to a word, each in a byte of its own."""
    if RUN == 1:  # 32 single bits, which the product moves a byte apart
        nibbles = _word(start, live, ALIGNED)[:, :, None] >> (4 * tl.arange(0, 8)[None, None, :]) & 15
        codes = nibbles * 0x204081 & 0x1010101
    elif RUN < GROUP:  # the low nibbles of 16 bytes, then the high ones
        words = _four_words(start + group * RUN, live, ALIGNED)
        codes = _after(words, words >> 4) & 0xF0F0F0F
    else:
        run = group * GROUP // RUN
        at = start + run // (8 // BITS) * RUN + group * GROUP % RUN
        words = _four_words(at, live, ALIGNED)
        if GROUP == 32:
            words = _after(words, _four_words(at + 16, live, ALIGNED))
        codes = (words >> (run % (8 // BITS) * BITS)[:, :, None]) & (((1 << BITS) - 1) * 0x1010101)
    return codes


@triton.jit
def _half(at: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.float16)), live).to(tl.float32)


@triton.jit
def _group_scales(
    start: tl.tensor, group: tl.tensor, live: tl.tensor, SCALES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    scale = 1
    minimum = 1
    if SCALES == NIBBLES:
        both = tl.load(start + group, live).to(tl.int32)
        scale = both & 15
        minimum = -(both >> 4)
    elif SCALES == SPLIT:
        scale = (_field(start, group, live, 4, 8) | (_field(start + 8, group, live, 2, 4) << 4)) - 32
    elif SCALES == HIGH_FIRST:
        scale = (_field(start + 2, group, live, 4, 1) | (_field(start, group, live, 2, 1) << 4)) - 32
    elif SCALES == PAIRS:
        scales = tl.load(start + group % 4, live).to(tl.int32)
        minimums = tl.load(start + 4 + group % 4, live).to(tl.int32)
        rest = tl.load(start + 8 + group % 4, live).to(tl.int32)
        scale = tl.where(group < 4, scales & 63, (rest & 15) | (scales >> 6 << 4))
        minimum = -tl.where(group < 4, minimums & 63, (rest >> 4) | (minimums >> 6 << 4))
    elif SCALES == BYTES:
        scale = tl.load(start + group, live).to(tl.int8, bitcast=True)
    return scale, minimum


@triton.jit
def blocks_kernel(
    packed: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    rows: int,
    width: int,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    D_AT: tl.constexpr,
    M_AT: tl.constexpr,
    ZERO: tl.constexpr,
    LOW_AT: tl.constexpr,
    LOW_BITS: tl.constexpr,
    LOW_RUN: tl.constexpr,
    HIGH_AT: tl.constexpr,
    HIGH_BITS: tl.constexpr,
    HIGH_RUN: tl.constexpr,
    SCALES: tl.constexpr,
    SCALES_AT: tl.constexpr,
    NONLINEAR: tl.constexpr,
) -> None:
    row, first, live = _tile(rows, width, ROWS, COLUMNS, GROUP)
    number = (row * (width // GROUP) + first // GROUP).to(tl.uint32)
    block = packed + number // PER_BLOCK * SIZE
    group = number % PER_BLOCK
    # Four weights at a time: one by one, their bits take longer to gather than their bytes to move.
    codes = _group_fields(block + LOW_AT, group, live, GROUP, LOW_BITS, LOW_RUN, SIZE % 4 == 0)
    if HIGH_BITS > 0:
        codes |= _group_fields(block + HIGH_AT, group, live, GROUP, HIGH_BITS, HIGH_RUN, SIZE % 4 == 0) << LOW_BITS
    code = tl.join(tl.join(codes, codes >> 16), tl.join(codes >> 8, codes >> 24))
    code = code.reshape(ROWS, COLUMNS // GROUP, GROUP) & 255
    if NONLINEAR:
        four = tl.where(code < 8, tl.where(code < 4, IQ4_0, IQ4_1), tl.where(code < 12, IQ4_2, IQ4_3))
        code = four.to(tl.uint32, bitcast=True) >> (code % 4 * 8) & 255
    scale, minimum = _group_scales(block + SCALES_AT, group, live, SCALES)
    is_signed: tl.constexpr = NONLINEAR or LOW_BITS == 8
    value = code.to(tl.uint8).to(tl.int8, bitcast=True).to(tl.float32) if is_signed else _small_integer(code, ZERO)
    step = _half(block + D_AT, live) * scale
    low = _half(block + M_AT, live) * minimum if M_AT >= 0 else tl.zeros_like(step)
    _store(value, step, low, out, factors, row, first, live, row_stride, column_stride)


def _block_constants(layout: Blocks) -> dict[str, int]:
    high = layout.high or Bits(0, 0, 0)
    return {
        "GROUP": layout.group,
        "PER_BLOCK": layout.weights // layout.group,
        "SIZE": layout.size,
        "D_AT": layout.d_at,
        "M_AT": -1 if layout.m_at is None else layout.m_at,
        "ZERO": layout.zero,
        **dict(zip(("LOW_AT", "LOW_BITS", "LOW_RUN"), layout.low, strict=True)),
        **dict(zip(("HIGH_AT", "HIGH_BITS", "HIGH_RUN"), high, strict=True)),
        "SCALES": layout.scales.value,
        "SCALES_AT": layout.scales_at,
        "NONLINEAR": layout.nonlinear,
    }


def _launch(
    kernel: triton.JITFunction,
    parts: Sequence[Tensor | None],
    out: Tensor,
    factors: Tensor | None,
    rows: int,
    **more: int,
) -> None:
    *tile, warp_count = ROW_MAJOR_TILE if out.stride(1) == 1 else COLUMN_MAJOR_TILE
    grid = triton.cdiv(out.shape[1], tile[1]), triton.cdiv(rows, tile[0])
    kernel[grid](*parts, out, factors, rows, out.shape[1], *out.stride(), *tile, **more, num_warps=warp_count)


def _unpack_qint4(group: int, parts: Sequence[Tensor], out: Tensor, factors: Tensor | None) -> None:
    _launch(qint4_kernel, parts, out, factors, len(out) // 2, GROUP=group)


def _unpack_scaled(format: str, parts: Sequence[Tensor], out: Tensor, factors: Tensor | None) -> None:
    group, bits = MXFP8_GROUP, FP8_EXPONENT_BITS.get(parts[0].dtype, 0)
    codes, *scales = (part.view(torch.uint8) if part.dtype in FP8_EXPONENT_BITS else part for part in parts)
    row_scale, group_scale = scales[-1] if scales and format != "mxfp8" else None, None
    if format in ("mxfp8", "nvfp4"):
        group_scale = scales[0]
    if format == "nvfp4":
        group, bits = NVFP4_GROUP, 2
    _launch(scaled_kernel, (codes, row_scale, group_scale), out, factors, len(out), GROUP=group, EXPONENT_BITS=bits)


def _unpack_blocks(constants: dict[str, int], parts: Sequence[Tensor], out: Tensor, factors: Tensor | None) -> None:
    _launch(blocks_kernel, parts, out, factors, len(out), **constants)


KERNELS: dict[str, Kernel] = {
    **{name: partial(_unpack_qint4, group) for name, group in QINT4_GROUPS.items()},
    **{name: partial(_unpack_scaled, name) for name in ("qint8", *SCALED, *FLOATS)},
    **{name: partial(_unpack_blocks, _block_constants(layout)) for name, layout in GGUF.items()},
}
