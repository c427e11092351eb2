"""Resolve the settings that a user left unset, so that an existing run continues under its own defaults."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from .claims import list_series, plan_run
from .data.samples import Sample
from .errors import UserError
from .migrations import DEFAULTS, DEFAULTS_VERSION
from .runs import Run
from .settings import Settings
from .settings_file import load_settings, read_toml
from .weights.base import BaseFile


def resolve_settings(
    directory: Path,
    settings: Settings,
    explicit_keys: Collection[str],
    base: BaseFile,
    get_samples: Callable[[Settings], Sequence[Sample]],
    must_continue: bool = False,
) -> Settings:
    """Return `settings`, or the variant of them that continues a run in the series of `directory`.

    In a variant, keys outside `explicit_keys` have the defaults of that run's `defaults_version`. If `name` is the
    name of the directory, such as `cat-2`, it stands for the name of the run in it. `get_samples` scans the datasets.
    """
    directory = directory.resolve()
    directory_run_name = Run(directory).get_name() if settings.name == directory.name else None
    variants = []
    for run in filter(Run.has_begun, list_series(directory)):
        defaults = DEFAULTS[_get_defaults_version(run)]
        values = {key: value for key, value in defaults.items() if key not in explicit_keys}
        if run.get_name() == directory_run_name:
            values["name"] = directory_run_name
        with suppress(UserError):  # an old default may contradict an explicit value
            variant = dataclasses.replace(settings, **values)
            stored_values = run.read_manifest()["settings"] | {"batch_size": variant.batch_size}
            if variant != settings and variant.definition() == stored_values:
                variants.append(variant)

    if variants:
        for candidate in dict.fromkeys([settings, *variants]):
            with suppress(UserError):  # the caller reports the problems of the settings that are returned
                plan = plan_run(directory, candidate, base, get_samples(candidate), must_continue)
                if plan.step:
                    return candidate
    if directory_run_name and re.fullmatch(rf"{re.escape(directory_run_name)}-\d+", directory.name):
        return dataclasses.replace(settings, name=directory_run_name)
    return settings


def iterate_earlier_dataset_settings(runs_directory: Path, settings: Settings) -> Iterator[Settings]:
    """Yield `settings` under the dataset rules of each earlier release that began a run on this dataset.

    Datasets are matched by their last path component, because ComfyUI's directory may have moved since.
    """
    versions = set()
    for settings_path in runs_directory.glob("*/run.toml"):
        run = Run(settings_path.parent)
        with suppress(OSError, UserError):
            dataset_names = {Path(stored.dataset).name for stored in load_settings(settings_path).datasets()}
            if Path(settings.dataset).name in dataset_names and run.has_begun():
                versions.add(_get_defaults_version(run))
    for version in sorted(versions - {DEFAULTS_VERSION}, reverse=True):
        defaults = DEFAULTS[version]
        plain_folder = settings.plain_folder or defaults["plain_folder"]
        yield dataclasses.replace(settings, dataset_version=defaults["dataset_version"], plain_folder=plain_folder)


def _get_defaults_version(run: Run) -> int:
    """A version 1 manifest does not tell 0.1.0 from 0.2.0, but run.toml has every setting of its release."""
    version: int = run.read_manifest()["defaults_version"]
    with suppress(OSError, UserError):
        if version == 1 and read_toml(run.settings_path).get("plain_folder", True):
            return 0
    return version
