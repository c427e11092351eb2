"""Look at this machine."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import psutil
import torch

from ..environment import ALLOCATOR_VARIABLES
from ..errors import UserError, first_line
from ..memory.estimate import GIB
from ..memory.room import compute_dtype, measure_room
from ..monitor.card import Card
from ..monitor.sensors.reader import Reader
from ..settings import Settings
from ..train.acceleration import choose_device, get_triton_advice, use_triton
from ..train.attention_check import AttentionLayout, verify_attention_backends
from ..train.product_rate import product_rate
from ..train.watched import card_of
from ..weights.random_weights import random_weight
from . import findings
from .cards import installed_cards
from .findings import Finding

SPEED_TEST_S = 1.0
ATTENTION_LAYOUTS = AttentionLayout(1, 2, 384, 768), AttentionLayout(1, 2, 768, 768, value_stride=9)
READINGS = {"power_w": "{} W", "clock_mhz": "{} MHz", "load_pct": "{}% load", "memory_load_pct": "{}% memory activity"}
READINGS |= {"temp_c": "{} C", "spill_mib": "{} MiB in RAM"}


def examine(settings: Settings) -> Iterator[Finding]:
    cards, build = installed_cards(), "ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else "CPU"
    yield findings.torch_build(torch.__version__, build, torch.cuda.is_available(), cards)
    yield from map(findings.driver, cards)
    if cards and sys.platform == "linux":
        names = ("nvidia[0-9]*",) if build == "CUDA" else ("kfd", "dri/renderD*")
        yield permissions(path for name in names for path in Path("/dev").glob(name))
    yield findings.allocator(os.environ.get(ALLOCATOR_VARIABLES[0], ""), build)
    ram, folder = (
        psutil.virtual_memory(),
        next(filter(Path.exists, [settings.cache_path, *settings.cache_path.parents])),
    )
    fix = "Close other programs if the plan streams blocks."
    yield findings.amount("RAM", ram.available / GIB, 12, f"free of {ram.total / GIB:.1f}", fix)
    fix = "A quantized dev and a run's checkpoints need about 25."
    yield findings.amount("disk", shutil.disk_usage(folder).free / GIB, 25, f"free at {settings.cache_path}", fix)
    try:
        yield from _examine_device(choose_device(settings.device))
    except (RuntimeError, UserError) as error:
        yield Finding("device", "problem", f"Computing on it failed. {first_line(error)}")


def _examine_device(device: torch.device) -> Iterator[Finding]:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        target = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
        yield findings.gpu_target(target, torch.cuda.get_arch_list())
        what = f"for training, of {card.total_memory / GIB:.1f} on the {card.name}"
        yield findings.amount("VRAM", measure_room(device, 0).vram / GIB, 6, what, "Close other programs that use it.")
        yield triton(device)
    yield check_attention(device)
    kind = str(compute_dtype(device)).removeprefix("torch.")
    yield Finding(
        "speed", "ok", f"{product_rate(device, SPEED_TEST_S) / 1e12:.3g} TFLOP/s in {kind} products on {device}."
    )
    yield sensors(card_of(device))


def check_attention(device: torch.device) -> Finding:
    report = verify_attention_backends(device, ATTENTION_LAYOUTS)
    messages = [f"{name} agrees with the math backend." for name in report.enabled]
    messages += [f"{name} gives wrong results, so training disables it." for name in report.incorrect]
    if not report.enabled:
        messages.append("No fused backend works here, so large pictures need far more memory.")
    return Finding("attention", "ok" if report.enabled and not report.incorrect else "warning", " ".join(messages))


def permissions(device_files: Iterable[Path]) -> Finding:
    if closed := [str(path) for path in device_files if not os.access(path, os.R_OK | os.W_OK)]:
        fix = "Run `sudo usermod -aG render,video $USER` and log in again."
        return Finding("permissions", "problem", f"You may not open {', '.join(closed)}. {fix}")
    return Finding("permissions", "ok", "No GPU device file is closed to you.")


def sensors(card: Card, **places: str) -> Finding:
    """As the stall monitor reads them."""
    if not card.vendor:
        return Finding("sensors", "warning", f"The {card.name} has none to read. Step times alone warn of a slowdown.")
    with closing(Reader(card, os.getpid(), **places)) as reader:
        readings = reader.read()
    found = [label.format(readings[name]) for name, label in READINGS.items() if name in readings]
    said = [f"{', '.join(found)}, from {' and '.join(reader.sources)}."] if found else []
    said += [f"{name} failed: {why.rstrip('.')}." for name, why in reader.failures.items()]
    can_name = "load_pct" in readings and bool({"power_w", "memory_load_pct"} & set(readings))
    said += ["Step times alone will warn of a slowdown, with no cause and no rescue."] * (not can_name)
    return Finding("sensors", "ok" if can_name and not reader.failures else "warning", " ".join(said))


def triton(device: torch.device) -> Finding:
    try:
        use_triton([random_weight("qint4", (256, 256), device)], device, compute_dtype(device))
    except Exception as error:
        fix = f"Training works without it, more slowly. {get_triton_advice()}"
        return Finding("Triton", "warning", f"It is missing or failed ({first_line(error)}). {fix}")
    return Finding("Triton", "ok", "Its kernels compile and agree with torch.")
