"""The Pack Run node."""

import time
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from ..trainer_core.claims import introduce
from ..trainer_core.packing import OF_THE_MACHINE, pack_run
from ..trainer_core.previews.series import Series
from .host import Status
from .run_request import WIDGETS, build_settings, claim_requested_run, format_imported_values, resolve_run
from .sockets import BaseSocket, CachedDataset, CacheSocket, ChosenBase, RunSocket
from .train import Train
from .widgets import CATEGORY, widget

PACKS = "flux2-trainer-packs"

_made: list[Path] = []


class Pack(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerPack",
            display_name="FLUX.2 Pack Run",
            category=CATEGORY,
            description=f"Takes Train's place: packs the run into output/{PACKS}, to be trained on a machine that has "
            "no ComfyUI, no encoders and no photos.",
            inputs=[
                CacheSocket.Input("cache", tooltip="From FLUX.2 Cache."),
                BaseSocket.Input("base_model", tooltip="The other machine needs its own copy of this file."),
                *(widget(key) for key in WIDGETS if key not in OF_THE_MACHINE),
                *(widget(key, optional=True) for key in ("arithmetic", "gpus")),
                RunSocket.Input(
                    "run",
                    optional=True,
                    tooltip="From Train or FLUX.2 Checkpoints, to pack that run where it stands. Its name, and the "
                    "other settings that define it, stay as they are.",
                ),
            ],
            outputs=[io.String.Output("folder", tooltip="The packed folder's whole path.")],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, name: str | None) -> bool | str:
        return Train.validate_inputs(name)

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> object:
        """Run again when the run has trained on, or a pack has been moved away."""
        return Train.fingerprint_inputs(**inputs), sum(not folder.exists() for folder in _made)

    @classmethod
    def execute(
        cls, cache: CachedDataset, base_model: ChosenBase, run: Series | None = None, **values: Any
    ) -> io.NodeOutput:
        base = base_model.file
        request = resolve_run(cache, base_model, build_settings(cache, base_model, **values), run)
        remark = format_imported_values(cache, values) + request.remark
        progress = Status(cls.hidden.unique_id).progress
        with claim_requested_run(request, cache, base_model, progress, will_train=False) as claimed:
            out = Path(
                folder_paths.get_output_directory(), PACKS, time.strftime("%Y-%m-%d_%H%M%S"), claimed.folder.name
            )
            _made.append((packed := pack_run(claimed, base, out, progress)).folder)
            return io.NodeOutput(
                str(packed.folder), ui={"status": [f"{introduce(claimed)}.{remark}\n{packed.describe()}"]}
            )
