"""What travels between our nodes. None of it holds a model, since ComfyUI keeps every output in RAM."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from comfy_api.latest import io
from torch import Tensor

from ..trainer_core.data.cache import CachePlan, Encoder
from ..trainer_core.data.dataset import Dataset
from ..trainer_core.data.samples import Sample
from ..trainer_core.previews.settings import PreviewSettings
from ..trainer_core.settings import Settings
from ..trainer_core.weights.base import BaseFile
from .model_source import ModelSource
from .references import Reference

DatasetSocket = io.Custom("FLUX2_DATASET")
BaseSocket = io.Custom("FLUX2_BASE_MODEL")
EncodersSocket = io.Custom("FLUX2_ENCODERS")
CacheSocket = io.Custom("FLUX2_CACHE")
RunSocket = io.Custom("FLUX2_RUN")
PreviewsSocket = io.Custom("FLUX2_PREVIEWS")
MonitorSocket = io.Custom("FLUX2_MONITOR")
LoraSocket = io.Custom("LORA_MODEL")


@dataclass(frozen=True)
class ScannedDataset:
    settings: Settings
    dataset: Dataset
    imported_values: dict[str, Any] = field(default_factory=dict)
    """Settings from Import Config, which replace the widgets of Cache and Train."""
    new_run_error: str = ""
    """Why the current dataset rules reject it, if it was read under the rules of an existing run instead."""
    is_imported: bool = False


@dataclass(frozen=True)
class ChosenBase:
    file: BaseFile
    quantization: str


@dataclass(frozen=True)
class Encoders:
    text: Encoder[str]
    vae: Encoder[Tensor]
    context: int
    """How wide the text embeddings will be."""
    load_vae: Callable[[torch.device | None], Any]
    """For decoding, on that device or on ComfyUI's choice."""


@dataclass(frozen=True)
class CachedDataset:
    settings: Settings
    samples: list[Sample]
    text_identity: str
    """Of the encoder, which with a prompt names its entry."""
    imported_values: dict[str, Any] = field(default_factory=dict)
    """Settings from Import Config, which replace the widgets of Cache and Train."""
    explicit_keys: frozenset[str] = frozenset()
    """The settings that the nodes upstream have set. For an existing run, the others take that run's defaults."""
    encoders: dict[str, str] = field(default_factory=dict)
    """The identities of `text_encoder` and `vae`."""
    build_plan: Callable[[Settings], CachePlan] | None = None
    """Scans the datasets again under other settings."""
    new_run_error: str = ""
    """As in `ScannedDataset`."""


@dataclass(frozen=True)
class Previews:
    settings: PreviewSettings
    encoders: Encoders
    model: ModelSource | None
    """None stands for the file that a run was trained on."""
    references: list[Reference]
