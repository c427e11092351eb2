"""Random weights in any stored format, made packed: a full-size model needs no file and no quantizing."""

import math

import torch
from torch import Tensor

from .formats import FLOATS, GGUF, MXFP8_GROUP, NVFP4_GROUP, QUANTO, SCALED, Blocks, quanto_parts
from .frozen import Weight, to_eight_bits
from .stored import StoredWeight
from .tensor_files import DTYPES
from .unpack import unpack_blocks


def random_weight(format: str, shape: tuple[int, ...], device: torch.device) -> Weight:
    """Centred, with the variance that keeps a layer's output as large as its input."""
    spread = shape[-1] ** -0.5
    if format in FLOATS:
        return Weight.plain(torch.randn(shape, dtype=DTYPES[format], device=device).mul_(spread))
    if format in QUANTO:
        (kind, size), *per_group = quanto_parts(format, shape).values()
        codes = torch.randint(256, size, dtype=torch.uint8, device=device).view(DTYPES[kind])
        step = spread * math.sqrt(12) / (256 if format == "qint8" else 16)
        scale = torch.empty(per_group[0][1], dtype=torch.bfloat16, device=device).uniform_(0.8 * step, 1.2 * step)
        return Weight(format, shape, (codes, scale, 7.5 * scale)[: 1 + len(per_group)])
    if format in SCALED:
        return Weight(format, shape, _scaled_parts(format, *shape, device=device))
    layout = GGUF[format]
    blocks = torch.randint(256, (math.prod(shape) // layout.weights, layout.size), dtype=torch.uint8, device=device)
    sample = blocks[:1024].clone()
    from_codes, from_minimums = _decoded(sample, layout, 1, 0), _decoded(sample, layout, 0, 1)
    m = 0 if layout.m_at is None else -(from_codes.mean() / from_minimums.mean()).item()
    d = spread / (from_codes + m * from_minimums).std().item()
    _set_scales(blocks, layout, d, d * m)
    _set_scales(blocks[::2], layout, -d, -d * m)  # codes less their zero point lean to the negative side
    return Weight(format, shape, (blocks.flatten(),))


def _scaled_parts(format: str, rows: int, width: int, *, device: torch.device) -> tuple[Tensor, ...]:
    def about(size: float, columns: int = 1) -> Tensor:
        return torch.empty(rows, columns, device=device).uniform_(0.8 * size, 1.2 * size)

    spread = width**-0.5
    if format == "nvfp4":  # its sixteen values have a spread of 2.93
        codes = torch.randint(256, (rows, width // 2), dtype=torch.uint8, device=device)
        return codes, about(1, width // NVFP4_GROUP).to(torch.float8_e4m3fn), about(spread / 2.93)
    values = torch.randn(rows, width, dtype=torch.bfloat16, device=device).mul_(32)
    codes = to_eight_bits(values, torch.int8 if format == "int8" else torch.float8_e4m3fn)
    return codes, about(spread / 32, width // MXFP8_GROUP).bfloat16() if format == "mxfp8" else about(spread / 32)


def _set_scales(blocks: Tensor, layout: Blocks, d: float, m: float) -> None:
    for at, value in ((layout.d_at, d), (layout.m_at, m)):
        if at is not None:
            blocks[:, at : at + 2].view(torch.float16).fill_(value)


def _decoded(blocks: Tensor, layout: Blocks, d: float, m: float) -> Tensor:
    _set_scales(blocks, layout, d, m)
    out = torch.empty(len(blocks) * layout.weights, device=blocks.device)
    unpack_blocks(layout, [blocks], out)
    return out


def random_layer(stored: StoredWeight, device: torch.device) -> Weight:
    if len(stored.shape) == 2:
        return random_weight(stored.format, stored.shape, device)
    return Weight.plain(torch.empty(stored.shape, dtype=torch.bfloat16, device=device).uniform_(0.8, 1.2))
