"""The runs under one folder, as a web page may see them: no name that it sends, and no link, leads outside."""

import functools
import io
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from PIL import Image

from ..errors import UserError
from ..files import stamp
from ..monitor import telemetry
from ..runs import Run
from .history import MALFORMED, History
from .run_details import get_problems, get_reason, get_target_step

REQUESTS = {"save": "SAVE_NOW", "preview": "PREVIEW_NOW", "burst": "BURST_NOW", "stop": "STOP_NOW"}
WATCHED_WITHIN_S = 15
THUMBNAIL_SIDE = 192

_probing = threading.Lock()


def _inside(folder: Path, name: str | Path) -> Path:
    if not (path := (folder / name).resolve()).is_relative_to(folder):
        raise UserError(f"{Path(name).name} is a link that leads out of {folder.name}, so it is not shown.")
    return path


@functools.lru_cache(maxsize=4096)
def _name(run: Run, definition_stamp: tuple[int, int]) -> str:
    _inside(run.folder, run.definition_path)
    return str((run.definition() or {})["settings"]["name"])


@functools.lru_cache(maxsize=32)
def _history(events: Path, samples: Path) -> tuple[threading.Lock, History]:
    return threading.Lock(), History(events, samples)


def _written(*paths: Path) -> float:
    return max((path.stat().st_mtime for path in paths if path.exists()), default=0)


def is_live(run: Run) -> bool:
    if not (lock := _inside(run.folder, run.state_folder / "owner.lock")).exists():
        return False
    try:
        with _probing, FileLock(lock, timeout=0):  # two probes at once would each take the other for a trainer
            return False
    except OSError as error:
        return isinstance(error, Timeout)


class RunShelf:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()

    def _names(self) -> dict[Run, str]:
        """Each run's `name` setting. Its folder cannot tell: `cat-2` may be the second `cat`, or the first `cat-2`."""
        names = {}
        for path in self._folder.iterdir() if self._folder.is_dir() else ():
            with suppress(OSError, UserError, AttributeError, *MALFORMED):
                run = Run(_inside(self._folder, path) if path.is_symlink() else path)
                names[run] = _name(run, stamp(run.definition_path))
        return names

    def get_run(self, folder: str) -> Run:
        # Checked as text first: Windows would connect to a server that a path names.
        if re.fullmatch(r"[^/\\:\0]+", folder):
            run = Run(_inside(self._folder, folder))
            if run.folder.parent == self._folder and run.definition_path.is_file():
                return run
        raise UserError(f"There is no run called {folder}.")

    def state(self, name: str | None, folder: str, view: str, cursor: str, *span: float) -> dict[str, Any]:
        """The run in `folder` if it has this name, or else the run of this name that is live or was used last."""
        names = self._names()
        asked = next((run for run in names if run.folder.name == folder), None)
        name = names[asked] if name is None and asked else name
        # `name` may be a directory name such as cat-2, which then is the run to show first.
        named_directory = next((run for run in names if run.folder.name == name and names[run] != name), None)
        if named_directory:
            name = names[named_directory]
            asked = asked if asked and names[asked] == name else named_directory
        runs = [run for run in names if names[run] == name]
        runs.sort(key=lambda run: _written(run.events_path, run.settings_path), reverse=True)
        if not runs:
            return {"run": None}
        run = asked if asked and asked in runs else next(filter(is_live, runs), runs[0])
        # Asked before the log is read, so that a run that has just ended is never seen without its last events.
        live, samples = is_live(run), _inside(run.folder, telemetry.FILE_NAME)
        lock, history = _history(_inside(run.folder, run.events_path), samples)
        with lock:
            answer = history.answer(view, cursor, *span)
        _inside(run.folder, run.settings_path)
        answer["now"]["steps"] = get_target_step(run) or answer["now"].get("steps")
        return answer | {
            "reasons": {sibling.folder.name: get_reason(sibling) for sibling in runs},
            # A live run's files change at every save, and it has checked them at its start.
            "problems": [] if live else get_problems(run),
            "run": run.folder.name,
            "runs": [run.folder.name for run in runs],
            "live": live,
            "watched": live and time.time() - _written(samples) < WATCHED_WITHIN_S,
            "previewing": live and run.order_path.exists(),
            "pending": [action for action, file in REQUESTS.items() if live and (run.folder / file).exists()],
        }

    def ask(self, folder: str, action: str) -> None:
        """A request that nobody is there to take would wait, and surprise the next start."""
        if action not in REQUESTS:
            raise UserError(f"{action} is none of {', '.join(REQUESTS)}.")
        if not is_live(run := self.get_run(folder)):
            raise UserError(f"{folder} is not being trained.")
        _inside(run.folder, REQUESTS[action]).touch()

    def picture(self, folder: str, file: str, as_thumbnail: bool) -> tuple[bytes, str]:
        """A preview, and its media type."""
        run = self.get_run(folder)
        if not re.fullmatch(r"previews/[^\\:\0]+\.png", file):
            raise UserError(f"{file} is not a preview.")
        path = _inside(_inside(run.folder, run.previews_folder), run.folder / file)
        with Image.open(path, formats=["PNG"]) as image:
            if not as_thumbnail:
                return path.read_bytes(), "image/png"
            image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            image.convert("RGB").save(encoded := io.BytesIO(), "JPEG", quality=88)
        return encoded.getvalue(), "image/jpeg"
