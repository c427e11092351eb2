"""What each command does. torch is imported only after the settings have been checked."""

import dataclasses
import itertools
import math
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from .console import Console
from .data.dataset import scan_dataset
from .data.export import described, export
from .errors import UserError
from .files import write_bytes
from .memory.estimate import GIB, Room, Workload
from .memory.plan import Planner
from .monitor import diagnosis
from .presets import NONE, PRESETS
from .runs import Run
from .setting_paths import with_paths
from .settings import SPECS, Settings, settings_from
from .settings_file import as_toml, is_packed, load_settings, read_toml, with_absolute_paths
from .weights.architecture import FAMILIES, PIXELS_PER_TOKEN
from .weights.base import open_base
from .weights.formats import QUANTO

Result = dict[str, Any]


def _with_flags(settings: Settings, arguments: Namespace) -> Settings:
    given = {key: value for key, value in vars(arguments).items() if key in SPECS and value is not None}
    given = {key: "\n".join(value) if isinstance(value, list) else value for key, value in given.items()}
    preset = PRESETS[getattr(arguments, "preset", NONE)]
    return with_absolute_paths(settings_from(dataclasses.asdict(settings) | preset | given), Path.cwd())


def _require_free(folder: Path, given: Path | None = None) -> None:
    run = Run(folder)
    if run.settings_path.exists() and not run.definition() and not (given and given.samefile(run.settings_path)):
        raise UserError(f"{run.settings_path} would be overwritten. Choose another folder with --out.")


def _require_absent(out: Path) -> None:
    if out.exists():
        raise UserError(f"--out {out} exists. Delete it, or choose another name.")


def _run_of(arguments: Namespace, out: Path | None) -> tuple[Settings, Path]:
    settings, beside = _with_flags(load_settings(arguments.run), arguments), arguments.run.parent
    return settings, out or (beside if Run(beside).definition() else beside / settings.name)


def _get_explicit_keys(arguments: Namespace) -> set[str]:
    """Return the settings that RUN.toml, a preset or a flag sets."""
    values = read_toml(arguments.run).unwrap()
    flag_keys = [key for key, value in vars(arguments).items() if value is not None]
    return {*values, *PRESETS[values.get("preset", NONE)], *PRESETS[arguments.preset], *flag_keys}


def train(arguments: Namespace, console: Console) -> Result:
    settings, folder = _run_of(arguments, arguments.out)
    if arguments.stop_at is not None and arguments.stop_at < 1:
        raise UserError(f"--stop-at must be 1 or more, not {arguments.stop_at}.")
    _require_free(folder, arguments.run)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        from .ranks.torchrun import train_as_rank

        return train_as_rank(settings, folder, console, arguments.stop_at, _get_explicit_keys(arguments)).as_json()
    from .local import train_locally

    return train_locally(settings, folder, console, arguments.stop_at, _get_explicit_keys(arguments)).as_json()


def cache(arguments: Namespace, console: Console) -> Result:
    settings, directory = _run_of(arguments, None)
    from .local import prepare_run

    prepared = prepare_run(settings, directory, console, _get_explicit_keys(arguments), will_train=False)
    return {"samples": len(prepared.samples), "cache_dir": str(settings.cache_path), "report": prepared.cache_report}


def pack(arguments: Namespace, console: Console) -> Result:
    settings, folder = _run_of(arguments, None)
    _require_free(folder, arguments.run)
    from .local import pack_locally

    packed = pack_locally(settings, folder, arguments.out, console, _get_explicit_keys(arguments))
    return {"out": str(packed.folder), "step": packed.step, "bytes": packed.size, "report": packed.describe()}


def merge(arguments: Namespace, console: Console) -> Result:
    from .merging import merge_run

    result = merge_run(arguments.source, arguments.run)
    return {"run": str(result.run.folder), "step": result.run.step, "report": result.describe()}


def demo(arguments: Namespace, console: Console) -> Result:
    from .demo.lesson import run_demo
    from .demo.toy import LESSON

    _require_free(folder := arguments.out.resolve())
    settings = dataclasses.replace(LESSON, dataset=str(folder / "photos"), cache_dir=str(folder / "cache"))
    return run_demo(_with_flags(settings, arguments), folder, console)


def inspect(arguments: Namespace, console: Console) -> Result:
    source = Path(arguments.source)
    is_run = source.suffix.lower() == ".toml"
    settings = _with_flags(load_settings(source) if is_run else Settings(dataset=arguments.source), arguments)
    if is_packed(settings):
        raise UserError(f"{source} is a packed run, which has no photos. Inspect the dataset that it was packed from.")
    dataset = scan_dataset(settings, console.progress)
    exported = export(dataset, arguments.export, console.progress) if arguments.export else []
    return {
        "items": list(itertools.starmap(described, itertools.zip_longest(dataset.items, exported))),
        "problems": [{**vars(problem), "file": str(problem.file)} for problem in dataset.problems],
        "clutter": dataset.clutter,
        "report": dataset.summary(shown=20),
        "exit_code": 2 if any(problem.is_error for problem in dataset.problems) else 0,
    }


