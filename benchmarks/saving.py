"""How long saving holds up the step: python -m benchmarks.saving [FOLDER [STEPS]]

The real saver runs with a state of dev's size (rank 16, AdamW, every block matrix) and the default save_every.
In place of the step there is a wait of 0.5 s, in 500 pieces that each need the interpreter, as launching kernels does.
The held-out loss is left out: benchmarks.endurance times it.
"""

import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from trainer_core.events import Event
from trainer_core.memory.estimate import Workload
from trainer_core.model.adapters import new_adapters, trained_tensors
from trainer_core.runs import Run
from trainer_core.settings import Settings
from trainer_core.train.acceleration import choose_device
from trainer_core.train.average import Average
from trainer_core.train.channel import Channel
from trainer_core.train.clock import StepClock
from trainer_core.train.optimizer import Optimizer
from trainer_core.train.saver import Saver
from trainer_core.weights.architecture import FAMILIES

STEP_S, PIECES = 0.5, 500


def dev_sized_learner(settings: Settings) -> Any:
    architecture, device = FAMILIES["dev"].architecture, choose_device("auto")
    adapted = Workload(architecture, settings.rank, 1, 1024).adapted
    adapters = new_adapters(adapted, settings.rank, settings.rank, torch.Generator(), device)
    (optimizer := Optimizer(trained_tensors(adapters), settings)).keep_in_ram(False)
    model = SimpleNamespace(architecture=architecture, device=device, adapters=adapters)
    planning = {"plan": SimpleNamespace(storage="none")}
    room = SimpleNamespace(overlap=device.type == "cuda")
    planning["planner"] = SimpleNamespace(room=room, work=SimpleNamespace(adapted=adapted))
    parts = {"model": model, "shown": model, "optimizer": optimizer, "average": Average(adapters, 0)}
    return SimpleNamespace(settings=settings, **parts, **planning)


def step() -> float:
    started = time.perf_counter()
    for piece in range(1, PIECES + 1):
        time.sleep(max(0, started + piece * STEP_S / PIECES - time.perf_counter()))
    return time.perf_counter() - started


def main(folder: str | None, steps: int) -> None:
    settings, events = Settings(), list[Event]()
    with tempfile.TemporaryDirectory(dir=folder) as name:
        run, held_up, late = Run(Path(name)), [], []
        channel = Channel(run, threading.Event(), events.append)
        with Saver(dev_sized_learner(settings), channel, 0, lambda: None, StepClock()) as saver:
            for number in range(1, steps + 1):
                late.append(step() - STEP_S)
                started = time.perf_counter()
                saver.after(number, False)
                held_up.append(time.perf_counter() - started)
            started = time.perf_counter()
            saver.finish()
            last_s = time.perf_counter() - started
        sizes = [path.stat().st_size / 1e9 for path in (run.state_path(steps), run.lora_path(settings.name, steps))]
    begun = [event["t"] for event in events if event.get("phase") == "save"]
    ended = [event["t"] for event in events if event["event"] == "checkpoint"]
    waits = ", ".join(f"{seconds:.2f}" for seconds in held_up[settings.save_every - 1 :: settings.save_every])
    print(f"state {sizes[0]:.2f} GB, LoRA {sizes[1]:.2f} GB, {steps} steps of {STEP_S} s")
    print(f"each checkpoint held up the step for {waits} s")
    print("and was on disk after", ", ".join(f"{b - a:.1f}" for a, b in zip(begun, ended, strict=False)), "s")
    print(f"all calls of the saver: {sum(held_up):.2f} s; steps ended late by {sum(late):.2f} s in all")
    print(f"together: {(sum(held_up) + sum(late)) / (steps * STEP_S):.2%} of the run")
    print(f"after the last step, the worker waited {last_s:.1f} s for the disk")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else None, int(sys.argv[2]) if sys.argv[2:] else 750)
