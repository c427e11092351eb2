"""The wide regions with their backward passes written out, for where nothing compiles.

Autograd would join the gradients of a split tensor by copying them, once for each split. Here every result is written
straight to its place. Norm weights get no gradient.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..weights.architecture import HEAD
from .positions import Places
from .regions import EAGER, EPS, attend, spread_rows

aten = torch.ops.aten


def _swiglu_into(out: Tensor, x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    result: Tensor = aten.silu.out(gate, out=out)
    return result.mul_(value)


def _swiglu_backward_into(out: Tensor, grad: Tensor, x: Tensor) -> Tensor:
    (gate, value), (of_gate, of_value) = x.chunk(2, -1), out.chunk(2, -1)
    aten.silu_backward.grad_input(torch.mul(grad, value, out=of_gate), gate, grad_input=of_gate)
    aten.silu.out(gate, out=of_value).mul_(grad)
    return out


def _turned(x: Tensor, factor: Tensor, turns: Tensor) -> Tensor:
    """`x * factor` in float32, with each pair of features rotated as a complex number."""
    product = torch.mul(x, factor, out=x.new_empty(x.shape, dtype=torch.float32))
    torch.view_as_complex(product.unflatten(-1, (-1, 2))).mul_(turns[:, :, None])
    return product


def _inverse_rms(x: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return lengths.square_().div_(HEAD).add_(EPS).rsqrt_()


def _of_kind(streams: Sequence[Tensor], kind: int, places: Places) -> list[Tensor]:
    """Each stream's queries (0), keys (1) or values (2), as [batch, tokens, heads, HEAD]."""
    text, *others = (stream.chunk(3, -1)[kind] for stream in streams)
    if kind and places.spread is not None:
        text = spread_rows(places.spread, text)
    return [x.unflatten(-1, (-1, HEAD)) for x in (text, *others)]


