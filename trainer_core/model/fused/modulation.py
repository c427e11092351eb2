"""Layer normalization with the timestep's shift and scale, one token a program."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..regions import EPS
from .output import get_magnitude_bits

MAX_WARP_COUNT = 8
MIN_COLUMNS_PER_WARP = 256


@triton.jit
def _load_row(pointer: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    return tl.load(pointer + row.to(tl.int64) * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _store_row(pointer: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    pointer += tl.program_id(0).to(tl.int64) * WIDTH
    tl.store(pointer + columns, values.to(pointer.dtype.element_ty), columns < WIDTH)


@triton.jit
def _normalize_row(
    x: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EPSILON: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's normalized row, with zeros past WIDTH, and its inverse standard deviation."""
    values = _load_row(x, tl.program_id(0), WIDTH, BLOCK)
    centered = tl.where(tl.arange(0, BLOCK) < WIDTH, values - tl.sum(values) / WIDTH, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centered * centered) / WIDTH + EPSILON)
    return centered * inverse_deviation, inverse_deviation


@triton.jit(do_not_specialize=["token_count"])
def modulate_kernel(
    x: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    row_maxima: tl.tensor,
    token_count: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    batch_index = tl.program_id(0) // token_count
    normalized, _ = _normalize_row(x, WIDTH, BLOCK, EPSILON)
    modulated = normalized * (1 + _load_row(scale, batch_index, WIDTH, BLOCK))
    modulated += _load_row(shift, batch_index, WIDTH, BLOCK)
    _store_row(out, modulated, WIDTH, BLOCK)
    tl.store(row_maxima + tl.program_id(0), tl.max(get_magnitude_bits(modulated)))


@triton.jit(do_not_specialize=["token_count"])
def modulate_backward_kernel(
    x: tl.tensor,
    scale: tl.tensor,
    grad_output: tl.tensor,
    grad_residual: tl.tensor,
    out: tl.tensor,
    token_count: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    normalized, inverse_deviation = _normalize_row(x, WIDTH, BLOCK, EPSILON)
    grad = _load_row(grad_output, row, WIDTH, BLOCK) * (1 + _load_row(scale, row // token_count, WIDTH, BLOCK))
    grad -= (tl.sum(grad) + normalized * tl.sum(grad * normalized)) / WIDTH
    _store_row(out, grad * inverse_deviation + _load_row(grad_residual, row, WIDTH, BLOCK), WIDTH, BLOCK)


def _get_launch_options(width: int) -> dict[str, float]:
    block = triton.next_power_of_2(width)
    warp_count = min(MAX_WARP_COUNT, triton.cdiv(block, MIN_COLUMNS_PER_WARP))
    return {"WIDTH": width, "BLOCK": block, "EPSILON": EPS, "num_warps": warp_count}


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return `regions.modulate` of a contiguous `x`, and the bits of each output row's largest magnitude."""
    batch_size, token_count, width = x.shape
    out = torch.empty_like(x)
    row_maxima = x.new_empty(batch_size * token_count, dtype=torch.int32)
    modulate_kernel[(len(row_maxima),)](x, shift, scale, out, row_maxima, token_count, **_get_launch_options(width))
    return out, row_maxima


def modulate_backward(x: Tensor, scale: Tensor, grad_output: Tensor, grad_residual: Tensor) -> Tensor:
    """Return the gradient of `x` through `modulate`, plus `grad_residual`."""
    batch_size, token_count, width = x.shape
    out = torch.empty_like(x)
    modulate_backward_kernel[(batch_size * token_count,)](
        x, scale, grad_output, grad_residual, out, token_count, **_get_launch_options(width)
    )
    return out
