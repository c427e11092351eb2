"""What facts about a machine mean, and what to do. Nothing here looks at the machine itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .cards import Card

EVICTING_DRIVERS = (32, 0, 31007, 1017), (32, 0, 32015, 2008)
"""From the first up to the second, AMD's Windows drivers move an idle program's VRAM to RAM (ROCm/TheRock#7221)."""
GET_ROCM = "Install the ROCm build of torch into this Python, as ComfyUI's README describes for AMD cards."
GET_CUDA = "Install the CUDA build of torch into this Python, as ComfyUI's README describes for NVIDIA cards."


@dataclass(frozen=True)
class Finding:
    topic: str
    level: Literal["ok", "warning", "problem"]
    message: str

    def line(self) -> str:
        return f"{self.level.upper():7} {self.topic}: {self.message}"


def torch_build(version: str, build: str, sees_gpu: bool, cards: Sequence[Card]) -> Finding:
    """`build` is ROCm, CUDA or CPU."""
    vendors, have = {card.vendor for card in cards}, f"torch {version} is a {build} build"
    if sees_gpu:
        return Finding("torch", "ok", f"{have} and sees a GPU.")
    if not cards:
        return Finding("torch", "problem", f"{have}, and no AMD or NVIDIA GPU was found. Only the demo is practical.")
    if {"ROCm": "AMD", "CUDA": "NVIDIA"}.get(build) in vendors:
        fix = "Update the driver, and check CUDA_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES."
        return Finding("torch", "problem", f"{have} but cannot reach the GPU. {fix}")
    # Beside an NVIDIA card, an AMD one is mostly the processor's own.
    card = max(cards, key=lambda card: card.vendor == "NVIDIA")
    fix = GET_CUDA if card.vendor == "NVIDIA" else GET_ROCM
    return Finding(
        "torch", "problem", f"{have}, which cannot use the {card.name}: training would run on the CPU. {fix}"
    )


def gpu_target(target: str, built_for: Sequence[str]) -> Finding:
    """`target` is like gfx1100 or sm_89."""
    if target.startswith("gfx"):
        if any(name.partition(":")[0] == target for name in built_for):
            return Finding("target", "ok", f"torch has kernels for {target}.")
        return Finding("target", "warning", f"torch lists no kernels for {target}. Install a ROCm build made for it.")
    numbers = [(name.startswith("compute"), int(re.sub(r"\D", "", name))) for name in built_for]
    number = int(re.sub(r"\D", "", target))
    if not any(built <= number and (is_ptx or built // 10 == number // 10) for is_ptx, built in numbers):
        return Finding("target", "problem", f"torch has no kernels for {target}. Install a CUDA build made for it.")
    if number < 80:
        return Finding("target", "warning", f"{target} has no bf16 hardware, so training will be very slow.")
    return Finding("target", "ok", f"torch has kernels for {target}.")


def driver(card: Card) -> Finding:
    version = tuple(map(int, re.findall(r"\d+", card.driver)))
    if card.vendor == "AMD" and EVICTING_DRIVERS[0] <= version < EVICTING_DRIVERS[1]:
        harm = "is reported to move an idle program's VRAM to RAM, which slows it many times"
        return Finding("driver", "warning", f"{card.name}: {card.driver} {harm}. Update to Adrenalin 26.9.2 or later.")
    return Finding("driver", "ok", f"{card.name}: no known fault{f' in {card.driver}' * bool(card.driver)}.")


def allocator(options: str, build: str) -> Finding:
    if build == "ROCm" and "expandable_segments:True" in options:
        risk = "is reported to corrupt memory on some Radeons. Remove it if the loss turns NaN"
        return Finding("allocator", "warning", f"expandable_segments {risk}.")
    return Finding("allocator", "ok", f"Training runs with {options or 'the default settings'}.")


def amount(topic: str, gib: float, wanted: float, what: str, fix: str) -> Finding:
    enough = gib >= wanted
    return Finding(topic, "ok" if enough else "warning", f"{gib:.1f} GiB {what}." + ("" if enough else f" {fix}"))
