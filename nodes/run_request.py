"""Turn the inputs of Train and Pack Run into the settings, directory and samples of a validated run."""

import dataclasses
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.model_management

from ..trainer_core.claims import claim_run, plan_run
from ..trainer_core.data.cache import CachePlan, require_cached_fit
from ..trainer_core.data.samples import Sample
from ..trainer_core.errors import UserError
from ..trainer_core.previews.series import Series
from ..trainer_core.progress import Progress
from ..trainer_core.run_settings import resolve_settings
from ..trainer_core.runs import Run
from ..trainer_core.settings import Settings
from ..trainer_core.validation import ProblemList, validate_run
from .confinement import require_confined
from .folders import runs_folder
from .sockets import CachedDataset, ChosenBase

# Saved workflows hold widget values by position: new ones go last.
WIDGETS = (
    "name",
    "steps",
    "save_every",
    "learning_rate",
    "rank",
    "batch_size",
    "alpha",
    "seed",
    "weight_decay",
    "max_grad_norm",
    "guidance",
    "memory_plan",
    "vram",
    "triton",
    "compile",
)


@dataclass(frozen=True)
class RunRequest:
    directory: Path
    settings: Settings
    samples: list[Sample]
    remark: str
    must_continue: bool
    cache_plan: CachePlan | None
    """Of a run that continues under earlier defaults than Cache used. Its entries may still need encoding."""


def build_settings(cache: CachedDataset, base_model: ChosenBase, **widget_values: Any) -> Settings:
    """Values from Import Config replace the widgets."""
    imported_values = {key: value for key, value in cache.imported_values.items() if key in widget_values}
    return dataclasses.replace(
        cache.settings,
        model=str(base_model.file.path),
        quantization=base_model.quantization,
        device=str(comfy.model_management.get_torch_device()),
        **widget_values | imported_values,
    )


def format_imported_values(cache: CachedDataset, widget_values: dict[str, Any]) -> str:
    """Return a sentence, with a leading space, on the widgets that Import Config overrides."""
    overrides = [
        f"{key} {value}" for key, value in cache.imported_values.items() if widget_values.get(key, value) != value
    ]
    return f" From Import Config: {', '.join(overrides)}." if overrides else ""


def resolve_run(
    cache: CachedDataset, base_model: ChosenBase, settings: Settings, run: Series | None = None
) -> RunRequest:
    """It writes nothing and loads no model."""
    directory = runs_folder() / settings.name
    remark = ""
    explicit_keys: Collection[str] = {*WIDGETS, "quantization", *cache.explicit_keys}
    if run:
        directory, settings, remark = _keep_run_settings(run, settings)
        explicit_keys = {*explicit_keys, *settings.definition()}
    require_confined(settings)
    cache_plans: dict[Settings, CachePlan] = {}

    def get_samples(candidate: Settings) -> list[Sample]:
        if not cache.build_plan or dataclasses.replace(candidate, name=settings.name) == settings:
            return cache.samples
        if candidate not in cache_plans:
            cache_plans[candidate] = cache.build_plan(candidate)
        return cache_plans[candidate].samples

    resolved = resolve_settings(directory, settings, explicit_keys, base_model.file, get_samples, bool(run))
    samples = get_samples(resolved)
    if cache.new_run_error and not plan_run(directory, resolved, base_model.file, samples, bool(run)).step:
        raise UserError(cache.new_run_error)
    return RunRequest(directory, resolved, samples, remark, bool(run), cache_plans.get(resolved))


def _keep_run_settings(series: Series, settings: Settings) -> tuple[Path, Settings, str]:
    """Return the run's directory, `settings` with the run's defining values, and a remark on those that differ."""
    if not series.run:
        raise UserError(f"{series.name} holds LoRAs, but is no run of this trainer, so it cannot be continued.")
    stored_values = series.run.read_manifest()["settings"]
    if not settings.alpha and stored_values["alpha"] == stored_values["rank"]:
        stored_values["alpha"] = 0.0  # it keeps following the rank
    node_values = settings.definition() | {"alpha": settings.alpha}
    overrides = [
        f"{key} {value}" for key, value in stored_values.items() if node_values[key] != value and key != "name"
    ]
    remark = f" The run keeps its own {', '.join(overrides)}." if overrides else ""
    return series.run.folder, dataclasses.replace(settings, **stored_values), remark


def claim_requested_run(
    request: RunRequest, cache: CachedDataset, base_model: ChosenBase, progress: Progress, will_train: bool
) -> AbstractContextManager[Run]:
    base = base_model.file
    problems = ProblemList()
    with problems.collect():
        require_cached_fit(request.settings, cache.samples, base)
    validate_run(problems, request.directory, request.settings, base, request.samples, will_train)
    problems.raise_if_any()
    if request.cache_plan:
        request.cache_plan.fill(base, progress)
    arguments = request.directory, request.settings, base, request.samples
    return claim_run(*arguments, request.must_continue, encoders=cache.encoders, progress=progress)
