"""Attention's queries, keys and values: RMS normalization, rotary embedding, and expansion of compressed padding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...weights.architecture import HEAD
from ..positions import Places
from ..regions import EPS
from .output import MatmulOutput, Tile, get_offsets, load_output, update_row_maxima

FORWARD_TILE = Tile(32, HEAD, 4)
BACKWARD_TILE = Tile(32, HEAD, 4)
HEAD_DIM = tl.constexpr(HEAD)
EPSILON = tl.constexpr(EPS)


class TokenLayout(NamedTuple):
    """Maps the sequence's tokens, which each have one query, to its key positions. Padding tokens have several."""

    query_rotations: Tensor
    """[batch, tokens, HEAD], cosines and sines interleaved."""
    key_rotations: Tensor
    """[positions, HEAD]."""
    source_tokens: Tensor
    """[batch, positions]: the token that provides each position's key and value."""
    first_positions: Tensor
    position_counts: Tensor
    """[batch, tokens]: each token provides this many consecutive positions from `first_positions` on."""


class StreamSpan(NamedTuple):
    """Where the text or the image stream lies in the joint sequence."""

    token_offset: int
    position_offset: int
    position_count: int


def build_token_layout(places: Places, batch_size: int, dtype: torch.dtype) -> TokenLayout:
    # float16 halves the tables' traffic, and is 8 times as precise as the bf16 results.
    rotation_dtype = torch.float32 if dtype == torch.float32 else torch.float16
    query_rotations = places.queries.flatten(2).to(rotation_dtype).expand(batch_size, -1, -1).contiguous()
    key_rotations = places.keys[0].flatten(1).to(rotation_dtype)
    token_count = query_rotations.shape[1]
    position_counts = torch.ones(batch_size, token_count, dtype=torch.int32, device=key_rotations.device)
    if places.spread is not None:
        position_counts[:, : places.spread.shape[2]] = places.spread.sum(1, dtype=torch.float32)
    end_positions = position_counts.cumsum(1, dtype=torch.int32)
    positions = torch.arange(len(key_rotations), dtype=torch.int32, device=key_rotations.device).repeat(batch_size, 1)
    source_tokens = torch.searchsorted(end_positions, positions, right=True, out_int32=True)
    return TokenLayout(query_rotations, key_rotations, source_tokens, end_positions - position_counts, position_counts)


