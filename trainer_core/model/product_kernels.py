"""Row-wise quantization in Triton, for 8-bit matmuls outside the fused blocks. No bucket compiles it again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..weights.frozen import LARGEST, LEAST_PEAK
from ..weights.kernels import rounded

RUN = 2048
WARPS = 8


@triton.jit
def _run_of_row(x: tl.tensor, factors: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    values = tl.load(x + column, column < WIDTH, other=0.0).to(tl.float32)
    if factors is not None:
        values /= tl.load(factors + column, column < WIDTH, other=1.0)
    return values


@triton.jit
def round_rows_kernel(
    x: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    LARGEST: tl.constexpr,
    LEAST_PEAK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    peaks = tl.full((RUN,), LEAST_PEAK, tl.float32)
    for first in range(0, WIDTH, RUN):
        values = _run_of_row(x + start, factors, first + tl.arange(0, RUN), WIDTH)
        # A NaN has to reach the result, where the step notices it. The clamp below would hide it.
        peaks = tl.maximum(peaks, tl.where(values == values, tl.abs(values), float("inf")))
    step = tl.max(peaks) / LARGEST
    tl.store(steps + tl.program_id(0), step)
    for first in range(0, WIDTH, RUN):
        column = first + tl.arange(0, RUN)
        values = _run_of_row(x + start, factors, column, WIDTH) * (1 / step)
        tl.store(out + start + column, rounded(values, out.dtype.element_ty), column < WIDTH)


def round_rows(x: Tensor, factors: Tensor | None, out: Tensor) -> Tensor:
    steps, limits = x.new_empty(len(x), dtype=torch.float32), (LARGEST[out.dtype], LEAST_PEAK)
    round_rows_kernel[(len(x),)](x.contiguous(), factors, out, steps, x.shape[1], RUN, *limits, num_warps=WARPS)
    return steps
