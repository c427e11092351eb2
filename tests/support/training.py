"""Ways to run the trainer."""

import ctypes
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from trainer_core.claims import claim_run
from trainer_core.cli import main
from trainer_core.data.cache import CachePlan
from trainer_core.data.dataset import scan_dataset
from trainer_core.demo import toy
from trainer_core.events import read_events
from trainer_core.train.job import work
from trainer_core.validation import ProblemList, validate_run
from trainer_core.weights.base import open_base
from trainer_core.weights.tensor_files import load_tensors

COMMAND = [sys.executable, "-m", "trainer_core"]


def cli(capsys, *arguments):
    """The JSON result of a command that must succeed."""
    code = main([*map(str, arguments), "--json"])
    out, err = capsys.readouterr()
    assert code == 0, err
    return json.loads(out)


def refusal(capsys, *arguments):
    """The message of a command that must be refused."""
    code = main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    assert (code, out) == (2, ""), err
    assert "Traceback" not in err
    return err[err.index("flux2-trainer: ") :]


def claimed(settings, folder):
    base = open_base(Path(settings.model))
    plan = CachePlan(settings, scan_dataset(settings), toy.TEXT_ENCODER, toy.VAE)
    problems = ProblemList()
    validate_run(problems, folder, settings, base, [], will_train=False)
    problems.raise_if_any()
    plan.fill(base)
    encoders = {"text_encoder": toy.TEXT_ENCODER.identity, "vae": toy.VAE.identity}
    return claim_run(folder, settings, base, plan.samples, encoders=encoders)


def work_here(run, stop_at, on_event=lambda event: None):
    """The worker's job, in this process."""
    work(run.folder, stop_at, False, threading.Event(), lambda line: on_event(json.loads(line)))


def train_here(settings, folder, on_event=lambda event: None):
    with claimed(settings, folder) as run:
        work_here(run, settings.steps, on_event)
    return run


def events(run, kind):
    return read_events(run.events_path, kind)


def assert_same_state(one, other, **tolerance):
    assert one.step == other.step
    states = [load_tensors(run.state_path(run.step)) for run in (one, other)]
    torch.testing.assert_close(*states, **(tolerance or {"rtol": 0, "atol": 0}))


def workers_of(pid=None):
    def is_worker(child):
        with suppress(psutil.NoSuchProcess):  # it has just ended
            return any(part.endswith("worker.py") for part in child.cmdline())

    return list(filter(is_worker, psutil.Process(pid).children()))


def crash(process):
    """As a driver or a compiler would end it, and not as a user would."""
    if os.name == "nt":
        ctypes.windll.kernel32.TerminateProcess(ctypes.windll.kernel32.OpenProcess(1, False, process.pid), 0xC0000005)
    else:
        process.send_signal(signal.SIGUSR1)  # deadly, and without a core dump


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def relative_error(value, expected):
    return ((value - expected).norm() / expected.norm()).item()
