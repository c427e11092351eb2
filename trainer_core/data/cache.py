"""The cache entries that a run needs, each named by everything that decides its value, and their encoding."""

import itertools
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import UserError
from ..files import ABANDONED_S, content_of, digest, remove_partial_files
from ..progress import Progress, silent, tracked
from ..settings import SOCKET, Settings
from ..weights.architecture import CHANNELS, PIXELS_PER_TOKEN, family_of
from ..weights.base import BaseFile
from .buckets import Size
from .cache_files import load_entry, missing_entries, save_entry
from .captions import fill_placeholder, with_class
from .dataset import Dataset
from .facts import audits_folder
from .items import Item, View
from .pictures import load_mask, load_picture, refusing_cut_off_files
from .samples import CACHE_VERSION, Sample, entries_folder

CAPTION, PROMPT = torch.bfloat16, torch.float32
"""Captions are many, and a GPU reads them as bf16 anyway. Prompts stay exactly as a render would get them."""

T = TypeVar("T")
Encode = Callable[[Iterable[T]], Iterator[Tensor]]
"""Gives a result for each value, in order, each with a batch axis of one. It may work on several at once."""


@dataclass(frozen=True)
class Encoder(Generic[T]):
    name: str
    """What run.toml calls it."""
    identity: str
    """Changes whenever its results would."""
    open: Callable[[], AbstractContextManager[Encode[T]]]
    """Loads it, and releases it afterwards. Only a cache miss calls this."""


class Texts:
    """Captions and prompts, and the cache entries that hold their embeddings."""

    def __init__(self, folder: Path, encoder: Encoder[str]) -> None:
        self.folder, self.encoder = folder, encoder
        self.wanted: dict[str, tuple[str, torch.dtype]] = {}

    def add(self, text: str, dtype: torch.dtype = PROMPT) -> str:
        key = digest(CACHE_VERSION, "text", self.encoder.identity, text, str(dtype))
        self.wanted[key] = text, dtype
        return key

    def missing(self) -> list[str]:
        return missing_entries(self.folder, self.wanted)

    def fill(self, base: BaseFile | None, progress: Progress) -> int:
        """Encode what is missing, and return how much that was."""
        if not (keys := self.missing()):
            return 0
        keys.sort(key=lambda key: len(self.wanted[key][0]))  # a batch is padded to its longest
        captions, prompts = ([key for key in keys if self.wanted[key][1] == dtype] for dtype in (CAPTION, PROMPT))
        progress("Loading the text encoder", 0, 1)
        with self.encoder.open() as encode:
            # A prompt goes alone, as in ComfyUI's own node: in a batch its last digits would differ.
            batches = ([self.wanted[key][0] for key in batch] for batch in (captions, *zip(prompts)) if batch)
            embeddings = itertools.chain.from_iterable(map(encode, batches))
            label = "Encoding captions" if captions else "Encoding prompts"
            for key, rows in zip(tracked(captions + prompts, label, progress), embeddings, strict=True):
                if base:
                    require_fit(self.encoder.name, rows.shape[-1], base)
                save_entry(self.folder, key, _finite(rows[0], self.encoder.name).to(self.wanted[key][1]))
        return len(keys)


