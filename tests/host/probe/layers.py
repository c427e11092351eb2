"""Nodes that call parts of the pack which no graph can reach at a small cost."""

import sys

import torch

IDLE = {"input_act": None, "act_weight": None, "act_eps": 0.0, "residual": None, "residual_scale": None}


class ProbeFusedOptions:
    """Calls a GGUF layer with the keywords that ComfyUI passes from 0.39 on, and gives the change that they make."""

    RETURN_TYPES, FUNCTION = ("FLOAT",), "call"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"clip": ("CLIP",), "activation": ("STRING",)}}

    def call(self, clip, activation):
        layer = next(layer for name, layer in clip.cond_stage_model.named_modules() if name.endswith("up_proj"))
        x = torch.ones(1, layer.in_features)
        return ((layer(x, **IDLE | {"input_act": activation or None}) - layer(x)).abs().max().item(),)


class ProbeFusedModelOptions:
    """The same call on a transformer's layer."""

    RETURN_TYPES, FUNCTION = ("FLOAT",), "call"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def call(self, model):
        layer = model.model.diffusion_model.single_blocks[0].linear1
        x = torch.ones(1, layer.in_features)
        return ((layer(x, **IDLE) - layer(x)).abs().max().item(),)


class ProbeTiledDecode:
    RETURN_TYPES, FUNCTION = ("IMAGE", "INT"), "decode"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"vae": ("VAE",), "samples": ("LATENT",)}}

    def decode(self, vae, samples):
        sampling, tiles = next(module for name, module in sys.modules.items() if name.endswith(".nodes.sampling")), []
        return sampling.Tiled(vae, lambda: tiles.append(1)).decode(samples["samples"]), len(tiles)
