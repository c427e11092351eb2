"""The Train node."""

import dataclasses
import logging
from collections import Counter
from contextlib import nullcontext
from typing import Any

import comfy.model_management
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from ..trainer_core.claims import introduce, list_series
from ..trainer_core.errors import UserError
from ..trainer_core.events import Event, append_event, describe, new_event
from ..trainer_core.monitor.watchdog import Watchdog
from ..trainer_core.previews.series import Series, series_of_run
from ..trainer_core.runs import Run
from ..trainer_core.settings import Settings
from ..trainer_core.supervisor import Outcome, Setbacks, outcome_of, train_run
from ..trainer_core.weights.tensor_files import load_tensors
from .folders import lora_name, runs_folder
from .host import Status, check_cancel, free_memory
from .model_source import model_input
from .run_request import WIDGETS, build_settings, claim_requested_run, format_imported_values, resolve_run
from .sockets import BaseSocket, CachedDataset, CacheSocket, ChosenBase, LoraSocket, Previews, PreviewsSocket, RunSocket
from .train_previews import StopRequested, TrainPreviews
from .watching import Monitor, monitor_input, watching_run
from .widgets import CATEGORY, widget

_worker_counts: Counter[str] = Counter()
"""The workers started, by the name of the run directory."""
_imported_names: dict[str, set[str]] = {}
"""For a value of the `name` widget, the names that Import Config has replaced it with."""


class Report:
    """The node's text: the run, the latest line of each kind of event, and what is happening now."""

    def __init__(self, run: Run, status: Status, remark: str) -> None:
        self._status, self._remark, self.was_stopped = status, remark, False
        self._lines = {"run": introduce(run) + f".{remark}" * bool(remark)}

    def __call__(self, event: Event) -> None:
        kind, line = event["event"], describe(event)
        if kind in ("step", "progress"):
            done, total = (event["step"], event["steps"]) if kind == "step" else (event["done"], event["total"])
            self._status.advance(self.text(line), done, total)
        elif kind == "phase":
            self._status.show(self.text(line))
        elif kind in ("plan", "probe", "note", "checkpoint", "preview", "restart", "verdict", "burst"):
            logging.log(logging.WARNING if kind in ("restart", "verdict") else logging.INFO, "FLUX.2 trainer: %s", line)
            self._lines[kind] = line
            self.show()

    def show(self) -> None:
        self._status.show(self.text())

    def text(self, *more: str) -> str:
        return "\n".join([*self._lines.values(), *more])

    def summary(self, outcome: Outcome, steps: int) -> str:
        state = f"finished at step {outcome.step}"
        if outcome.step < steps:
            state = f"stopped at step {outcome.step} of {steps}"
        self._lines["run"] = f"{outcome.run.folder.name} {state}.{self._remark}"
        if outcome.lora:
            self._lines["checkpoint"] = describe(vars(outcome) | {"event": "checkpoint", "lora": outcome.lora.name})
        return self.text()


