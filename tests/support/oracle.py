"""diffusers' FLUX.2, the independent oracle."""

from diffusers import Flux2Transformer2DModel
from diffusers.loaders.single_file_utils import convert_flux2_transformer_checkpoint_to_diffusers as to_diffusers


def diffusers_model(shape, state):
    twin = Flux2Transformer2DModel(
        num_layers=shape.doubles,
        num_single_layers=shape.singles,
        num_attention_heads=shape.width // 128,
        joint_attention_dim=shape.context,
        guidance_embeds=shape.guidance,
    )
    twin.load_state_dict(to_diffusers(dict(state)))
    return twin
