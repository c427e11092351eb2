"""The nodes that make a dataset: from a folder, or from pictures in the graph."""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from comfy_api.latest import io, ui

from ..trainer_core.data.cache import as_pixels
from ..trainer_core.data.dataset import scan_dataset
from ..trainer_core.data.received import prune_received, received_folder, store_received
from ..trainer_core.data.sheet import contact_sheet
from ..trainer_core.errors import UserError
from ..trainer_core.run_settings import iterate_earlier_dataset_settings
from ..trainer_core.setting_paths import paths_in, with_paths
from ..trainer_core.settings import DATASET_OPTIONS, SPECS, Settings
from .dataset_paths import dataset_files, folder_files, guard, inside_roots, stamp_of
from .folders import cache_folder, runs_folder
from .host import Status, is_dry_run
from .sockets import DatasetSocket, ScannedDataset
from .widgets import CATEGORY, widget

DatasetOptionsSocket = io.Custom("FLUX2_DATASET_OPTIONS")
REFERENCE_SOCKETS = ("references", "references_2", "references_3")


def scan(
    settings: Settings, status: Status, earlier: ScannedDataset | None = None
) -> tuple[ScannedDataset, torch.Tensor, dict[str, Any]]:
    """The dataset, its contact sheet, and what the node shows. It is read as the command line would read it."""
    if earlier:
        dataset_version = min(earlier.settings.dataset_version, settings.dataset_version)
        settings = earlier.settings.with_datasets(earlier.settings.datasets() + settings.datasets())
        settings = dataclasses.replace(settings, dataset_version=dataset_version)
    settings = dataclasses.replace(settings, cache_dir=str(cache_folder()))
    scanned = _scan_with_fallback(settings, status, earlier)
    if earlier:
        new_run_error = earlier.new_run_error or scanned.new_run_error
        scanned = dataclasses.replace(
            scanned,
            imported_values=earlier.imported_values,
            is_imported=earlier.is_imported,
            new_run_error=new_run_error,
        )
    if is_dry_run.get():
        return scanned, torch.empty(0), {"status": []}
    sheet = as_pixels(contact_sheet(scanned.dataset, status.progress))
    summary = scanned.dataset.summary()
    if scanned.new_run_error:
        summary = f"Only an existing run can continue on this dataset. {scanned.new_run_error}\n{summary}"
    return scanned, sheet, ui.PreviewImage(sheet).as_dict() | {"status": [summary]}


def _scan_with_fallback(settings: Settings, status: Status, earlier: ScannedDataset | None) -> ScannedDataset:
    """If the current rules reject the dataset, read it as an earlier release did for a run that it began on it."""

    def scan_with(candidate: Settings, new_run_error: str) -> ScannedDataset:
        dataset = scan_dataset(candidate, status.progress, guard, earlier.dataset if earlier else None)
        return ScannedDataset(candidate, dataset.require_sound(), new_run_error=new_run_error)

    try:
        return scan_with(settings, "")
    except UserError as error:
        for candidate in iterate_earlier_dataset_settings(runs_folder(), settings):
            with suppress(UserError):
                return scan_with(candidate, str(error))
        raise


def _dataset_schema(node_id: str, display_name: str, description: str, *sources: io.Input, **more: Any) -> io.Schema:
    return io.Schema(
        node_id=node_id,
        display_name=display_name,
        category=CATEGORY,
        description=description,
        inputs=[
            *sources,
            *map(widget, ("trigger", "resolution", "held_out")),
            DatasetOptionsSocket.Input("options", optional=True, tooltip="From FLUX.2 Dataset Options."),
            DatasetSocket.Input("add_to", optional=True, tooltip="Another dataset, to be trained together with this."),
        ],
        outputs=[
            DatasetSocket.Output("dataset", tooltip="Goes to Cache, or to a further dataset's add_to."),
            io.Image.Output("contact_sheet", tooltip="The crops that will be trained."),
        ],
        hidden=[io.Hidden.unique_id],
        is_output_node=True,
        **more,
    )


def _dataset_output(
    source: object, status: Status, options: Any = None, add_to: ScannedDataset | None = None, **values: Any
) -> io.NodeOutput:
    dataset, sheet, shown = scan(Settings(dataset=str(source), **values, **options or {}), status, add_to)
    return io.NodeOutput(dataset, sheet, ui=shown)


