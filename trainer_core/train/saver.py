"""When the run is saved. The step waits only for a copy in RAM, and a thread does the writing."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ..errors import TrainerError, UserError
from ..runs import MissingRunError, Run
from ..weights.tensor_files import load_tensors
from .channel import Channel, Stopped
from .checkpoints import state_of, write_lora, write_state
from .clock import StepClock
from .learner import Learner
from .snapshot import Snapshot

SAVE_AFTER_S = 300
"""Half of the ten minutes that a crash may cost. The rest is for a step or a disk that suddenly slows down."""


class Saver:
    """As a context, it saves the finished steps when training ends, and also when it ends in a known error."""

    def __init__(
        self, learner: Learner, channel: Channel, step: int, held_out_loss: Callable[[], float | None], clock: StepClock
    ) -> None:
        self._learner, self._channel, self._held_out_loss, self._clock = learner, channel, held_out_loss, clock
        self._run, self._settings = channel.run, learner.settings
        self._step = self._state_step = step
        self._lora_step = step if self._run.has_intact_lora(self._settings.name, step) else 0
        self._initial_run = self._run
        self._directory_status = self._run.folder.stat()
        self._learnt = step
        """The last step that was not skipped. The state is still that step's, and is saved as such."""
        self._taken_at = self._stepped_at = time.monotonic()
        self._write_s = 0.0
        self._snapshot, self._writer = (
            Snapshot(learner.model.device, learner.planner.room.overlap),
            ThreadPoolExecutor(1),
        )
        self._writing: Future[None] | None = None

    def __enter__(self) -> "Saver":
        state = state_of(self._learner)
        self._queue(lambda: self._snapshot.reserve(state))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, TrainerError | Stopped | OSError):  # raised before any weight changes
                self._finish(self._learnt, lambda: None)
        finally:
            self._writer.shutdown()
            self._snapshot.close()

    def begin(self) -> None:
        """Step 0 has a held-out loss, and the last worker may have saved a state and not got to its LoRA."""
        name, every = self._settings.name, self._settings.save_every
        for step in self._run.state_steps()[:-1]:
            if step % every == 0 and not self._run.has_intact_lora(name, step):
                with suppress(UserError, KeyError):  # a damaged state, or a disk that the next save will name
                    path = write_lora(self._run, self._learner, step, load_tensors(self._run.state_path(step)))
                    self._channel.note(f"Saved {path.name}, which was missing.")
        if not self._step:
            with self._channel.interlude("save", "Measuring the held-out loss"):
                loss = self._held_out_loss()
            self._channel.emit("checkpoint", step=0, lora=None, held_out_loss=loss, median_step_s=None)
        elif self._step % every == 0 and self._lora_step != self._step:
            self._checkpoint()

    def after(self, step: int, was_skipped: bool) -> None:
        """Call after each step. It raises what an earlier save has failed with."""
        self._step, self._learnt, now = step, self._learnt if was_skipped else step, time.monotonic()
        pace, self._stepped_at = now - self._stepped_at, now
        if self._writing and self._writing.done():
            self._wait()
        if self._locate_run() != self._initial_run:
            raise UserError(
                f"The run directory {self._initial_run.folder} was renamed to {self._run.folder.name}, so training "
                f"stopped and step {self._learnt} was saved there. To resume, set `name` to {self._run.folder.name} "
                "in ComfyUI, or train the run.toml in that directory."
            )
        if self._run.take_request("SAVE_NOW") or step % self._settings.save_every == 0:
            self._checkpoint()
        elif now - self._taken_at + pace + self._write_s >= SAVE_AFTER_S and not self._writing and not was_skipped:
            self._save_state(step)
            self._queue(lambda: self._channel.emit("state", step=step))

    def _locate_run(self) -> Run:
        """Follow a rename of the run directory. Raise UserError if it was moved elsewhere or deleted."""
        # Some network drives change a directory's inode number, so the manifest's presence decides first.
        if self._run.definition_path.exists() or self._is_run_directory(self._run.folder):
            return self._run
        directory = next(filter(self._is_run_directory, self._run.folder.parent.glob("*")), None)
        if not directory:
            raise MissingRunError(self._run.folder)
        self._run = Run(directory)
        self._channel.run = self._run
        return self._run

    def _is_run_directory(self, path: Path) -> bool:
        with suppress(OSError):
            return self._directory_status.st_ino != 0 and os.path.samestat(path.stat(), self._directory_status)
        return False

    def finish(self) -> None:
        """Return when the last step has its state and its LoRA on disk."""
        self._finish(self._step, self._held_out_loss)

    def _finish(self, step: int, measure: Callable[[], float | None]) -> None:
        def is_saved() -> bool:
            return min(self._state_step, self._lora_step) >= step

        if step and (self._writing or not is_saved()):
            with self._channel.interlude("save", "Saving"):
                self._wait()
                if not is_saved():
                    self._save_state(step)
                    self._save_lora(step, measure())
                    self._wait()

    def _checkpoint(self) -> None:
        """The state goes first, since the LoRA can be made from it. It is written while the loss is measured."""
        if self._learnt:
            with self._channel.interlude("save", "Saving"):
                self._save_state(self._learnt)
                self._save_lora(self._step, self._held_out_loss())

    def _save_state(self, step: int) -> None:
        self._wait()  # there is room for one copy
        self._snapshot.take(state_of(self._learner))
        storage, prunes = self._learner.plan.storage, step == self._learnt
        taken_at = self._taken_at = time.monotonic()

        def write() -> None:
            write_state(self._locate_run(), step, self._snapshot.tensors(), storage, prunes)
            self._state_step, self._write_s = step, time.monotonic() - taken_at

        if step > self._state_step:
            self._queue(write)

    def _save_lora(self, step: int, held_out_loss: float | None) -> None:
        """From the copy that `_save_state` has just taken."""
        figures = {"held_out_loss": held_out_loss, "median_step_s": self._clock.median}

        def write() -> None:
            path = write_lora(self._locate_run(), self._learner, step, self._snapshot.tensors())
            self._lora_step = step
            self._channel.emit("checkpoint", step=step, lora=path.name, **figures)

        self._queue(write)

    def _queue(self, work: Callable[[], None]) -> None:
        """After the work before it, and only if that has succeeded."""
        before = self._writing

        def in_turn() -> None:
            if before:
                before.result()
            work()

        self._writing = self._writer.submit(in_turn)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
