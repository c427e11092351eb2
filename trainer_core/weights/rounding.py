"""Quantize one matrix with optimum-quanto. Only its quantizer and layout are used: its modules need a compiler."""

import functools
import importlib
import sys
from typing import Any

import torch
from torch import Tensor

from .formats import QINT4_GROUPS, quanto_parts
from .frozen import Weight
from .tensor_files import DTYPES

CHUNK_WEIGHTS = 2**24
REFITS = 3
SMALLEST_SCALE = 1e-30
"""A group of equal weights would otherwise divide by zero."""


@functools.cache
def _import_quanto() -> Any:
    """Without the libraries that it imports if they are there. They take seconds, and a user's may be broken."""
    hidden: dict[str, Any] = {name: None for name in ("transformers", "diffusers") if name not in sys.modules}
    sys.modules.update(hidden)
    try:
        return importlib.import_module("optimum.quanto")
    finally:
        for name in hidden:
            del sys.modules[name]


def fit_grid(groups: Tensor, refits: int = REFITS) -> tuple[Tensor, Tensor]:
    """Each group's scale and shift: cut its range into 16 cells, then round and refit by least squares in turn.

    docs/speed.md compares the error with that of quanto's minimum and maximum.
    """
    (low, high), mean = groups.aminmax(dim=1, keepdim=True), groups.mean(1, keepdim=True)
    scale = ((high - low) / 16).clamp_min(SMALLEST_SCALE)
    shift, centred = -low - scale / 2, groups - mean
    for _ in range(refits):
        codes = torch.addcdiv(shift / scale, groups, scale).round_().clamp_(0, 15)
        codes -= (mean_code := codes.mean(1, keepdim=True))
        spread = torch.linalg.vector_norm(codes, dim=1, keepdim=True).square().clamp_min(0.5)
        scale = (codes.mul_(centred).sum(1, keepdim=True) / spread).clamp_min(SMALLEST_SCALE)
        shift = scale * mean_code - mean
    return scale, shift


def quantize_matrix(matrix: Tensor, qtype: str) -> tuple[Tensor, ...]:
    """The tensors that `quanto_parts` lists. Codes are rounded against the bf16 scales that are stored."""
    quanto, matrix = _import_quanto(), matrix.float()
    if qtype == "qint8":
        scale = quanto.AbsmaxOptimizer()(matrix, quanto.qint8, 0).clamp_min(SMALLEST_SCALE).bfloat16()
        return quanto.quantize_weight(matrix, quanto.qint8, 0, scale.float(), optimized=False)._data, scale
    group = QINT4_GROUPS[qtype]
    scale, shift = (part.bfloat16() for part in fit_grid(matrix.view(-1, group)))
    packed = quanto.quantize_weight(matrix, quanto.qint4, 0, scale.float(), shift.float(), group, optimized=False)
    return packed._data._data, scale, shift


def quantize_weight(weight: Weight, qtype: str) -> list[Tensor]:
    """The same as quantizing the matrix whole, but with float32 copies of only a few rows at a time."""
    (rows, width), device = weight.shape, weight.parts[0].device
    layout = quanto_parts(qtype, weight.shape).values()
    codes, *scales = parts = [torch.empty(shape, dtype=DTYPES[kind], device=device) for kind, shape in layout]
    # A qint4 byte holds one weight from each half of the matrix, so a chunk takes rows from both.
    halves = 2 if qtype in QINT4_GROUPS else 1
    span, count = rows // halves, max(2, CHUNK_WEIGHTS // width // halves // 2 * 2)
    for first in range(0, span, count):
        last = min(first + count, span)
        chunk = [weight.rows(slice(half * span + first, half * span + last)) for half in range(halves)]
        new_codes, *new_scales = quantize_matrix(torch.cat([each.unpack(torch.float32) for each in chunk]), qtype)
        codes.view(span, width)[first:last] = new_codes.view(-1, width)
        for scale, new in zip(scales, new_scales, strict=True):
            scale.view(halves, span, -1)[:, first:last] = new.view(halves, last - first, -1)
    return parts
