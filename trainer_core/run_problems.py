"""Find foreign, renamed and truncated checkpoint files in a run directory. Only their headers are read."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .errors import UserError
from .manifest import RUN_ID_KEY, STEP_KEY, Manifest
from .runs import Run
from .weights.header import read_header


@dataclass(frozen=True)
class FileProblem:
    path: Path
    message: str
    is_conflict: bool = False
    """The file has the name of one of the run's checkpoints, so the run would load or overwrite it."""


def find_file_problems(run: Run) -> Iterator[FileProblem]:
    manifest = run.definition()
    if not manifest:
        return
    name = manifest["settings"]["name"]
    steps = {run.state_path(step): step for step in run.state_steps()}
    steps |= {run.lora_path(name, step): step for step in run.lora_steps(name)}
    for path in sorted([*run.state_folder.glob("*.state"), *run.folder.glob("*.safetensors")]):
        if path.name.startswith(".") or not path.is_file():
            continue
        label = path.relative_to(run.folder).as_posix()
        try:
            cause = _check_identity(path, steps.get(path), manifest)
        except (UserError, OSError):
            if path.exists():  # the worker prunes states meanwhile
                yield FileProblem(path, f"{label} is truncated or corrupted.")
            continue
        if cause:
            yield FileProblem(path, f"{label} {cause}.", is_conflict=path in steps)


def _check_identity(path: Path, expected_step: int | None, manifest: Manifest) -> str:
    """Return why the file is not the run's checkpoint of `expected_step`, or "" if it may be."""
    metadata = read_header(path).metadata
    if STEP_KEY not in metadata:
        return "is not a checkpoint of this run" if expected_step is None else ""
    # Checkpoints had no run_id while manifests had version 1.
    accepted_ids = [manifest["run_id"], None] if manifest["format_version"] == 1 else [manifest["run_id"]]
    if metadata.get(RUN_ID_KEY) not in accepted_ids:
        return "belongs to another run"
    if metadata[STEP_KEY] != str(expected_step):
        return f"is a renamed checkpoint of step {metadata[STEP_KEY]}"
    return ""


def list_run_problems(run: Run) -> list[str]:
    return [problem.message for problem in find_file_problems(run)]
