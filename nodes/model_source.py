"""The model that previews are rendered with: a file that we load and release, or whatever a socket brings."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.sd
from comfy_api.latest import io

from ..trainer_core.errors import UserError
from ..trainer_core.files import digest
from ..trainer_core.weights.base import BaseFile, open_base
from ..trainer_core.weights.diffusers_layout import MARKER
from ..trainer_core.weights.identity import get_encoder_identity
from ..trainer_core.weights.model_files import model_files, read_model
from .folders import cache_folder
from .gguf_pack import gguf_model_loader, gguf_pack_version
from .upstream import is_settled, socket_identity, upstream_files


@dataclass(frozen=True)
class ModelSource:
    name: str
    identity: str
    base: BaseFile | None
    """What the header says, if a file is known."""
    load: Callable[[], Any]


def model_input(name: str) -> io.Input:
    tooltip = (
        "Any loader's model, in place of the file in Preview Settings. The loader runs only if there is something to "
        "render, but ComfyUI then keeps its model in RAM."
    )
    return io.Model.Input(name, optional=True, lazy=True, tooltip=tooltip)


def from_socket(hidden: Any, socket: str, model: Any) -> ModelSource | None:
    if not (identity := socket_identity(hidden.dynprompt, hidden.unique_id, socket)):
        return None
    base = None
    for path in upstream_files(hidden.dynprompt, hidden.unique_id, socket):
        with suppress(UserError):  # a LoRA, or some other file
            base = base or open_base(path)
        if path.suffix.lower() == ".gguf":
            identity = digest(identity, gguf_pack_version())
    if not is_settled(hidden.dynprompt, hidden.unique_id, socket):
        identity = uuid.uuid4().hex
    return ModelSource("the connected model", identity, base, lambda: model)


def get_model_loader(path: Path) -> Callable[[], Any]:
    """Raise UserError at once if ComfyUI could not load the file."""
    open_base(path)
    header = read_model(path)
    if model_files(path) != [path] or MARKER in header.entries or "flux2_trainer.quantization" in header.metadata:
        raise UserError(f"ComfyUI cannot render with {path}. Choose a GGUF or a single file in Preview Settings.")
    if header.is_gguf:
        return gguf_model_loader(path)
    return lambda: comfy.sd.load_diffusion_model(str(path))


def from_file(path: Path) -> ModelSource:
    load_model = get_model_loader(path)
    identity = digest(get_encoder_identity(path, cache_folder()))
    if read_model(path).is_gguf:
        identity = digest(identity, gguf_pack_version())
    return ModelSource(path.name, identity, open_base(path), load_model)
