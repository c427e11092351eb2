"""FLUX.2's two kinds of block. Each has a front, which may be recomputed, and a last product, which never is."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..weights.frozen import Weight
from .linear import Linear
from .positions import Places
from .products import Product
from .regions import Regions

T = TypeVar("T")
Front = tuple[Tensor, Tensor, Tensor | None]
"""The residual stream, the last layer's input, and that input lowered by the last layer's adapter."""
ALL_TOKENS = slice(None)


class BranchLayers(NamedTuple):
    """One stream's layers in a residual branch of `fused.blocks`."""

    first: Linear
    last: Linear
    modulation: Sequence[Tensor]
    """Shift, scale and gate."""
    norm_weights: Sequence[Weight] = ()
    """Of the queries and the keys. Empty for a branch without attention."""


class Hold(Enum):
    """What a block keeps for the backward pass."""

    INPUT = auto()
    PRODUCTS = auto()
    """Enough that no product is repeated."""
    ALL = auto()


@dataclass(frozen=True)
class Pass:
    """How one block is computed."""

    regions: Regions
    product: Product
    places: Places
    hold: Hold
    unpack_once: bool = False
    """A recomputed single block keeps its unpacked matrix for the backward product."""
    saving: Callable[[], AbstractContextManager[object]] = nullcontext
    """Decides where a recomputed block's inputs wait."""
    run_fused_branch: Callable[..., tuple[Tensor, ...]] | None = None
    """If set, it replaces `regions`."""

    def recomputed(self, part: Callable[..., T], *args: object) -> T:
        if not torch.is_grad_enabled():
            return part(self, *args)
        with self.saving():
            return cast(T, checkpoint(part, self, *args, use_reentrant=False, preserve_rng_state=False))

    def finish(self, last: Linear, gate: Tensor, front: Front) -> Tensor:
        x, hidden, low = front
        return self.regions.add_gated(x, gate, last.finish(hidden, low, self.product))


def _select_tokens(x: Tensor, tokens: slice) -> Tensor:
    # A clone is no view, so it shares the compiled graphs of the other blocks' activations.
    return x if tokens == ALL_TOKENS else x[:, tokens].clone(memory_format=torch.contiguous_format)


class _Norms:
    def __init__(self, layers: Mapping[str, Linear], attention: str) -> None:
        self.weights = [layers[f"{attention}.norm.{name}_norm"].weight for name in ("query", "key")]

    def like(self, x: Tensor) -> Tensor:
        return torch.stack([weight.unpack(x.dtype) for weight in self.weights])


class SingleBlock:
    """`mod` is shift, scale and gate."""

    def __init__(self, layers: Mapping[str, Linear], name: str) -> None:
        self.first, self.last, self.norms = layers[f"{name}.linear1"], layers[f"{name}.linear2"], _Norms(layers, name)

    def widen(self, how: Pass, x: Tensor, mod: Sequence[Tensor]) -> Tensor:
        keep_unpacked = how.unpack_once and how.hold is Hold.INPUT
        return self.first(how.regions.modulate(x, mod[0], mod[1]), how.product, keep_unpacked)

    def mix(self, how: Pass, wide: Tensor, output_tokens: slice) -> tuple[Tensor, Tensor | None]:
        hidden = how.regions.attention_and_mlp(wide, self.norms.like(wide), how.places)
        hidden = _select_tokens(hidden, output_tokens)
        return hidden, self.last.lower(hidden)

    def front(self, how: Pass, x: Tensor, mod: Sequence[Tensor], output_tokens: slice) -> tuple[Tensor, Tensor | None]:
        return self.mix(how, self.widen(how, x, mod), output_tokens)

    def __call__(self, how: Pass, x: Tensor, mod: Sequence[Tensor], output_tokens: slice = ALL_TOKENS) -> Tensor:
        """Only `output_tokens` pass through the last layer and are returned."""
        if how.run_fused_branch:
            layers = BranchLayers(self.first, self.last, mod, self.norms.weights)
            with how.saving():
                return how.run_fused_branch(how, [layers], [x], output_tokens)[0]
        if how.hold is Hold.INPUT:
            mixed = how.recomputed(self.front, x, mod, output_tokens)
        elif how.hold is Hold.PRODUCTS:
            mixed = how.recomputed(self.mix, self.widen(how, x, mod), output_tokens)
        else:
            mixed = self.front(how, x, mod, output_tokens)
        return how.finish(self.last, mod[2], (_select_tokens(x, output_tokens), *mixed))


class _Stream:
    """The text or the image half of a double block. `mod` is shift, scale and gate for attention, then the MLP."""

    def __init__(self, layers: Mapping[str, Linear], name: str) -> None:
        self.qkv, self.proj = layers[f"{name}_attn.qkv"], layers[f"{name}_attn.proj"]
        self.widen, self.last = layers[f"{name}_mlp.0"], layers[f"{name}_mlp.2"]
        self.norms = _Norms(layers, f"{name}_attn")

    def get_attention_layers(self, mod: Sequence[Tensor]) -> BranchLayers:
        return BranchLayers(self.qkv, self.proj, mod[:3], self.norms.weights)

    def get_mlp_layers(self, mod: Sequence[Tensor]) -> BranchLayers:
        return BranchLayers(self.widen, self.last, mod[3:])

    def before_attention(self, how: Pass, x: Tensor, mod: Sequence[Tensor]) -> Tensor:
        return self.qkv(how.regions.modulate(x, mod[0], mod[1]), how.product)

    def after_attention(self, how: Pass, x: Tensor, attended: Tensor, mod: Sequence[Tensor]) -> Front:
        x = how.regions.add_gated(x, mod[2], self.proj(attended, how.product))
        hidden = how.regions.swiglu(self.widen(how.regions.modulate(x, mod[3], mod[4]), how.product))
        return x, hidden, self.last.lower(hidden)


class DoubleBlock:
    """Its products and the arithmetic between them alternate, so it holds either its inputs or everything."""

    def __init__(self, layers: Mapping[str, Linear], name: str) -> None:
        self.text, self.image = _Stream(layers, f"{name}.txt"), _Stream(layers, f"{name}.img")

    def front(
        self, how: Pass, text: Tensor, image: Tensor, text_mod: Sequence[Tensor], image_mod: Sequence[Tensor]
    ) -> tuple[Front, Front]:
        for_text, for_image = how.regions.joint_attention(
            self.text.before_attention(how, text, text_mod),
            self.image.before_attention(how, image, image_mod),
            self.text.norms.like(text),
            self.image.norms.like(image),
            how.places,
        )
        return (
            self.text.after_attention(how, text, for_text, text_mod),
            self.image.after_attention(how, image, for_image, image_mod),
        )

    def __call__(
        self, how: Pass, text: Tensor, image: Tensor, text_mod: Sequence[Tensor], image_mod: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        if how.run_fused_branch:
            attention_layers = [self.text.get_attention_layers(text_mod), self.image.get_attention_layers(image_mod)]
            with how.saving():
                text, image = how.run_fused_branch(how, attention_layers, [text, image])
                (text,) = how.run_fused_branch(how, [self.text.get_mlp_layers(text_mod)], [text])
                (image,) = how.run_fused_branch(how, [self.image.get_mlp_layers(image_mod)], [image])
            return text, image
        inputs = text, image, text_mod, image_mod
        of_text, of_image = how.recomputed(self.front, *inputs) if how.hold is Hold.INPUT else self.front(how, *inputs)
        return how.finish(self.text.last, text_mod[5], of_text), how.finish(self.image.last, image_mod[5], of_image)
