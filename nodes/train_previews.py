"""The Train node's previews. The host renders full ones while no worker lives, and decodes quick ones on the CPU."""

import dataclasses
import gc
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import comfy.model_management
import torch

from ..trainer_core.data.cache import Encoder, Texts
from ..trainer_core.data.cache_files import save_entry
from ..trainer_core.data.captions import fill_placeholder
from ..trainer_core.errors import TrainerError, UserError, first_line
from ..trainer_core.events import Event, append_event, new_event, progress_event
from ..trainer_core.files import digest
from ..trainer_core.previews.cells import require_within_limits, save_picture
from ..trainer_core.previews.order import Order, place_order
from ..trainer_core.previews.record import build_preview_group, preview_event
from ..trainer_core.previews.series import series_of_run
from ..trainer_core.previews.table import rows_of
from ..trainer_core.runs import Run
from ..trainer_core.weights.base import BaseFile
from ..trainer_core.weights.tensor_files import CPU, load_tensors
from ..trainer_core.worker_process import POLL_S
from .comparison import Comparison, choose_model
from .host import check_cancel, free_memory
from .renderer import Renderer
from .sampling import Tiled, decode, sigmas_of
from .sockets import CachedDataset, Previews

MOST_WAITING = 4


class StopRequested(Exception):
    """STOP_NOW came while the host was rendering."""


def _never_open() -> NoReturn:
    raise UserError("A preview prompt has gone from the cache. The next Run encodes it anew.")


