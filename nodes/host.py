"""Progress, Cancel and memory, as ComfyUI does them."""

import gc
import time
from contextvars import ContextVar

import comfy.model_management
import comfy.utils
from server import PromptServer

from ..trainer_core.events import describe, progress_event

STATUS_EVENT = "flux2_trainer.status"
TEXT_PAUSE_S = 0.25

is_dry_run = ContextVar("is_dry_run", default=False)
"""True while run_forecast executes a node for its outputs alone: the node then displays nothing and loads no model."""


class QueueBusyError(Exception):
    """A dry run was abandoned because ComfyUI has a job."""


def validate_queue_is_empty() -> None:
    if PromptServer.instance.prompt_queue.get_tasks_remaining():
        raise QueueBusyError


def check_cancel() -> None:
    comfy.model_management.throw_exception_if_processing_interrupted()


def free_memory() -> None:
    # Collect first: a model that nobody holds is then dropped, not copied from VRAM to RAM.
    gc.collect()
    comfy.model_management.reset_cast_buffers()  # ComfyUI does so only between nodes
    comfy.model_management.unload_all_models()
    comfy.model_management.soft_empty_cache()


class Status:
    """A node's progress bar, and the lines of text under its widgets."""

    def __init__(self, node_id: str) -> None:
        self._node_id, self._bar, self._sent = node_id, comfy.utils.ProgressBar(1), 0.0
        self._text, self.notice = "", ""
        self.run: str | None = None
        """The name of the run's folder, once the node has one."""

    def show(self, text: str) -> None:
        server, self._text = PromptServer.instance, text
        text = self.with_notice(text)
        message = {"prompt_id": server.last_prompt_id, "node": self._node_id, "text": text, "run": self.run}
        server.send_sync(STATUS_EVENT, message, server.client_id)
        self._sent = time.monotonic()

    def notify(self, notice: str) -> None:
        """A line that stays below whatever is shown. Any thread may call this."""
        self.notice = notice
        self.show(self._text)

    def with_notice(self, text: str) -> str:
        return f"{text}\n{self.notice}" if self.notice else text

    def advance(self, text: str, done: int, total: int) -> None:
        """Raises if the user has pressed Cancel."""
        check_cancel()
        if done < self._bar.current or total != self._bar.total:  # a bar that has gone backwards falls silent
            self._bar = comfy.utils.ProgressBar(total)
        self._bar.update_absolute(done, max(total, 1))
        if done in (0, total) or time.monotonic() - self._sent > TEXT_PAUSE_S:
            self.show(text)

    def progress(self, label: str, done: int, total: int) -> None:
        if is_dry_run.get():
            validate_queue_is_empty()  # a dry run yields the disk and the CPU to a real job
            return
        self.advance(describe(progress_event(label, done, total)), done, total)
