"""Predict which run a Train node will start or continue, with the code that decides it in a job."""

import threading
from dataclasses import dataclass
from typing import Any

from comfy_execution.graph_utils import is_link

from ..trainer_core.claims import RunPlan, numbered_runs, plan_run
from ..trainer_core.errors import UserError
from ..trainer_core.panel.shelf import RunShelf
from ..trainer_core.settings import SPECS, Settings
from ..trainer_core.settings_file import load_settings
from .dry_run import DryRun, UnknownOutputError
from .folders import runs_folder
from .host import QueueBusyError, is_dry_run, validate_queue_is_empty
from .run_request import build_settings, resolve_run
from .sockets import CachedDataset

_forecast_lock = threading.Lock()
"""Several panels may ask at once, and the later ones then find the dataset's files already examined."""


@dataclass(frozen=True)
class Forecast:
    text: str
    run: str | None = None
    """The directory name of the run that would continue."""


def forecast_run(prompt: dict[str, Any], node_id: str, displayed_run: str) -> Forecast:
    """`displayed_run` is the directory name of the run in the node's panel, or empty."""
    token = is_dry_run.set(True)
    try:
        with _forecast_lock:
            validate_queue_is_empty()
            return _build_forecast(prompt, prompt[node_id]["inputs"], displayed_run)
    except QueueBusyError:
        return Forecast("")
    except UnknownOutputError as error:
        return Forecast(f"Which run starts or continues depends on the output of {error}.")
    except UserError as error:
        return Forecast(f"Run will fail: {error}")
    finally:
        is_dry_run.reset(token)


def _build_forecast(prompt: dict[str, Any], inputs: dict[str, Any], displayed_run: str) -> Forecast:
    if "cache" not in inputs or "base_model" not in inputs:
        return Forecast("Connect cache and base_model to train.")
    if "run" in inputs:
        return Forecast("Run continues the connected run to this node's steps.")
    is_imported = any(node["class_type"] == "Flux2TrainerImport" for node in prompt.values())
    if not is_imported and not is_link(inputs["name"]):
        name = Settings(name=inputs["name"]).name
        # With no run to compare with, opening a workflow need not read its dataset.
        if not any(run.folder.exists() for run in numbered_runs(runs_folder() / name).values()):
            return Forecast(f"Run starts {name} at step 0.")

    dry_run = DryRun(prompt)
    widget_values = {key: dry_run.resolve_input(value) for key, value in inputs.items() if key in SPECS}
    base_model = dry_run.resolve_input(inputs["base_model"])
    assumption = ""
    try:
        cache = dry_run.resolve_input(inputs["cache"])
    except UnknownOutputError as error:
        if not displayed_run:
            raise
        run = RunShelf(runs_folder()).get_run(displayed_run)
        cache = CachedDataset(
            load_settings(run.settings_path), run.samples(), text_identity="", explicit_keys=frozenset(SPECS)
        )
        assumption = f" This assumes that Cache's inputs are unchanged: only a job can compute the output of {error}."
    request = resolve_run(cache, base_model, build_settings(cache, base_model, **widget_values))
    plan = plan_run(request.directory, request.settings, base_model.file, request.samples, encoders=cache.encoders)
    text = _format_plan(plan, request.settings.steps) + assumption
    return Forecast(text, plan.run.folder.name if plan.step else None)


def _format_plan(plan: RunPlan, steps: int) -> str:
    name = plan.run.folder.name
    if plan.step >= steps:
        return f"Run trains nothing: {name} is at step {plan.step:,}. Raise steps to continue it."
    if plan.step:
        return f"Run continues {name} from step {plan.step:,} to {steps:,}."
    if plan.reason:
        return f"Run starts a new run, {name}, at step 0: it {plan.reason}."
    return f"Run starts {name} at step 0."
