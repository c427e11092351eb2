"""The alpha that diffusers and peft store outside a LoRA's tensors."""

import math
import re
from dataclasses import dataclass
from typing import Any

from ..files import read_text
from .header import Header, parse_json

METADATA_KEY = "lora_adapter_metadata"
PEFT_WEIGHTS_NAME, PEFT_CONFIG_NAME = "adapter_model.safetensors", "adapter_config.json"
MAX_REPETITIONS = 3
"""In one key of `alpha_pattern`. Each is a regular expression, and matching must not take exponential time."""


@dataclass(frozen=True)
class PeftScale:
    alpha: float
    alpha_pattern: dict[str, float]
    use_rslora: bool

    def get_scale(self, module_name: str, rank: int) -> float:
        overrides = (alpha for key, alpha in self.alpha_pattern.items() if re.match(rf"(.*\.)?({key})$", module_name))
        return next(overrides, self.alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def _parse_alpha(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"alpha is {value}")
    return float(value)


def read_peft_scale(header: Header) -> PeftScale | None:
    """Return None if the file records no alpha. Raise ValueError if the record is invalid."""
    text = header.metadata.get(METADATA_KEY)
    config_path = header.path.with_name(PEFT_CONFIG_NAME)
    if not text and header.path.name == PEFT_WEIGHTS_NAME and config_path.is_file():
        text = read_text(config_path)
    if not text:
        return None
    try:
        config = {key.removeprefix("transformer."): value for key, value in parse_json(text).items()}
        if "lora_alpha" not in config:
            return None
        alpha_pattern = {key: _parse_alpha(alpha) for key, alpha in (config.get("alpha_pattern") or {}).items()}
        for key in alpha_pattern:
            if re.search(r"\)[*+{]", key) or len(re.findall(r"[*+?{(]", key)) > MAX_REPETITIONS:
                raise ValueError(f"the alpha_pattern {key[:80]!r} is too complex")
            re.compile(f"({key})")
        return PeftScale(_parse_alpha(config["lora_alpha"]), alpha_pattern, bool(config.get("use_rslora")))
    except (TypeError, AttributeError, OverflowError, RecursionError, re.error) as error:
        raise ValueError(str(error)) from error
