"""Validate a run from headers and settings, before any model loads. The CLI and the nodes both call this."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from .claims import plan_run, validate_checkpoints
from .data.samples import Sample
from .errors import UserError
from .memory.estimate import GIB, Room, Workload
from .memory.plan import Planner
from .memory.room import compute_dtype
from .ranks.joining import devices_for
from .settings import Settings
from .train.acceleration import choose_device
from .train.job import count_active_gpus
from .train.optimizer import STATE_COPIES, require_optimizer
from .weights.adaptation import Adaptation
from .weights.architecture import PIXELS_PER_TOKEN
from .weights.base import BaseFile
from .weights.lora_reader import read_lora
from .weights.selection import chosen_matrices


class ProblemList:
    """Collects the UserErrors of independent checks, so that one message reports them all."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if str(error) not in self.messages:
                self.messages.append(str(error))

    def raise_if_any(self) -> None:
        if len(self.messages) == 1:
            raise UserError(self.messages[0])
        if self.messages:
            lines = [f"{index}. {message}" for index, message in enumerate(self.messages, 1)]
            raise UserError("\n".join([f"The run has {len(lines)} problems:", *lines]))


def validate_run(
    problems: ProblemList,
    directory: Path,
    settings: Settings,
    base: BaseFile | None,
    samples: Sequence[Sample],
    will_train: bool,
    starts_ranks: bool = True,
) -> None:
    """Add the run's problems to `problems`. Checks are skipped that need a `base` or `samples` that are missing.

    Without `will_train`, and for a finished run, this machine's packages, device and memory do not matter.
    Without `starts_ranks`, as under torchrun, the `gpus` setting does not matter.
    """
    step_settings = settings
    adaptation = None
    if settings.start_lora:
        with problems.collect():
            if not Path(settings.start_lora).is_file():
                raise UserError(f"start_lora {settings.start_lora} does not exist. Correct the path, or clear it.")
            if base:
                read_lora(Path(settings.start_lora), base.architecture)
    if base:
        with problems.collect():
            chosen_matrices(base.architecture, settings.layers, settings.blocks)
            if not settings.start_lora or Path(settings.start_lora).is_file():
                adaptation = Adaptation.of(settings, base.architecture)
    if base and samples and not problems.messages:
        with problems.collect():
            plan = plan_run(directory, settings, base, samples)
            if plan.is_existing:
                will_train = will_train and plan.step < settings.steps
                step_settings = plan.run.as_begun(settings)
                validate_checkpoints(plan.run)
    if not will_train:
        return
    with problems.collect():
        require_optimizer(settings)
    with problems.collect():
        device = _validate_device(settings)
        if base and adaptation and samples:
            _validate_memory(settings, base, samples, adaptation, device)
    if starts_ranks and samples and settings.gpus > 1:
        with problems.collect():
            devices_for(settings.device, count_active_gpus(settings.gpus, step_settings, samples))


def _validate_device(settings: Settings) -> torch.device:
    """A GPU is only counted, not used: its first use would take memory from the worker for good."""
    device = choose_device(settings.device, claim=False)
    if device.type != "cuda":
        return choose_device(settings.device)
    device_count = torch.cuda.device_count()
    if (device.index or 0) >= device_count:
        raise UserError(f"device {settings.device!r} cannot be used (torch sees {device_count} GPUs). Set it to auto.")
    return device


def _validate_memory(
    settings: Settings, base: BaseFile, samples: Sequence[Sample], adaptation: Adaptation, device: torch.device
) -> None:
    """Reject a run whose smallest estimate exceeds all installed memory. The worker plans against the free memory."""
    ram_bytes = psutil.virtual_memory().total
    vram_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else ram_bytes
    if settings.vram:
        vram_bytes = min(vram_bytes, int(settings.vram * GIB))
    budget = Room(vram_bytes, ram_bytes, shared=device.type == "cpu", float_bytes=compute_dtype(device).itemsize)
    workload = Workload(
        base.architecture,
        settings.rank,
        settings.batch_size,
        max(sample.width * sample.height // PIXELS_PER_TOKEN**2 + sample.reference_tokens for sample in samples),
        adaptation=adaptation,
        state_copies=STATE_COPIES[settings.optimizer] + bool(settings.ema),
        has_adamw=settings.optimizer == "adamw",
    )
    planner = Planner(workload, budget, base.storages(settings.quantization), base.stored_as, settings.memory_plan)
    if not planner.choose():
        raise UserError(planner.refusal(base.storages()))
