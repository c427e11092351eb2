"""The Cache node."""

import dataclasses
import weakref
from typing import Any

from comfy_api.latest import io

from ..trainer_core.data.cache import CachePlan, Encoder, require_fit
from ..trainer_core.data.cache_files import load_entry
from ..trainer_core.data.dataset import scan_dataset
from ..trainer_core.data.samples import entries_folder
from ..trainer_core.errors import UserError
from ..trainer_core.files import stamp
from ..trainer_core.run_settings import iterate_earlier_dataset_settings
from ..trainer_core.settings import DATASET_KEYS, INHERITED, SPECS, Settings
from .dataset_paths import guard
from .early_validation import validate_downstream_runs
from .folders import cache_folder, runs_folder
from .host import Status
from .loading import borrowed, encode_pictures, encode_texts
from .options import OptionsSocket
from .sockets import (
    BaseSocket,
    CachedDataset,
    CacheSocket,
    ChosenBase,
    DatasetSocket,
    Encoders,
    EncodersSocket,
    ScannedDataset,
)
from .upstream import socket_identity
from .widgets import CATEGORY, widget


def _build_socket_encoder(identity: str, model: Any, encode: Any) -> Encoder[Any]:
    """`model` is None while its lazy loader has not run. The reference is weak, since Cache's output outlives it."""
    reference = None if model is None else weakref.ref(model)

    def get_model() -> Any:
        loaded_model = reference() if reference else None
        if loaded_model is None:
            raise UserError(
                "Cache entries of this run are missing, and the loader on Cache's clip or vae socket did not run. "
                f"Delete {entries_folder(cache_folder())} and run again."
            )
        return loaded_model

    return Encoder(identity, identity, lambda: borrowed(get_model, encode))


def _plan(
    hidden: Any,
    dataset: ScannedDataset,
    base_model: ChosenBase,
    preview_prompts: str,
    encoders: Encoders | None = None,
    clip: Any = None,
    vae: Any = None,
    options: dict[str, Any] | None = None,
) -> CachePlan:
    """A connected socket takes the place of the file that `encoders` names."""
    text, pixels = (encoders.text, encoders.vae) if encoders else (None, None)
    if identity := socket_identity(hidden.dynprompt, hidden.unique_id, "clip"):
        text = _build_socket_encoder(identity, clip, encode_texts)
    elif encoders:
        require_fit(encoders.text.name, encoders.context, base_model.file)
    if identity := socket_identity(hidden.dynprompt, hidden.unique_id, "vae"):
        pixels = _build_socket_encoder(identity, vae, encode_pictures)
    if not text or not pixels:
        raise UserError("Cache has no encoders. Connect FLUX.2 Text Encoder + VAE, or both clip and vae.")
    values: dict[str, Any] = {"preview_prompts": preview_prompts} | dataset.imported_values | (options or {})
    settings = dataclasses.replace(
        dataset.settings,
        text_encoder=text.name,
        vae=pixels.name,
        cache_dir=str(cache_folder()),
        **values,
    )
    plan = CachePlan(settings, dataset.dataset, text, pixels)
    if settings.prompts and not base_model.file.architecture.guidance:
        plan.texts.add("")  # klein's previews steer away from the empty prompt
    return plan


def build_cached_dataset(
    plan: CachePlan, dataset: ScannedDataset, options: dict[str, Any] | None = None
) -> CachedDataset:
    text_encoder = plan.texts.encoder
    vae = plan.vae

    def build_plan(settings: Settings) -> CachePlan:
        return CachePlan(settings, scan_dataset(settings, guard=guard).require_sound(), text_encoder, vae)

    # Dataset Options cannot tell a widget that was left alone from one that was set to its default.
    keys = (*DATASET_KEYS, "dataset_version")
    dataset_keys = [key for key in keys if getattr(plan.settings, key) != SPECS[key].default]
    explicit_keys = {*INHERITED, *dataset_keys, *dataset.imported_values, *(options or {})}
    if dataset.is_imported and any(iterate_earlier_dataset_settings(runs_folder(), plan.settings)):
        explicit_keys.remove("held_out")  # Import Config left it at its default up to 0.2.0, and now sets it to 0
    return CachedDataset(
        plan.settings,
        plan.samples,
        text_encoder.identity,
        imported_values=dataset.imported_values,
        explicit_keys=frozenset(explicit_keys),
        encoders={"text_encoder": text_encoder.identity, "vae": vae.identity},
        build_plan=build_plan,
        new_run_error=dataset.new_run_error,
    )


def _validate(hidden: Any, plan: CachePlan, inputs: dict[str, Any]) -> None:
    cached = build_cached_dataset(plan, inputs["dataset"], inputs.get("options"))
    validate_downstream_runs(hidden.dynprompt, hidden.unique_id, cached, inputs["base_model"])


class Cache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        lazy = "Any {}, in place of the one in encoders. Its loader runs only if something is missing from the cache."
        return io.Schema(
            node_id="Flux2TrainerCache",
            display_name="FLUX.2 Cache",
            category=CATEGORY,
            description="Encodes the pictures and captions that are not on disk yet, then releases the encoders.",
            inputs=[
                DatasetSocket.Input("dataset", tooltip="From FLUX.2 Dataset."),
                BaseSocket.Input("base_model", tooltip="The text encoder is checked against it before it loads."),
                widget("preview_prompts"),
                EncodersSocket.Input("encoders", optional=True, tooltip="From FLUX.2 Text Encoder + VAE."),
                io.Clip.Input("clip", optional=True, lazy=True, tooltip=lazy.format("FLUX.2 text encoder")),
                io.Vae.Input("vae", optional=True, lazy=True, tooltip=lazy.format("FLUX.2 VAE")),
                OptionsSocket.Input(
                    "options", optional=True, tooltip="From FLUX.2 Training Options. Train gets them too."
                ),
            ],
            outputs=[
                CacheSocket.Output("cache", tooltip="Goes to Train."),
                io.Conditioning.Output("prompts", is_output_list=True, tooltip="The preview prompts, for a sampler."),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.dynprompt],
            has_intermediate_output=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> object:
        """Run again once entries have been deleted."""
        folder = entries_folder(cache_folder())
        folder.mkdir(parents=True, exist_ok=True)
        return stamp(folder)

    @classmethod
    def check_lazy_status(cls, **inputs: Any) -> list[str]:
        if not (waiting := [name for name in ("vae", "clip") if inputs.get(name, False) is None]):
            return []
        plan = _plan(cls.hidden, **inputs)
        missing = {"vae": plan.missing_pictures, "clip": plan.texts.missing}
        required = [name for name in waiting if missing[name]()]
        if required:
            _validate(cls.hidden, plan, inputs)
        return required

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        plan = _plan(cls.hidden, **inputs)
        if plan.missing_pictures() or plan.texts.missing():
            _validate(cls.hidden, plan, inputs)
        report = plan.fill(inputs["base_model"].file, Status(cls.hidden.unique_id).progress)
        prompts = [[[load_entry(plan.folder, key)[None], {}]] for key in plan.prompt_keys]
        cached = build_cached_dataset(plan, inputs["dataset"], inputs.get("options"))
        return io.NodeOutput(cached, prompts, ui={"status": [report]})
