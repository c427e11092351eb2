"""The settings as they are gathered from a config."""

import importlib.util
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.buckets import STEP
from ..data.listing import Guard
from ..data.locating import as_written, locate
from ..errors import UserError
from ..settings import INHERITED, SPECS
from ..specs import checked
from .sections import Section
from .unsupported import UnsupportedKeys, has_effect

OPTIMIZERS = {"adamw": "adamw", "adamw8bit": "adamw8bit", "prodigy": "prodigy", "prodigyoptprodigy": "prodigy"}
NEAREST_OPTIMIZERS = {"prodigy|dadapt": "prodigy", "adamw?8": "adamw8bit", "": "adamw"}
MAX_ADAMW_RATE = 0.05
"""A higher rate is a factor, usually 1, for an optimizer that finds its own."""
FINAL_LEARNING_RATE_FRACTION = 0.1
"""As in train/optimizer.py, which imports torch."""
RUN_WIDE = ("batch_size", "caption_dropout", "flip")
"""Other trainers set these for each dataset."""


@dataclass
class Draft:
    guard: Guard
    takes_models: bool
    """In ComfyUI, models are chosen on their own nodes."""
    values: dict[str, Any] = field(default_factory=dict)
    datasets: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """How values were translated."""
    warnings: list[str] = field(default_factory=list)
    """Where the imported run trains differently from the other trainer's."""
    _origins: dict[Path, Path] = field(default_factory=dict)

    def set(self, setting: str, value: Any, place: str, into: dict[str, Any] | None = None) -> None:
        try:
            (self.values if into is None else into)[setting] = checked(setting, value, SPECS)
        except UserError as error:
            raise UserError(f"{place}: {error}") from error

    def copy(self, section: Section, into: dict[str, Any] | None = None, **keys: str) -> None:
        """Each keyword is a setting of ours, and its value is their key for it."""
        for setting, key in keys.items():
            if (value := section.get(key, SPECS[setting].type)) is not None:
                self.set(setting, value, section.place(key), into)

    def choose(self, section: Section, key: str, setting: str, choices: Mapping[str, str], default: str = "") -> None:
        if (theirs := section.get(key, str, default).lower()) in choices:
            self.values[setting] = choices[theirs]
        else:
            self.warn(section, key, f"{theirs[:40]} is not supported, so {setting} is {SPECS[setting].default}")

    def warn(self, section: Section, key: str, effect: str) -> None:
        self.warnings.append(f"{section.format_key(key)}: {effect}.")

    def set_optimizer(self, section: Section, key: str, peer_name: str) -> None:
        """Call it after setting learning_rate, which may not suit the substituted optimizer."""
        name = re.sub(r"[^a-z0-9]", "", peer_name.lower())
        nearest = next(optimizer for pattern, optimizer in NEAREST_OPTIMIZERS.items() if re.search(pattern, name))
        optimizer = OPTIMIZERS.get(name, nearest)
        if optimizer == "adamw8bit" and not importlib.util.find_spec("bitsandbytes"):
            optimizer = "adamw"
            self.notes.append("The optimizer adamw8bit became adamw, since bitsandbytes is not installed.")
        self.values["optimizer"] = optimizer
        # Only the AdamW classes decay weights by default.
        self.values["weight_decay"] = 0.01 if "adamw" in name and not name.endswith(("free", "adamw8")) else 0.0
        learning_rate = self.values.get("learning_rate", 0)
        if name not in OPTIMIZERS:
            self.warn(section, key, f"the optimizer {name[:40]} became {optimizer}")
            if optimizer != "prodigy" and learning_rate > MAX_ADAMW_RATE:
                self.values["learning_rate"] = SPECS["learning_rate"].default
                effect = f"its learning rate {learning_rate} would diverge, and became {self.values['learning_rate']}"
                self.warn(section, key, effect)
        if optimizer == "prodigy" and MAX_ADAMW_RATE < learning_rate < 1:
            self.warn(section, key, f"Prodigy's step size is multiplied by 1, not by the learning rate {learning_rate}")

    def set_schedule(self, section: Section, schedule: str, final_fraction: float = 0) -> None:
        """`final_fraction` is the other trainer's last learning rate, relative to its peak."""
        self.values["lr_schedule"] = schedule
        if schedule != "constant" and not math.isclose(final_fraction, FINAL_LEARNING_RATE_FRACTION):
            effect = f"the learning rate decays to {FINAL_LEARNING_RATE_FRACTION} of its peak, not {final_fraction:g}"
            self.warn(section, "lr_scheduler", effect)

    def set_lokr_factor(self, section: Section, key: str, factor: int) -> None:
        """The other trainers' default, -1, is the divisor nearest to the square root of each layer's width."""
        if factor in (2, 4, 8, 16, 32, 64, 128):
            self.values["lokr_factor"] = factor
        else:
            self.warn(section, key, f"lokr_factor is {SPECS['lokr_factor'].default}, since it must be a power of two")

    def warn_about_unsupported(self, section: Section, keys: UnsupportedKeys) -> None:
        for effect, neutral_values in keys.items():
            for key, neutral_value in neutral_values.items():
                if has_effect(section.peek(key), neutral_value):
                    self.warnings.append(f"There is no {key} here, so {effect}.")

    def name(self, section: Section, key: str) -> None:
        if name := re.sub(r"[^\w .-]+", "_", checked("name", section.get(key, str, ""), SPECS))[:64].strip(" .-"):
            self.values["name"] = name

    def clipping(self, section: Section, key: str) -> None:
        if (norm := section.get(key, float)) is not None:
            self.set("max_grad_norm", norm or 1000.0, section.place(key))  # their 0 is off

    def _located(self, written: str, section: Section) -> Path:
        """Two folders of another machine may end alike, and must not both be taken for one folder here."""
        path, literal = locate(written, section.file.parent, self.guard), as_written(written, section.file.parent)
        if (other := self._origins.setdefault(path, literal)) != literal and path not in (literal, other):
            raise UserError(f"{other} and {literal} would both be {path} here. Correct the paths.")
        if path != literal:
            self.notes.append(f"{written} was taken to be {path}.")
        return path

    def paths(self, section: Section, key: str) -> list[str]:
        try:
            found = [self._located(written, section) for written in section.each(key, str)]
        except UserError as error:
            raise UserError(f"{section.place(key)}: {error}") from error
        self.warnings += [f"{path} does not exist here. Correct {key}." for path in found if not os.path.exists(path)]
        return list(map(str, found))

    def model(self, section: Section, key: str, setting: str) -> None:
        written = section.get(key, str)
        if written and self.takes_models and os.path.exists(path := locate(written, section.file.parent, self.guard)):
            self.values[setting] = str(path)
            return
        reason = f"no such file here, so set {setting}" if self.takes_models else "choose it on its node"
        section.ignore(key, reason)
        if written and setting == "start_lora":
            self.warn(section, key, f"training starts without that LoRA ({reason})")

    def resolution(self, sides: Sequence[int], place: str) -> int:
        """The side of a square with the area of `sides`, which are one side or a width and a height."""
        if len(sides) not in (1, 2) or not all(0 < side < 100_000 for side in sides):
            raise UserError(f"{place} must be a size in pixels.")
        side = math.sqrt(sides[0] * sides[-1])
        if (ours := min(max(round(side / STEP) * STEP, 64), 2048)) != side:
            self.notes.append(f"The resolution {'x'.join(map(str, sides))} became {ours}, a square of about that area.")
        return ours

    def add_dataset(self, source: str, own: dict[str, Any], caption_extension: str) -> None:
        if caption_extension.lstrip(".") != "txt":
            own["caption_extension"] = f".{caption_extension.lstrip('.')}"
        self.datasets.append({"dataset": source} | {key: value for key, value in own.items() if value != ""})

    def finish(self, file: Path) -> dict[str, Any]:
        """The values of a run.toml."""
        self.datasets.sort(key=lambda each: each.get("regularisation", False))
        if not self.datasets:
            self.warnings.append(f"{file.name} names no dataset. Set dataset.")
            return self.values
        self.values.setdefault("held_out", 0)  # the other trainers train on every image
        for key in RUN_WIDE:
            given = [each.pop(key, self.values.get(key, SPECS[key].default)) for each in self.datasets]
            if given[0] != SPECS[key].default or key in self.values:
                self.values[key] = given[0]
            if len(set(given)) > 1:
                self.warnings.append(f"The datasets differ in {key}. All take the first one's, {given[0]}.")
        first, *others = self.datasets
        unset = {key: self.values.get(key, SPECS[key].default) for key in INHERITED if key in first}
        return self.values | first | ({"more_datasets": [unset | each for each in others]} if others else {})
