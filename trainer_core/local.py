"""Training without ComfyUI."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch

from .claims import claim_run, introduce
from .data.cache import CachePlan
from .data.dataset import Dataset, scan_dataset
from .data.samples import Sample
from .demo import toy
from .encoders import sources
from .errors import UserError
from .events import Event, new_event, progress_event
from .packing import Contents, Packed, pack_run, require_new
from .progress import Progress
from .run_settings import resolve_settings
from .runs import Run
from .settings import SPECS, TOY, Settings
from .settings_file import is_packed
from .supervisor import Outcome, train_run
from .validation import ProblemList, validate_run
from .weights.base import BaseFile, open_base

OnEvent = Callable[[Event], None]


@dataclass(frozen=True)
class PreparedRun:
    """A validated run whose cache entries exist."""

    directory: Path
    settings: Settings
    base: BaseFile
    samples: list[Sample]
    encoders: dict[str, str]
    cache_report: str

    def claim(self, on_event: OnEvent, ranks: int | None = None) -> AbstractContextManager[Run]:
        on_event(new_event("note", message=self.cache_report))
        arguments = self.directory, self.settings, self.base, self.samples
        return claim_run(*arguments, ranks=ranks, encoders=self.encoders, progress=_progress(on_event))


def _progress(on_event: OnEvent) -> Progress:
    return lambda label, done, total: on_event(progress_event(label, done, total))


def prepare_run(
    settings: Settings,
    directory: Path,
    on_event: OnEvent,
    explicit_keys: Collection[str],
    will_train: bool,
    starts_ranks: bool = False,
) -> PreparedRun:
    """Resolve the settings, validate them, and fill the cache. `explicit_keys` are those that the user set."""
    prepare = _prepare_packed_run if is_packed(settings) else _prepare_unpacked_run
    prepared = prepare(settings, directory, on_event, explicit_keys, will_train, starts_ranks)
    torch.cuda.empty_cache()  # only now are the encoders unreferenced, and the worker wants the card
    return prepared


def _prepare_packed_run(
    settings: Settings,
    directory: Path,
    on_event: OnEvent,
    explicit_keys: Collection[str],
    will_train: bool,
    starts_ranks: bool,
) -> PreparedRun:
    progress = _progress(on_event)
    contents = Contents.read(Path(settings.dataset))
    problems = ProblemList()
    base = None
    with problems.collect():
        contents.require_same(settings, progress)
        base = open_base(Path(settings.model))
        settings = resolve_settings(directory, settings, explicit_keys, base, lambda _: contents.samples)
    validate_run(problems, directory, settings, base, contents.samples, will_train, starts_ranks)
    problems.raise_if_any()
    assert base
    on_event(new_event("note", message=base.describe(settings.quantization)))
    contents.unpack(settings.cache_path, progress)
    report = f"The run is packed, and its {len(contents.entries):,} entries are whole."
    return PreparedRun(directory, settings, base, contents.samples, {}, report)


def _prepare_unpacked_run(
    settings: Settings,
    directory: Path,
    on_event: OnEvent,
    explicit_keys: Collection[str],
    will_train: bool,
    starts_ranks: bool,
) -> PreparedRun:
    progress = _progress(on_event)
    problems = ProblemList()
    base = text_encoder = vae = plan = None
    with problems.collect():
        if not settings.model:
            raise UserError("model is not set. Set it to a FLUX.2 .safetensors or .gguf file.")
        base = open_base(Path(settings.model))
        text_encoder = (
            toy.TEXT_ENCODER
            if settings.text_encoder == TOY
            else sources.text_encoder(settings.text_encoder, base, settings.device, progress, settings.cache_path)
        )
    with problems.collect():
        vae = toy.VAE if settings.vae == TOY else sources.vae(settings.vae, settings.device, settings.cache_path)

    @functools.cache
    def scan(candidate: Settings) -> Dataset:
        return scan_dataset(candidate, progress).require_sound()

    def build_plan(candidate: Settings) -> CachePlan:
        assert text_encoder and vae
        # Only ComfyUI renders prompts, and a preview must get them from its encoder, to the last digit.
        return CachePlan(dataclasses.replace(candidate, preview_prompts=""), scan(candidate), text_encoder, vae)

    with problems.collect():
        if base and text_encoder and vae:
            settings = resolve_settings(directory, settings, explicit_keys, base, lambda s: build_plan(s).samples)
            plan = build_plan(settings)
        else:
            scan(settings)
    with problems.collect():
        if base and plan and settings.text_encoder != TOY and plan.texts.missing():
            sources.validate_text_encoder(settings.text_encoder, base)
    samples = plan.samples if plan else []
    validate_run(problems, directory, settings, base, samples, will_train, starts_ranks)
    problems.raise_if_any()
    assert base and plan
    on_event(new_event("note", message=f"{base.describe(settings.quantization)}\n{scan(settings).summary()}"))
    encoders = {"text_encoder": plan.texts.encoder.identity, "vae": plan.vae.identity}
    return PreparedRun(directory, settings, base, samples, encoders, plan.fill(base, progress))


def train_locally(
    settings: Settings,
    folder: Path,
    on_event: OnEvent,
    stop_at: int | None = None,
    explicit_keys: Collection[str] = SPECS.keys(),
) -> Outcome:
    prepared = prepare_run(settings, folder, on_event, explicit_keys, will_train=True, starts_ranks=True)
    with prepared.claim(on_event) as run:
        on_event(new_event("note", message=introduce(run)))
        return train_run(run, prepared.settings, on_event, stop_at=stop_at)


def pack_locally(
    settings: Settings, folder: Path, out: Path, on_event: OnEvent, explicit_keys: Collection[str]
) -> Packed:
    """The run that `train_locally` would start or continue."""
    require_new(out)
    if out.resolve() == folder.resolve():
        raise UserError(f"--out {out} is the folder that this run has here. Choose another, such as away/{out.name}.")
    prepared = prepare_run(settings, folder, on_event, explicit_keys, will_train=False)
    with prepared.claim(on_event) as run:
        on_event(new_event("note", message=introduce(run)))
        return pack_run(run, prepared.base, out, _progress(on_event))
