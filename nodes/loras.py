"""Apply a LoRA file only if all of it fits. ComfyUI's own loader logs the keys that do not, and goes on."""

from pathlib import Path
from typing import Any

import comfy.sd

from ..trainer_core.errors import UserError
from ..trainer_core.weights.architecture import Architecture
from ..trainer_core.weights.lora_files import LoraError
from ..trainer_core.weights.lora_reader import Lora, read_lora


class UnfitLora(UserError):
    """The message names the file, and what is wrong with it."""


def _get_architecture(model: Any) -> Architecture:
    config = model.model.model_config.unet_config
    if config.get("image_model") != "flux2":
        raise UserError("The connected model is not FLUX.2. Connect FLUX.2 dev or klein.")
    keys = ("hidden_size", "depth", "depth_single_blocks", "context_in_dim", "guidance_embed")
    return Architecture(*(config[key] for key in keys))


def read_lora_for_model(path: Path, model: Any) -> Lora:
    """With `model` None, the LoRA must fit some FLUX.2 model."""
    try:
        return read_lora(path, None if model is None else _get_architecture(model))
    except LoraError as error:
        outcome = "was rejected" if model is None else "was not applied"
        raise UnfitLora(f"{path.name} {outcome}: {error.reason}.") from error


def apply_lora(model: Any, lora: Lora, strength: float) -> Any:
    return comfy.sd.load_lora_for_models(model, None, lora.tensors, strength, 0)[0]
