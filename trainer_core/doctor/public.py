"""What of a run may be shown to strangers.

Nothing is scrubbed. A value gets out only under a key that is listed here, and only if it is a number, a flag, or
words that are ours.
"""

import builtins
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..events import Event
from ..monitor import advice, telemetry
from ..settings import SPECS, Settings
from ..weights.formats import QUANTO

PACKAGE = Path(__file__).parents[1]
EVENT_FIELDS = {
    "phase": ("phase",),
    "device": (),
    "plan": (
        *("storage", "micro_batch", "recompute", "optimizer_in_ram", "parked", "streamed", "held", "unpack_once"),
        *("cached_weight_block_count", "peak_bytes"),
    ),
    "probe": ("step",),
    "checkpoint": ("step", "held_out_loss", "median_step_s"),
    "state": ("step",),
    "preview": ("step", "quick"),
    "verdict": ("kind", "start", "end"),
    "burst": ("start", "end", "reason", "tflops", "dud"),
    "restart": ("stalled", "killed"),
    "note": ("skipped",),
    "error": ("is_user_error",),
    "end": ("step", "paused", "requested"),
    "step": ("step", "loss", "grad_norm", "step_s", "tokens", "vram_bytes"),
}
TIMES = ("t", "start", "end")
WORDS = {"encode", "load", "probe", "warmup", "train", "save", "render", "burst", "rescue", "preventive", "manual"}
WORDS |= {"none", "cpu", *QUANTO, *advice.NAMES}
CARD = re.compile(r"CPU|(AMD|NVIDIA|Radeon|Quadro|Tesla) [A-Za-z0-9 ()-]{1,60}")
FIGURE = r"-?\d{1,4}\.\d{1,4}|nan|inf"
PHRASES = re.compile(
    rf"padding folded into \d{{1,3}} rows|(?:fp8|int8) products|exact arithmetic|too far from exact|it failed"
    rf"|cosine (?:{FIGURE}), worst matrix (?:{FIGURE}), norms within \d{{1,9}}%|(?:{FIGURE}) s against (?:{FIGURE}) s"
    r"|it crashed the worker|too short to try more|nothing can be timed yet|exit code -?\d{1,10}|without Triton"
    r"|out of memory|(?:HIP|CUDA) error|illegal memory access|invalid device function|no kernel image"
    r"|Segmentation fault|access violation|Bus error|disk is full|not finite|Triton|[Cc]ompiling"
    r"|CUDA graphs|fused (?:Triton )?blocks|(?:cuDNN|flash|efficient) attention"
)
ERRORS = {name for name in dir(builtins) if name.endswith("Error")}
ERRORS |= {"OutOfMemoryError", "AcceleratorError", "InductorError", "CompilationError", "UserError", "TrainerError"}
FRAME = re.compile(r'File ".*[/\\](?:trainer_core|flux2_trainer)[/\\](?P<file>[\w/\\]+\.py)", line (?P<line>\d{1,5})\b')


def fields(values: Mapping[str, Any], keys: Iterable[str], began: float) -> dict[str, Any]:
    """Times count from `began`, since the clock's would tell when somebody works."""
    kept: dict[str, Any] = {}
    for key in keys:
        value = values.get(key)
        if isinstance(value, int | float) and math.isfinite(value):
            kept[key] = round(value - began, 3) if key in TIMES else value
        elif isinstance(value, list):
            kept[key] = len(value)
        elif isinstance(value, str) and value in WORDS:
            kept[key] = value
    return kept


def event(logged: Event, began: float) -> dict[str, Any]:
    """Its kind must be one of `EVENT_FIELDS`."""
    kept = {"event": logged["event"], **fields(logged, ("t", *EVENT_FIELDS[logged["event"]]), began)}
    if isinstance(card := logged.get("card"), dict) and CARD.fullmatch(str(card.get("name"))):
        kept["card"] = card["name"]
    if said := PHRASES.findall(str(logged.get("message"))):
        kept["said"] = said
    return kept


def samples(logged: Iterable[telemetry.Sample], began: float) -> Iterator[dict[str, Any]]:
    """The detector only compares the hashes of work, so a count stands for each."""
    counts: dict[str, str] = {}
    for sample in logged:
        work = {"work": counts.setdefault(sample.work, str(len(counts)))} if sample.work else {}
        yield fields(sample._asdict(), telemetry.Sample._fields, began) | work


def settings(chosen: Settings) -> dict[str, Any]:
    """Of a setting that is free text, only whether it was changed."""
    kept: dict[str, Any] = {"datasets": 1 + len(chosen.more_datasets)}
    for key, spec in SPECS.items():
        value = getattr(chosen, key)
        kept[key] = value if spec.type is not str or value in (*spec.choices, spec.default) else "(set)"
    return kept


def trace(log: str) -> list[str]:
    """Of a worker's output: the lines of our own source that it names, the kinds of error, and known phrases."""
    ours = {path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py")}
    kept = []
    for line in log.splitlines():
        if frame := FRAME.match(line.strip()[:1000]):
            if (file := frame["file"].replace("\\", "/")) in ours:
                kept.append(f"{file}:{frame['line']}")
        elif not line.startswith(" "):
            kind = line.partition(":")[0].rpartition(".")[2]
            kept += [kind] * (kind in ERRORS) + PHRASES.findall(line)
    return kept
