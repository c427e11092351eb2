"""A packed run: a run folder that holds its cache entries, and so trains with no dataset and no encoder.

Its `dataset` setting names `packed/contents.json`. No file in `packed` ends in .safetensors, or ComfyUI would offer
each as a LoRA once the folder is back.
"""

import dataclasses
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .data.cache_files import load_entry
from .data.samples import Sample, entry_path
from .errors import UserError
from .events import read_events, to_line
from .files import PARTIAL, atomic_write, content_of, replace, write_bytes
from .manifest import LINEAGE_KEY, RUN_ID_KEY, STEP_KEY, get_source_hash_path, hash_start_lora
from .progress import Progress, tracked
from .runs import Run
from .settings import DATASET_KEYS, Settings
from .settings_file import PACKED, load_settings, save_settings
from .weights.base import BaseFile
from .weights.header import read_header
from .weights.identity import hash_model
from .weights.lora_reader import read_lora
from .weights.model_files import model_files, model_fingerprint
from .weights.tensor_files import load_tensors, save_tensors

PACK_VERSION = 1
ENCODED = (*DATASET_KEYS[1:], "more_datasets", "text_encoder", "vae", "flip", "preserve_class")
"""The settings that went into the entries."""
SHOWN = ("trigger", "resolution", "flip", "preserve_class")
"""Those of them that training or a LoRA's metadata needs. The others may hold captions and paths."""
OF_THE_MACHINE = ("cache_dir", "device", "vram", "memory_plan", "triton", "compile", "rescue", "preventive_bursts")
MAY_NAME_FILES = ("note", "error", "restart")
"""Events that stay at home."""
MB = 10**6


@dataclass(frozen=True)
class Packed:
    folder: Path
    home: Path
    step: int
    size: int
    model: str

    def describe(self) -> str:
        begun = f"from step {self.step}" if self.step else "from the start"
        return (
            f"Packed {self.folder} ({self.size / MB:,.1f} MB), to train {begun}. In that folder on the other "
            f"machine, with the same {self.model}, run:\nflux2-trainer train run.toml --model PATH/TO/{self.model}\n"
            "Afterwards copy it to this machine, and run:\n"
            f'flux2-trainer merge PATH/TO/{self.folder.name} "{self.home}"'
        )


