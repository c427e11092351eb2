"""Select the run directory that a set of settings belongs in, and lock it while it trains."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .data.samples import Sample
from .errors import UserError
from .files import write_bytes
from .manifest import Manifest, build_manifest, list_differences
from .migrations import CONTENT_DEFAULTS
from .progress import Progress, silent
from .run_problems import find_file_problems
from .runs import Run
from .settings import Settings
from .settings_file import is_packed, load_settings, save_settings
from .weights.base import BaseFile
from .weights.identity import get_cached_model_hash, hash_model
from .weights.tensor_files import load_tensors

ORPHAN_WAIT_S = 30
OWNER_WAIT_S = 1
"""The panel tries the lock for an instant, to see whether the run is live."""


@dataclass(frozen=True)
class RunPlan:
    run: Run
    manifest: Manifest
    is_existing: bool
    """The directory already has this manifest."""

    @property
    def step(self) -> int:
        """The step that the run has reached. A finished run may have LoRAs and no state."""
        return self.run.step or max(self.run.lora_steps(self.manifest["settings"]["name"]), default=0)

    @property
    def reason(self) -> str:
        return str(self.manifest["reason"])

    def describe(self) -> str:
        if self.step:
            return f"Continuing {self.run.folder.name} from step {self.step}"
        if self.reason:
            return f"Starting {self.run.folder.name}, which {self.reason}"
        return f"Starting {self.run.folder.name}"


def plan_run(
    directory: Path,
    settings: Settings,
    base: BaseFile,
    samples: Sequence[Sample],
    must_continue: bool = False,
    ranks: int | None = None,
    encoders: Mapping[str, str] | None = None,
    model_hash: str | None = None,
) -> RunPlan:
    """Select the run that these settings define: the one in `directory`, `directory-2`, ..., or a new one.

    It locks and writes nothing. `ranks` is torchrun's count, which replaces `gpus`. `encoders` has the identities of
    `text_encoder` and `vae`. Without `model_hash`, the model's full hash is compared only if it is cached.
    """
    directory = directory.resolve()
    model_hash = model_hash or get_cached_model_hash(base.path, settings.cache_path)
    requested = build_manifest(settings, base, samples, model_hash, ranks or settings.gpus, encoders or {})
    is_pinned = must_continue and Run(directory).definition_path.is_file()
    candidates = [Run(directory)] if is_pinned else list_series(directory)
    manifests = {run: run.definition() for run in candidates}
    stored = {run: manifest for run, manifest in manifests.items() if manifest}
    differences = {run: list_differences(manifest, requested, run.has_begun()) for run, manifest in stored.items()}

    matches = [run for run in stored if not differences[run] and _can_continue(run, settings)]
    if matches:
        # A run of this very batch_size goes before one that only has as many images in a step.
        run = min(matches, key=lambda run: stored[run]["settings"]["batch_size"] != settings.batch_size)
        return RunPlan(run, stored[run], is_existing=True)
    if is_pinned:
        changed = ", ".join(differences[Run(directory)])
        cause = f"differs from it in {changed}" if changed else "finds no state"
        raise UserError(f"{directory.name} cannot be continued: this Train node {cause}. Disconnect its run input.")

    run = _select_free_directory(directory, settings.name)
    siblings = [sibling for sibling in stored if sibling != run]
    if siblings:
        nearest = min(siblings, key=lambda run: (len(differences[run]), -run.definition_path.stat().st_mtime_ns))
        changes = differences[nearest]
        if stored[nearest]["samples"] != requested["samples"]:
            changes = _list_dataset_setting_changes(nearest, settings) + changes
        requested["reason"] = f"repeats {nearest.folder.name}, because that run has no state to continue from"
        if changes:
            requested["reason"] = f"differs from {nearest.folder.name} in {', '.join(changes)}"
    return RunPlan(run, requested, is_existing=False)


@contextmanager
def claim_run(
    folder: Path,
    settings: Settings,
    base: BaseFile,
    samples: Sequence[Sample],
    must_continue: bool = False,
    ranks: int | None = None,
    encoders: Mapping[str, str] | None = None,
    progress: Progress = silent,
) -> Iterator[Run]:
    """Lock the run that `plan_run` selects, and write its manifest and settings."""
    model_hash = hash_model(base.path, settings.cache_path, progress)
    plan = plan_run(folder, settings, base, samples, must_continue, ranks, encoders, model_hash)
    run = plan.run
    with run.locked("owner", OWNER_WAIT_S):
        # A worker whose parent was killed may still be saving.
        with run.locked("worker", ORPHAN_WAIT_S):
            if plan.is_existing:
                validate_checkpoints(run)
            else:
                _initialize_directory(plan)
            batch_size = plan.manifest["settings"]["batch_size"]
            save_settings(dataclasses.replace(settings, batch_size=batch_size), run.settings_path)
            write_bytes(run.names_path, json.dumps({each.latent: each.name for each in samples if each.name}).encode())
            run.forget_previews()
            for left_over in ("STOP_NOW", "SAVE_NOW", "PREVIEW_NOW", "BURST_NOW"):
                run.take_request(left_over)
        yield run


def _initialize_directory(plan: RunPlan) -> None:
    run = plan.run
    if run.has_results(plan.manifest["settings"]["name"]):
        raise UserError(f"Another process saved a checkpoint in {run.folder} while this run was starting. Run again.")
    if run.definition_path.exists():
        run.events_path.unlink(missing_ok=True)
        (run.folder / "telemetry.jsonl").unlink(missing_ok=True)
    write_bytes(run.definition_path, json.dumps(plan.manifest).encode())


def validate_checkpoints(run: Run) -> None:
    """Raise UserError if a file that has the name of one of the run's checkpoints is another checkpoint."""
    messages = []
    for problem in find_file_problems(run):
        if problem.is_conflict:
            with suppress(UserError):  # corrupted metadata fails the checksum, and the worker recovers from that
                load_tensors(problem.path)
                messages.append(problem.message)
    if messages:
        advice = "Move these files out of it. To bring a packed run back, use `flux2-trainer merge`."
        raise UserError("\n".join([f"Cannot continue {run.folder}:", *messages, advice]))


