"""The Base Model node."""

from comfy_api.latest import io

from ..trainer_core.settings import SPECS
from ..trainer_core.weights.base import open_base
from .folders import model_names, model_path, model_stamp
from .sockets import BaseSocket, ChosenBase
from .widgets import CATEGORY, widget


class BaseModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerBaseModel",
            display_name="FLUX.2 Base Model",
            category=CATEGORY,
            description="The model to train on. Only its header is read here: Train quantizes and loads it.",
            inputs=[
                io.Combo.Input("model", options=model_names("diffusion_models"), tooltip=SPECS["model"].help),
                widget("quantization"),
            ],
            outputs=[BaseSocket.Output("base_model", tooltip="Goes to Cache and to Train.")],
            has_intermediate_output=True,
        )

    @classmethod
    def fingerprint_inputs(cls, model: str | None, quantization: str | None) -> object:
        return model_stamp("diffusion_models", model)

    @classmethod
    def execute(cls, model: str, quantization: str) -> io.NodeOutput:
        base = open_base(model_path("diffusion_models", model))
        return io.NodeOutput(ChosenBase(base, quantization), ui={"status": [base.describe(quantization)]})
