"""Read another trainer's config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..data.listing import Guard, anywhere
from ..errors import UserError
from ..files import read_text
from ..settings import settings_from
from .ai_toolkit import read_ai_toolkit
from .draft import Draft
from .kohya import kohya_section, read_kohya
from .sections import Section


@dataclass(frozen=True)
class Imported:
    values: dict[str, Any]
    """The settings that the config decides, as in a run.toml. Paths are absolute."""
    ignored: list[str]
    notes: list[str]
    """The warnings, each with a prefix, and then how values were translated."""
    warnings: list[str]
    """Where the imported run trains differently from the other trainer's."""
    files: list[Path]


def _yaml_section(file: Path) -> Section:
    try:
        return Section(file, yaml.safe_load(read_text(file).expandtabs(2)))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(getattr(error, "problem", error)).split())
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise UserError(f"{file}{line} is not valid YAML: {cause}. Windows paths go in 'single quotes'.") from error


def import_config(file: Path, guard: Guard = anywhere, takes_models: bool = True) -> Imported:
    guard(file := file.absolute())
    if not file.is_file() or file.suffix.lower() not in (".toml", ".yaml", ".yml", ".json"):
        raise UserError(f"{file} is no config file. Give ai-toolkit's .yaml, or musubi's or kohya's .toml.")
    draft = Draft(guard, takes_models)
    if file.suffix.lower() == ".toml":
        others = read_kohya(root := kohya_section(file), draft)
    else:
        others = []
        read_ai_toolkit(root := _yaml_section(file), draft)
    try:
        settings_from(values := draft.finish(file))
    except UserError as error:
        raise UserError(f"{file}: {error}") from error
    ignored = [*root.ignored(), *(f"{other.file.name}: {key}" for other in others for key in other.ignored())]
    warnings = list(dict.fromkeys(draft.warnings))
    notes = [*(f"WARNING: {warning}" for warning in warnings), *dict.fromkeys(draft.notes)]
    return Imported(values, ignored, notes, warnings, [file, *(other.file for other in others)])
