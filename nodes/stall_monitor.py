"""The Stall Monitor node."""

import time
from collections import deque
from typing import Any

import comfy.model_management
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from ..trainer_core.events import Event, describe
from ..trainer_core.monitor.advice import policy
from ..trainer_core.train.watched import card_of
from .host import Status
from .sockets import MonitorSocket
from .watching import Monitor, shared_watchdog, watched
from .widgets import CATEGORY, widget

# Saved workflows hold widget values by position: new ones go last.
WIDGETS = ("rescue", "preventive_bursts", "skip_stalled_previews")
LINES_SHOWN = 6
NO_MODEL = "The Stall Monitor's model output is used, but nothing is connected to its model input."


class StallMonitor(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Flux2TrainerStallMonitor",
            display_name="FLUX.2 Stall Monitor",
            category=CATEGORY,
            description="Notices a slow GPU, names the cause, and rescues a stalled Radeon. Train, the Previewer and "
            "the Grid use its defaults when it is not connected.",
            inputs=[
                *map(widget, WIDGETS),
                io.Model.Input(
                    "model",
                    optional=True,
                    tooltip="To watch an ordinary sampler. ComfyUI loads it whenever this node runs, so give Train a "
                    "Stall Monitor of its own.",
                ),
            ],
            outputs=[
                MonitorSocket.Output("monitor", tooltip="For Train, the Checkpoint Previewer and the Comparison Grid."),
                io.Model.Output("model", tooltip="The same model, watched in any sampler."),
            ],
            hidden=[io.Hidden.unique_id],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, model: Any = None, **choices: Any) -> io.NodeOutput:
        status, news = Status(cls.hidden.unique_id), deque[str](maxlen=LINES_SHOWN)

        def show(event: Event) -> None:
            news.appendleft(f"{time.strftime('%H:%M:%S')} {describe(event)}")
            status.show("\n".join([*news, about]))

        monitor = Monitor(choices, show)
        about = policy(card_of(comfy.model_management.get_torch_device()), monitor.settings())
        if model is None:
            return io.NodeOutput(monitor, ExecutionBlocker(NO_MODEL), ui={"status": [about]})
        about += f"\nA sampler's log is {shared_watchdog().telemetry.path}"
        return io.NodeOutput(monitor, watched(model, monitor), ui={"status": [about]})
