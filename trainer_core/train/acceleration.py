"""Choose the device, and turn on Triton and compiling where they work."""

import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch

from ..errors import UserError, first_line
from ..model.by_hand import FUSED
from ..model.regions import compile_regions
from ..settings import Settings
from ..weights.formats import FLOATS
from ..weights.frozen import Weight
from ..weights.random_weights import random_weight
from .learner import Learner, failure_of

TRITON_DEVICE = "cuda"
"""ROCm's cards go by this name too."""
TRITON_PACKAGE = "triton-windows" if sys.platform == "win32" else "triton"


def choose_device(name: str, claim: bool = True) -> torch.device:
    """Without `claim` it only reads the name, since the first use of a GPU takes some of its memory for good."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
        if not claim:
            return device
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"device {name!r} cannot be used ({first_line(error)}). Set it to auto.") from error
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # Triton launches on the current device
    return device


def use_triton(weights: Iterable[Weight], device: torch.device, dtype: torch.dtype) -> None:
    """Give matrices their Triton decoders, once each has matched its torch twin here. Raises if one fails."""
    from ..weights.kernels import KERNELS

    matrices = [weight for weight in weights if len(weight.shape) == 2]
    # qint4 is tried in any case, since a model of plain floats would not show whether Triton works.
    for format in {weight.format for weight in matrices} - set(FLOATS) or {"qint4"}:
        trial = random_weight(format, (256, 512), device)
        expected = trial.unpack(dtype)
        trial.kernel = KERNELS[format]
        torch.testing.assert_close(trial.unpack(dtype), expected)
    for weight in matrices:
        weight.kernel = KERNELS[weight.format]


def start_triton(learner: Learner) -> str:
    """Turn Triton on if the settings allow it. Says what went wrong, if anything did."""
    model = learner.model
    if model.device.type != TRITON_DEVICE or not learner.settings.triton:
        return ""
    failure = failure_of(lambda: use_triton(model.weights.values(), model.device, model.dtype))
    learner.has_triton = not failure
    if learner.has_triton and supports_fused_blocks(model.device, learner.settings):
        learner.regions = FUSED
        learner.take(learner.shortcuts)
    return failure and f" Triton is missing or failed, which costs speed. {get_triton_advice()} {failure}"


def supports_fused_blocks(device: torch.device, settings: Settings) -> bool:
    """They multiply LoRA factors in bf16 inside every kernel, which is slow without bf16 matrix units."""
    if settings.adapter != "lora" or settings.compile == "on":
        return False
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return not properties.gcnArchName.startswith("gfx10")
    return bool(properties.major >= 8)


def supports_cuda_graphs(device: torch.device, settings: Settings, gpu_count: int) -> bool:
    """Graphs are unverified on ROCm and with several GPUs."""
    return device.type == "cuda" and not torch.version.hip and gpu_count == 1 and settings.compile != "off"


def get_triton_advice() -> str:
    """Triton compiles a small C module against Python's headers, which ComfyUI portable does not ship."""
    advice = f"Install the {TRITON_PACKAGE} package that matches your torch."
    if Path(sysconfig.get_path("include"), "Python.h").exists():
        return advice
    version = sysconfig.get_python_version()
    if sys.platform == "win32":
        return (
            f"{advice} It also needs Python.h, which this Python lacks: copy the include and libs directories of a "
            f"Python {version} installation beside python.exe (python_embeded in ComfyUI portable)."
        )
    return f"{advice} It also needs Python.h, which this Python lacks: install python{version}-dev or its equivalent."


def start_compiling(learner: Learner, pictures: int) -> str:
    """Compile for the shapes that the learner's shortcuts and plan give. Says what went wrong, if anything did."""

    def compile_learner() -> None:
        settings, at_once, ranks = learner.settings, learner.plan.micro_batch, learner.planner.work.ranks
        counts = pictures, settings.batch_size * settings.gpus
        uneven = at_once > 1 and any(count % (at_once * ranks) for count in counts)
        learner.regions = compile_regions(mixed_shapes=learner.planner.work.mixed_shapes or uneven)

    if learner.regions is FUSED:
        return ""
    wanted = learner.settings.compile == "on" or (learner.settings.compile == "auto" and learner.has_triton)
    return f" Compiling is not possible here. {refusal}" if wanted and (refusal := failure_of(compile_learner)) else ""


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type.upper()}"


def describe_acceleration(learner: Learner) -> str:
    parts = ["Triton unpacking" if learner.has_triton else "torch unpacking"]
    if learner.regions is FUSED:
        parts.append("fused Triton blocks")
    else:
        parts.append("compiled" if learner.compiled else "not compiled")
    if learner.can_use_graphs:
        parts.append("CUDA graphs")
    return f"Training on {device_name(learner.model.device)}: {', '.join(parts)}."


def eight_bit_products(learner: Learner) -> list[str]:
    """Those that the card has faster units for. Without Triton, rounding the operands costs more than they save."""
    if not learner.has_triton:
        return []
    card = torch.cuda.get_device_properties(learner.model.device)
    if torch.version.hip:  # RDNA 3 multiplies int8 no faster than bf16, and RDNA 2 crashes on it
        return [] if card.gcnArchName.startswith(("gfx10", "gfx11")) else ["fp8", "int8"]
    return ["fp8", "int8"] if (card.major, card.minor) >= (8, 9) else ["int8"]
