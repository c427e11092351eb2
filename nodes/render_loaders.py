"""The model and LoRA loaders of the render templates."""

from typing import Any

import folder_paths
from comfy_api.latest import io

from .folders import model_names, model_path, model_stamp
from .loras import apply_lora, read_lora_for_model
from .model_source import get_model_loader
from .widgets import CATEGORY


class LoadModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerLoadModel",
            display_name="FLUX.2 Load Model",
            category=CATEGORY,
            description="A transformer for rendering. It adapts a GGUF's layers to ComfyUI 0.39 and later.",
            inputs=[
                io.Combo.Input(
                    "model",
                    options=model_names("diffusion_models"),
                    tooltip="One safetensors file, or a GGUF, which needs ComfyUI-GGUF.",
                )
            ],
            outputs=[io.Model.Output(tooltip="For FLUX.2 Load LoRA or a guider.")],
        )

    @classmethod
    def fingerprint_inputs(cls, model: str | None) -> object:
        return model_stamp("diffusion_models", model)

    @classmethod
    def execute(cls, model: str) -> io.NodeOutput:
        load_model = get_model_loader(model_path("diffusion_models", model))
        return io.NodeOutput(load_model())


class LoadLora(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerLoadLora",
            display_name="FLUX.2 Load LoRA",
            category=CATEGORY,
            description="Applies a LoRA from any trainer. A file that is damaged or for another model is an error.",
            inputs=[
                io.Model.Input("model", tooltip="FLUX.2 dev or klein."),
                io.Combo.Input(
                    "lora_name", options=folder_paths.get_filename_list("loras"), tooltip="Press R to refresh the list."
                ),
                io.Float.Input("strength", default=1.0, min=-100, max=100, step=0.01, tooltip="On the model."),
            ],
            outputs=[io.Model.Output(tooltip="The model with the LoRA applied.")],
        )

    @classmethod
    def fingerprint_inputs(cls, lora_name: str | None, **inputs: Any) -> object:
        return model_stamp("loras", lora_name)

    @classmethod
    def execute(cls, model: Any, lora_name: str, strength: float) -> io.NodeOutput:
        lora = read_lora_for_model(model_path("loras", lora_name), model)
        return io.NodeOutput(apply_lora(model, lora, strength))
