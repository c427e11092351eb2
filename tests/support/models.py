"""A ComfyUI models folder of stand-ins, under the names that the shipped workflows use."""

from safetensors.torch import save_file

from . import text_encoders as te
from .transformers import DEV, KLEIN, random_state, write_fp8, write_gguf, write_safetensors
from .vae import vae_state

DEV_FILE, DEV_GGUF = "flux2-dev.safetensors", "flux2-dev-Q4_K_M.gguf"
DEV_FP8 = "flux2_dev_fp8mixed.safetensors"
KLEIN_FILE, KLEIN_GGUF = "flux-2-klein-base-4b.safetensors", "flux-2-klein-base-4b-Q8_0.gguf"
MISTRAL, MISTRAL_GGUF = "mistral_3_small_flux2_fp8.safetensors", "Mistral-Small-3.2-24B-Instruct-2506-Q4_K_M.gguf"
QWEN, QWEN_GGUF = "qwen_3_4b.safetensors", "qwen3-4b.gguf"
VAE = "flux2-vae.safetensors"


def write_models(models):
    transformers, encoders, vaes = folders = [models / name for name in ("diffusion_models", "text_encoders", "vae")]
    for folder in folders:
        folder.mkdir(parents=True)
    write_safetensors(transformers / DEV_FILE, DEV)
    write_fp8(transformers / DEV_FP8, random_state(DEV))
    write_safetensors(transformers / KLEIN_FILE, KLEIN)
    write_gguf(transformers / DEV_GGUF, random_state(DEV), ["Q4_K", "Q5_K", "Q3_K", "Q6_K", "Q2_K", "Q4_0", "Q5_1"])
    write_gguf(transformers / KLEIN_GGUF, random_state(KLEIN), ["Q8_0"])
    te.write_te_safetensors(encoders / MISTRAL, te.MISTRAL, te.tekken_json())
    te.write_te_gguf(encoders / MISTRAL_GGUF, te.WHOLE_MISTRAL, "llama")
    te.write_te_safetensors(encoders / QWEN, te.QWEN3_4B)
    te.write_te_gguf(encoders / QWEN_GGUF, te.QWEN3_4B, "qwen3")
    save_file(vae_state(), vaes / VAE)