def import_(arguments: Namespace, console: Console) -> Result:
    from .importers.config import import_config

    imported = import_config(arguments.config)
    settings = dataclasses.asdict(_with_flags(settings_from(imported.values), arguments))
    chosen = [key for key in settings if key in imported.values or getattr(arguments, key, None) is not None]
    values = with_paths({key: settings[key] for key in chosen}, str)
    missing = [key for key in ("model", "text_encoder", "vae") if key not in values]
    notes = imported.notes + [f"Before training, set {', '.join(missing)}."] * bool(missing)
    remarks = [" ".join(line.split()) for line in (*notes, *(f"Ignored {key}" for key in imported.ignored))]
    text = "".join(f"# {''.join(filter(str.isprintable, line))}\n" for line in remarks) + as_toml(values)
    if arguments.out:
        _require_absent(arguments.out)
        write_bytes(arguments.out, text.encode())
    report = "\n".join([f"Wrote {arguments.out}.", *remarks]) if arguments.out else text
    return {
        "settings": values,
        "ignored": imported.ignored,
        "notes": notes,
        "warnings": imported.warnings,
        "report": report,
    }


def quantize(arguments: Namespace, console: Console) -> Result:
    settings = _with_flags(Settings(quantization="qint4"), arguments)
    base = open_base(Path(settings.model))
    if settings.quantization not in QUANTO:
        raise UserError(f"--quantization must be one of {', '.join(QUANTO)}.")
    if settings.quantization not in base.storages():
        raise UserError(f"{base.path} is quantized already. Train from it as it is.")
    _require_absent(arguments.out)
    from .train.acceleration import choose_device
    from .weights.quantize import quantize_model, sole_writer

    with sole_writer(arguments.out, console.progress):
        quantize_model(base, settings.quantization, arguments.out, choose_device(settings.device), console.progress)
    return {"out": str(arguments.out), "quantization": settings.quantization, "bytes": arguments.out.stat().st_size}


def plan(arguments: Namespace, console: Console) -> Result:
    settings = _with_flags(Settings(), arguments)
    base = open_base(Path(settings.model))
    if not settings.vram or not 0 < arguments.ram < math.inf:
        raise UserError("Give the GPU's free memory with --vram GIB. It and --ram must be more than 0.")
    tokens = (settings.resolution // PIXELS_PER_TOKEN) ** 2
    work = Workload(base.architecture, settings.rank, settings.batch_size, tokens)
    room = Room(int(settings.vram * GIB), int(arguments.ram * GIB))
    planner = Planner(work, room, base.storages(settings.quantization), base.stored_as, settings.memory_plan)
    chosen = planner.choose()
    shown = chosen or min(planner.candidates(), key=planner.peak)
    verdict = planner.describe(chosen) if chosen else planner.refusal(base.storages())
    peak, ram = (round(size / GIB, 2) for size in planner.peak(shown))
    nearest = [] if chosen else planner.nearest(base.storages())
    details = dataclasses.asdict(shown) | {"streamed": len(shown.streamed), "nearest": nearest}
    report = f"{base.describe(settings.quantization)}\n{verdict}"
    return {"fits": bool(chosen), "peak_gib": peak, "ram_gib": ram, **details, "report": report}


def doctor(arguments: Namespace, console: Console) -> Result:
    settings = _with_flags(Settings(), arguments)
    from .doctor.checks import examine

    findings = list(examine(settings))
    return {
        "ok": all(finding.level != "problem" for finding in findings),
        "findings": [dataclasses.asdict(finding) for finding in findings],
        "report": "\n".join(finding.line() for finding in findings),
    }


def diagnose(arguments: Namespace, console: Console) -> Result:
    return diagnosis.diagnose(arguments.log)


def bench(arguments: Namespace, console: Console) -> Result:
    settings = _with_flags(
        Settings(resolution=448, batch_size=2, steps=40 if arguments.mixed else 12, vram=21.0), arguments
    )
    family = FAMILIES[arguments.family]
    if arguments.depth:
        if min(arguments.depth) < 1:
            raise UserError("--blocks takes two counts of 1 or more.")
        shorter = dataclasses.replace(family.architecture, doubles=arguments.depth[0], singles=arguments.depth[1])
        family = dataclasses.replace(family, architecture=shorter)
    from .bench import run_bench

    forced = {key: value for key in ("products", "stand_ins") if (value := getattr(arguments, key)) is not None}
    return run_bench(family, arguments.format, settings, forced, arguments.mixed, arguments.profile, console)
