"""ComfyUI's own FLUX.2 graph, node for node. Everything that the host renders goes through `sample`."""

from collections.abc import Callable, Sequence
from typing import Any

import comfy.model_management
import comfy.utils
from PIL import Image
from torch import Tensor

import nodes

from ..trainer_core.previews.settings import Recipe
from ..trainer_core.weights.architecture import PIXELS_PER_TOKEN

TILE, OVERLAP = 32, 4
"""In latent pixels. A tile of 512 px takes the VAE 1.5 GiB."""
OnStep = Callable[[int], None]
"""Called after each sampling step with the number that are done. It ends the render by raising."""


def _stock(name: str, *inputs: Any) -> Any:
    return nodes.NODE_CLASS_MAPPINGS[name].execute(*inputs)[0]


def sigmas_of(recipe: Recipe) -> Tensor:
    sigmas: Tensor = _stock("Flux2Scheduler", recipe.steps, recipe.width, recipe.height)
    return sigmas


def _conditioning(text: Tensor, references: Sequence[Tensor]) -> Any:
    conditioning = [[text[None], {}]]
    for latents in references:
        conditioning = _stock("ReferenceLatent", conditioning, {"samples": latents})
    return conditioning


def sample(
    model: Any,
    recipe: Recipe,
    text: Tensor,
    negative: Tensor | None,
    references: Sequence[Tensor],
    seed: int,
    on_step: OnStep,
) -> Tensor:
    """The latents of one picture."""
    positive = _conditioning(text, references)
    if recipe.is_embedded:
        positive = _stock("FluxGuidance", positive, recipe.guidance)
    if negative is None:
        guider = _stock("BasicGuider", model, positive)
    else:
        guider = _stock("CFGGuider", model, positive, _conditioning(negative, references), recipe.guidance)
    empty = _stock("EmptyFlux2LatentImage", recipe.width, recipe.height, 1)
    # SamplerCustomAdvanced's one call, which takes no callback of ours when it is made through that node.
    latents: Tensor = guider.sample(
        _stock("RandomNoise", seed).generate_noise(empty),
        empty["samples"],
        _stock("KSamplerSelect", recipe.sampler),
        sigmas_of(recipe),
        callback=lambda step, *_: on_step(step + 1),
        disable_pbar=True,
        seed=seed,
    )
    return latents.to(comfy.model_management.intermediate_device())


class Tiled:
    """A VAE whose memory does not grow with the picture. ComfyUI's own tiled decoding makes three passes."""

    def __init__(self, vae: Any, before_tile: Callable[[], None]) -> None:
        self._vae, self._before_tile = vae, before_tile

    def decode(self, latents: Tensor) -> Tensor:
        def one(tile: Tensor) -> Tensor:
            self._before_tile()
            pixels: Tensor = self._vae.decode(tile)
            return pixels.movedim(-1, 1)

        if latents[0, 0].numel() <= TILE**2:
            return one(latents).movedim(1, -1)
        whole: Tensor = comfy.utils.tiled_scale(latents, one, TILE, TILE, OVERLAP, upscale_amount=PIXELS_PER_TOKEN)
        return whole.movedim(1, -1)


def decode(vae: Any, latents: Tensor) -> Image.Image:
    """Rounded down to bytes, as Save Image does it."""
    if not latents.isfinite().all() or not (pixels := vae.decode(latents)[0].cpu()).isfinite().all():
        raise FloatingPointError("The picture came out as NaN. Check the model file, the VAE and the strength.")
    return Image.fromarray((255.0 * pixels.numpy()).clip(0, 255).astype("uint8"))