def require_new(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists, and may hold a run that has trained on. Choose a new folder.")


def pack_run(run: Run, base: BaseFile, out: Path, progress: Progress) -> Packed:
    """`run` has been claimed, and its entries are in the cache. `out` appears whole or not at all."""
    require_new(out := out.resolve())
    if out.name != run.folder.name and Run(run.folder.with_name(out.name)).definition_path.exists():
        raise UserError(
            f"This run is {run.folder.name}, and a pack called {out.name} would come back over another run. "
            f"Call it {out.with_name(run.folder.name)}."
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(suffix=PARTIAL, prefix=f"{out.name}.", dir=out.parent) as scratch:
        packed = Run(Path(scratch, out.name))
        _fill(packed, run, base, progress)
        step, size = packed.step, sum(path.stat().st_size for path in packed.folder.rglob("*") if path.is_file())
        if out.exists():
            out.rmdir()
        replace(packed.folder, out)
    run.away_path.touch()
    return Packed(out, run.folder, step, size, base.path.name)


def _fill(packed: Run, run: Run, base: BaseFile, progress: Progress) -> None:
    settings, samples, contents = load_settings(run.settings_path), run.samples(), packed.folder / PACKED
    contents.parent.mkdir(parents=True)
    hashes = {}
    for key in tracked(sorted(_keys(samples)), "Packing entries", progress):
        load_entry(settings.cache_path, key)  # damage must show here, where it can be encoded again
        hashes[key] = content_of(shutil.copyfile(entry_path(settings.cache_path, key), _entry(contents, key)))

    plain = Settings()
    changes = {key: getattr(plain, key) for key in (*ENCODED, *OF_THE_MACHINE) if key not in SHOWN}
    changes |= {"dataset": str(contents), "model": base.path.name}
    if settings.start_lora:
        changes["start_lora"] = str(_pack_start_lora(settings, base, contents.with_name("start.lora")))
    save_settings(away := dataclasses.replace(settings, **changes), packed.settings_path)
    size = sum(file.stat().st_size for file in model_files(base.path))
    stored = {
        "format_version": PACK_VERSION,
        "model": {"name": base.path.name, "size": size, "fingerprint": model_fingerprint(base.path)},
        "model_hash": hash_model(base.path, settings.cache_path, progress),
        "settings": _encoded(away),
        "samples": [sample.stored() for sample in samples],
        "names": run.names(),
        "entries": hashes,
    }
    write_bytes(contents, json.dumps(stored).encode())

    packed.state_folder.mkdir()
    for path in filter(Path.exists, _history(run, settings.name)):
        shutil.copyfile(path, packed.folder / path.relative_to(run.folder))
    if packed.step:
        events = (event for event in read_events(run.events_path) if event["event"] not in MAY_NAME_FILES)
        write_bytes(packed.events_path, b"".join(map(to_line, events)))


def _pack_start_lora(settings: Settings, base: BaseFile, target: Path) -> Path:
    """Copy `start_lora` without the metadata in which trainers record tags and paths. It still defines the same run."""
    source = Path(settings.start_lora)
    tensors = read_lora(source, base.architecture).tensors
    metadata = read_header(source).metadata
    save_tensors(
        target, tensors, {key: metadata[key] for key in (RUN_ID_KEY, LINEAGE_KEY, STEP_KEY) if key in metadata}
    )
    write_bytes(get_source_hash_path(target), str(hash_start_lora(settings)).encode())
    return target


def _history(run: Run, name: str) -> Iterator[Path]:
    """What continuing needs: the newest state that is whole, and the arithmetic that led to it."""
    yield run.definition_path
    for step in reversed(run.state_steps()):
        try:
            load_tensors(run.state_path(step))
        except UserError:
            if step == run.state_steps()[0]:
                raise
            continue
        yield from (run.state_path(step), run.lora_path(name, step), run.state_folder / "probe.json")
        return


def _keys(samples: Sequence[Sample]) -> set[str]:
    return {key for s in samples for key in (s.latent, s.mask, *s.references, *s.flipped, *s.texts) if key}


def _entry(contents: Path, key: str) -> Path:
    return contents.with_name(f"{key}.entry")


def _encoded(settings: Settings) -> dict[str, Any]:
    """How often captions are dropped may change, but not whether: the shortened ones are entries too."""
    values = {key: getattr(settings, key) for key in ENCODED}
    return values | {"more_datasets": list(settings.more_datasets), "caption_dropout": bool(settings.caption_dropout)}


@dataclass(frozen=True)
class Contents:
    """A packed run, as the machine that is to train it finds it."""

    path: Path
    model: dict[str, Any]
    settings: dict[str, Any]
    samples: list[Sample]
    entries: dict[str, str]
    model_hash: str | None
    """None in a pack of 0.2.0."""

    @classmethod
    def read(cls, path: Path) -> "Contents":
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] != PACK_VERSION:
                raise UserError(f"{path} was packed by a newer version of the trainer. Update the trainer.")
            names = stored.get("names", {})
            samples = [Sample.from_stored(each | {"name": names.get(each["latent"], "")}) for each in stored["samples"]]
            entries = {key: stored["entries"][key] for key in sorted(_keys(samples))}
            if not entries or not all(map(str.isalnum, entries)):
                raise ValueError("a key is a file's name")
            model = {key: stored["model"][key] for key in ("name", "size", "fingerprint")}
            return cls(path, model, dict(stored["settings"]), samples, entries, stored.get("model_hash"))
        except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise UserError(f"{path} is missing or damaged. Copy the packed folder again, whole.") from error

    def require_same(self, settings: Settings, progress: Progress) -> None:
        """What the entries were made with, and the model that they were made for."""
        now = _encoded(settings)
        if changed := [key for key, value in self.settings.items() if now.get(key) != value]:
            raise UserError(
                f"This run is packed, and changing {', '.join(changed)} would take the photos and the encoders. "
                "Change that at home, and pack again."
            )
        path, wanted = Path(settings.model), f"{self.model['name']} ({self.model['size']:,} bytes)"
        if not settings.model or not path.exists():
            raise UserError(f"This run was packed for {wanted}, which is not at {path}. Give its path with --model.")
        is_same_model = model_fingerprint(path) == self.model["fingerprint"]
        if is_same_model and self.model_hash:
            is_same_model = hash_model(path, settings.cache_path, progress) == self.model_hash
        if not is_same_model:
            raise UserError(f"{path} is not the model that this run was packed for. Give --model a copy of {wanted}.")

    def unpack(self, cache_dir: Path, progress: Progress) -> None:
        """Into this machine's cache. The quantized model goes there too, and so does not travel back."""
        for key in tracked(self.entries, "Checking the packed entries", progress):
            source, target = _entry(self.path, key), entry_path(cache_dir, key)
            if not self._is_at(target, key):
                if not self._is_at(source, key):
                    raise UserError(f"{source} is missing or damaged. Copy the packed folder again, whole.")
                with source.open("rb") as original, atomic_write(target) as copy:
                    shutil.copyfileobj(original, copy)

    def _is_at(self, path: Path, key: str) -> bool:
        return path.is_file() and content_of(path) == self.entries[key]
