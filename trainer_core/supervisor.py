"""Train a run with one worker after another: a new one starts when the last has died, or the watchdog says so."""

import queue
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from .errors import TrainerError, UserError
from .events import Event, append_event, new_event, read_events
from .monitor.watchdog import Watchdog
from .runs import MissingRunError, Run
from .settings import Settings
from .worker_process import Worker

MAX_RESTARTS = 3


@dataclass(frozen=True)
class Outcome:
    run: Run
    step: int
    lora: Path | None
    held_out_loss: float | None
    median_step_s: float | None

    @property
    def lora_step(self) -> int:
        """Less than `step` if the run has been trained beyond the requested step."""
        return int(self.lora.stem[-6:]) if self.lora else 0

    def as_json(self) -> dict[str, object]:
        paths = {"run": str(self.run.folder), "lora": self.lora and str(self.lora)}
        return vars(self) | paths | {"lora_step": self.lora_step}


@dataclass
class Setbacks:
    """What the deaths of a run's workers have led to."""

    deaths: int = 0
    """Since the run last saved a further step."""
    step: int = 0
    plain: bool = False

    def add(self, worker: Worker, run: Run) -> None:
        self.deaths, self.step = self.deaths * (run.step <= self.step) + (not worker.order), run.step
        # One kill blames nothing. A second may be the system's, for the RAM that compiling or a preview takes.
        if worker.was_killed and self.deaths == 1:
            run.drawing_path.unlink(missing_ok=True)
        elif (worker.phase == "warmup" and not worker.is_stalled) or self.deaths == MAX_RESTARTS:
            self.plain = True


def train_run(
    run: Run,
    settings: Settings,
    on_event: Callable[[Event], None],
    *,
    poll: Callable[[], None] = lambda: None,
    before_worker: Callable[[], None] = lambda: None,
    stop_at: int | None = None,
    watchdog: Watchdog | None = None,
    setbacks: Setbacks | None = None,
) -> Outcome:
    """Train a claimed run. To cancel, raise from either callback: the worker saves, and then the exception goes on.

    Give a `watchdog` and `setbacks` to keep what has been learnt from one call to the next.
    """
    stop_at = min(stop_at or settings.steps, settings.steps)
    verdicts: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def pass_on_verdicts() -> None:
        while not verdicts.empty():
            on_event(verdicts.get())

    def poll_both() -> None:
        poll()
        pass_on_verdicts()

    with ExitStack() as stack:
        watchdog = watchdog or stack.enter_context(closing(Watchdog(settings, run)))
        stack.enter_context(watchdog.reporting_to(verdicts.put))
        past = setbacks or Setbacks()
        while not is_done(run, settings, stop_at):
            before_worker()
            if not run.folder.is_dir():
                raise MissingRunError(run.folder)
            worker = Worker(run, stop_at, past.plain, watchdog)
            try:
                for event in worker.events(poll_both):
                    on_event(event)
            finally:
                worker.stop()
            pass_on_verdicts()
            if _has_ended(worker) or is_done(run, settings, stop_at):
                break
            past.add(worker, run)
            how = " without Triton or compiling" * past.plain
            message = f"{_why_restart(worker, run, past.deaths)} from step {run.step}{how}."
            event = new_event("restart", message=message, stalled=worker.is_stalled, killed=worker.was_killed)
            append_event(run.events_path, event)
            on_event(event)
    pass_on_verdicts()
    outcome = outcome_of(run, settings.name, stop_at)
    if outcome.step > stop_at:
        message = f"{run.folder.name} is at step {outcome.step}, beyond the requested {stop_at}."
        on_event(new_event("note", message=f"{message} The result is the LoRA of step {outcome.lora_step}."))
    return outcome


def _has_ended(worker: Worker) -> bool:
    """Whether the worker finished, or stopped because the user asked. Raises if it failed."""
    if worker.ending and worker.ending["event"] == "error":
        raise (UserError if worker.ending["is_user_error"] else TrainerError)(worker.ending["message"])
    return worker.ending is not None and (not worker.order or bool(worker.ending.get("requested")))


def _why_restart(worker: Worker, run: Run, deaths: int) -> str:
    """Raises if there is to be none."""
    if worker.order:
        if worker.order.action == "abandon":
            raise TrainerError(f"{worker.order.message}\nThe run is saved at step {run.step}. See {run.log_path}")
        return f"{worker.order.message} The worker {'has saved' if worker.ending else 'was killed'}, and starts again"
    death = f"The worker died with exit code {worker.process.returncode}. Its last output:\n{worker.last_output()}"
    if deaths > MAX_RESTARTS:
        raise TrainerError(f"{death}\nGave up after {MAX_RESTARTS} restarts, at step {run.step}. See {run.log_path}")
    return f"{death}\nRestart {deaths} of {MAX_RESTARTS}:"


def is_done(run: Run, settings: Settings, stop_at: int) -> bool:
    # With its state deleted to save space, a finished run still has its LoRA.
    step = run.step or settings.steps
    return step >= stop_at and any(run.has_intact_lora(settings.name, each) for each in {step, stop_at})


def outcome_of(run: Run, name: str, stop_at: int) -> Outcome:
    """The LoRA is the last intact one at or before `stop_at`."""
    steps = run.lora_steps(name)
    step = next((step for step in reversed(steps) if step <= stop_at and run.has_intact_lora(name, step)), 0)
    if not step and max([run.step, *steps]) > stop_at:
        later_steps = ", ".join(str(step) for step in steps if step > stop_at)
        raise UserError(
            f"{run.folder.name} is beyond step {stop_at}, and has no intact LoRA at or before that step. "
            f"Set steps to one of {later_steps}, or set name to a new value to train again."
        )
    saved = {event["step"]: event for event in read_events(run.events_path, "checkpoint")}
    figures = saved.get(step, {})
    lora = run.lora_path(name, step) if step else None
    return Outcome(run, run.step or step, lora, figures.get("held_out_loss"), figures.get("median_step_s"))
