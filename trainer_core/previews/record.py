"""Tell a run's log, and so its panel, about pictures of it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..events import Event, append_event, new_event, read_events
from ..files import digest
from ..runs import Run
from .settings import Recipe


@dataclass(frozen=True)
class PreviewGroup:
    """The previews that differ only in step, prompt and seed."""

    key: str
    label: str


def build_preview_group(recipe: Recipe, model_name: str, reference_count: int, inputs_hash: str) -> PreviewGroup:
    """`inputs_hash` identifies the model, the encoders and the references."""
    label = f"{recipe.describe()}, {model_name}"
    if reference_count:
        label += ", 1 reference" if reference_count == 1 else f", {reference_count} references"
    return PreviewGroup(digest(dataclasses.asdict(recipe), inputs_hash)[:16], label)


def preview_event(
    run: Run, step: int, quick: bool, group: PreviewGroup, pictures: Sequence[tuple[Path, str, int]]
) -> Event:
    """Each picture is a file, its prompt and its seed."""
    images = [
        {"file": path.relative_to(run.folder).as_posix(), "prompt": prompt, "seed": seed}
        for path, prompt, seed in pictures
    ]
    return new_event("preview", step=step, quick=quick, group=group.key, group_label=group.label, images=images)


def _index_files(event: Event) -> dict[tuple[object, ...], str]:
    prefix = event["step"], event["quick"], event.get("group", "")
    return {(*prefix, image["prompt"], image["seed"]): image["file"] for image in event["images"]}


class Record:
    """Logs a step's pictures unless the log shows those already."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._logged_files: dict[tuple[object, ...], str] = {}
        for event in read_events(run.events_path, "preview"):
            self._logged_files |= _index_files(event)

    def add(self, event: Event) -> None:
        files = _index_files(event)
        if not files.items() <= self._logged_files.items():
            self._logged_files |= files
            append_event(self.run.events_path, event)
