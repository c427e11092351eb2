"""The FLUX.2 transformer. ComfyUI's own adds residuals in place, which gives wrong gradients under checkpointing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..weights.architecture import Architecture, block_of
from ..weights.frozen import Weight
from .blocks import ALL_TOKENS, DoubleBlock, Hold, Pass, SingleBlock
from .linear import Adapter, Linear
from .positions import Fold, Places, places_of, time_features
from .products import Product, exact_product
from .regions import EAGER, Regions, modulate

MODULATIONS = (
    "double_stream_modulation_txt.lin",
    "double_stream_modulation_img.lin",
    "single_stream_modulation.lin",
    "final_layer.adaLN_modulation.1",
)


@dataclass(frozen=True)
class Method:
    """How a pass is computed. Only `product` changes the result."""

    regions: Regions = EAGER
    product: Product = exact_product
    recompute: bool = True
    held: int = 0
    """So many of the last blocks repeat no product."""
    unpack_once: bool = False
    parked: int = 0
    """So many of the first blocks save their inputs inside the context `park`."""
    park: Callable[[], AbstractContextManager[object]] = nullcontext
    compute_weights: Mapping[Tensor, Tensor] | None = None
    """The adapters' tensors in the compute dtype. If given, the fused Triton blocks replace `regions`."""

    def passes(self, blocks: int, places: Places, batch_size: int, dtype: torch.dtype) -> Iterator[Pass]:
        run_fused_branch = None
        if self.compute_weights is not None:
            from .fused.blocks import FusedBranchRunner

            run_fused_branch = FusedBranchRunner(self.compute_weights, places, batch_size, dtype)
        for index in range(blocks):
            hold = Hold.ALL if not self.recompute else Hold.PRODUCTS if index >= blocks - self.held else Hold.INPUT
            saving = self.park if index < self.parked else nullcontext
            yield Pass(self.regions, self.product, places, hold, self.unpack_once, saving, run_fused_branch)


class Transformer:
    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Weight],
        adapters: Mapping[str, Adapter],
        dtype: torch.dtype,
    ) -> None:
        self.architecture, self.weights, self.adapters, self.dtype = architecture, weights, adapters, dtype
        self.device = weights["img_in"].parts[0].device
        self._layers = {name: Linear(weight, adapters.get(name)) for name, weight in weights.items()}
        self._doubles = [DoubleBlock(self._layers, f"double_blocks.{i}") for i in range(architecture.doubles)]
        self._singles = [SingleBlock(self._layers, f"single_blocks.{i}") for i in range(architecture.singles)]
        adapted = set(map(block_of, adapters))
        self._first_adapted = min((i for i, block in enumerate(architecture.blocks()) if block in adapted), default=0)

    def __call__(
        self,
        latents: Tensor,
        text: Tensor,
        t: Tensor,
        guidance: float,
        references: Sequence[Tensor] = (),
        *,
        regions: Regions = EAGER,
        recompute: bool = True,
    ) -> Tensor:
        """The velocity (noise minus picture) for latents [batch, 128, h, w] at noise levels `t` in 0..1."""
        modulation = self.modulation(t, guidance)
        return self.predict(latents, text, modulation, Method(regions, recompute=recompute), references=references)

    def modulation(self, t: Tensor, guidance: float) -> Tensor:
        """Every shift, scale and gate, [batch, 17, width]. Computed where these weights are, which may be in RAM."""
        t = t.to(self.weights["time_in.in_layer"].parts[0].device)
        when = self._embed("time_in", t)
        if self.architecture.guidance:
            when = when + self._embed("guidance_in", torch.full_like(t, guidance))
        parts = [self._layers[name](F.silu(when)) for name in MODULATIONS]
        return torch.cat(parts, -1).view(len(t), -1, self.architecture.width)

    def predict(
        self,
        latents: Tensor,
        text: Tensor,
        modulation: Tensor,
        method: Method,
        fold: Fold | None = None,
        references: Sequence[Tensor] = (),
    ) -> Tensor:
        pictures, text_rows = [latents, *references], text.shape[1]
        text = self._layers["txt_in"](text.to(self.dtype))
        image = self._layers["img_in"](torch.cat([x.flatten(2).mT for x in pictures], 1).to(self.dtype))
        places = places_of(text, fold, [x.shape[2:] for x in pictures])
        passes = enumerate(method.passes(len(self._doubles) + len(self._singles), places, len(latents), self.dtype))
        mod = [part.clone(memory_format=torch.contiguous_format) for part in modulation.to(self.device).split(1, 1)]

        for double, (index, how) in zip(self._doubles, passes, strict=False):
            with self._gradients_in(index, text, image):
                text, image = double(how, text, image, mod[:6], mod[6:12])
        x = torch.cat([text, image], 1)
        # The final layer reads neither text nor reference tokens, so the last block does not finish them.
        latent_tokens = slice(text_rows, text_rows + latents.shape[2] * latents.shape[3])
        for single, (index, how) in zip(self._singles, passes, strict=True):
            with self._gradients_in(index, x):
                x = single(how, x, mod[12:15], latent_tokens if single is self._singles[-1] else ALL_TOKENS)

        x = modulate(x, *mod[15:])
        return self._layers["final_layer.linear"](x).mT.reshape(latents.shape)

    def _embed(self, name: str, value: Tensor) -> Tensor:
        hidden = self._layers[f"{name}.in_layer"](time_features(value).to(self.dtype))
        return self._layers[f"{name}.out_layer"](F.silu(hidden))

    def _gradients_in(self, block: int, *inputs: Tensor) -> AbstractContextManager[object]:
        """The blocks before the first adapter need no backward pass."""
        if block == self._first_adapted and torch.is_grad_enabled():
            for x in inputs:
                x.requires_grad_()  # so that this block shares the compiled graphs of those after it
        return torch.no_grad() if block < self._first_adapted else nullcontext()
