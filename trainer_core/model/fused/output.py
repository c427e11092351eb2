"""A matmul's output whose scales and LoRA update are applied by the kernel that reads it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tile(NamedTuple):
    row_count: int
    column_count: int
    warp_count: int


OUTPUT_TILE = Tile(64, 128, 4)


class MatmulOutput(NamedTuple):
    """Represents `values * row_scales / column_factors + lora_hidden @ lora_weight`. Absent terms are None."""

    values: Tensor
    """[batch, tokens, width], contiguous."""
    row_scales: Tensor | None = None
    column_factors: Tensor | None = None
    lora_hidden: Tensor | None = None
    """[batch * tokens, rank], contiguous."""
    lora_weight: Tensor | None = None
    """[rank, width], contiguous or transposed."""

    @property
    def layout(self) -> tuple[int, bool]:
        """The compile-time arguments of `load_output`: RANK and IS_TRANSPOSED."""
        if self.lora_weight is None:
            return 0, False
        return len(self.lora_weight), not self.lora_weight.is_contiguous()


@triton.jit
def load_lora_weight(
    weight: tl.tensor,
    ranks: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Load a [ranks, columns] tile, with zeros for ranks past RANK."""
    offsets = get_lora_offsets(ranks, columns, width, RANK, IS_TRANSPOSED)
    return tl.load(weight + offsets, ranks[:, None] < RANK, other=0.0)


@triton.jit
def get_lora_offsets(
    ranks: tl.tensor, columns: tl.tensor, width: tl.tensor, RANK: tl.constexpr, IS_TRANSPOSED: tl.constexpr
) -> tl.tensor:
    rank_stride = 1 if IS_TRANSPOSED else width
    column_stride = RANK if IS_TRANSPOSED else 1
    return ranks[:, None] * rank_stride + columns[None, :] * column_stride


@triton.jit
def load_lora_hidden(lora_hidden: tl.tensor, rows: tl.tensor, ranks: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    return tl.load(lora_hidden + rows[:, None] * RANK + ranks[None, :], ranks[None, :] < RANK, other=0.0)


@triton.jit
def get_offsets(rows: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return rows[:, None].to(tl.int64) * width + columns[None, :]


@triton.jit
def load_output(
    values: tl.tensor,
    row_scales: tl.tensor,
    column_factors: tl.tensor,
    lora_hidden: tl.tensor,
    lora_weight: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Load a float32 tile of a MatmulOutput. Every index must be in range."""
    tile = tl.load(values + get_offsets(rows, columns, width)).to(tl.float32)
    if row_scales is not None:
        tile *= tl.load(row_scales + rows)[:, None]
    if column_factors is not None:
        tile *= (1 / tl.load(column_factors + columns))[None, :]
    for first_rank in tl.static_range(0, RANK, 16):
        ranks = first_rank + tl.arange(0, 16)
        hidden_tile = load_lora_hidden(lora_hidden, rows, ranks, RANK)
        weight_tile = load_lora_weight(lora_weight, ranks, columns, width, RANK, IS_TRANSPOSED)
        tile = tl.dot(hidden_tile, weight_tile, tile, input_precision="ieee")
    return tile


@triton.jit
def get_magnitude_bits(tile: tl.tensor) -> tl.tensor:
    """The bits of `abs(tile)`. They order as the magnitudes do, with NaN largest, so a maximum propagates NaN."""
    return tile.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def update_row_maxima(
    row_maxima: tl.tensor,
    operand_factors: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_mask: tl.tensor,
) -> None:
    """Record each row's largest magnitude after division by `operand_factors`, for the next matmul's quantization."""
    if row_maxima is not None:
        if operand_factors is not None:
            tile *= (1 / tl.load(operand_factors + columns))[None, :]
        tl.atomic_max(row_maxima + rows, tl.max(get_magnitude_bits(tile), 1), row_mask, sem="relaxed")


@triton.jit(do_not_specialize=["token_count", "source_token_count", "source_offset"])
def write_output_kernel(
    values: tl.tensor,
    row_scales: tl.tensor,
    column_factors: tl.tensor,
    lora_hidden: tl.tensor,
    lora_weight: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    row_maxima: tl.tensor,
    operand_factors: tl.tensor,
    out: tl.tensor,
    out_batch_stride: tl.tensor,
    out_row_stride: tl.tensor,
    width: tl.tensor,
    token_count: int,
    source_token_count: int,
    source_offset: int,
    RANK: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMN_COUNT + tl.arange(0, COLUMN_COUNT)
    tokens = tl.program_id(1) * ROW_COUNT + tl.arange(0, ROW_COUNT)
    batch_index = tl.program_id(2)
    token_mask = tokens < token_count
    tokens = tl.minimum(tokens, token_count - 1)
    rows = batch_index * token_count + tokens
    source_rows = batch_index * source_token_count + source_offset + tokens
    tile = load_output(
        values, row_scales, column_factors, lora_hidden, lora_weight, source_rows, columns, width, RANK, IS_TRANSPOSED
    )
    if gate is not None:
        tile *= tl.load(gate + batch_index * width + columns).to(tl.float32)[None, :]
    if residual is not None:
        tile += tl.load(residual + get_offsets(rows, columns, width)).to(tl.float32)
    update_row_maxima(row_maxima, operand_factors, tile, rows, columns, token_mask)
    out += batch_index.to(tl.int64) * out_batch_stride
    tl.store(out + get_offsets(tokens, columns, out_row_stride), tile.to(out.dtype.element_ty), token_mask[:, None])


def write_output(
    source: MatmulOutput,
    out: Tensor,
    *,
    source_offset: int = 0,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    row_maxima: Tensor | None = None,
    operand_factors: Tensor | None = None,
) -> Tensor:
    """Write `residual + gate * source` to `out`, from token `source_offset` and column 0 of `source` on.

    `out` is [batch, tokens, columns] with any batch and row strides, and may be `source.values`.
    """
    batch_size, token_count, column_count = out.shape
    _, source_token_count, width = source.values.shape
    grid = column_count // OUTPUT_TILE.column_count, triton.cdiv(token_count, OUTPUT_TILE.row_count), batch_size
    write_output_kernel[grid](
        *source, gate, residual, row_maxima, operand_factors, out, out.stride(0), out.stride(1),
        width, token_count, source_token_count, source_offset,
        *source.layout, OUTPUT_TILE.row_count, OUTPUT_TILE.column_count, num_warps=OUTPUT_TILE.warp_count,
    )  # fmt: skip
    return out


def materialize_output(source: MatmulOutput, dtype: torch.dtype) -> Tensor:
    """Apply the scales and the LoRA update, in place if `source.values` already has `dtype`."""
    if source.row_scales is None and source.lora_weight is None:
        return source.values
    out = source.values if source.values.dtype == dtype else torch.empty_like(source.values, dtype=dtype)
    return write_output(source, out)


def scale_and_add(
    values: Tensor, row_scales: Tensor, column_factors: Tensor | None, lora_hidden: Tensor, lora_weight: Tensor
) -> Tensor:
    """The Triton implementation of `products.scale_and_add`."""
    source = MatmulOutput(values[None], row_scales, column_factors, lora_hidden.contiguous(), lora_weight)
    return materialize_output(source, lora_hidden.dtype)[0]
