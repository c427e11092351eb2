"""The nodes that open a run or a folder of LoRAs, and pick one checkpoint of it."""

import dataclasses
import itertools
from io import BytesIO
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from ..trainer_core.errors import UserError
from ..trainer_core.files import digest, stamp, write_bytes
from ..trainer_core.previews.series import CHOICES, Series, lora_files, series_of_files, series_of_run
from ..trainer_core.runs import Run
from ..trainer_core.settings import Settings
from ..trainer_core.weights.header import read_header
from ..trainer_core.weights.lora_checksum import HASH_KEY
from ..trainer_core.weights.lora_reader import Lora
from ..trainer_core.weights.lora_scale import METADATA_KEY
from ..trainer_core.weights.tensor_files import write_tensors
from .folders import RUNS, lora_folder_names, lora_folders, lora_name
from .loras import UnfitLora, apply_lora, read_lora_for_model
from .sockets import LoraSocket, RunSocket
from .widgets import CATEGORY


class Checkpoints(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerCheckpoints",
            display_name="FLUX.2 Checkpoints",
            category=CATEGORY,
            description="An earlier run, or any folder of LoRAs that ComfyUI knows, for the Grid or the Previewer.",
            inputs=[
                io.Combo.Input(
                    "folder",
                    options=lora_folder_names(),
                    tooltip="A run, or a folder under models/loras or another LoRA root. Press R to refresh the list.",
                ),
                io.String.Input(
                    "trigger", default="", tooltip="Stands for [trigger] in prompts. Empty takes the LoRAs' own."
                ),
            ],
            outputs=[RunSocket.Output("run", tooltip="Goes to the Grid, the Previewer or Pick Checkpoint.")],
            has_intermediate_output=True,
        )

    @classmethod
    def validate_inputs(cls, folder: str | None) -> bool | str:
        try:
            return folder is None or bool(lora_folders(folder))
        except UserError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, folder: str | None, **inputs: Any) -> object:
        if folder is None:
            return float("nan")
        folders = lora_folders(folder)
        paths = [path for each in folders for path in (*lora_files(each), *each.glob("run.toml"))]
        # Save Image stores what this returns in its PNG, so that is a hash and no path.
        return digest(sorted((str(path), stamp(path)) for path in paths))

    @classmethod
    def execute(cls, folder: str, trigger: str) -> io.NodeOutput:
        folders = lora_folders(folder)
        if (run := Run(folders[0].resolve())).settings_path.is_file() and run.definition():
            series = series_of_run(run)
        else:
            # Of two files with one name, ComfyUI takes the first root's.
            files = {path.name: path for each in reversed(folders) for path in lora_files(each)}
            series = series_of_files(folders[0].name, files.values())
        if folder != ".":  # lr_low/checkpoints and lr_high/checkpoints differ only in their parents
            series = dataclasses.replace(series, name=folder.removeprefix(f"{RUNS}/"))
        if not (found := series.checkpoints):
            raise UserError(f"{folders[0]} holds no LoRA yet. Choose another folder.")
        status = f"{len(found)} checkpoints, {found[0].label} to {found[-1].label}." if found[1:] else found[0].label
        return io.NodeOutput(series.with_trigger(trigger) if trigger.strip() else series, ui={"status": [status]})


def _serialize_converted(source: Path, lora: Lora) -> bytes:
    """Keep the metadata, except what described the original tensors."""
    stale_keys = (HASH_KEY, METADATA_KEY, "sshs_model_hash", "sshs_legacy_hash")
    metadata = {key: value for key, value in read_header(source).metadata.items() if key not in stale_keys}
    buffer = BytesIO()
    write_tensors(buffer, lora.tensors, metadata)
    return buffer.getvalue()


def _export(content: bytes, name: str) -> Path:
    """Never over another file: the name gets a number. A copy that is there already is not made again."""
    Settings(name=name)  # refuses what cannot be a file name
    folder = Path(folder_paths.get_folder_paths("loras")[0])
    for number in itertools.count(1):
        file_name = f"{name}{f'-{number}' * (number > 1)}.safetensors"
        if not (taken := folder_paths.get_full_path("loras", file_name)):
            break
        if Path(taken).stat().st_size == len(content) and Path(taken).read_bytes() == content:
            return Path(taken)
    write_bytes(folder / file_name, content)
    return folder / file_name


class PickCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerPickCheckpoint",
            display_name="FLUX.2 Pick Checkpoint",
            category=CATEGORY,
            description="Applies one checkpoint to a model, or copies it to the LoRA folder, or both.",
            inputs=[
                RunSocket.Input("run", tooltip="From Train, or from FLUX.2 Checkpoints."),
                io.Model.Input("model", optional=True, tooltip="The model to apply it to."),
                io.String.Input("checkpoint", default="last", tooltip=f"Whichever of these names just one: {CHOICES}."),
                io.Float.Input("strength", default=1.0, min=-100, max=100, step=0.01, tooltip="On the model."),
                io.String.Input(
                    "export_as",
                    default="",
                    tooltip="A name for a copy in models/loras. Empty makes none. No file is overwritten.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="The model with the checkpoint applied."),
                LoraSocket.Output("lora", tooltip="For ComfyUI's Load LoRA Model node."),
                io.String.Output("lora_name", tooltip="Its name in ComfyUI's list of LoRAs: the copy's, if exported."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, export_as: str | None, **inputs: Any) -> object:
        """Run again if the copy has been deleted."""
        return export_as and digest(folder_paths.get_filename_list("loras"))

    @classmethod
    def execute(cls, run: Series, checkpoint: str, strength: float, export_as: str, model: Any = None) -> io.NodeOutput:
        if not (chosen := run.choose(checkpoint.strip() or "last")):
            return io.NodeOutput(*[ExecutionBlocker(None)] * 3, ui={"status": ["There is no checkpoint yet."]})
        if len(chosen) > 1:
            raise UserError(f"checkpoint {checkpoint!r} names {len(chosen)} of {run.name}. Type one step, or last.")
        path = chosen[0].path
        name = export_as.strip().removesuffix(".safetensors")
        try:
            lora = read_lora_for_model(path, model)
        except UnfitLora as error:
            if name or model is not None:
                raise
            # Only a node that uses an output fails, so a grid in the same job is still rendered.
            return io.NodeOutput(*[ExecutionBlocker(str(error))] * 3, ui={"status": [str(error)]})
        lines = [f"Picked {path.name} from {run.name}."]
        if model is None:
            model = ExecutionBlocker("Pick Checkpoint has no model to apply the LoRA to. Connect its model input.")
        else:
            model = apply_lora(model, lora, strength)
        if name:
            path = _export(_serialize_converted(path, lora) if lora.is_converted else path.read_bytes(), name)
            lines.append(f"Exported as {path.name}. Press R to see it in Load LoRA.")
            if lora.is_converted:
                lines.append("The copy is converted to the layout that ComfyUI reads.")
        elif lora.is_converted:
            lines.append("ComfyUI's own Load LoRA may misread this layout. Set export_as for a converted copy.")
        return io.NodeOutput(model, lora.tensors, lora_name(path), ui={"status": ["\n".join(lines)]})
