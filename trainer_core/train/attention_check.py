"""Compare each fused attention backend with the math backend, and disable those that fail."""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..memory.estimate import Workload
from ..memory.room import compute_dtype
from ..model.regions import attend
from ..weights.architecture import HEAD, TEXT_ROWS, folded_rows
from .shortcuts import STAND_INS

BACKENDS = {
    "cuDNN attention": (SDPBackend.CUDNN_ATTENTION, torch.backends.cuda.enable_cudnn_sdp),
    "flash attention": (SDPBackend.FLASH_ATTENTION, torch.backends.cuda.enable_flash_sdp),
    "efficient attention": (SDPBackend.EFFICIENT_ATTENTION, torch.backends.cuda.enable_mem_efficient_sdp),
}
MAX_RELATIVE_ERROR = 0.05
"""Of any head's output or gradient. Correct bf16 kernels stay under 0.01."""
MAX_BATCHED_TOKEN_COUNT = 4096
SINGLE_BLOCK_VALUE_STRIDE = 9


class AttentionLayout(NamedTuple):
    batch_size: int
    head_count: int
    query_count: int
    key_count: int
    value_stride: int = 1
    """Between the tokens of `value`, in multiples of the hidden size."""


class BackendReport(NamedTuple):
    enabled: list[str]
    incorrect: list[str]
    """Disabled for wrong values. Other backends are disabled because they raise an error."""


def get_attention_layouts(work: Workload, image_token_counts: Collection[int]) -> tuple[AttentionLayout, ...]:
    """Return the largest bucket's layouts, with and without padding compression, and one of the smallest bucket."""
    head_count = work.architecture.width // HEAD
    text_length = max(TEXT_ROWS, work.captions[1])
    compressed_length = folded_rows(work.captions[1], STAND_INS[0])

    def build_layout(image_token_count: int, text_query_count: int, value_stride: int = 1) -> AttentionLayout:
        key_count = image_token_count + text_length
        batch_size = min(work.batch_size, 2 if key_count <= MAX_BATCHED_TOKEN_COUNT else 1)
        return AttentionLayout(batch_size, head_count, image_token_count + text_query_count, key_count, value_stride)

    layouts = [
        build_layout(min(image_token_counts), compressed_length),
        build_layout(max(image_token_counts), compressed_length),
        build_layout(max(image_token_counts), text_length),
        build_layout(max(image_token_counts), text_length, SINGLE_BLOCK_VALUE_STRIDE),
    ]
    return tuple(dict.fromkeys(layouts))


def verify_attention_backends(
    device: torch.device,
    layouts: Sequence[AttentionLayout],
    crashed_backends: Collection[str] = (),
    on_trial: Callable[[str], None] = lambda backend_name: None,
) -> BackendReport:
    """Disable each backend that has crashed, raises or is wrong at any layout. `on_trial` precedes each attempt."""
    report = BackendReport([], [])
    for name, (backend, set_enabled) in BACKENDS.items():
        is_correct = None
        if name not in crashed_backends:
            on_trial(name)
            is_correct = check_backend(backend, device, tuple(layouts))
        set_enabled(bool(is_correct))
        if is_correct:
            report.enabled.append(name)
        elif is_correct is not None:
            report.incorrect.append(name)
    return report


@functools.cache
def check_backend(backend: SDPBackend, device: torch.device, layouts: tuple[AttentionLayout, ...]) -> bool | None:
    """Return whether `backend` agrees with the math backend at every layout, or None if it raises."""
    for layout in layouts:
        try:
            # NaN fails this comparison too.
            if not _measure_error(backend, device, layout) <= MAX_RELATIVE_ERROR:
                return False
        except torch.OutOfMemoryError:
            continue  # a training pass needs more than this check, so the planner rejects the run
        except RuntimeError:
            # A failed launch can leave its error pending, to be raised by the next launch of any kernel.
            with suppress(RuntimeError):
                torch.ones(1, device=device).item()
            return None
    return True


def _measure_error(backend: SDPBackend, device: torch.device, layout: AttentionLayout) -> float:
    """Return the largest relative error of any head's output or gradient, on random input."""
    generator = torch.Generator(device).manual_seed(0)
    hidden_size = layout.head_count * HEAD

    def draw_tensor(token_count: int, row_stride: int = 1) -> Tensor:
        shape = layout.batch_size, token_count, row_stride * hidden_size
        rows = torch.empty(shape, dtype=compute_dtype(device), device=device)[..., :hidden_size]
        return rows.normal_(generator=generator).view(*shape[:2], layout.head_count, HEAD)

    inputs = [
        draw_tensor(layout.query_count),
        draw_tensor(layout.key_count),
        draw_tensor(layout.key_count, layout.value_stride),
    ]
    grad_output = draw_tensor(layout.query_count)
    actual_results = _differentiate_attention(backend, inputs, grad_output)

    errors = []
    for head in range(layout.head_count):  # the math backend holds all of a head's scores
        head_slice = slice(head, head + 1)
        head_inputs = [tensor[:, :, head_slice].float() for tensor in inputs]
        expected_results = _differentiate_attention(SDPBackend.MATH, head_inputs, grad_output[:, :, head_slice].float())
        for actual, expected in zip(actual_results, expected_results, strict=True):
            errors.append((actual[:, :, head_slice] - expected).norm() / expected.norm())
    return torch.stack(errors).max().item()


def _differentiate_attention(backend: SDPBackend, inputs: Sequence[Tensor], grad_output: Tensor) -> list[Tensor]:
    """Return the output and the gradients of query, key and value, each [batch, tokens, heads, HEAD]."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with warnings.catch_warnings(), sdpa_kernel(backend):
        warnings.simplefilter("ignore")  # an unsupported backend prints a page of reasons
        output = attend(*leaves).view_as(grad_output)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad_output)]