def numbered_runs(folder: Path) -> dict[int, Run]:
    matches = [re.fullmatch(rf"{re.escape(folder.name)}-(\d{{1,4}})", path.name) for path in folder.parent.glob("*-*")]
    return {1: Run(folder)} | {int(match[1]): Run(folder.with_name(match[0])) for match in matches if match}


def list_series(directory: Path) -> list[Run]:
    """Return the run in `directory`, then its numbered siblings in order."""
    runs = numbered_runs(_first_of_series(directory))
    return list(dict.fromkeys([Run(directory), *(runs[number] for number in sorted(runs))]))


def get_next_run(directory: Path) -> Run:
    """Return the directory that follows the last one of the series. It does not exist yet."""
    first = _first_of_series(directory)
    return Run(first.with_name(f"{first.name}-{max(numbered_runs(first)) + 1}"))


def _first_of_series(folder: Path) -> Path:
    """`cat-2` follows `cat` if its run is named `cat`, or both hold runs of one name."""
    first = folder.with_name(re.sub(r"(?<=.)-\d{1,4}$", "", folder.name))
    name = Run(folder).get_name()
    return first if name and (name == first.name or name == Run(first).get_name()) else folder


def _can_continue(run: Run, settings: Settings) -> bool:
    """Without its state, a run could go on only by starting again over its own LoRAs."""
    if run.state_steps() or not run.lora_steps(settings.name):
        return True
    return run.has_intact_lora(settings.name, settings.steps)


def _select_free_directory(directory: Path, name: str) -> Run:
    """The last directory of the series is reused only if its run never produced anything."""
    runs = numbered_runs(_first_of_series(directory))
    last = runs[max(runs)]
    is_in_series = last.folder == directory or last.get_name() == name
    if is_in_series and not last.has_results(name):
        return last
    return get_next_run(directory)


def _list_dataset_setting_changes(run: Run, settings: Settings) -> list[str]:
    """Return keys without values, which may be captions: a pack includes the manifest."""
    with suppress(UserError):
        previous = load_settings(run.settings_path)
        if not is_packed(previous) and not is_packed(settings):
            keys = [key for key in CONTENT_DEFAULTS if key != "quantization"]
            return [key for key in keys if getattr(previous, key) != getattr(settings, key)]
    return []


def introduce(run: Run) -> str:
    """Say whether a claimed run continues or starts, and why it is not its sibling."""
    return RunPlan(run, run.read_manifest(), is_existing=True).describe()
