"""A test-only pack: a node and a route that look inside the running ComfyUI."""

import gc
import sys
from pathlib import Path

import folder_paths
from aiohttp import web
from comfy.ldm.flux.model import Flux
from comfy.text_encoders.llama import Llama2_
from safetensors.torch import save_file
from server import PromptServer

from . import stalling_card  # noqa: F401
from .layers import ProbeFusedModelOptions, ProbeFusedOptions, ProbeTiledDecode


class ProbeSaveConditioning:
    INPUT_IS_LIST, OUTPUT_NODE, RETURN_TYPES, FUNCTION = True, True, (), "save"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"conditioning": ("CONDITIONING",), "name": ("STRING",)}}

    def save(self, conditioning, name):
        tensors = {str(index): each[0][0].contiguous() for index, each in enumerate(conditioning)}
        Path(folder_paths.get_output_directory()).mkdir(exist_ok=True)
        save_file(tensors, Path(folder_paths.get_output_directory(), name[0]))
        return ()


NODE_CLASS_MAPPINGS = {
    each.__name__: each for each in (ProbeSaveConditioning, ProbeFusedModelOptions, ProbeFusedOptions, ProbeTiledDecode)
}


@PromptServer.instance.routes.get("/probe")
async def probe(request):
    encoders = [len(value.layers) for value in gc.get_objects() if type(value) is Llama2_]
    transformers = sum(type(value) is Flux for value in gc.get_objects())
    return web.json_response(
        {"text_encoder_layers": encoders, "transformers": transformers, "modules": sorted(sys.modules)}
    )
