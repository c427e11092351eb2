"""The Checkpoint Previewer and the Comparison Grid."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from comfy_api.latest import io, ui
from comfy_execution.graph_utils import ExecutionBlocker
from torch import Tensor

from ..trainer_core.data.cache import as_pixels
from ..trainer_core.previews.cells import load_cell
from ..trainer_core.previews.grid import draw_grid
from ..trainer_core.previews.series import CHOICES, Series
from ..trainer_core.previews.table import parse_prompts, parse_seeds, parse_strengths, row_labels, rows_of
from ..trainer_core.runs import Run
from .comparison import Comparison, renderer_for
from .host import Status
from .model_source import model_input
from .sockets import Previews, PreviewsSocket, RunSocket
from .watching import Monitor, monitor_input, watching_renders
from .widgets import CATEGORY

RUN_TOOLTIP = "From Train, or from FLUX.2 Checkpoints."
NOTHING = "There is no checkpoint yet."
STOPPED = "Training was stopped, so nothing was rendered."


def _shared_inputs(checkpoints: str, no_lora: bool) -> list[io.Input]:
    return [
        PreviewsSocket.Input("previews", tooltip="From FLUX.2 Preview Settings."),
        model_input("model"),
        io.String.Input(
            "prompts",
            multiline=True,
            default="",
            placeholder="Prompts, one a line. Empty takes the run's own.",
            tooltip="One a line. [trigger] becomes each run's trigger word. Empty takes the run's preview_prompts.",
        ),
        io.String.Input("checkpoints", default=checkpoints, tooltip=f"Any of these, with commas between: {CHOICES}."),
        io.Boolean.Input("no_lora", default=no_lora, tooltip="Begin with the model as it is, for comparison."),
    ]


def _comparison(
    hidden: Any,
    series: Sequence[Series],
    previews: Previews,
    prompts: str,
    checkpoints: str,
    no_lora: bool,
    seeds: str = "",
    strengths: str = "",
    model: Any = None,
) -> Comparison:
    all_seeds, all_strengths = parse_seeds(seeds) or [previews.settings.seed], parse_strengths(strengths) or [1.0]
    rows = rows_of(parse_prompts(prompts, series), all_seeds, all_strengths)
    return Comparison(renderer_for(hidden, model, previews, series), series, checkpoints, rows, no_lora)


def _idle_reason(series: Sequence[Series]) -> str | None:
    """Whoever presses Stop wants the GPU back."""
    if any(each.was_stopped for each in series):
        return STOPPED
    return None if any(each.checkpoints for each in series) else NOTHING


def _wanted_sockets(hidden: Any, series: Sequence[Series], inputs: dict[str, Any]) -> list[str]:
    if "model" not in inputs or inputs["model"] is not None or _idle_reason(series):
        return []
    return ["model"] if _comparison(hidden, series, **inputs).missing() else []


def _render(hidden: Any, comparison: Comparison, monitor: Monitor | None, logged_in: Run | None = None) -> str:
    with watching_renders(monitor, status := Status(hidden.unique_id), logged_in):
        report = comparison.render(status.progress, logged_in)
    return status.with_notice(report)


def _batch(comparison: Comparison) -> Tensor:
    """Column by column. Filled in place, since joining would take twice the RAM."""
    cells, recipe = [cell for column in comparison.shown for cell in column.cells], comparison.renderer.recipe
    batch = torch.empty(len(cells), recipe.height, recipe.width, 3)
    for room, cell in zip(batch, cells, strict=True):
        room.copy_(as_pixels(load_cell(comparison.renderer.path(cell)))[0])
    return batch


class Previewer(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerPreviewer",
            display_name="FLUX.2 Checkpoint Previewer",
            category=CATEGORY,
            description="Renders a run's checkpoints with ComfyUI's sampler, and adds them to the run's previews.",
            inputs=[RunSocket.Input("run", tooltip=RUN_TOOLTIP), *_shared_inputs("last", False), monitor_input()],
            outputs=[
                RunSocket.Output("run", tooltip="The same run. A Train node after this goes on once it has rendered."),
                io.Image.Output("images", tooltip="Every prompt of the first checkpoint, then of the next."),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.dynprompt],
            is_output_node=True,
        )

    @classmethod
    def check_lazy_status(cls, run: Series, monitor: Monitor | None = None, **inputs: Any) -> list[str]:
        return _wanted_sockets(cls.hidden, [run], inputs)

    @classmethod
    def execute(cls, run: Series, monitor: Monitor | None = None, **inputs: Any) -> io.NodeOutput:
        if reason := _idle_reason([run]):
            return io.NodeOutput(run, ExecutionBlocker(None), ui={"status": [reason]})
        comparison = _comparison(cls.hidden, [run], **inputs)
        report = _render(cls.hidden, comparison, monitor, logged_in=run.run)
        comparison.require_any_lora()
        images, labels = _batch(comparison), ", ".join(column.label for column in comparison.shown)
        status = f"{run.name}: {labels}. {comparison.renderer.recipe.describe()}.\n{report}"
        return io.NodeOutput(run, images, ui=ui.PreviewImage(images).as_dict() | {"status": [status]})


class Grid(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        runs = io.Autogrow.TemplatePrefix(RunSocket.Input("run", tooltip=RUN_TOOLTIP), "run", min=1, max=16)
        return io.Schema(
            node_id="Flux2TrainerGrid",
            display_name="FLUX.2 Comparison Grid",
            category=CATEGORY,
            description="A column for each checkpoint, and a row for each prompt, seed and strength. Cells are kept, "
            "so only new ones are rendered.",
            inputs=[
                io.Autogrow.Input("runs", template=runs, tooltip="One or more runs, or folders of LoRAs."),
                *_shared_inputs("all", True),
                io.String.Input("seeds", default="", tooltip="Such as 1, 2, 10-13. Empty takes Preview Settings'."),
                io.String.Input("strengths", default="1", tooltip="Of the LoRA, such as 0.5, 0.75, 1."),
                monitor_input(),
            ],
            outputs=[
                io.Image.Output("grid", tooltip="The labelled grid, for Save Image."),
                io.Image.Output("cells", tooltip="Its pictures as they were rendered, column by column."),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.dynprompt],
            is_output_node=True,
        )

    @classmethod
    def check_lazy_status(
        cls, runs: Mapping[str, tuple[Series, str]], monitor: Monitor | None = None, **inputs: Any
    ) -> list[str]:
        # Here ComfyUI pairs each of a growing input's values with its name.
        return _wanted_sockets(cls.hidden, [series for series, _ in runs.values()], inputs)

    @classmethod
    def execute(cls, runs: Mapping[str, Series], monitor: Monitor | None = None, **inputs: Any) -> io.NodeOutput:
        if reason := _idle_reason(series := list(runs.values())):
            return io.NodeOutput(ExecutionBlocker(None), ExecutionBlocker(None), ui={"status": [reason]})
        comparison = _comparison(cls.hidden, series, **inputs)
        report = _render(cls.hidden, comparison, monitor)
        comparison.require_any_lora()
        renderer, columns = comparison.renderer, comparison.columns
        labels, shared = row_labels(comparison.rows, columns)
        names = ", ".join(dict.fromkeys(each.name for each in series))
        title = f"{names}\n{', '.join([renderer.source.name, renderer.recipe.describe(), *reversed(shared)])}"
        cells = [[renderer.result(cell) for cell in column.cells] for column in columns]
        size = renderer.recipe.width, renderer.recipe.height
        grid = as_pixels(draw_grid(title, [column.label for column in columns], labels, cells, size))
        return io.NodeOutput(grid, _batch(comparison), ui=ui.PreviewImage(grid).as_dict() | {"status": [report]})
