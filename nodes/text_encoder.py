"""The nodes that choose a text encoder by its file name."""

from comfy_api.latest import io

from ..trainer_core.data.cache import Encoder
from ..trainer_core.settings import SPECS
from ..trainer_core.weights.encoder_files import require_flux2_vae, text_width
from ..trainer_core.weights.identity import get_encoder_identity
from .batched_text import encode_in_batches
from .folders import cache_folder, model_names, model_path, model_stamp
from .loading import borrowed, encode_pictures, load_clip, load_vae
from .sockets import Encoders, EncodersSocket
from .widgets import CATEGORY


def _text_encoder_input() -> io.Input:
    return io.Combo.Input("text_encoder", options=model_names("text_encoders"), tooltip=SPECS["text_encoder"].help)


class TextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerTextEncoder",
            display_name="FLUX.2 Text Encoder + VAE",
            category=CATEGORY,
            description="Names the encoders. Cache loads one only if it has to, and releases it before training.",
            inputs=[
                _text_encoder_input(),
                io.Combo.Input("vae", options=model_names("vae"), tooltip=SPECS["vae"].help),
            ],
            outputs=[EncodersSocket.Output("encoders", tooltip="Goes to Cache.")],
        )

    @classmethod
    def fingerprint_inputs(cls, text_encoder: str | None, vae: str | None) -> object:
        return model_stamp("text_encoders", text_encoder), model_stamp("vae", vae)

    @classmethod
    def execute(cls, text_encoder: str, vae: str) -> io.NodeOutput:
        text_file, vae_file = model_path("text_encoders", text_encoder), model_path("vae", vae)
        context = text_width(text_file)
        require_flux2_vae(vae_file)
        text = Encoder(
            str(text_file),
            get_encoder_identity(text_file, cache_folder()),
            lambda: borrowed(lambda: load_clip(text_file), encode_in_batches),
        )
        pixels = Encoder(
            str(vae_file),
            get_encoder_identity(vae_file, cache_folder()),
            lambda: borrowed(lambda: load_vae(vae_file), encode_pictures),
        )
        return io.NodeOutput(Encoders(text, pixels, context, lambda device: load_vae(vae_file, device)))


class LoadClip(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerLoadCLIP",
            display_name="FLUX.2 Load CLIP",
            category=CATEGORY,
            description="A text encoder for rendering. Unlike ComfyUI-GGUF's own node, it loads a Mistral GGUF.",
            inputs=[_text_encoder_input()],
            outputs=[
                io.Clip.Output(tooltip="For CLIP Text Encode. A safetensors file is read from disk for each prompt.")
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, text_encoder: str | None) -> object:
        return model_stamp("text_encoders", text_encoder)

    @classmethod
    def execute(cls, text_encoder: str) -> io.NodeOutput:
        path = model_path("text_encoders", text_encoder)
        text_width(path)  # refuses other files by name
        return io.NodeOutput(load_clip(path))
