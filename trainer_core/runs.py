"""A run's folder, and the definition that is stored in it."""

import dataclasses
import glob
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from .data.samples import Sample, entry_path
from .errors import UserError
from .events import read_events
from .files import remove_partial_files
from .manifest import Manifest, hash_start_lora, list_differences
from .migrations import DEFAULTS_VERSION, MANIFEST_VERSION, upgrade_manifest
from .settings import Settings
from .weights.header import read_header
from .weights.identity import hash_model
from .weights.lora_checksum import is_lora_intact
from .weights.model_files import model_fingerprint, read_model

STEP_DIGITS = "[0-9]" * 6


class MissingRunError(UserError):
    def __init__(self, directory: Path) -> None:
        super().__init__(
            f"The run directory {directory} was renamed, moved or deleted while it was in use. "
            "To resume from its last checkpoint, move it back or set `name` to the directory's new name."
        )


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def settings_path(self) -> Path:
        return self.folder / "run.toml"

    @property
    def events_path(self) -> Path:
        return self.folder / "events.jsonl"

    @property
    def log_path(self) -> Path:
        return self.folder / "worker.log"

    @property
    def state_folder(self) -> Path:
        return self.folder / "state"

    @property
    def definition_path(self) -> Path:
        return self.state_folder / "run.json"

    @property
    def away_path(self) -> Path:
        """Exists once the run has been packed, and so may come back with checkpoints."""
        return self.state_folder / "away"

    @property
    def previews_folder(self) -> Path:
        return self.folder / "previews"

    @property
    def order_path(self) -> Path:
        return self.state_folder / "previews.json"

    @property
    def drawing_path(self) -> Path:
        """Exists while the worker draws a quick preview."""
        return self.state_folder / "drawing"

    def latents_path(self, step: int) -> Path:
        return self.state_folder / f"{step:06d}.latents"

    @property
    def names_path(self) -> Path:
        return self.state_folder / "names.json"

    @property
    def picture_losses_path(self) -> Path:
        return self.folder / "picture_losses.txt"

    def lora_path(self, name: str, step: int) -> Path:
        return self.folder / f"{name}-{step:06d}.safetensors"

    def state_path(self, step: int) -> Path:
        # Not .safetensors, or ComfyUI would offer it as a LoRA.
        return self.state_folder / f"{step:06d}.state"

    def lora_steps(self, name: str) -> list[int]:
        return sorted(
            int(path.stem[-6:]) for path in self.folder.glob(f"{glob.escape(name)}-{STEP_DIGITS}.safetensors")
        )

    def has_lora(self, name: str, step: int) -> bool:
        """A whole one. A state that was saved by the clock has none."""
        with suppress(UserError):
            return bool(read_header(self.lora_path(name, step)))
        return False

    def state_steps(self) -> list[int]:
        return sorted(int(path.stem) for path in self.state_folder.glob(f"{STEP_DIGITS}.state"))

    @property
    def step(self) -> int:
        """The last step that was saved."""
        return max(self.state_steps(), default=0)

    def has_intact_lora(self, name: str, step: int) -> bool:
        """Unlike `has_lora`, this reads the whole file to verify its checksum."""
        return self.has_lora(name, step) and is_lora_intact(self.lora_path(name, step))

    def definition(self) -> Manifest | None:
        """Return the manifest, upgraded in memory to the current fields, or None if the directory has none."""
        if not self.definition_path.is_file():
            return None
        try:
            stored = json.loads(self.definition_path.read_bytes())
            if stored["format_version"] > MANIFEST_VERSION or stored.get("defaults_version", 0) > DEFAULTS_VERSION:
                raise UserError(f"{self.folder} was made by a newer version of the trainer. Update the trainer.")
            return upgrade_manifest(stored)
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{self.definition_path} is damaged. Restore it, or give the run another name.") from error

    def read_manifest(self) -> Manifest:
        manifest = self.definition()
        if not manifest:
            raise MissingRunError(self.folder)
        return manifest

    def get_name(self) -> str | None:
        """Return the `name` of the run's LoRA files, which may differ from that of its directory."""
        manifest = self.definition()
        return manifest["settings"]["name"] if manifest else None

    def get_reason(self) -> str:
        """Return why the run is not its sibling, or "" for a first run and for a version 1 manifest."""
        manifest = self.definition()
        return manifest["reason"] if manifest else ""

    def has_begun(self) -> bool:
        name = self.get_name()
        return name is not None and bool(self.state_steps() or self.lora_steps(name))

    def has_results(self, name: str) -> bool:
        """Whether a new run called `name` would overwrite or mix with anything that training has produced here."""
        if self.has_begun() or self.state_steps() or self.lora_steps(name) or self.away_path.exists():
            return True
        # The LoRAs may have been renamed or moved away. Their log and previews remain.
        return any(event.get("lora") for event in read_events(self.events_path, "checkpoint"))

    def as_begun(self, settings: Settings) -> Settings:
        """With the batch and the number of GPUs that make up the run's steps, on however many it goes on."""
        manifest = self.read_manifest()
        return dataclasses.replace(settings, batch_size=manifest["settings"]["batch_size"], gpus=manifest["gpus"])

    def samples(self) -> list[Sample]:
        return [Sample.from_stored(fields) for fields in self.read_manifest()["samples"]]

    def names(self) -> dict[str, str]:
        """What each picture was called when the run was last started, by its latent's key."""
        return dict(json.loads(self.names_path.read_bytes())) if self.names_path.is_file() else {}

    def take_request(self, name: str) -> bool:
        """Whether the user has put a file of this name here, such as SAVE_NOW. Explorer adds .txt to it."""
        found = [path for path in (self.folder / name, self.folder / f"{name}.txt") if path.exists()]
        for path in found:
            with suppress(OSError):  # Explorer or a scanner may still hold it
                path.unlink()
        return bool(found)

    def forget_previews(self) -> None:
        """What the last Train node asked of its worker, and quick previews that it did not get to decode."""
        for path in (self.order_path, self.drawing_path, *self.state_folder.glob(f"{STEP_DIGITS}.latents*")):
            path.unlink(missing_ok=True)

    def remove_partial_files(self) -> None:
        """Call it with the worker's lock, before any step: ComfyUI then writes no preview either."""
        for folder in (self.folder, self.state_folder, self.previews_folder):
            remove_partial_files(folder)

    def require_unchanged(self, settings: Settings) -> None:
        """Between two workers of one Train call, nothing but this looks at the files again."""
        stored = self.read_manifest()
        model_path = Path(settings.model)
        read_model(model_path)  # names one that has gone, or is being copied
        current = stored | {
            "settings": settings.definition(),
            "model": model_fingerprint(model_path),
            "model_hash": stored["model_hash"] and hash_model(model_path, settings.cache_path),
            "start_lora": hash_start_lora(settings),
        }
        changed = ", ".join(list_differences(stored, current))
        if changed:
            raise UserError(
                f"Since {self.folder.name} was started, {changed} changed on disk. It is saved at step {self.step}. "
                "Undo the change to continue it, or run again to start a new run."
            )
        for path in {entry_path(settings.cache_path, key) for sample in self.samples() for key in sample.texts}:
            if not path.is_file():
                raise UserError(f"{path} has gone from the cache. Start the run again to encode it anew.")

    @contextmanager
    def locked(self, role: str, wait_s: float = 0) -> Iterator[None]:
        """The system frees the lock when its holder dies."""
        self.state_folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.state_folder / f"{role}.lock", timeout=wait_s))
            except Timeout as error:
                raise UserError(f"{self.folder} is being trained by another process. Stop that one first.") from error
            yield
