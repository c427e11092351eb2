"""Select the fastest correct int8 matmul for this GPU: the library's, or the fused Triton kernel with some tile."""

import dataclasses
import functools
import math

import torch
from torch import Tensor

from ..model.products import FUSED_MULTIPLE, EightBitProduct
from ..weights.frozen import Weight

MAX_RELATIVE_ERROR = 0.01
ROUND_COUNT = 3


def select_int8_matmul(library_matmul: EightBitProduct, weight: Weight, row_count: int, rank: int) -> EightBitProduct:
    """Time each candidate on `weight`, forward and backward, with `row_count` random rows."""
    from ..model.fused.matmul import fused_matmul, get_supported_tiles

    if any(size % FUSED_MULTIPLE for size in weight.shape):
        return library_matmul
    device = weight.get_row_factors(torch.int8).device
    output_width, input_width = weight.shape
    draw_tensor = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    forward_arguments = draw_tensor(row_count, input_width), draw_tensor(output_width, rank).T / rank, False
    backward_arguments = draw_tensor(row_count, output_width), draw_tensor(rank, input_width) / rank, True
    lora_hidden = draw_tensor(row_count, rank)

    def run_matmuls(matmul: EightBitProduct) -> list[Tensor]:
        cases = forward_arguments, backward_arguments
        return [matmul(x, weight, lora_hidden, lora_weight, is_backward) for x, lora_weight, is_backward in cases]

    def measure_milliseconds(matmul: EightBitProduct) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        run_matmuls(matmul)  # keeps the GPU busy while the timed kernels are launched
        start.record()
        run_matmuls(matmul)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    expected_outputs = run_matmuls(library_matmul)
    milliseconds = {library_matmul: math.inf}
    for tile in get_supported_tiles(device):
        candidate = dataclasses.replace(library_matmul, fused_matmul=functools.partial(fused_matmul, tile=tile))
        try:
            pairs = zip(run_matmuls(candidate), expected_outputs, strict=True)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # Triton raises many types for a kernel that this GPU cannot run
            continue
        if all((actual - expected).norm() <= MAX_RELATIVE_ERROR * expected.norm() for actual, expected in pairs):
            milliseconds[candidate] = math.inf
    for _ in range(ROUND_COUNT):
        milliseconds = {matmul: min(best, measure_milliseconds(matmul)) for matmul, best in milliseconds.items()}
    return min(milliseconds, key=milliseconds.__getitem__)