class Train(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerTrain",
            display_name="FLUX.2 Train",
            category=CATEGORY,
            description="Trains a LoRA into output/loras/flux2-trainer. Cancel saves, and Run continues from there.",
            inputs=[
                CacheSocket.Input("cache", tooltip="From FLUX.2 Cache."),
                BaseSocket.Input("base_model", tooltip="From FLUX.2 Base Model."),
                *map(widget, WIDGETS),
                widget("arithmetic", optional=True),
                widget("gpus", optional=True),
                PreviewsSocket.Input(
                    "previews", optional=True, tooltip="From FLUX.2 Preview Settings. The prompts are Cache's."
                ),
                RunSocket.Input(
                    "run",
                    optional=True,
                    tooltip="From an earlier Train or its Previewer, to carry that run on to this node's steps. "
                    "Its name, and the other settings that define it, stay as they are.",
                ),
                model_input("preview_model"),
                monitor_input(),
            ],
            outputs=[
                RunSocket.Output("run", tooltip="The run, with all its checkpoints."),
                LoraSocket.Output("lora", tooltip="The last LoRA, for ComfyUI's Load LoRA Model node."),
                io.String.Output("lora_name", tooltip="Its name in ComfyUI's list of LoRAs."),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.dynprompt],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, name: str | None) -> bool | str:
        try:
            return name is None or bool(Settings(name=name))
        except UserError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, name: str | None, **inputs: Any) -> object:
        """Run again after any training, which may have stopped short, and when checkpoints have come or gone."""
        if name is None:
            return float("nan")
        names = {name, *_imported_names.get(name, ())}
        runs = [run for name in sorted(names) for run in list_series(runs_folder() / name)]
        return [(_worker_counts[run.folder.name], run.step, run.lora_steps(run.get_name() or name)) for run in runs]

    @classmethod
    def check_lazy_status(cls, previews: Previews | None = None, **inputs: Any) -> list[str]:
        is_wanted = previews and not previews.settings.is_only_quick
        return ["preview_model"] if is_wanted and inputs.get("preview_model", False) is None else []

    @classmethod
    def execute(
        cls,
        cache: CachedDataset,
        base_model: ChosenBase,
        previews: Previews | None = None,
        run: Series | None = None,
        preview_model: Any = None,
        monitor: Monitor | None = None,
        **values: Any,
    ) -> io.NodeOutput:
        if run and run.was_stopped:
            return _outputs(run, f"{run.name} was stopped, so it rests here too.")
        settings = build_settings(cache, base_model, **values, **(monitor.choices if monitor else {}))
        _imported_names.setdefault(values["name"], set()).add(settings.name)
        request = resolve_run(cache, base_model, settings, run)
        settings = request.settings
        remark = format_imported_values(cache, values) + request.remark
        shows = TrainPreviews(cls.hidden, previews, preview_model, cache, base_model.file) if previews else None
        status = Status(cls.hidden.unique_id)

        with claim_requested_run(request, cache, base_model, status.progress, will_train=True) as claimed:
            report, status.run = Report(claimed, status, remark), claimed.folder.name
            try:
                with (
                    shows.serving(claimed, report) if shows else nullcontext(),
                    watching_run(claimed, settings, monitor, report, settings.skip_stalled_previews) as watchdog,
                ):
                    outcome = _train(claimed, settings, report, shows, watchdog, monitor or Monitor())
            except comfy.model_management.InterruptProcessingException:
                status.show(f"{claimed.folder.name} is stopped at step {claimed.step} of {settings.steps}.")
                raise
        series = series_of_run(claimed, up_to=outcome.lora_step)
        series = dataclasses.replace(series, was_stopped=outcome.step < settings.steps or report.was_stopped)
        return _outputs(series, report.summary(outcome, settings.steps))


def _train(
    run: Run, settings: Settings, report: Report, previews: TrainPreviews | None, watchdog: Watchdog, monitor: Monitor
) -> Outcome:
    """Workers and full previews take turns, so the two never share the GPU."""
    ending: Event = {}
    kept: dict[str, Any] = {"watchdog": watchdog, "setbacks": Setbacks()}

    def on_event(event: Event) -> None:
        if event["event"] == "end":
            ending.update(event)
        elif event["event"] == "latents" and previews:
            previews.decode_quick(event["step"])
        elif event["event"] in ("verdict", "burst", "restart"):
            monitor.show(event)
        report(event)

    def before_worker() -> None:
        _worker_counts[run.folder.name] += 1
        report.show()
        if previews:
            previews.leave_gpu()
        else:
            free_memory()

    try:
        if previews and run.step < settings.steps and previews.is_due(run.step):
            previews.render(run.step)  # a Cancel may have cut it short
        while True:
            ending.clear()
            outcome = train_run(run, settings, on_event, poll=check_cancel, before_worker=before_worker, **kept)
            is_paused, is_done = ending.get("paused"), outcome.step >= settings.steps
            report.was_stopped = not is_paused and bool(ending.get("requested"))
            if previews and outcome.lora and (is_paused or is_done):
                previews.render(run.step if is_paused else outcome.lora_step)
            if not is_paused:
                return outcome
    except StopRequested:
        _worker_counts[run.folder.name] += 1
        report.was_stopped = True
        append_event(run.events_path, new_event("end", step=run.step, message=f"Stopped at step {run.step}."))
        return outcome_of(run, settings.name, settings.steps)


def _outputs(series: Series, status: str) -> io.NodeOutput:
    shown = {"status": [status], "run": [series.name]}
    if not series.checkpoints:
        return io.NodeOutput(series, ExecutionBlocker(None), ExecutionBlocker(None), ui=shown)
    lora = series.checkpoints[-1].path
    return io.NodeOutput(series, load_tensors(lora), lora_name(lora), ui=shown)
