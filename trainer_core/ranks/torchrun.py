"""`train` as one of torchrun's processes. torchrun does the restarting, so there is no supervisor."""

import dataclasses
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from pathlib import Path

from torch.distributed.rendezvous import rendezvous

from ..claims import introduce
from ..errors import TrainerError, UserError
from ..events import Event, new_event
from ..local import PreparedRun, prepare_run
from ..settings import Settings
from ..supervisor import Outcome, is_done, outcome_of
from ..train.acceleration import choose_device
from ..train.job import work
from .crew import Crew
from .joining import devices_for, follow, leading
from .link import Dismissed, Link, leave, require_distributed

EACH_MACHINES_OWN = ("model", "start_lora", "cache_dir", "device", "vram")


def train_as_rank(
    settings: Settings,
    folder: Path,
    on_event: Callable[[Event], None],
    stop_at: int | None,
    explicit_keys: Collection[str],
) -> Outcome:
    """Only rank 0 returns, and only if all went well."""
    require_distributed()
    local, neighbours = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    settings = dataclasses.replace(settings, device=devices_for(settings.device, max(neighbours, local + 1))[local])
    stop = threading.Event()
    for request in (signal.SIGINT, signal.SIGTERM):
        signal.signal(request, lambda *_: stop.set())
    store, rank, size = next(rendezvous("env://"))
    result = os.dup(1)
    os.dup2(2, 1)  # gloo and Prodigy print, and standard output is for the result alone
    try:
        crew = Crew(Link(store, rank, size, choose_device(settings.device), stop), neighbours)
        if not rank:
            with leading(crew.link):
                prepared = prepare_run(settings, folder, on_event, explicit_keys, will_train=True)
                return _lead(crew, prepared, on_event, min(stop_at or settings.steps, settings.steps))
        if not local:
            prepare_run(settings, folder, lambda event: crew.link.check(), explicit_keys, will_train=False)
        follow(crew, {key: getattr(settings, key) for key in EACH_MACHINES_OWN})
    except Dismissed as dismissal:
        leave(0 if dismissal.well else 1)
    except (TrainerError, OSError) as error:
        leave(2 if isinstance(error, UserError | OSError) else 1, f"flux2-trainer, rank {rank}: {error}")
    except Exception:
        leave(1, traceback.format_exc())
    finally:
        sys.stdout.flush()
        os.dup2(result, 1)


def _lead(crew: Crew, prepared: PreparedRun, on_event: Callable[[Event], None], stop_at: int) -> Outcome:
    settings = prepared.settings
    failures = []

    def pass_on(line: bytes) -> None:
        if (event := json.loads(line))["event"] == "error":
            failures.append((UserError if event["is_user_error"] else TrainerError)(event["message"]))
        elif event["event"] != "rate":
            on_event(event)

    with prepared.claim(on_event, ranks=crew.size) as run:
        on_event(new_event("note", message=introduce(run)))
        if not is_done(run, settings, stop_at):
            work(run.folder, stop_at, False, crew.link.stop, pass_on, crew)
        if failures:
            raise failures[0]
        return outcome_of(run, settings.name, stop_at)
