"""The worker's whole job: open the run, bring the base model to the device, train."""

import dataclasses
import math
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from ..data.samples import Sample
from ..errors import TrainerError, UserError
from ..events import Event, to_line
from ..runs import Run
from ..settings import Settings
from ..settings_file import load_settings
from ..weights.base import open_base
from .acceleration import choose_device
from .channel import Channel, Stopped
from .loop import train
from .schedule import Schedule
from .setup import set_up
from .team import ALONE, Team
from .watched import RateCheck, kept_awake

LOCK_WAIT_S = 5
"""Windows frees the lock of a killed worker a little after its death."""


def work(
    folder: Path,
    stop_at: int,
    plain: bool,
    stop: threading.Event,
    write: Callable[[bytes], object],
    team: Team | None = None,
) -> None:
    """Ends with an `end` or an `error` event. Anything else is a death, which the supervisor answers with a restart.

    `team` is torchrun's. Without it, the run's `gpus` makes one.
    """

    def send(event: Event) -> None:
        with suppress(OSError):  # the parent is gone, and there may be steps left to save
            write(to_line(event))

    run = Run(folder)
    channel = Channel(run, stop, send)
    try:
        run.read_manifest()  # the lock would recreate a directory that has been renamed
        with run.locked("worker", LOCK_WAIT_S):
            run.remove_partial_files()
            step = _train(run, stop_at, plain, channel, stop, team)
    except Stopped:
        step = run.step
    except TrainerError as error:
        with suppress(OSError), run.log_path.open("a", encoding="utf-8") as log:  # its disk may be full
            traceback.print_exc(file=log)
        channel.emit("error", message=str(error), is_user_error=isinstance(error, UserError))
        return
    paused = channel.is_paused
    state = "Finished" if step >= stop_at else "Paused for a preview" if paused and not stop.is_set() else "Stopped"
    channel.emit(
        "end", step=step, paused=paused, requested=paused or channel.took_stop_file, message=f"{state} at step {step}."
    )


def _train(run: Run, stop_at: int, plain: bool, channel: Channel, stop: threading.Event, given: Team | None) -> int:
    asked, samples = load_settings(run.settings_path), run.samples()
    settings, gpus = run.as_begun(asked), given.size if given else asked.gpus
    run.require_unchanged(settings)
    if plain:
        settings = dataclasses.replace(settings, triton=False, compile="off")
    channel.phase("load", "Loading the base model")
    base, (settings, busy) = open_base(Path(settings.model)), _shared_out(gpus, settings, samples, channel)
    with (
        nullcontext(given) if given else _own_team(run, settings, busy, stop) as team,
        kept_awake(device := choose_device(settings.device)),
    ):
        team.brief(settings, samples)
        learner = set_up(base, settings, samples, channel, team=team)
        run.read_manifest()  # the directory may have been renamed while the model loaded
        channel.after_step = RateCheck(device, channel, learner.graphs.release)
        channel.after_step()
        return train(learner, samples, stop_at, channel, team)


def _get_epoch_size(settings: Settings, samples: Sequence[Sample]) -> int:
    return Schedule([sample for sample in samples if not sample.held_out], 1, settings.seed).epoch_size


def count_active_gpus(gpu_count: int, settings: Settings, samples: Sequence[Sample]) -> int:
    """Return how many of `gpu_count` GPUs get an image in a step. No rank is started for the others."""
    return min(gpu_count, settings.pictures_per_step, _get_epoch_size(settings, samples))


def _shared_out(gpus: int, settings: Settings, samples: Sequence[Sample], channel: Channel) -> tuple[Settings, int]:
    """The settings, and how many GPUs have a picture in a step. The user is told, as it may not be what they expect."""
    if gpus == settings.gpus == 1:
        return settings, 1
    epoch = _get_epoch_size(settings, samples)
    # GPUs that an epoch cannot fill must not raise a scaled learning rate.
    filled = math.ceil(epoch / (settings.batch_size * settings.gradient_accumulation))
    settings = dataclasses.replace(settings, gpus=min(settings.gpus, filled))
    busy = count_active_gpus(gpus, settings, samples)
    message = f"Pictures in a step: {min(settings.pictures_per_step, epoch)}. GPUs at work: {busy} of {gpus}."
    if busy == epoch < gpus:
        message += " A step takes each picture once at the most, so more GPUs need more pictures."
    elif busy < gpus:
        message += " A run keeps the step that it began with. To use them all, start one of another name."
    channel.note(message)
    return settings, busy


def _own_team(run: Run, settings: Settings, size: int, stop: threading.Event) -> AbstractContextManager[Team]:
    if size == 1:
        return nullcontext(ALONE)
    from ..ranks.one_machine import own_crew

    return own_crew(run, settings.device, size, stop)
