"""What watching costs: python -m benchmarks.watching [SECONDS]

The watchdog and its sensor process run as they do in a job of ten steps a second, and their processor time is counted.
With no GPU, the sensors read a folder tree like amdgpu's.
"""

import dataclasses
import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

from trainer_core.events import new_event
from trainer_core.monitor import watchdog
from trainer_core.monitor.card import Card
from trainer_core.monitor.helpers import Sensors
from trainer_core.monitor.telemetry import Log
from trainer_core.runs import Run
from trainer_core.settings import Settings
from trainer_core.train.acceleration import choose_device
from trainer_core.train.watched import card_of

STEP_S, START_S = 0.1, 3
FILES = {"gpu_busy_percent": 99, "mem_busy_percent": 40, "mem_info_gtt_used": 2**25}
FILES |= {f"hwmon/hwmon0/{name}": 385_000_000 for name in ("power1_average", "power1_cap", "freq1_input")}
FILES |= {"hwmon/hwmon0/temp1_input": 70_000, "hwmon/hwmon0/temp1_crit": 110_000}


def processor_seconds() -> float:
    helpers = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
    return time.process_time() + helpers


def measure(card: Card, folder: Path, seconds: float) -> None:
    with closing(watchdog.Watchdog(Settings(cache_dir=str(folder), rescue="off"), Run(folder))) as dog:
        dog.observe(new_event("device", card=dataclasses.asdict(card), pid=os.getpid()))
        dog.observe(new_event("phase", phase="train"))
        time.sleep(START_S)
        began, used, reporting = time.monotonic(), processor_seconds(), []
        while time.monotonic() - began < seconds:
            time.sleep(STEP_S)
            before = time.perf_counter()
            dog.observe(new_event("step", step=len(reporting) + 1, step_s=STEP_S, tokens=1536))
            reporting.append(time.perf_counter() - before)
        share = (processor_seconds() - used) / (time.monotonic() - began)
        resident = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
    samples = list(Log(folder))
    print(f"{card.name}: {len(samples)} samples, {sum(bool(each.power_w) for each in samples)} with sensors")
    print(f"watchdog and sensor process: {share:.2%} of one core; the sensor process holds {resident / 2**20:.0f} MiB")
    print(f"reporting a step: {statistics.fmean(reporting) * 1e6:.0f} microseconds")


def main(seconds: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if (card := card_of(choose_device("auto"))).vendor:
            return measure(card, Path(folder), seconds)
        for name, value in FILES.items():
            (path := Path(folder, "card", name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(value))
        with mock.patch.object(watchdog, "Sensors", partial(Sensors, devices=folder)):
            return measure(Card("cuda:0", "A folder tree", "AMD", system="linux"), Path(folder), seconds)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 60)
