"""A frozen linear layer with a LoRA adapter beside it."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..weights.frozen import Weight
from .products import Product, exact_product


@dataclass(frozen=True)
class Adapter:
    """Adds `scale * up @ down` to a weight or, as a LoKr, the Kronecker product of `mix` with that."""

    down: Tensor
    up: Tensor
    scale: float
    mix: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.down, self.up) if self.mix is None else (self.down, self.up, self.mix)


def _ready(weight: Weight, unpacked: Tensor | None) -> Weight:
    return weight if unpacked is None else Weight.plain(unpacked)


class _FrozenProduct(torch.autograd.Function):
    """`x @ weight.T`. Autograd would keep the unpacked weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, product: Product, unpacked: Tensor | None) -> Tensor:
        ctx.weight, ctx.product = weight, product
        ctx.save_for_backward(unpacked)
        return product(x, _ready(weight, unpacked), x.new_empty(len(x), 0), x.new_empty(0, weight.shape[0]), False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        nothing = grad.new_empty(len(grad), 0), grad.new_empty(0, ctx.weight.shape[1])
        return ctx.product(grad, _ready(ctx.weight, *ctx.saved_tensors), *nothing, True), None, None, None


class _AdaptedProduct(torch.autograd.Function):
    """`x @ weight.T + scale * low @ up.T`, where `low` is `x @ down.T`. It does not keep `x`.

    The gradient that reaches `x` through `low` is added here, which spares a pass over it.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, low: Tensor, up: Tensor, layer: "Linear", product: Product, unpacked: Tensor | None
    ) -> Tensor:
        assert layer.adapter
        ctx.weight, ctx.adapter, ctx.product = layer.weight, layer.adapter, product
        low = low * layer.adapter.scale
        ctx.save_for_backward(low, up, unpacked)
        return product(x, _ready(layer.weight, unpacked), low, up.to(x.dtype).T, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        low, up, unpacked = ctx.saved_tensors
        grad_low = (grad @ up.to(grad.dtype)).mul_(ctx.adapter.scale)
        grad_up = (grad.T @ low).to(up.dtype)
        grad_x = ctx.product(grad, _ready(ctx.weight, unpacked), grad_low, ctx.adapter.down.to(grad.dtype), True)
        return grad_x, grad_low, grad_up, None, None, None


@dataclass(frozen=True)
class Linear:
    """The product comes in two halves because only `lower` needs `x` again in the backward pass.

    A block's last layer runs `lower` inside the checkpoint and `finish` outside, so that its big product is
    never recomputed.
    """

    weight: Weight
    adapter: Adapter | None

    def lower(self, x: Tensor) -> Tensor | None:
        if not (adapter := self.adapter):
            return None
        if adapter.mix is None:
            return F.linear(x.detach().flatten(0, -2), adapter.down.to(x.dtype))
        # A LoKr lowers each stretch of the input alike, and mixes the results into one for each stretch of the output.
        low = F.linear(x.flatten(0, -2).unflatten(1, (adapter.mix.shape[1], -1)), adapter.down.to(x.dtype))
        return F.linear(low.mT, adapter.scale * adapter.mix.to(x.dtype)).mT.flatten(0, 1)

    def finish(self, x: Tensor, low: Tensor | None, product: Product, keep_unpacked: bool = False) -> Tensor:
        """Inside a checkpoint, `keep_unpacked` lets the recomputed product and the backward one unpack once."""
        adapter, rows = self.adapter, x.flatten(0, -2)
        unpacked = self.weight.unpack(x.dtype) if keep_unpacked else None
        y: Tensor
        if self.weight.parts[0].requires_grad:  # the toy's pre-training
            y = F.linear(rows, self.weight.unpack(x.dtype))
        elif adapter and adapter.mix is None:
            y = _AdaptedProduct.apply(rows, low, adapter.up, self, product, unpacked)
        else:
            y = _FrozenProduct.apply(rows, self.weight, product, unpacked)
            if adapter and low is not None:
                y = torch.addmm(y.view(len(low), -1), low, adapter.up.to(x.dtype).T)
        return y.view(*x.shape[:-1], -1)

    def __call__(self, x: Tensor, product: Product = exact_product, keep_unpacked: bool = False) -> Tensor:
        return self.finish(x, self.lower(x), product, keep_unpacked)
