"""One read of a matmul's input, which quantizes it, projects it to the LoRA rank and adds to a LoRA gradient."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...weights.frozen import LARGEST, LEAST_PEAK
from ...weights.kernels import rounded
from .output import Tile, get_lora_offsets, get_offsets, load_lora_hidden, load_lora_weight

OPERAND_TILE = Tile(64, 256, 4)
MIN_PROGRAM_COUNT = 1024
"""Each program adds its LoRA gradient atomically, so programs take as many rows as this count allows."""
MAX_RANK_BLOCK = 32
STAGE_COUNT = 2


class Quantization(NamedTuple):
    """`out` receives the input divided by `operand_factors` and by `row_scales`, which are written too."""

    row_maxima: Tensor
    operand_factors: Tensor | None
    out: Tensor
    row_scales: Tensor


class Projection(NamedTuple):
    """`scale * input @ weight.T`, for a `weight` of [rank, width]."""

    weight: Tensor
    scale: float


class GradientUpdate(NamedTuple):
    """`gradient += lora_hidden.T @ input`, for a float32 `gradient` of [rank, width]."""

    lora_hidden: Tensor
    gradient: Tensor


@triton.jit(do_not_specialize=["row_count", "program_row_count"])
def operand_kernel(
    x: tl.tensor,
    row_maxima: tl.tensor,
    operand_factors: tl.tensor,
    out: tl.tensor,
    row_scales: tl.tensor,
    lora_weight: tl.tensor,
    partial_sums: tl.tensor,
    lora_hidden: tl.tensor,
    gradient: tl.tensor,
    lora_scale: tl.tensor,
    width: tl.tensor,
    row_count: int,
    program_row_count: int,
    MAX_VALUE: tl.constexpr,
    MIN_MAXIMUM: tl.constexpr,
    RANK: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMN_COUNT + tl.arange(0, COLUMN_COUNT)
    ranks = tl.program_id(2) * RANK_BLOCK + tl.arange(0, RANK_BLOCK)
    if lora_weight is not None:
        weight_tile = tl.trans(load_lora_weight(lora_weight, ranks, columns, width, RANK, IS_TRANSPOSED))
        partial_sums += tl.program_id(0).to(tl.int64) * row_count * RANK
    if operand_factors is not None:
        inverse_factors = 1 / tl.load(operand_factors + columns)
    gradient_tile = tl.zeros((COLUMN_COUNT, RANK_BLOCK), tl.float32)
    # Programs that differ only in their ranks share `out`, and those that differ in their columns share `row_scales`.
    out_row_limit = tl.where(tl.program_id(2) == 0, row_count, 0)
    scale_row_limit = tl.where(tl.program_id(0) == 0, out_row_limit, 0)
    first_row = tl.program_id(1) * program_row_count
    for offset in range(0, tl.minimum(program_row_count, row_count - first_row), ROW_COUNT):
        rows = first_row + offset + tl.arange(0, ROW_COUNT)
        row_mask = rows < row_count
        tile = tl.load(x + get_offsets(rows, columns, width), row_mask[:, None], other=0.0)
        if out is not None:
            maxima = tl.load(row_maxima + rows, row_mask, other=0).to(tl.float32, bitcast=True)
            scales = tl.where(maxima < MIN_MAXIMUM, MIN_MAXIMUM, maxima) / MAX_VALUE
            tl.store(row_scales + rows, scales, rows < scale_row_limit)
            scaled = tile.to(tl.float32) * (1 / scales)[:, None]
            if operand_factors is not None:
                scaled *= inverse_factors[None, :]
            quantized = rounded(scaled, out.dtype.element_ty)
            tl.store(out + get_offsets(rows, columns, width), quantized, rows[:, None] < out_row_limit)
        if lora_weight is not None:
            projected = tl.dot(tile, weight_tile, input_precision="ieee") * lora_scale
            pointers = partial_sums + rows[:, None] * RANK + ranks[None, :]
            tl.store(pointers, projected.to(x.dtype.element_ty), row_mask[:, None] & (ranks[None, :] < RANK))
        if gradient is not None:
            hidden_tile = load_lora_hidden(lora_hidden, tl.minimum(rows, row_count - 1), ranks, RANK)
            gradient_tile = tl.dot(tl.trans(tile), hidden_tile, gradient_tile, input_precision="ieee")
    if gradient is not None:
        offsets = get_lora_offsets(ranks, columns, width, RANK, IS_TRANSPOSED)
        tl.atomic_add(gradient + offsets, tl.trans(gradient_tile), ranks[:, None] < RANK, sem="relaxed")


def process_operand(
    x: Tensor,
    quantization: Quantization | None = None,
    projection: Projection | None = None,
    update: GradientUpdate | None = None,
) -> Tensor | None:
    """Perform the requested operations on the contiguous [rows, width] input `x`. Returns the projection, if any.

    If both are given, `projection.weight` and `update.gradient` must have the same strides.
    """
    if not (quantization or projection or update):
        return None
    row_count, width = x.shape
    column_count = OPERAND_TILE.column_count if width % OPERAND_TILE.column_count == 0 else 128
    column_tile_count = width // column_count
    row_tile_count = triton.cdiv(row_count, OPERAND_TILE.row_count)
    program_row_count = OPERAND_TILE.row_count * max(1, row_tile_count * column_tile_count // MIN_PROGRAM_COUNT)

    lora_matrix = projection.weight if projection else update.gradient if update else None
    rank = 0 if lora_matrix is None else len(lora_matrix)
    is_transposed = lora_matrix is not None and not lora_matrix.is_contiguous()
    rank_block = 16 if rank <= 16 else MAX_RANK_BLOCK
    # Partial sums in place of atomic additions keep the forward pass deterministic.
    partial_sums = x.new_empty(column_tile_count, row_count, rank) if projection else None

    grid = column_tile_count, triton.cdiv(row_count, program_row_count), max(1, triton.cdiv(rank, rank_block))
    operand_kernel[grid](
        x, *(quantization or [None] * 4), projection and projection.weight, partial_sums, *(update or [None] * 2),
        float(projection.scale) if projection else 0.0, width, row_count, program_row_count,
        LARGEST[quantization.out.dtype] if quantization else 0.0, LEAST_PEAK, rank, is_transposed, rank_block,
        OPERAND_TILE.row_count, column_count, num_warps=OPERAND_TILE.warp_count, num_stages=STAGE_COUNT,
    )  # fmt: skip
    return None if partial_sums is None else torch.sum(partial_sums, 0)
