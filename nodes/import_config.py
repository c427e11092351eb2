"""The Import Config node."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..trainer_core.errors import UserError
from ..trainer_core.importers.config import Imported, import_config
from ..trainer_core.setting_paths import paths_in
from ..trainer_core.settings import DATASET_KEYS, SPECS, Settings, settings_from
from .dataset import scan
from .dataset_paths import dataset_files, folder_files, guard, inside_roots, stamp_of
from .host import Status
from .options import WIDGETS as OPTION_WIDGETS
from .options import OptionsSocket
from .sockets import DatasetSocket
from .widgets import CATEGORY

# Saved workflows hold links by position: new ones go last.
FOR_WIDGETS = (
    *("preview_prompts", "name", "steps", "save_every", "learning_rate", "rank", "batch_size", "alpha", "seed"),
    *("weight_decay", "max_grad_norm", "guidance"),
)
KINDS = {str: io.String, int: io.Int, float: io.Float}


def _read(config: str) -> Imported:
    if not config.strip():
        raise UserError("config is empty. Put the file in ComfyUI's input folder, and type its name.")
    return import_config(inside_roots(config), guard, takes_models=False)


def _files(config: str) -> Iterator[Path | str]:
    yield from (imported := _read(config)).files
    for own in settings_from(imported.values).datasets():
        yield from dataset_files(Path(own.dataset), own.image_directory)
        for folder in paths_in("masks", own.masks) + paths_in("references", own.references):
            yield from folder_files(Path(folder))


def _parse_excluded_keys(exclude: str) -> list[str]:
    keys = exclude.replace(",", " ").split()
    for key in keys:
        if key not in (*FOR_WIDGETS, *OPTION_WIDGETS):
            raise UserError(f"exclude has {key!r}. Give any of: {', '.join((*FOR_WIDGETS, *OPTION_WIDGETS))}.")
    return keys


class ImportConfig(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerImport",
            display_name="FLUX.2 Import Config",
            category=CATEGORY,
            description="Reads ai-toolkit's YAML, or musubi's or kohya's TOML, and lists what it ignored.",
            inputs=[
                io.String.Input(
                    "config",
                    default="config.yaml",
                    tooltip="A file under ComfyUI's input folder or a registered datasets root, as are its datasets.",
                ),
                io.String.Input(
                    "exclude",
                    default="",
                    optional=True,
                    tooltip="Settings to take from their own widgets instead of the config, such as: name, steps.",
                ),
            ],
            outputs=[
                DatasetSocket.Output(
                    "dataset",
                    tooltip="Its datasets, and its settings in place of Cache's and Train's widgets. Goes to Cache.",
                ),
                OptionsSocket.Output(
                    "options", tooltip="Only its optimizer, schedule and the like, for a Cache with another dataset."
                ),
                *(
                    KINDS[SPECS[key].type].Output(key, tooltip="This value alone, for any widget.")
                    for key in FOR_WIDGETS
                ),
            ],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, config: str | None, **inputs: Any) -> str | float:
        return stamp_of(lambda: _files(config or ""))

    @classmethod
    def execute(cls, config: str, exclude: str = "") -> io.NodeOutput:
        skipped_keys = (*DATASET_KEYS, "more_datasets", *_parse_excluded_keys(exclude))
        imported = _read(config)
        settings = settings_from(imported.values)
        if not settings.dataset:
            raise UserError("\n".join(imported.notes))
        try:
            dataset, _, ui = scan(Settings().with_datasets(settings.datasets()), Status(cls.hidden.unique_id))
        except UserError as error:
            raise UserError("\n".join([*imported.notes, str(error)])) from error
        values = {key: value for key, value in imported.values.items() if key not in skipped_keys}
        options = {key: value for key, value in values.items() if key not in FOR_WIDGETS}
        descriptions = [key if key == "preview_prompts" else f"{key} {value}" for key, value in values.items()]
        lines = [
            *imported.notes,
            f"In place of the widgets: {', '.join(descriptions) or 'nothing'}.",
            *ui["status"],
            f"Ignored: {'; '.join(imported.ignored) or 'nothing'}.",
        ]
        return io.NodeOutput(
            dataclasses.replace(dataset, imported_values=values, is_imported=True),
            options,
            *(getattr(settings, key) for key in FOR_WIDGETS),
            ui=ui | {"status": ["\n".join(lines)]},
        )
