"""The checkpoints of a run, or the LoRAs in a folder, and the words that choose among them."""

import dataclasses
import fnmatch
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from ..events import read_events
from ..runs import Run
from ..settings import Settings
from ..settings_file import load_settings
from ..weights.base import open_base
from ..weights.header import read_header

CHOICES = "all, last, last 3, best (the lowest held-out loss), a step, 500-1500, every 500, or a file name with *"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int | None
    """In another trainer's file, the step or epoch in its name."""
    trigger: str = ""
    run: Run | None = None

    @property
    def label(self) -> str:
        return f"step {self.step}" if self.run else self.path.stem


@dataclass(frozen=True)
class Series:
    name: str
    checkpoints: Sequence[Checkpoint]
    run: Run | None = None
    settings: Settings | None = None
    was_stopped: bool = False
    """The user stopped the Train node that made it, so a Train node after it must rest too."""

    def choose(self, words: str) -> list[Checkpoint]:
        """Those that any of the comma-separated terms names, in the series' order."""
        chosen: set[Checkpoint] = set()
        for term in filter(None, map(str.strip, re.split(r"[,\n]", words.strip(", \n") or "all"))):
            if not (found := self._named(term.lower())) and self.checkpoints:
                have = ", ".join(each.label for each in self.checkpoints[-12:])
                more = "..., " * (len(self.checkpoints) > 12)
                raise UserError(f"{self.name} has no checkpoint {term!r}. It has {more}{have}. Type {CHOICES}.")
            chosen.update(found)
        return [each for each in self.checkpoints if each in chosen]

    def _named(self, term: str) -> Sequence[Checkpoint]:
        if term == "all":
            return self.checkpoints
        if term == "best":
            return self._best()
        if match := re.fullmatch(r"last\s*([1-9]\d{0,8})?", term):
            return self.checkpoints[-int(match[1] or 1) :]
        if match := re.fullmatch(r"every\s*([1-9]\d{0,8})", term):
            return [each for each in self.checkpoints if each.step and each.step % int(match[1]) == 0]
        if match := re.fullmatch(r"(?:step\s*)?(\d{1,12})(?:\s*-\s*(\d{1,12}))?", term):
            steps = range(int(match[1]), int(match[2] or match[1]) + 1)
            return [each for each in self.checkpoints if each.step is not None and each.step in steps]
        pattern = term.removesuffix(".safetensors").replace("[", "[[]")
        return [each for each in self.checkpoints if fnmatch.fnmatchcase(each.path.stem.lower(), pattern)]

    def _best(self) -> list[Checkpoint]:
        events = read_events(self.run.events_path, "checkpoint") if self.run else []
        losses = {event["step"]: event["held_out_loss"] for event in events}
        measured = [each for each in self.checkpoints if losses.get(each.step) is not None]
        if self.checkpoints and not measured:
            raise UserError(f"{self.name} has no held-out losses, so none of it is known to be best. Type a step.")
        return sorted(measured, key=lambda each: losses[each.step])[:1]

    def with_trigger(self, trigger: str) -> "Series":
        checkpoints = [dataclasses.replace(each, trigger=trigger) for each in self.checkpoints]
        return dataclasses.replace(self, checkpoints=checkpoints)


def series_of_run(run: Run, up_to: float = math.inf) -> Series:
    run.definition()  # refuses a later version
    settings = load_settings(run.settings_path)
    steps = [step for step in run.lora_steps(settings.name) if step <= up_to]
    checkpoints = [Checkpoint(run.lora_path(settings.name, step), step, settings.trigger, run) for step in steps]
    return Series(run.folder.name, checkpoints, run, settings)


def lora_files(folder: Path) -> list[Path]:
    """Without the ._ companions that macOS leaves on other file systems."""
    paths = folder.iterdir() if folder.is_dir() else ()
    return [path for path in paths if path.suffix.lower() == ".safetensors" and path.name[0] != "." and path.is_file()]


def _parse_file_name(stem: str) -> tuple[str, int | None]:
    """Return the name that a run's files share, and the step or epoch if there is one."""
    # ComfyUI ends a name with a counter such as _00003_, which is no step.
    match = re.fullmatch(r"(.*?)[-_ .]*(?<!\d)(\d{1,12})_steps(?:_\d+_)?", stem, re.I)
    match = match or re.fullmatch(r"(.*?)[-_ .]*(?:steps?|epoch)?[-_ ]?(?<!\d)(\d{1,12})", stem, re.I)
    # OneTrainer writes [prefix]date_time-save-STEP-EPOCH-EPOCH_STEP.
    match = re.fullmatch(r"(.*?)\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d-save-(\d{1,12})-\d+-\d+", stem) or match
    return (match[1], int(match[2])) if match else (stem, None)


def _get_modification_time(path: Path) -> int:
    with suppress(OSError):  # a trainer may delete old checkpoints at any time
        return path.stat().st_mtime_ns
    return 0


def series_of_files(name: str, paths: Iterable[Path]) -> Series:
    """Order each run's files by step, with its unnumbered last file at the end. Order the runs by their newest file."""
    parsed = {path: _parse_file_name(path.stem) for path in itertools.filterfalse(_is_whole_model, paths)}
    numbered_runs = {run_name for run_name, step in parsed.values() if step is not None}
    runs: dict[str, list[Checkpoint]] = defaultdict(list)
    for path in sorted(parsed):
        # "cat_v2" beside "cat_v2_000000250" is that run's last file, not step 2 of "cat_v".
        run_name, step = (path.stem, None) if path.stem in numbered_runs else parsed[path]
        runs[run_name.lower()].append(Checkpoint(path, step, _trigger_of(path)))
    newest_times = {
        run_name: max(_get_modification_time(file.path) for file in files) for run_name, files in runs.items()
    }
    checkpoints = []
    for run_name in sorted(runs, key=lambda run_name: (newest_times[run_name], run_name)):
        checkpoints += sorted(runs[run_name], key=lambda file: math.inf if file.step is None else file.step)
    return Series(name, checkpoints)


def _is_whole_model(path: Path) -> bool:
    """A merged model may lie beside the LoRAs, and reading it would take all the RAM."""
    with suppress(UserError):
        return bool(open_base(path))
    return False


def _trigger_of(path: Path) -> str:
    with suppress(UserError):  # a damaged file is named when its turn comes
        return str(read_header(path).metadata.get("modelspec.trigger_phrase", ""))
    return ""