class DatasetFolder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _dataset_schema(
            "Flux2TrainerDataset",
            "FLUX.2 Dataset",
            "A folder of pictures with .txt captions. Drop files on the node to add them to the folder.",
            io.String.Input(
                "folder",
                default="my_photos",
                tooltip="A folder, or a JSONL or CSV file, under ComfyUI's input folder or a registered datasets root.",
            ),
        )

    @classmethod
    def fingerprint_inputs(cls, folder: str | None, **values: Any) -> str | float:
        return stamp_of(lambda: dataset_files(inside_roots(folder or "")))  # a linked folder is unknown here

    @classmethod
    def execute(cls, folder: str, **values: Any) -> io.NodeOutput:
        if not (source := inside_roots(folder)).exists():
            raise UserError(
                f"{source} does not exist. Drop your photos onto the node, or type the name of their folder."
            )
        return _dataset_output(source, Status(cls.hidden.unique_id), **values)


def _received_mark() -> Path:
    return received_folder(cache_folder()) / "created"


class DatasetFromImages(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        each = "one for each image, or one for all"
        return _dataset_schema(
            "Flux2TrainerDatasetFromImages",
            "FLUX.2 Dataset From Images",
            "A dataset from captioning, cropping or masking nodes. It is stored in the cache folder.",
            io.Image.Input("images", tooltip="A batch, or a list of pictures of any sizes."),
            io.String.Input(
                "captions", optional=True, force_input=True, tooltip=f"A list of texts, or the lines of one: {each}."
            ),
            io.Mask.Input("masks", optional=True, tooltip=f"What is learnt: {each}."),
            *(
                io.Image.Input(name, optional=True, tooltip=f"For edits, reference {number}: {each}.")
                for number, name in enumerate(REFERENCE_SOCKETS, 1)
            ),
            is_input_list=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> object:
        """Run again once the cache has been deleted or pruned."""
        (mark := _received_mark()).parent.mkdir(parents=True, exist_ok=True)
        if not mark.exists():
            mark.touch()
        return stamp_of(lambda: [mark])

    @classmethod
    def execute(cls, **lists: list[Any]) -> io.NodeOutput:
        def pictures(name: str) -> list[torch.Tensor]:
            return [one for batch in lists.pop(name, []) for one in (batch if batch.ndim > 2 else [batch])]

        images, masks, references = (
            pictures("images"),
            pictures("masks"),
            [*filter(None, map(pictures, REFERENCE_SOCKETS))],
        )
        captions = [text for each in lists.pop("captions", []) for text in (each if isinstance(each, list) else [each])]
        if several := [name for name, values in lists.items() if len(values) != 1]:
            raise UserError(f"{several[0]} got a list, but one dataset takes one value. Chain a node for each.")
        values = {name: value for name, (value,) in lists.items()}
        if any(values.get("options", {}).get(key) for key in ("masks", "references")):
            raise UserError("Images from sockets have no names to find in a folder. Connect masks and references here.")
        status = Status(cls.hidden.unique_id)
        table = store_received(cache_folder(), images, captions, masks, references, status.progress)
        with suppress(OSError):  # another program holds one of them
            if prune_received(cache_folder(), runs_folder().glob("*/run.toml")):
                _received_mark().touch()
        return _dataset_output(table, status, **values)


class DatasetOptions(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerDatasetOptions",
            display_name="FLUX.2 Dataset Options",
            category=CATEGORY,
            description="Repeats, sizes, masks, references and captions of one dataset.",
            inputs=[*map(widget, DATASET_OPTIONS), widget("dataset_version", optional=True)],
            outputs=[DatasetOptionsSocket.Output("options", tooltip="Goes to a dataset's options.")],
            has_intermediate_output=True,
        )

    @classmethod
    def fingerprint_inputs(cls, masks: str | None, references: str | None, **values: Any) -> str | float:
        if masks is None or references is None:
            return float("nan")
        names = paths_in("masks", masks.strip()) + paths_in("references", references)
        return stamp_of(lambda: [path for name in names for path in folder_files(inside_roots(name))])

    @classmethod
    def execute(cls, masks: str, **values: Any) -> io.NodeOutput:
        values["masks"] = masks.strip()
        Settings(**values)  # a mistake is shown on this node
        changed = [
            key for key in (*DATASET_OPTIONS, "dataset_version") if values.get(key) not in (None, SPECS[key].default)
        ]
        status = f"Sets {', '.join(changed)}." if changed else "The defaults."
        return io.NodeOutput(with_paths(values, inside_roots), ui={"status": [status]})
