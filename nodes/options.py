"""The Training Options node."""

from typing import Any

from comfy_api.latest import io

from ..trainer_core.presets import NONE, PRESETS
from ..trainer_core.settings import SPECS, Settings
from .folders import model_names, model_path, model_stamp
from .widgets import CATEGORY, widget

OptionsSocket = io.Custom("FLUX2_OPTIONS")

# Saved workflows hold widget values by position: new ones go last.
WIDGETS = (
    *("caption_dropout", "flip", "preserve_class", "preservation_weight", "regularisation_weight"),
    *("optimizer", "warmup_steps", "lr_schedule", "schedule_steps", "gradient_accumulation", "scale_learning_rate"),
    *("timesteps", "min_noise", "max_noise", "ema", "layers", "blocks", "adapter", "lokr_factor"),
)


class Options(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerOptions",
            display_name="FLUX.2 Training Options",
            category=CATEGORY,
            description="A preset, and every further way to train. Connect it to Cache, which passes it on to Train.",
            inputs=[
                io.Combo.Input(
                    "preset",
                    options=list(PRESETS),
                    tooltip="Fills the widgets below, except those that you have changed.",
                    extra_dict={"presets": PRESETS},
                ),
                *map(widget, WIDGETS),
                io.Combo.Input("start_lora", options=[NONE, *model_names("loras")], tooltip=SPECS["start_lora"].help),
            ],
            outputs=[OptionsSocket.Output("options", tooltip="Goes to Cache, since some need more to be encoded.")],
            has_intermediate_output=True,
        )

    @classmethod
    def fingerprint_inputs(cls, start_lora: str | None, **inputs: Any) -> object:
        return start_lora == NONE or model_stamp("loras", start_lora)

    @classmethod
    def execute(cls, preset: str, start_lora: str, **values: Any) -> io.NodeOutput:
        # The page fills the widgets and sends preset "none". Any other value is from an API prompt or a link.
        options = PRESETS[preset] | {key: value for key, value in values.items() if value != SPECS[key].default}
        status = ", ".join(f"{key} {value}" for key, value in options.items()) or "The defaults"
        if start_lora != NONE:
            options["start_lora"], status = (
                str(model_path("loras", start_lora)),
                f"{status}, starting from {start_lora}",
            )
        Settings(**options)  # a mistake is shown on this node
        return io.NodeOutput(options, ui={"status": [f"{status}."]})
