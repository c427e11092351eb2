"""What the panel shows of a run besides its logs. Each value is cached until the files that it comes from change."""

import functools
import os
from contextlib import suppress

from ..errors import UserError
from ..files import stamp
from ..run_problems import list_run_problems
from ..runs import Run
from ..settings_file import read_toml


def get_target_step(run: Run) -> int | None:
    """Return `steps` of the last start. The log has it only once that start has trained a step."""
    with suppress(OSError, UserError, KeyError, TypeError, ValueError):
        return _read_target_step(run, stamp(run.settings_path))
    return None


@functools.lru_cache(maxsize=32)
def _read_target_step(run: Run, settings_stamp: tuple[int, int]) -> int:
    return int(read_toml(run.settings_path).unwrap()["steps"])


def get_reason(run: Run) -> str:
    return _read_reason(run, stamp(run.definition_path))


@functools.lru_cache(maxsize=4096)
def _read_reason(run: Run, manifest_stamp: tuple[int, int]) -> str:
    return run.get_reason()


def get_problems(run: Run) -> list[str]:
    file_stamps = []
    for directory in (run.folder, run.state_folder):
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name.endswith((".safetensors", ".state")):
                    status = entry.stat()
                    file_stamps.append((entry.name, status.st_size, status.st_mtime_ns))
    return _read_problems(run, frozenset(file_stamps))


@functools.lru_cache(maxsize=32)
def _read_problems(run: Run, file_stamps: frozenset[tuple[str, int, int]]) -> list[str]:
    return list_run_problems(run)