class CachePlan:
    """The entries that a run needs. Making the plan loads no model."""

    def __init__(self, settings: Settings, dataset: Dataset, text: Encoder[str], vae: Encoder[Tensor]) -> None:
        self.settings, self.folder, self.vae = settings, settings.cache_path, vae
        self._pictures: dict[str, tuple[View, bool]] = {}
        self._masks: dict[str, tuple[View, bool]] = {}
        self.texts = Texts(self.folder, text)
        if not (trained := [item for item in dataset.items if not item.held_out and not item.regularisation]):
            raise UserError(
                f"{settings.dataset} has nothing to train on: each picture is held out or for regularisation. "
                "Add a dataset of your subject, or hold out fewer."
            )
        if settings.preserve_class.strip() and not any(item.trigger for item in trained):
            raise UserError("preserve_class takes the trigger's place in the captions, but no trigger is set. Set one.")
        # Only the ratios of repeats matter, so a lone 10_name folder is the same run as its pictures in any other.
        common = {
            kind: math.gcd(*(i.repeats for i in dataset.items if i.regularisation == kind and not i.held_out))
            for kind in (False, True)
        }
        self.samples = sorted(self._sample(item, common[item.regularisation]) for item in dataset.items)
        prompts = [fill_placeholder(prompt, settings.trigger, "preview_prompts") for prompt in settings.prompts]
        self.prompt_keys = [self.texts.add(prompt) for prompt in prompts]

    def _sample(self, item: Item, common_repeats: int) -> Sample:
        def text(caption: str) -> str:
            return self.texts.add(caption, CAPTION)

        latent, mask, *references = self._add_views(item, mirrored=False)
        reference_tokens = sum(math.prod(view.bucket) for view in item.references) // PIXELS_PER_TOKEN**2
        sample = Sample(latent, text(item.caption), *item.bucket, item.held_out, mask=mask, name=item.name)
        sample = replace(sample, references=tuple(references), reference_tokens=reference_tokens)
        if item.held_out:
            return sample
        trigger, class_word = "" if item.regularisation else item.trigger, self.settings.preserve_class.strip()
        return replace(
            sample,
            repeats=item.repeats // common_repeats,
            regularisation=item.regularisation,
            other_texts=tuple(map(text, item.captions[1:])),
            dropped_text=text(trigger) if self.settings.caption_dropout else "",
            class_text=text(with_class(item.caption, trigger, class_word)) if trigger and class_word else "",
            flipped=self._add_views(item, mirrored=True) if self.settings.flip else (),
        )

    def _add_views(self, item: Item, mirrored: bool) -> tuple[str, ...]:
        """The keys of the latent, the mask and the references."""

        def add(view: View, wanted: dict[str, tuple[View, bool]], *kind: str) -> str:
            changes: list[object] = [view.turn, mirrored] if view.turn or mirrored else []
            if view.decoder_version > 1:
                changes += ["decoder", view.decoder_version]
            wanted[key := digest(CACHE_VERSION, *kind, view.content, view.bucket, *changes)] = view, mirrored
            return key

        latent, *references = (
            add(view, self._pictures, "latent", self.vae.identity) for view in (item, *item.references)
        )
        return latent, add(item.mask, self._masks, "mask") if item.mask else "", *references

    def missing_pictures(self) -> list[str]:
        return missing_entries(self.folder, self._pictures)

    def fill(self, base: BaseFile, progress: Progress = silent) -> str:
        """Encode what is missing, one model at a time, and say what was done."""
        remove_partial_files(entries_folder(self.folder), ABANDONED_S)
        if masks := missing_entries(self.folder, self._masks):
            for key in tracked(masks, "Scaling masks", progress):
                save_entry(self.folder, key, self._weights(*self._masks[key]))
        pictures = self.missing_pictures()
        if pictures:
            progress("Loading the VAE", 0, 1)
            with self.vae.open() as encode_pictures:
                latents = encode_pictures(as_pixels(self._load(load_picture, *self._pictures[key])) for key in pictures)
                for key, latent in zip(tracked(pictures, "Encoding pictures", progress), latents, strict=True):
                    save_entry(self.folder, key, self._checked_latent(latent[0], self._pictures[key][0]))
        texts, all_texts = self.texts.fill(base, progress), len(self.texts.wanted)
        require_cached_fit(self.settings, self.samples, base)
        return f"Encoded {len(pictures)} of {len(self._pictures)} pictures and {texts} of {all_texts} texts." + (
            " The rest came from the cache." if len(pictures) + texts < len(self._pictures) + all_texts else ""
        )

    def _load(self, load: Callable[[Path, Size, int, int], Image.Image], view: View, mirrored: bool) -> Image.Image:
        with refusing_cut_off_files():  # the audit of a large dataset has not decoded it
            picture = load(view.path, view.bucket, view.turn, view.decoder_version)
        if content_of(view.path) != view.content:  # or its entry would be wrong for good
            shutil.rmtree(audits_folder(self.folder), ignore_errors=True)
            raise UserError(f"{view.path} has changed since it was checked. Run again.")
        return ImageOps.mirror(picture) if mirrored else picture

    def _weights(self, view: View, mirrored: bool) -> Tensor:
        weights = torch.from_numpy(np.array(self._load(load_mask, view, mirrored))) / 255
        if not weights.any():
            raise UserError(
                f"{view.path} is all black inside its picture's crop. Crop both, or paint the subject white."
            )
        return weights

    def _checked_latent(self, latent: Tensor, view: View) -> Tensor:
        if latent.shape != (CHANNELS, *(side // PIXELS_PER_TOKEN for side in reversed(view.bucket))):
            raise UserError(f"{_label(self.vae.name)} is not the FLUX.2 VAE. Choose flux2-vae.safetensors.")
        return _finite(latent, self.vae.name).float()


def as_pixels(picture: Image.Image) -> Tensor:
    """As ComfyUI passes pictures: [1, height, width, 3] in 0..1."""
    return torch.from_numpy(np.array(picture))[None] / 255


def _label(encoder: str) -> str:
    return "The model on Cache's clip or vae socket" if encoder.startswith(SOCKET) else encoder


def _finite(value: Tensor, source: str) -> Tensor:
    if not value.isfinite().all():
        raise UserError(f"{_label(source)} returned NaN or infinity. The file may be damaged: download it again.")
    return value


def require_fit(encoder: str, context: int, base: BaseFile) -> None:
    if context != base.architecture.context:
        family = family_of(context)
        what = f"{family.text_encoder}, the text encoder of {family.name}" if family else "no FLUX.2 text encoder"
        raise UserError(
            f"{_label(encoder)} is {what}, but {base.path} is {base.family.name}. Choose {base.family.text_encoder}."
        )


def require_cached_fit(settings: Settings, samples: Sequence[Sample], base: BaseFile) -> None:
    require_fit(settings.text_encoder, load_entry(settings.cache_path, samples[0].text).shape[-1], base)