@triton.jit
def _load_head(pointer: tl.tensor, rows: tl.tensor, first_column: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(pointer + get_offsets(rows, first_column + tl.arange(0, HEAD_DIM), width)).to(tl.float32)


@triton.jit
def _rotate(tile: tl.tensor, rotations: tl.tensor, rows: tl.tensor, DIRECTION: tl.constexpr) -> tl.tensor:
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], HEAD_DIM // 2, 2)))
    cosines, sines = tl.split(tl.reshape(_load_head(rotations, rows, 0, HEAD_DIM), (tile.shape[0], HEAD_DIM // 2, 2)))
    sines *= DIRECTION
    rotated = tl.join(even * cosines - odd * sines, even * sines + odd * cosines)
    return tl.reshape(rotated, (tile.shape[0], HEAD_DIM))


@triton.jit
def _get_inverse_rms(tile: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(tile * tile, 1) / HEAD_DIM + EPSILON)[:, None]


@triton.jit
def _load_norm_weight(weight: tl.tensor) -> tl.tensor:
    return tl.load(weight + tl.arange(0, HEAD_DIM)).to(tl.float32)[None, :]


@triton.jit(
    do_not_specialize=[
        "token_offset", "position_offset", "position_count", "token_count", "total_token_count", "total_position_count"
    ]
)  # fmt: skip
def heads_kernel(
    values: tl.tensor,
    row_scales: tl.tensor,
    column_factors: tl.tensor,
    lora_hidden: tl.tensor,
    lora_weight: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    query_rotations: tl.tensor,
    key_rotations: tl.tensor,
    source_tokens: tl.tensor,
    query_out: tl.tensor,
    key_out: tl.tensor,
    value_out: tl.tensor,
    width: tl.tensor,
    hidden_size: tl.tensor,
    token_offset: int,
    position_offset: int,
    position_count: int,
    token_count: int,
    total_token_count: int,
    total_position_count: int,
    RANK: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    ROW_COUNT: tl.constexpr,
) -> None:
    head_columns = tl.program_id(0) * HEAD_DIM + tl.arange(0, HEAD_DIM)
    batch_index = tl.program_id(1)
    indices = tl.program_id(2) * ROW_COUNT + tl.arange(0, ROW_COUNT)
    for part in tl.static_range(3):
        if part == 0:
            row_mask = indices < token_count
            tokens = tl.minimum(indices, token_count - 1)
            out_rows = batch_index * total_token_count + token_offset + tokens
        else:
            row_mask = indices < position_count
            positions = position_offset + tl.minimum(indices, position_count - 1)
            out_rows = batch_index * total_position_count + positions
            tokens = tl.load(source_tokens + out_rows) - token_offset
        tile = load_output(
            values, row_scales, column_factors, lora_hidden, lora_weight,
            batch_index * token_count + tokens, part * hidden_size + head_columns, width, RANK, IS_TRANSPOSED,
        )  # fmt: skip
        if part == 0:
            tile = _rotate(tile * _get_inverse_rms(tile) * _load_norm_weight(query_norm), query_rotations, out_rows, 1)
            out = query_out
        elif part == 1:
            tile = _rotate(tile * _get_inverse_rms(tile) * _load_norm_weight(key_norm), key_rotations, positions, 1)
            out = key_out
        else:
            out = value_out
        tl.store(
            out + get_offsets(out_rows, head_columns, hidden_size), tile.to(out.dtype.element_ty), row_mask[:, None]
        )


@triton.jit
def _sum_over_positions(
    gradient: tl.tensor,
    rotations: tl.tensor,
    first_positions: tl.tensor,
    position_counts: tl.tensor,
    first_row: tl.tensor,
    hidden_size: tl.tensor,
) -> tl.tensor:
    """Add each token's key or value gradients over its positions, after undoing their rotation if there is one."""
    total = tl.zeros((first_positions.shape[0], HEAD_DIM), tl.float32)
    for index in range(tl.max(position_counts)):
        is_present = index < position_counts
        positions = tl.where(is_present, first_positions + index, 0)
        tile = _load_head(gradient, first_row + positions, tl.program_id(0) * HEAD_DIM, hidden_size)
        if rotations is not None:
            tile = _rotate(tile, rotations, positions, -1)
        total += tl.where(is_present[:, None], tile, 0.0)
    return total


@triton.jit(do_not_specialize=["token_offset", "token_count", "total_token_count", "total_position_count"])
def heads_backward_kernel(
    values: tl.tensor,
    row_scales: tl.tensor,
    column_factors: tl.tensor,
    lora_hidden: tl.tensor,
    lora_weight: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    query_rotations: tl.tensor,
    key_rotations: tl.tensor,
    first_positions: tl.tensor,
    position_counts: tl.tensor,
    grad_query: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    row_maxima: tl.tensor,
    operand_factors: tl.tensor,
    width: tl.tensor,
    hidden_size: tl.tensor,
    token_offset: int,
    token_count: int,
    total_token_count: int,
    total_position_count: int,
    RANK: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    ROW_COUNT: tl.constexpr,
) -> None:
    batch_index = tl.program_id(1)
    tokens = tl.program_id(2) * ROW_COUNT + tl.arange(0, ROW_COUNT)
    row_mask = tokens < token_count
    tokens = tl.minimum(tokens, token_count - 1)
    rows = batch_index * token_count + tokens
    joint_rows = batch_index * total_token_count + token_offset + tokens
    firsts = tl.load(first_positions + joint_rows)
    counts = tl.load(position_counts + joint_rows)
    first_key_row = batch_index * total_position_count
    for part in tl.static_range(3):
        columns = part * hidden_size + tl.program_id(0) * HEAD_DIM + tl.arange(0, HEAD_DIM)
        if part == 0:
            grad = _load_head(grad_query, joint_rows, tl.program_id(0) * HEAD_DIM, hidden_size)
            grad = _rotate(grad, query_rotations, joint_rows, -1) * _load_norm_weight(query_norm)
        elif part == 1:
            grad = _sum_over_positions(grad_key, key_rotations, firsts, counts, first_key_row, hidden_size)
            grad *= _load_norm_weight(key_norm)
        else:
            grad = _sum_over_positions(grad_value, None, firsts, counts, first_key_row, hidden_size)
        if part < 2:
            tile = load_output(
                values, row_scales, column_factors, lora_hidden, lora_weight, rows, columns, width, RANK, IS_TRANSPOSED
            )
            inverse_rms = _get_inverse_rms(tile)
            normalized = tile * inverse_rms
            grad = inverse_rms * (grad - normalized * (tl.sum(grad * normalized, 1) / HEAD_DIM)[:, None])
        update_row_maxima(row_maxima, operand_factors, grad, rows, columns, row_mask)
        tl.debug_barrier()  # the store overwrites what other threads load
        tl.store(values + get_offsets(rows, columns, width), grad.to(values.dtype.element_ty), row_mask[:, None])


def write_heads(
    projected: MatmulOutput, norms: Sequence[Tensor], layout: TokenLayout, span: StreamSpan, heads: Sequence[Tensor]
) -> None:
    """Write one stream's part of `heads`: the contiguous query, key and value, each [batch, length, heads, HEAD]."""
    batch_size, token_count, width = projected.values.shape
    query, key, _ = heads
    head_count = query.shape[2]
    grid = head_count, batch_size, triton.cdiv(span.position_count, FORWARD_TILE.row_count)
    heads_kernel[grid](
        *projected, *norms, layout.query_rotations, layout.key_rotations, layout.source_tokens, *heads,
        width, head_count * HEAD, *span, token_count, query.shape[1], key.shape[1],
        *projected.layout, FORWARD_TILE.row_count, num_warps=FORWARD_TILE.warp_count,
    )  # fmt: skip


def write_heads_backward(
    projected: MatmulOutput,
    norms: Sequence[Tensor],
    layout: TokenLayout,
    span: StreamSpan,
    grad_heads: Sequence[Tensor],
    row_maxima: Tensor | None,
    operand_factors: Tensor | None,
) -> None:
    """Overwrite the query, key and value columns of `projected` with their gradients."""
    batch_size, token_count, width = projected.values.shape
    grad_query, grad_key, _ = grad_heads
    head_count = grad_query.shape[2]
    grid = head_count, batch_size, triton.cdiv(token_count, BACKWARD_TILE.row_count)
    heads_backward_kernel[grid](
        *projected, *norms, layout.query_rotations, layout.key_rotations, layout.first_positions,
        layout.position_counts, *grad_heads, row_maxima, operand_factors,
        width, head_count * HEAD, span.token_offset, token_count, grad_query.shape[1], grad_key.shape[1],
        *projected.layout, BACKWARD_TILE.row_count, num_warps=BACKWARD_TILE.warp_count, num_stages=1,
    )  # fmt: skip
