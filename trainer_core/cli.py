"""The `flux2-trainer` command line."""

import argparse
import json
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from . import commands
from .console import Console
from .doctor.command import report
from .doctor.report import FILE_NAME
from .environment import adopt_worker_environment
from .errors import TrainerError, UserError
from .presets import NONE, PRESETS
from .settings import DATASET_KEYS, SPECS
from .train.shortcuts import STAND_INS
from .weights.architecture import FAMILIES
from .weights.formats import GGUF, QUANTO, SCALED

BENCH_SETTINGS = (
    "resolution",
    "batch_size",
    "rank",
    "steps",
    "memory_plan",
    "vram",
    "triton",
    "compile",
    "arithmetic",
    "device",
)
PLAN_SETTINGS = ("vram", "resolution", "batch_size", "rank", "quantization", "memory_plan")
FIXED_IN_DEMO = ("dataset", "text_encoder", "vae", "preview_prompts")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def build_parser() -> Parser:
    parser = Parser(prog="flux2-trainer", description="Train FLUX.2 LoRAs.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Callable[..., commands.Result], help: str, settings: Iterable[str]) -> Parser:
        sub = subparsers.add_parser(action.__name__.rstrip("_"), help=help, description=help, allow_abbrev=False)
        sub.set_defaults(action=action)
        sub.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
        group = sub.add_argument_group("settings")
        for key in settings:
            spec, flag = SPECS[key], "--" + key.replace("_", "-")
            if spec.type is bool:
                group.add_argument(flag, action=argparse.BooleanOptionalAction, help=spec.help)
            elif spec.is_path and spec.multiline:
                group.add_argument(flag, action="append", help=f"{spec.help} Repeat the flag for each.")
            else:
                group.add_argument(flag, type=spec.type, choices=spec.choices or None, help=spec.help)
        return sub

    demo = command(commands.demo, "Teach the toy model a new subject.", (k for k in SPECS if k not in FIXED_IN_DEMO))
    demo.add_argument("--out", type=Path, default=Path("demo-run"), help="Gets run.toml, the LoRAs and grid.png.")

    inspect = command(commands.inspect, "Check a dataset.", (*DATASET_KEYS[1:], "cache_dir"))
    inspect.add_argument("source", metavar="DATASET", help=f"{SPECS['dataset'].help} A run.toml gives all of its own.")
    inspect.add_argument("--export", type=Path, help="Write each picture here as the model will see it.")

    imports = command(commands.import_, "Turn another trainer's config into a run.toml.", SPECS)
    imports.add_argument("config", type=Path, metavar="CONFIG", help="ai-toolkit's YAML, or musubi's or kohya's TOML.")
    imports.add_argument("--out", type=Path, help="The run.toml to write. Without it, the text is printed.")

    plan = command(commands.plan, "Say from a model's header whether and how it fits a card.", PLAN_SETTINGS)
    plan.add_argument("model", help=SPECS["model"].help)
    plan.add_argument("--ram", type=float, default=24.0, help="Free RAM in GiB. The default suits a 32 GB machine.")

    command(commands.doctor, "Check this machine's torch, GPU, driver, RAM and disk.", ("device", "cache_dir"))

    reports = command(report, "Write a file about this machine and a run, with nothing private in it.", ("device",))
    reports.add_argument("run", type=Path, nargs="?", metavar="RUN", help="The run's folder.")
    reports.add_argument("--out", type=Path, default=Path(FILE_NAME), help="The file to write.")

    diagnose = command(commands.diagnose, "Replay a telemetry log through the stall detector.", ())
    diagnose.add_argument("log", type=Path, metavar="TELEMETRY.jsonl", help="The log, or the run's folder.")

    quantize = command(commands.quantize, "Quantize a model into a file.", ("quantization", "device"))
    quantize.add_argument("model", help=SPECS["model"].help)
    quantize.add_argument("--out", type=Path, required=True, help="The .safetensors file to write.")

    train = command(commands.train, "Train, or continue the run in --out.", SPECS)
    train.add_argument("--out", type=Path, help="The run's folder. By default it is beside RUN.toml.")
    train.add_argument("--stop-at", type=int, help="Save and stop at this step, short of --steps.")
    cache = command(commands.cache, "Encode a run's pictures and captions, without ComfyUI.", SPECS)
    pack = command(
        commands.pack, "Pack a run for a rented machine. For one in train's --out, give the run.toml there.", SPECS
    )
    pack.add_argument("--out", type=Path, required=True, help="A new folder, such as away/my_lora.")
    for sub in (train, cache, pack):
        sub.add_argument("run", type=Path, metavar="RUN.toml", help="The settings. Flags override them.")
    for sub in (demo, train, cache, pack):
        sub.add_argument("--preset", choices=PRESETS, default=NONE, help="Sets several settings. Flags override it.")

    merge = command(commands.merge, "Bring a packed run back. No checkpoint is overwritten.", ())
    merge.add_argument("source", type=Path, metavar="TRAINED", help="The run directory from the other machine.")
    merge.add_argument("run", type=Path, metavar="RUN", help="The local run directory that it was packed from.")

    bench = command(
        commands.bench,
        "Time the training loop on random weights: by default dev, 448 px, batch 2, in 21 GiB.",
        BENCH_SETTINGS,
    )
    bench.add_argument("--family", choices=FAMILIES, default="dev", help="Whose size the model has.")
    bench.add_argument("--format", choices=(*QUANTO, *GGUF, *SCALED, "BF16"), default="qint4", help="How it is stored.")
    bench.add_argument(
        "--blocks", dest="depth", type=int, nargs=2, metavar=("DOUBLE", "SINGLE"), help="Time fewer blocks."
    )
    bench.add_argument("--mixed", action="store_true", help="Use 12 buckets, and captions of mixed lengths.")
    bench.add_argument("--products", choices=("bf16", "fp8", "int8"), help="Use these, with no probe.")
    bench.add_argument("--stand-ins", type=int, choices=(0, *STAND_INS), help="Fold into so many rows, with no probe.")
    bench.add_argument("--profile", action="store_true", help="Also list where a step's time goes.")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    console = Console()
    adopt_worker_environment()  # bench, doctor and quantize compute in this process
    # As Ctrl-C, which waits for the worker to save. In a container, dying at once would take the worker along.
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments = build_parser().parse_args(argv)
        result = arguments.action(arguments, console)
    except (TrainerError, OSError) as error:
        console.print(f"flux2-trainer: {error}")
        return 2 if isinstance(error, UserError | OSError) else 1
    except KeyboardInterrupt:
        console.print("Stopped. The same command continues.")
        return 130
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
    console.clear()
    exit_code: int = result.pop("exit_code", 0)
    lines = "\n".join(f"{key}: {value}" for key, value in result.items())
    text = json.dumps(result) if arguments.json else result.get("report", lines)
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    return exit_code
