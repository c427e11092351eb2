"""Decoders in plain torch. Each computes in float32 and rounds once, into the flat tensor `out`."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from .formats import GGUF, IQ4_VALUES, QINT4_GROUPS, Bits, Blocks, Scales

Decoder = Callable[[Sequence[Tensor], Tensor], None]
LOOKUP_PIECE = 2**24
"""An index takes four bytes, so a whole matrix of them would outweigh the result."""


def unpack_qint4(parts: Sequence[Tensor], out: Tensor) -> None:
    # The first half of the groups is in the low nibbles and the second half in the high ones.
    packed, scale, shift = parts
    step, low, halves = scale.float().view(2, -1, 1), -shift.float().view(2, -1, 1), out.view(2, *packed.shape)
    torch.addcmul(low[0], packed & 15, step[0], out=halves[0])
    torch.addcmul(low[1], packed >> 4, step[1], out=halves[1])


def unpack_scaled(parts: Sequence[Tensor], out: Tensor) -> None:
    """8-bit values, with a scale for each row or for each group of a row. bf16 holds any of them exactly."""
    codes, scale = parts
    out.copy_(codes.view(-1)).view(*scale.shape, -1).mul_(scale.float()[..., None])


def unpack_nvfp4(parts: Sequence[Tensor], out: Tensor) -> None:
    # Moved to the sign bit and the middle of a byte, a 4-bit float reads as an fp8 of 1/64 its value.
    codes, group_scale, row_scale = parts
    pairs = out.view(*codes.shape, 2)
    pairs[..., 0] = ((codes >> 2).bitwise_and_(28).bitwise_or_(codes & 128)).view(torch.float8_e4m3fn)
    pairs[..., 1] = ((codes << 2).bitwise_and_(28).bitwise_or_((codes << 4).bitwise_and_(128))).view(
        torch.float8_e4m3fn
    )
    out.view(*group_scale.shape, -1).mul_(group_scale.float().mul_(64 * row_scale)[..., None])


def unpack_blocks(layout: Blocks, parts: Sequence[Tensor], out: Tensor) -> None:
    blocks = parts[0].view(-1, layout.size)
    codes = _field(blocks, layout.low, layout.weights)
    if layout.high:
        codes |= _field(blocks, layout.high, layout.weights) << layout.low.bits
    if layout.nonlinear:
        values = _iq4_values(codes.device)
        for piece in codes.view(-1).split(LOOKUP_PIECE):
            piece.copy_(values.index_select(0, piece.int()))
    codes = codes.view(torch.int8).unflatten(1, (-1, layout.group))
    if layout.zero:
        codes -= layout.zero
    scale, minimum = _group_scales(blocks, layout)
    step = (_half(blocks, layout.d_at) * scale)[..., None]
    if layout.m_at is None:
        torch.mul(codes, step, out=out.view_as(codes))
    else:
        torch.addcmul((_half(blocks, layout.m_at) * minimum)[..., None], codes, step, out=out.view_as(codes))


@cache
def _iq4_values(device: torch.device) -> Tensor:
    """Made once, since a copy to the GPU waits for it."""
    return torch.tensor(IQ4_VALUES, dtype=torch.int8, device=device).view(torch.uint8)


def _field(blocks: Tensor, field: Bits, count: int) -> Tensor:
    packed = blocks[:, field.at : field.at + count * field.bits // 8]
    if field.bits == 8:
        return packed
    shifts = torch.arange(0, 8, field.bits, dtype=torch.uint8, device=blocks.device)
    values: Tensor = packed.unflatten(1, (-1, 1, field.run)) >> shifts[:, None]
    return values.bitwise_and_(2**field.bits - 1).flatten(1)


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].view(torch.float16).float()


def _group_scales(blocks: Tensor, layout: Blocks) -> tuple[Tensor | int, Tensor | int]:
    """What `d` and `m` are multiplied by in each group, sign included."""
    at = layout.scales_at
    match layout.scales:
        case Scales.NONE:
            return 1, 1
        case Scales.NIBBLES:
            both = blocks[:, at : at + 16]
            return both & 15, -(both >> 4).float()
        case Scales.SPLIT:
            six_bits = _field(blocks, Bits(at, 4, 8), 16) | _field(blocks, Bits(at + 8, 2, 4), 16) << 4
            return six_bits.float() - 32, 0
        case Scales.HIGH_FIRST:
            six_bits = _field(blocks, Bits(at + 2, 4, 1), 8) | _field(blocks, Bits(at, 2, 1), 8) << 4
            return six_bits.float() - 32, 0
        case Scales.PAIRS:
            scales, minimums, rest = blocks[:, at : at + 12].chunk(3, 1)
            return (
                torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1),
                -torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], 1).float(),
            )
        case Scales.BYTES:
            return blocks[:, at : at + 16].view(torch.int8), 0


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(QINT4_GROUPS, unpack_qint4),
    **dict.fromkeys(("qint8", "int8", "fp8", "mxfp8"), unpack_scaled),
    "nvfp4": unpack_nvfp4,
    **{name: partial(unpack_blocks, layout) for name, layout in GGUF.items()},
}
