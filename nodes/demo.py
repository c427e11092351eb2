"""The Demo node: the toy model, its encoders and its photos, with nothing to download."""

import dataclasses
from pathlib import Path
from typing import Any

import comfy.sd
import folder_paths
from comfy_api.latest import io
from torch import Tensor

from ..trainer_core.demo import codecs, toy
from ..trainer_core.weights.architecture import PIXELS_PER_TOKEN
from ..trainer_core.weights.base import open_base
from .dataset import scan
from .dataset_paths import dataset_files, stamp_of
from .host import Status, is_dry_run
from .sockets import BaseSocket, ChosenBase, DatasetSocket, Encoders, EncodersSocket
from .widgets import CATEGORY


class ToyClip:
    """As much of ComfyUI's CLIP as its text encode node uses."""

    def tokenize(self, text: str) -> str:
        return text

    def encode_from_tokens_scheduled(self, tokens: str, add_dict: dict[str, Any] | None = None) -> list[list[Any]]:
        return [[codecs.encode_text(tokens), {"pooled_output": None, **(add_dict or {})}]]


class ToyVae:
    """As much of ComfyUI's VAE as its encode and decode nodes use."""

    def encode(self, pixels: Tensor) -> Tensor:
        return codecs.encode_pixels(pixels[..., :3].cpu())

    def decode(self, latents: Tensor) -> Tensor:
        return codecs.decode_latents(latents.cpu())

    def spacial_compression_encode(self) -> int:
        return PIXELS_PER_TOKEN


def _photos() -> Path:
    return Path(folder_paths.get_input_directory(), "flux2-trainer-demo").resolve()


class Demo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerDemo",
            display_name="FLUX.2 Trainer Demo",
            category=CATEGORY,
            description="A toy FLUX.2 and pictures of an owl that it has never seen. It trains in minutes on a CPU.",
            outputs=[
                DatasetSocket.Output("dataset", tooltip="Pictures of the owl, drawn into input/flux2-trainer-demo."),
                BaseSocket.Output("base_model", tooltip="The toy, to train on."),
                EncodersSocket.Output("encoders", tooltip="The toy's encoders, for Cache."),
                io.Model.Output(tooltip="The toy, to render with."),
                io.Clip.Output(tooltip="The toy's text encoder, to render with."),
                io.Vae.Output(tooltip="The toy's VAE, to render with."),
            ],
            hidden=[io.Hidden.unique_id],
            has_intermediate_output=True,
        )

    @classmethod
    def fingerprint_inputs(cls) -> str | float:
        return stamp_of(lambda: dataset_files(_photos()) if _photos().is_dir() else [])

    @classmethod
    def execute(cls) -> io.NodeOutput:
        toy.draw_photos(_photos())
        dataset, _, shown = scan(dataclasses.replace(toy.LESSON, dataset=str(_photos())), Status(cls.hidden.unique_id))
        base = ChosenBase(open_base(toy.MODEL), toy.LESSON.quantization)
        encoders = Encoders(toy.TEXT_ENCODER, toy.VAE, codecs.CONTEXT, lambda device: ToyVae())
        model = None if is_dry_run.get() else comfy.sd.load_diffusion_model(str(toy.MODEL))
        return io.NodeOutput(dataset, base, encoders, model, ToyClip(), ToyVae(), ui=shown)
