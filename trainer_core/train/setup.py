"""From settings to a learner on the device: plan, quantize if the plan says so, load."""

import dataclasses
import gc
import math
from collections.abc import Mapping, Sequence

import torch

from ..data.samples import Sample, entry_path
from ..errors import TrainerError, UserError
from ..memory.estimate import Plan, Room, Workload
from ..memory.plan import Planner
from ..memory.room import cap_allocator, commit_warning, compute_dtype, measure_room
from ..model.adapters import merge_frozen_tensors
from ..settings import Settings
from ..weights.adaptation import Adaptation
from ..weights.architecture import PIXELS_PER_TOKEN, TEXT_ROWS, Architecture, block_of, is_modulation
from ..weights.base import BaseFile
from ..weights.formats import FLOATS
from ..weights.frozen import Weight, load_weight
from ..weights.header import read_header
from ..weights.loading import Loader, load_weights
from ..weights.quantize import cached_quantized, quantized_path
from ..weights.stored import StoredWeight
from ..weights.tensor_files import CPU
from .acceleration import choose_device, device_name, supports_cuda_graphs
from .attention_check import get_attention_layouts, verify_attention_backends
from .channel import Channel
from .checkpoints import stored_quantization
from .crash_history import CrashHistory
from .learner import OUT_OF_MEMORY, Learner
from .optimizer import STATE_COPIES, require_optimizer
from .team import ALONE, Team
from .watched import report_to_monitor


def count_image_tokens(sample: Sample) -> int:
    return sample.width * sample.height // PIXELS_PER_TOKEN**2 + sample.reference_tokens


def workload_of(architecture: Architecture, settings: Settings, samples: Sequence[Sample], ranks: int = 1) -> Workload:
    buckets = {(sample.width, sample.height, sample.reference_tokens) for sample in samples}
    texts = {entry_path(settings.cache_path, key) for sample in samples for key in sample.texts}
    by_size = sorted(texts, key=lambda path: path.stat().st_size)
    shortest, longest = (read_header(path).entries["value"].shape[0] for path in (by_size[0], by_size[-1]))
    return Workload(
        architecture,
        settings.rank,
        math.ceil(settings.batch_size * settings.gpus / ranks),
        max(map(count_image_tokens, samples)),
        (shortest, longest),
        mixed_buckets=len(buckets) > 1 or longest > TEXT_ROWS,
        adaptation=Adaptation.of(settings, architecture),
        state_copies=STATE_COPIES[settings.optimizer] + bool(settings.ema),
        has_adamw=settings.optimizer == "adamw",
        ranks=ranks,
    )


def announce_plan(planner: Planner, plan: Plan, channel: Channel) -> None:
    channel.emit("plan", message=planner.describe(plan), peak_bytes=planner.peak(plan)[0], **dataclasses.asdict(plan))


def _select_attention_backends(
    device: torch.device, work: Workload, samples: Sequence[Sample], channel: Channel, team: Team
) -> bool:
    """Disable the backends that fail on this rank. Returns whether a fused backend remains."""
    layouts = get_attention_layouts(work, set(map(count_image_tokens, samples)))
    if device.type == "cuda" and team.rank == 0:  # only rank 0 has an event log
        history = CrashHistory(channel.run, device_name(device))
        crashed_backends = team.broadcast_names(sorted(history.get_crashed_trials()))
        report = verify_attention_backends(device, layouts, crashed_backends, history.record_trial)
        history.record_trial(None)
    else:
        report = verify_attention_backends(device, layouts, team.broadcast_names([]))
    if report.incorrect:
        channel.note(f"Disabled {' and '.join(report.incorrect)}: the results differ from the math backend's.")
    return bool(report.enabled)


def _planned(
    base: BaseFile, settings: Settings, work: Workload, room: Room, channel: Channel, team: Team
) -> tuple[Planner, Plan]:
    """A run keeps the storage that it has, even on another card, unless that cannot fit and the settings allow less."""
    allowed = base.storages(settings.quantization)
    cached = [each for each in allowed if each != "none" and quantized_path(base, each, settings.cache_path).exists()]
    if "qint4" in cached and "qint4_g64" not in cached:  # a slightly smaller error is not worth a second 19 GB
        allowed = [storage for storage in allowed if storage != "qint4_g64"]
    kept = stored_quantization(channel.run)
    room, choices = team.agree(room, [base.storages(kept), allowed] if kept else [allowed])
    for storages in choices:
        planner = Planner(work, room, storages, base.stored_as, settings.memory_plan)
        if plan := planner.choose():
            if kept and storages != choices[0]:
                channel.note(f"With quantization {kept} the run does not fit here, so it goes on with {plan.storage}.")
            return planner, plan
    raise UserError(planner.refusal(base.storages()))


def set_up(
    base: BaseFile,
    settings: Settings,
    samples: Sequence[Sample],
    channel: Channel,
    load: Loader = load_weight,
    team: Team = ALONE,
) -> Learner:
    require_optimizer(settings)
    device = choose_device(settings.device)
    burst_bytes = report_to_monitor(device, settings, channel)
    work = workload_of(base.architecture, settings, samples, team.size)
    work = dataclasses.replace(work, cuda_graphs=supports_cuda_graphs(device, settings, team.size))
    has_fused_attention = _select_attention_backends(device, work, samples, channel, team)
    room = dataclasses.replace(measure_room(device, settings.vram, burst_bytes), fused_attention=has_fused_attention)
    planner, plan = _planned(base, settings, work, room, channel, team)
    announce_plan(planner, plan, channel)
    if warning := commit_warning(sum(planner.peak(plan))):
        channel.note(warning)
    if plan.storage != "none":
        base = cached_quantized(base, plan.storage, settings.cache_path, device, channel.progress)
        torch.cuda.empty_cache()  # or the weights would be laid into the quantizer's leftover blocks
    cap_allocator(device, room)

    while True:
        try:
            return Learner(
                merge_frozen_tensors(_load(base.weights, plan, device, channel, load), planner.work.adapted),
                settings,
                planner,
                plan,
                compute_dtype(device),
                channel.note,
            )
        except torch.OutOfMemoryError as error:
            if not (leaner := planner.leaner(plan)):
                raise TrainerError(OUT_OF_MEMORY) from error
            plan = leaner
            channel.note("Out of memory while loading, so a leaner plan is tried.")
            announce_plan(planner, plan, channel)
        gc.collect()


def _load(
    stored: Mapping[str, StoredWeight], plan: Plan, device: torch.device, channel: Channel, load: Loader
) -> dict[str, Weight]:
    def device_of(layer: str) -> torch.device:
        is_streamed = block_of(layer) in plan.streamed and len(stored[layer].shape) == 2
        return CPU if is_streamed or is_modulation(layer) else device

    weights = load_weights(stored, device_of, channel.progress, load)
    for layer, weight in weights.items():
        if is_modulation(layer) and (weight.format not in FLOATS or device != CPU):
            weights[layer] = Weight.plain(weight.unpack(compute_dtype(device)))  # once, not at every step
    return weights
