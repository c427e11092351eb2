"""An 8-bit matmul whose epilogue applies both scales and adds the LoRA update, so the output is written once."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class MatmulTile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warp_count: int
    stage_count: int

    @property
    def shared_memory_bytes(self) -> int:
        """An upper bound: one buffer for each pipeline stage."""
        return self.stage_count * (self.block_m + self.block_n) * self.block_k


TILES = (MatmulTile(128, 256, 128, 8, 4), MatmulTile(128, 256, 64, 8, 3), MatmulTile(128, 128, 64, 4, 4))
"""The first is for data-center GPUs. The others fit the 99 KiB of shared memory of RTX 30 to 50."""


def get_supported_tiles(device: torch.device) -> list[MatmulTile]:
    properties = torch.cuda.get_device_properties(device)
    if not torch.version.hip and properties.major < 8:
        return []  # for RTX 20 GPUs, Triton 3.2 has no bf16, and later versions have no int8 matmul
    available_bytes = getattr(properties, "shared_memory_per_block_optin", 2**16)
    return [tile for tile in TILES if tile.shared_memory_bytes <= available_bytes]


@triton.jit(do_not_specialize=["row_count"])
def fused_matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    row_scales: tl.tensor,
    column_factors: tl.tensor,
    lora_hidden: tl.tensor,
    lora_weight: tl.tensor,
    out: tl.tensor,
    row_count: int,
    rank_stride: tl.tensor,
    column_stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Consecutive programs share a weight tile, so the weight is read from DRAM once.
    row_tile_count = tl.cdiv(row_count, BLOCK_M)
    rows = tl.program_id(0) % row_tile_count * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(0) // row_tile_count * BLOCK_N + tl.arange(0, BLOCK_N)
    safe_rows = rows % row_count
    offsets = tl.arange(0, BLOCK_K)
    x_tile = x + safe_rows[:, None].to(tl.int64) * K + offsets[None, :]
    weight_tile = weight + columns[None, :] * K + offsets[:, None]
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for _ in range(0, K, BLOCK_K):
        accumulator = tl.dot(tl.load(x_tile), tl.load(weight_tile), accumulator, out_dtype=accumulator.dtype)
        x_tile += BLOCK_K
        weight_tile += BLOCK_K
    values = accumulator.to(tl.float32) * tl.load(row_scales + safe_rows)[:, None]
    if column_factors is not None:
        values *= (1 / tl.load(column_factors + columns))[None, :]
    for first in tl.static_range(0, RANK, 16):
        rank = first + tl.arange(0, 16)
        left = tl.load(lora_hidden + safe_rows[:, None] * RANK + rank[None, :], rank[None, :] < RANK, other=0.0)
        right_tile = lora_weight + rank[:, None] * rank_stride + columns[None, :] * column_stride
        values = tl.dot(left, tl.load(right_tile, rank[:, None] < RANK, other=0.0), values)
    out_tile = out + rows[:, None].to(tl.int64) * N + columns[None, :]
    tl.store(out_tile, values.to(out.dtype.element_ty), rows[:, None] < row_count)


def fused_matmul(
    x: Tensor,
    weight: Tensor,
    row_scales: Tensor,
    column_factors: Tensor | None,
    lora_hidden: Tensor,
    lora_weight: Tensor,
    *,
    tile: MatmulTile,
) -> Tensor:
    """`x` is [rows, K] and `weight` is column-major [K, N], with N and K multiples of their block sizes."""
    row_count = len(row_scales)
    input_width, output_width = weight.shape
    out = lora_hidden.new_empty(row_count, output_width)
    fused_matmul_kernel[(triton.cdiv(row_count, tile.block_m) * (output_width // tile.block_n),)](
        x, weight, row_scales, column_factors, lora_hidden.contiguous(), lora_weight, out, row_count,
        *lora_weight.stride(), output_width, input_width, len(lora_weight), tile.block_m, tile.block_n, tile.block_k,
        num_warps=tile.warp_count, num_stages=tile.stage_count,
    )  # fmt: skip
    return out