def _beside(parts: Sequence[Tensor], *wholes: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each part, and the tokens of each whole that belong to it."""
    return zip(parts, *(whole.split([part.shape[1] for part in parts], 1) for whole in wholes), strict=True)


def _heads(streams: Sequence[Tensor], norms: Sequence[Tensor], places: Places) -> list[Tensor]:
    """The queries, keys and values of all streams, then the inverse RMS that the queries and the keys had."""
    results, inverses = [], []
    for kind, turns in enumerate((places.queries, places.keys)):
        parts = _of_kind(streams, kind, places)
        results.append(parts[0].new_empty(len(parts[0]), turns.shape[1], *parts[0].shape[2:]))
        inverses.append(torch.cat([_inverse_rms(part) for part in parts], 1))
        pieces = _beside(parts, results[-1], inverses[-1], torch.view_as_complex(turns))
        for norm, (x, out, inverse, turn) in zip(norms, pieces, strict=True):
            torch.mul(_turned(x, norm[kind].float(), turn), inverse, out=out)
    values = _of_kind(streams, 2, places)
    return [*results, torch.cat(values, 1) if len(values) > 1 else values[0], *inverses]


def _heads_backward_into(
    outs: Sequence[Tensor],
    grads: Sequence[Tensor],
    streams: Sequence[Tensor],
    norms: Sequence[Tensor],
    places: Places,
    saved: Sequence[Tensor],
) -> None:
    """`saved` is what `_heads` returned, without the values."""
    for kind, grad in enumerate(grads):
        targets, is_spread = _of_kind(outs, kind, places._replace(spread=None)), kind and places.spread is not None
        text = targets[0]
        if is_spread:
            targets[0] = text.new_empty(len(text), grad.shape[1] - targets[1].shape[1], *text.shape[2:])
        if kind == 2:
            for target, part in _beside(targets, grad):
                target.copy_(part)
        else:
            result, inverse, turns = saved[kind], saved[2 + kind], (places.queries, places.keys)[kind]
            # The norm takes out what lies along its input. Rotating keeps that share, so the result serves.
            along = (grad * result).sum(-1, keepdim=True, dtype=torch.float32).mul_(inverse.square()).div_(-HEAD)
            pieces = _beside(targets, grad, along, inverse, torch.view_as_complex(turns).conj())
            for x, norm, (out, part, share, size, turn) in zip(
                _of_kind(streams, kind, places), norms, pieces, strict=True
            ):
                torch.mul(x, share, out=out).addcmul_(_turned(part, size, turn), norm[kind].float())
        if is_spread:
            assert places.spread is not None
            text.flatten(2).copy_(spread_rows(places.spread.mT, targets[0].flatten(2)))


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _swiglu_into(x.new_empty(*x.shape[:-1], x.shape[-1] // 2), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return _swiglu_backward_into(torch.empty_like(x), grad, x)


class _JointHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: Tensor, image: Tensor, norms: Sequence[Tensor], places: Places) -> tuple[Tensor, ...]:
        q, k, v, *inverses = _heads((text, image), norms, places)
        ctx.norms, ctx.places = norms, places
        ctx.save_for_backward(text, image, q, k, *inverses)
        return q, k, v

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        text, image, *saved = ctx.saved_tensors
        outs = torch.empty_like(text), torch.empty_like(image)
        _heads_backward_into(outs, grads, (text, image), ctx.norms, ctx.places, saved)
        return *outs, None, None


def _split_wide(wide: Tensor, places: Places) -> tuple[Sequence[Tensor], Tensor]:
    """A single block's streams, which are one unless the text is folded, and its MLP's input."""
    qkv, mlp = wide.tensor_split([wide.shape[-1] // 3], -1)
    return [qkv] if places.spread is None else qkv.tensor_split([places.spread.shape[-1]], 1), mlp


class _HeadsAndMlp(torch.autograd.Function):
    """The last output has the MLP's result in it, and room in front for attention's."""

    @staticmethod
    def forward(ctx: Any, wide: Tensor, norms: Tensor, places: Places) -> tuple[Tensor, ...]:
        (streams, mlp), width = _split_wide(wide, places), wide.shape[-1] // 9
        ctx.norms, ctx.places = [norms] * len(streams), places
        q, k, v, *inverses = _heads(streams, ctx.norms, places)
        hidden = wide.new_empty(*wide.shape[:2], 4 * width)
        _swiglu_into(hidden[..., width:], mlp)
        ctx.save_for_backward(wide, q, k, *inverses)
        return q, k, v, hidden

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wide, *saved = ctx.saved_tensors
        out = torch.empty_like(wide)
        (streams, mlp), (of_streams, of_mlp) = _split_wide(wide, ctx.places), _split_wide(out, ctx.places)
        _heads_backward_into(of_streams, grads[:3], streams, ctx.norms, ctx.places, saved)
        _swiglu_backward_into(of_mlp, grads[3][..., wide.shape[-1] // 9 :], mlp)
        return out, None, None


class _FillFront(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, attended: Tensor) -> Tensor:
        ctx.width = attended.shape[-1]
        ctx.mark_dirty(hidden)
        hidden[..., : ctx.width] = attended
        return hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad[..., : ctx.width]


def _joint_attention(
    text_qkv: Tensor, image_qkv: Tensor, text_norms: Tensor, image_norms: Tensor, places: Places
) -> tuple[Tensor, Tensor]:
    attended = attend(*_JointHeads.apply(text_qkv, image_qkv, (text_norms, image_norms), places))
    for_text, for_image = attended.split([text_qkv.shape[1], image_qkv.shape[1]], 1)
    return for_text.contiguous(), for_image.contiguous()


def _attention_and_mlp(wide: Tensor, norms: Tensor, places: Places) -> Tensor:
    *heads, hidden = _HeadsAndMlp.apply(wide, norms, places)
    filled: Tensor = _FillFront.apply(hidden, attend(*heads))
    return filled


BY_HAND = EAGER._replace(
    swiglu=_Swiglu.apply, joint_attention=_joint_attention, attention_and_mlp=_attention_and_mlp, name="manual"
)
FUSED = BY_HAND._replace(name="fused")
"""Selects the Triton blocks of `fused/`, which replace these functions."""
