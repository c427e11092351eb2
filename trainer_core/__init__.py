"""FLUX.2 LoRA training. Nothing in this package imports ComfyUI."""

__version__ = "0.3.0"
