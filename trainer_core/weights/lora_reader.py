"""Read a LoRA of any supported layout. `start_lora`, the grid, Pick Checkpoint and rendering all use this."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .architecture import Architecture
from .lora_checksum import is_lora_intact
from .lora_files import LoraError, LoraModule, read_modules
from .tensor_files import read_tensor


@dataclass(frozen=True)
class Lora:
    tensors: dict[str, Tensor]
    """Under keys that ComfyUI reads."""
    is_converted: bool
    """If false, ComfyUI's own loader gives the same result from the file."""


def validate_checksum(path: Path) -> None:
    if not is_lora_intact(path):
        raise LoraError(path, "it is damaged, since its tensors do not match its SHA-256 checksum")


def read_module_tensors(module: LoraModule) -> dict[str, Tensor]:
    """Return the tensors by role. Raise LoraError if any is not finite."""
    tensors = {role: read_tensor(entry) for role, entry in module.entries.items()}
    for role, tensor in tensors.items():
        if not tensor.float().isfinite().all():
            raise LoraError(module.entries[role].path, f"it holds NaN or infinity in {module.target.layer}")
    return tensors


def read_lora(path: Path, architecture: Architecture | None) -> Lora:
    """Raise LoraError unless the file is intact, finite and fits `architecture`, or with None some FLUX.2 model."""
    modules = read_modules(path, architecture)
    validate_checksum(path)
    tensors: dict[str, Tensor] = {}
    for module in modules:
        name = module.target.comfyui_name
        tensors |= {f"{name}.{role}": tensor for role, tensor in read_module_tensors(module).items()}
        if module.alpha is not None:
            tensors[f"{name}.alpha"] = torch.tensor(module.alpha, dtype=torch.float32)
    return Lora(tensors, any(module.needs_conversion for module in modules))
