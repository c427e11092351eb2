"""Render the cells that are not on disk yet, with one load of the model, and release it."""

import functools
import itertools
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import comfy.cli_args
import comfy.model_management
import server
import torch

from ..trainer_core.data.cache import Encoder, Texts
from ..trainer_core.data.cache_files import load_entry
from ..trainer_core.files import digest
from ..trainer_core.previews.cells import Cell, cell_path, is_rendered, save_picture
from ..trainer_core.previews.record import build_preview_group
from ..trainer_core.progress import Progress
from .folders import cache_folder
from .host import free_memory
from .loras import UnfitLora, apply_lora, read_lora_for_model
from .model_source import ModelSource
from .sampling import decode, sample
from .sockets import Previews
from .watching import watched

NUMERIC_OPTIONS = re.compile(r"fp\d|bf16|attention|xformers|triton|fast$|cpu|deterministic|channels_last")


def _machine() -> object:
    """What changes the last digits of a render, and so now and then a pixel."""
    options = {key: value for key, value in vars(comfy.cli_args.args).items() if NUMERIC_OPTIONS.search(key)}
    options = {key: sorted(map(str, value)) if isinstance(value, set) else str(value) for key, value in options.items()}
    device = comfy.model_management.get_torch_device()
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return server.__version__, torch.__version__, card, options


class Renderer:
    def __init__(self, previews: Previews, source: ModelSource, text: Encoder[str], kind: str) -> None:
        self.source, self.recipe = source, previews.settings.recipe(kind)
        self.refusals: dict[Path, str] = {}
        """Why each LoRA that does not fit has no cells."""
        self._text, self._load_vae = text, previews.encoders.load_vae
        self._references, keys = (
            [each.latents for each in previews.references],
            [each.key for each in previews.references],
        )
        inputs = source.identity, text.identity, previews.encoders.vae.identity, keys
        self._identity = digest(*inputs, _machine())
        self.group = build_preview_group(self.recipe, source.name, len(keys), digest(*inputs))

    def path(self, cell: Cell) -> Path:
        return cell_path(cell, self.recipe, self._identity)

    def result(self, cell: Cell) -> Path | str:
        return self.refusals[cell.lora] if cell.lora in self.refusals else self.path(cell)

    def missing(self, cells: Iterable[Cell]) -> list[Cell]:
        return [cell for path, cell in {self.path(cell): cell for cell in cells}.items() if not is_rendered(path)]

    def render(self, cells: Sequence[Cell], progress: Progress, on_cell: Callable[[], None] = lambda: None) -> int:
        """Returns how many were rendered. Each is on disk as soon as it is done, so a Cancel loses one at most."""
        if not cells:
            return 0
        texts = Texts(cache_folder(), self._text)
        keys = {text: texts.add(text) for text in [cell.prompt for cell in cells] + [""] * self.recipe.uses_cfg}
        texts.fill(self.source.base, progress)
        try:
            return self._render(cells, keys, progress, on_cell)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the model
            raise
        finally:
            free_memory()

    def _render(
        self, cells: Sequence[Cell], keys: dict[str, str], progress: Progress, on_cell: Callable[[], None]
    ) -> int:
        progress(f"Loading {self.source.name}", 0, 1)
        model, vae, recipe, rendered = watched(self.source.load()), self._load_vae(None), self.recipe, 0
        negative = load_entry(cache_folder(), keys[""]) if recipe.uses_cfg else None
        read = functools.lru_cache(1)(functools.partial(read_lora_for_model, model=model))

        def on_step(index: int, done: int) -> None:
            label = f"Rendering picture {index + 1} of {len(cells)}. Sampling steps"
            progress(label, index * recipe.steps + min(done, recipe.steps), len(cells) * recipe.steps)

        # ComfyUI patches the model anew at each change of LoRA or strength.
        order = list(dict.fromkeys(cell.lora for cell in cells))
        ordered = enumerate(sorted(cells, key=lambda cell: (order.index(cell.lora), cell.strength)))
        for (lora, strength), group in itertools.groupby(ordered, lambda each: (each[1].lora, each[1].strength)):
            try:
                patched: Any = apply_lora(model, read(lora), strength) if lora else model
            except UnfitLora as error:
                assert lora
                self.refusals[lora] = str(error)
                continue
            for index, cell in group:
                path, text = self.path(cell), load_entry(cache_folder(), keys[cell.prompt])
                (callback := functools.partial(on_step, index))(0)
                latents = sample(patched, recipe, text, negative, self._references, cell.seed, callback)
                save_picture(path, decode(vae, latents))
                rendered += 1
                on_cell()
        return rendered
