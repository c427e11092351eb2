"""The encoders that a run's settings name. Nothing is loaded, or needs to be installed, until an entry is missing.

An entry that is made here has the key that ComfyUI would give it, so a run moves between the two. That is sound only
because both give the same values, to rounding: whatever would come out differently here is refused.
"""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..data.cache import Encode, Encoder, require_fit
from ..errors import UserError
from ..files import digest, fingerprint
from ..progress import Progress, silent
from ..settings import SOCKET
from ..train.acceleration import choose_device
from ..weights.base import BaseFile
from ..weights.encoder_files import require_flux2_vae
from ..weights.identity import get_encoder_identity
from ..weights.model_files import model_files
from .text_files import open_text_model
from .vocabularies import files_of_folder

EXTRA = ("transformers", "diffusers")
IN_COMFYUI = "queue the Cache node on the dataset in ComfyUI, and set cache_dir to its models/flux2_trainer_cache"


def _identify_file(path: Path, cache_directory: Path | None, progress: Progress) -> str:
    """Without a cache for its hash, a file is only sampled. That suits callers that store no entry."""
    return get_encoder_identity(path, cache_directory, progress) if cache_directory else fingerprint(path)


def text_encoder(
    name: str, base: BaseFile | None, device: str, progress: Progress, cache_directory: Path | None = None
) -> Encoder[str]:
    if name.startswith(SOCKET):
        return _from_socket("text_encoder", name)
    files = _files("text_encoder", name)
    # ComfyUI reads single files only. A transformers folder brings a tokenizer, which is part of what it computes.
    is_folder = len(files) > 1 or Path(name).is_dir()
    tokenizer = files_of_folder(files[0].parent) if is_folder else []
    identities = [_identify_file(file, cache_directory, progress) for file in files + tokenizer]
    identity = digest(*identities) if is_folder else identities[0]

    @contextmanager
    def opened() -> Iterator[Encode[str]]:
        model = open_text_model(files[0])
        if base:
            require_fit(name, model.context, base)
        with _computing("text_encoder", name, device) as chosen:
            from .language import LanguageModel
            from .tokens import tokenizer_of

            yield LanguageModel(model, tokenizer_of(model, tokenizer), chosen, progress).encode

    return Encoder(name, identity, opened)


def vae(name: str, device: str, cache_directory: Path | None = None) -> Encoder[Tensor]:
    if name.startswith(SOCKET):
        return _from_socket("vae", name)
    file = _files("vae", name)[0]

    @contextmanager
    def opened() -> Iterator[Encode[Tensor]]:
        require_flux2_vae(file)
        with _computing("vae", name, device) as chosen:
            from .pictures import PictureEncoder

            yield PictureEncoder(file, chosen).encode

    return Encoder(name, _identify_file(file, cache_directory, silent), opened)


def _files(key: str, name: str) -> list[Path]:
    """A whole diffusers pipeline has each part in a folder that is named as the setting is."""
    if not name or not (path := Path(name)).exists():
        raise UserError(
            f"{key} {name!r} is not a file. Set it to the file that you use in ComfyUI, or to a diffusers folder."
        )
    return model_files(path / key if (path / key).is_dir() else path)


def validate_text_encoder(name: str, base: BaseFile) -> None:
    """Raise UserError unless the file's header describes the text encoder of `base`."""
    if not name.startswith(SOCKET):
        require_fit(name, open_text_model(_files("text_encoder", name)[0]).context, base)


def _from_socket(key: str, name: str) -> Encoder[Any]:
    def refuse() -> NoReturn:
        raise UserError(
            f"The cache lacks some of this dataset, and {key} came through a socket in ComfyUI. "
            f"Set it to a file, or {IN_COMFYUI}."
        )

    return Encoder(name, name, refuse)


@contextmanager
def _computing(key: str, name: str, device: str) -> Iterator[torch.device]:
    if not all(map(importlib.util.find_spec, EXTRA)):
        raise UserError(
            f"The cache lacks some of what {key} {name} makes of this dataset. To encode it here, run "
            f'`pip install ".[encode]"` in the trainer\'s folder, which adds {" and ".join(EXTRA)}. Or {IN_COMFYUI}.'
        )
    try:
        with torch.inference_mode():
            yield choose_device(device)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The GPU ran out of memory in {key} {name}. Close other programs, or run `cache` with --device cpu."
        ) from error
    finally:
        torch.cuda.empty_cache()  # or the next encoder would size its batches to what this one left
