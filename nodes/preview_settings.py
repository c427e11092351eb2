"""The Preview Settings node."""

import dataclasses
from typing import Any

import comfy.samplers
from comfy_api.latest import io
from torch import Tensor

from ..trainer_core.data.cache import require_fit
from ..trainer_core.errors import UserError
from ..trainer_core.previews.settings import PREVIEW_SPECS, PreviewSettings
from .folders import model_names, model_path, model_stamp
from .model_source import from_file
from .references import MAX_REFERENCES, encode_references
from .sockets import Encoders, EncodersSocket, Previews, PreviewsSocket
from .widgets import CATEGORY, widget

AS_TRAINED = "same as training"


class PreviewSettingsNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        sampler = dataclasses.replace(PREVIEW_SPECS["sampler"], choices=tuple(comfy.samplers.SAMPLER_NAMES))
        about = "A picture for the model to look at, as through ReferenceLatent. It is taken at its own size."
        references = io.Autogrow.TemplatePrefix(
            io.Image.Input("picture", tooltip=about), "reference", 0, MAX_REFERENCES
        )
        return io.Schema(
            node_id="Flux2TrainerPreviewSettings",
            display_name="FLUX.2 Preview Settings",
            category=CATEGORY,
            description="How to render previews, for Train, the Previewer and the Grid.",
            inputs=[
                EncodersSocket.Input("encoders", tooltip="For the VAE, and for prompts that are not cached yet."),
                io.Combo.Input(
                    "model",
                    options=[AS_TRAINED, *model_names("diffusion_models")],
                    tooltip="The file to render with. It is loaded for each preview and released afterwards. "
                    "A GGUF is small, and shows an early LoRA more truly than fp8 does.",
                ),
                # Saved workflows hold widget values by position: new settings go last.
                *(widget(key, PREVIEW_SPECS | {"sampler": sampler}) for key in PREVIEW_SPECS),
                io.Autogrow.Input("references", template=references, optional=True, tooltip=about),
            ],
            outputs=[PreviewsSocket.Output("previews", tooltip="Goes to Train, the Previewer or the Grid.")],
            has_intermediate_output=True,
        )

    @classmethod
    def fingerprint_inputs(cls, model: str | None, **inputs: Any) -> object:
        return model == AS_TRAINED or model_stamp("diffusion_models", model)

    @classmethod
    def execute(
        cls, encoders: Encoders, model: str, references: dict[str, Tensor] | None = None, **values: Any
    ) -> io.NodeOutput:
        settings = PreviewSettings(**values)
        if settings.sampler not in comfy.samplers.SAMPLER_NAMES:
            raise UserError(f"sampler {settings.sampler!r} is not one of ComfyUI's. Choose euler.")
        source = None if model == AS_TRAINED else from_file(model_path("diffusion_models", model))
        status = "Renders with the file that the run was trained on."
        if source and source.base:
            require_fit(encoders.text.name, encoders.context, source.base)
            kind = settings.kind_for(source.base)
            status = f"Renders as {kind}: {settings.recipe(kind).describe()}."
        if encoded := encode_references((references or {}).values(), encoders.vae):
            status += f" Reference pictures: {len(encoded)}."
        return io.NodeOutput(Previews(settings, encoders, source, encoded), ui={"status": [status]})