class TrainPreviews:
    def __init__(self, hidden: Any, previews: Previews, model: Any, cache: CachedDataset, base: BaseFile) -> None:
        """Whatever is sure to fail is refused here, before hours of training."""
        settings, training = previews.settings, cache.settings
        if not training.prompts:
            raise UserError("Train has previews, but no prompts for them. Type some into Cache's preview_prompts.")
        self._prompts = list(dict.fromkeys(fill_placeholder(each, training.trigger, "") for each in training.prompts))
        self._previews, self._rows = previews, rows_of(self._prompts, [settings.seed], [1.0])
        text = Encoder[str](training.text_encoder, cache.text_identity, _never_open)

        self._renderer, kind = None, settings.kind_for(previews.model.base if previews.model else base)
        if not settings.is_only_quick:
            source = choose_model(hidden, "preview_model", model, previews, base.path)
            if source.base and source.base.architecture != base.architecture:
                raise UserError(
                    f"A LoRA for {base.path.name} ({base.family.name}) does not fit {source.base.path.name} "
                    f"({source.base.family.name}). Preview with the same kind and size of model that you train."
                )
            self._renderer = Renderer(previews, source, text, kind := settings.kind_for(source.base or base))
            require_within_limits(2 * len(self._rows), self._renderer.recipe)

        recipe, texts = settings.quick_recipe(kind, base, training.resolution), Texts(training.cache_path, text)
        keys, negative = [*map(texts.add, self._prompts)], texts.add("") if recipe.uses_cfg else None
        references = previews.references if settings.quick_every else []
        for each in references:
            save_entry(training.cache_path, each.key, each.latents[0].float())
        self._order = Order(settings, recipe, sigmas_of(recipe).tolist(), keys, negative, [r.key for r in references])
        inputs_hash = digest("quick", previews.encoders.vae.identity, self._order.references)
        self._quick_group = build_preview_group(recipe, "the model being trained", len(references), inputs_hash)
        self._last_rendered_step: int | None = None

    @contextmanager
    def serving(self, run: Run, on_event: Callable[[Event], None]) -> Iterator[None]:
        self._run, self._on_event = run, on_event
        place_order(run, self._order)
        self._decoder, self._is_over = ThreadPoolExecutor(1), False
        self._decoding: list[Future[None]] = []
        try:
            yield
            self._await_quick()
        finally:
            self._is_over = True
            self._decoder.shutdown(cancel_futures=True)
            run.forget_previews()

    def leave_gpu(self) -> None:
        """Before a worker starts. After a fault on the GPU this process can no longer use it, but a worker can."""
        self._await_quick()
        step = self._run.step
        if step != self._last_rendered_step and self.is_due(step):
            self.render(step)  # the last worker was killed after it wrote this step's LoRA
        try:
            free_memory()
        except Exception as error:
            if self._renderer:
                self._renderer, settings = None, dataclasses.replace(self._order.settings, every=0)
                place_order(self._run, dataclasses.replace(self._order, settings=settings))
                fault = f"ComfyUI's process has lost the GPU ({first_line(error)[:200]})"
                fate = "Training goes on without full previews. Restart ComfyUI to get them back."
                self._announce(new_event("note", message=f"{fault}. {fate}"))

    def is_due(self, step: int) -> bool:
        """Without the step's LoRA, the worker writes that first and then makes way."""
        has_lora = step in (each.step for each in series_of_run(self._run).checkpoints)
        return has_lora and self._order.settings.is_full_at(step)

    def render(self, step: int) -> None:
        """The checkpoint of this step, and no LoRA if that is not on disk yet. Raises only for Cancel and Stop."""
        self._last_rendered_step = step
        self._await_quick()
        if not self._renderer:
            return
        with self._forgiven(f"The preview of step {step}"):
            self._renderer.refusals.clear()
            comparison = Comparison(self._renderer, [series_of_run(self._run)], str(step), self._rows, no_lora=True)
            comparison.render(self._progress, logged_in=self._run)
            comparison.require_any_lora()
            self._on_event(new_event("preview", step=step, quick=False))
        for answered in ("PREVIEW_NOW", "SAVE_NOW"):
            self._run.take_request(answered)
        self._poll()

    def decode_quick(self, step: int) -> None:
        """On the CPU, since the worker is training on the GPU again, and on a thread, since it takes many seconds."""
        self._decoding = [each for each in self._decoding if not each.done()]
        if len(self._decoding) < MOST_WAITING:
            self._decoding.append(self._decoder.submit(self._decode_quick, step))
        else:
            self._run.latents_path(step).unlink(missing_ok=True)
            why = "they come faster than the CPU can decode them. Raise quick_every"
            self._announce(new_event("note", message=f"The quick preview of step {step} was dropped: {why}."))

    def _await_quick(self) -> None:
        """ComfyUI's list of loaded models is not made for two threads."""
        while wait(self._decoding, POLL_S).not_done:
            check_cancel()
        check_cancel()

    def _decode_quick(self, step: int) -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(max(1, threads // 2))  # the worker needs cores to feed the GPU
        try:
            with torch.inference_mode(), self._forgiven(f"The quick preview of step {step}"):
                self._announce(preview_event(self._run, step, True, self._quick_group, list(self._decoded(step))))
        except comfy.model_management.InterruptProcessingException:
            # ComfyUI's layers look for a Cancel and clear it, on whichever thread they run.
            comfy.model_management.interrupt_current_processing(not self._is_over)
        finally:
            torch.set_num_threads(threads)
            gc.collect()  # or a VAE for each quick preview would wait for Python's next full collection

    def _decoded(self, step: int) -> Iterator[tuple[Path, str, int]]:
        latents = load_tensors(self._run.latents_path(step))["latents"]
        self._run.latents_path(step).unlink()
        vae = self._previews.encoders.load_vae(CPU)
        for prompt, one in zip(self._prompts, latents.split(1), strict=True):
            picture = decode(Tiled(vae, self._require_wanted), one)
            path = self._run.previews_folder / f"{step:06d}-quick-{digest(picture.tobytes().hex())[:20]}.png"
            save_picture(path, picture)
            yield path, prompt, self._order.settings.seed

    def _require_wanted(self) -> None:
        if self._is_over:
            raise StopRequested

    def _poll(self) -> None:
        if self._run.take_request("STOP_NOW"):
            raise StopRequested

    def _progress(self, label: str, done: int, total: int) -> None:
        self._poll()
        self._on_event(progress_event(label, done, total))

    def _announce(self, event: Event) -> None:
        append_event(self._run.events_path, event)
        self._on_event(event)

    @contextmanager
    def _forgiven(self, what: str) -> Iterator[None]:
        """Cancel is no Exception, so it passes."""
        try:
            yield
        except StopRequested:
            raise
        except Exception as error:
            logging.exception("FLUX.2 trainer: %s failed", what)
            why = str(error) if isinstance(error, TrainerError) else f"{type(error).__name__}: {error}"
            self._announce(new_event("note", message=f"{what} failed. Training is not affected. {why[:400]}"))
