"""Merge a packed run that was trained elsewhere into its local series. No existing checkpoint is overwritten."""

import filecmp
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .claims import OWNER_WAIT_S, get_next_run, list_series, validate_checkpoints
from .errors import UserError
from .events import append_event, read_events, to_line
from .files import PARTIAL, atomic_write, replace, write_bytes
from .manifest import list_differences
from .runs import Run
from .weights.lora_checksum import verify_lora_checksum
from .weights.tensor_files import load_tensors


@dataclass(frozen=True)
class MergeResult:
    run: Run
    reason: str
    """Why the run got a new directory, or "" if it was merged into an existing one."""

    def describe(self) -> str:
        if self.reason:
            return f"Copied the run to {self.run.folder}, at step {self.run.step}. It {self.reason}."
        return f"Merged the run into {self.run.folder}, which is now at step {self.run.step}."


def merge_run(source_directory: Path, local_directory: Path) -> MergeResult:
    """Extend the local run if one history contains the other. Otherwise copy the source to a new numbered sibling."""
    source = Run(source_directory.resolve())
    local = Run(local_directory.resolve())
    for run in (source, local):
        if not run.definition():
            raise UserError(f"{run.folder} is not a run directory: it has no state/run.json.")
    if local.folder.is_relative_to(source.folder):
        raise UserError(f"{source.folder} is or contains the local run. Give the directory that was trained elsewhere.")
    validate_checkpoints(source)
    for path in _list_checkpoints(source):
        if path.suffix == ".state":
            load_tensors(path)  # verifies its checksum
        else:
            verify_lora_checksum(path)

    for run in list_series(local.folder):
        if run != source and _has_same_history(source, run):
            with run.locked("owner", OWNER_WAIT_S), run.locked("worker", OWNER_WAIT_S):
                _copy_missing_files(source, run)
            return MergeResult(run, "")

    differences = list_differences(local.read_manifest(), source.read_manifest())
    reason = f"was trained elsewhere while {local.folder.name} was also trained here"
    if differences:
        reason = f"differs from {local.folder.name} in {', '.join(differences)}"
    target = get_next_run(local.folder)
    with tempfile.TemporaryDirectory(suffix=PARTIAL, dir=target.folder.parent) as scratch_directory:
        copy = Run(Path(shutil.copytree(source.folder, Path(scratch_directory, target.folder.name))))
        stored = json.loads(copy.definition_path.read_bytes())
        if stored["format_version"] > 1:  # a version 1 run_id is the hash of the whole manifest
            write_bytes(copy.definition_path, json.dumps(stored | {"reason": reason}).encode())
        replace(copy.folder, target.folder)
    return MergeResult(target, reason)


def _list_checkpoints(run: Run) -> list[Path]:
    name = run.read_manifest()["settings"]["name"]
    return [*(run.lora_path(name, step) for step in run.lora_steps(name)), *map(run.state_path, run.state_steps())]


def _has_same_history(source: Run, target: Run) -> bool:
    """Whether one run only continues the other. A step event has a timestamp, so two machines never log the same."""
    manifest = target.definition()
    if not manifest or manifest["run_id"] != source.read_manifest()["run_id"]:
        return False
    for path in _list_checkpoints(source):
        target_path = target.folder / path.relative_to(source.folder)
        if target_path.exists() and not filecmp.cmp(path, target_path, shallow=False):
            return False
    if not target.has_begun() or not source.has_begun():
        return True
    source_steps = read_events(source.events_path, "step")
    target_steps = read_events(target.events_path, "step")
    if not source_steps or not target_steps:
        return False
    return target_steps[-1] in source_steps or source_steps[-1] in target_steps


def _copy_missing_files(source: Run, target: Run) -> None:
    """The log goes first: after an interruption, `_has_same_history` then still holds."""
    paths = [
        path for path in _list_checkpoints(source) if not (target.folder / path.relative_to(source.folder)).exists()
    ]
    if source.step > target.step:
        logged_lines = set(map(to_line, read_events(target.events_path)))
        for event in read_events(source.events_path):
            if to_line(event) not in logged_lines:
                append_event(target.events_path, event)
        paths = [*filter(Path.exists, [source.state_folder / "probe.json", source.picture_losses_path]), *paths]
    for path in paths:
        with path.open("rb") as original, atomic_write(target.folder / path.relative_to(source.folder)) as copy:
            shutil.copyfileobj(original, copy)
