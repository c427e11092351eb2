"""ComfyUI's entry point."""

import logging
from typing import Any

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> Any:
    try:
        from .nodes.extension import TrainerExtension
    except Exception:
        # ComfyUI logs only the message of an error raised here.
        logging.exception("The FLUX.2 trainer failed to load. Are the packages of its requirements.txt installed?")
        raise
    return TrainerExtension()
