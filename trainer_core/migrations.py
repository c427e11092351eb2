"""Upgrade stored run manifests in memory. The tables are literal, so a change to `Settings` cannot alter an old run."""

from typing import Any

from .files import digest

MANIFEST_VERSION = 2
DEFAULTS_VERSION = 2
"""To change the default of a setting that defines a run, increment this and add a row to `DEFAULTS`."""

VALUE_DEFAULTS: dict[str, Any] = {
    "name": "my_lora",
    "learning_rate": 1e-4,
    "rank": 16,
    "batch_size": 1,
    "alpha": 0.0,
    "seed": 0,
    "weight_decay": 0.01,
    "max_grad_norm": 1.0,
    "guidance": 1.0,
    "caption_dropout": 0.0,
    "flip": False,
    "preservation_weight": 1.0,
    "regularisation_weight": 1.0,
    "optimizer": "adamw",
    "warmup_steps": 0,
    "lr_schedule": "constant",
    "schedule_steps": 0,
    "gradient_accumulation": 1,
    "scale_learning_rate": False,
    "timesteps": "shifted",
    "min_noise": 0.0,
    "max_noise": 1.0,
    "ema": 0.0,
    "layers": "all",
    "blocks": "all",
    "adapter": "lora",
    "lokr_factor": 8,
}
"""Version 1 defaults of the settings that a manifest stores. A new setting adds the value that earlier runs had."""

CONTENT_DEFAULTS: dict[str, Any] = {
    "trigger": "",
    "resolution": 512,
    "held_out": 1,
    "repeats": 1,
    "extra_resolutions": "",
    "regularisation": False,
    "held_out_names": "",
    "default_caption": "",
    "caption_lines": False,
    "caption_extension": "",
    "plain_folder": False,
    "dataset_version": 1,
    "quantization": "auto",
    "preserve_class": "",
}
"""The same for the settings, other than paths, that define a run through its samples or weights."""

DEFAULTS: dict[int, dict[str, Any]] = {
    0: VALUE_DEFAULTS | CONTENT_DEFAULTS | {"plain_folder": True},
    1: VALUE_DEFAULTS | CONTENT_DEFAULTS,
    2: VALUE_DEFAULTS | CONTENT_DEFAULTS | {"dataset_version": 2},
}
"""By `defaults_version`. 0 is release 0.1.0, and 1 is release 0.2.0."""


def upgrade_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a version 1 or 2 manifest with every field and setting of the current version."""
    if stored["format_version"] == 1:
        added_fields = {
            "run_id": digest(stored),  # the value by which probe.json names a version 1 run
            "lineage": [],
            "defaults_version": 1,
            "reason": "",
            "model_hash": None,
            "encoders": {},
            "gpus": 1,
            "start_lora": None,
        }
        stored = added_fields | stored
    defaults = DEFAULTS[stored["defaults_version"]]
    return stored | {"settings": {key: defaults[key] for key in VALUE_DEFAULTS} | stored["settings"]}


def to_version_1_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Omit what version 1 omitted from `Settings.definition()`. Stored keys were hashed from this form."""
    always_stored = list(VALUE_DEFAULTS)[: list(VALUE_DEFAULTS).index("guidance") + 1]
    return {key: value for key, value in values.items() if key in always_stored or value != VALUE_DEFAULTS[key]}
