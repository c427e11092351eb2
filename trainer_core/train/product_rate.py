"""How fast the card multiplies right now."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from ..memory.room import compute_dtype

HEALTHY_PER_PROCESSOR = 0.35e12
"""FLOP/s. An RX 7900 XTX gives 1.6e12 a multiprocessor, and 0.23e12 at most when stalled. An RTX 3060 has 0.9e12."""
HEALTH_TRIES = 6


def rate_of(multiply: Callable[[], Tensor], flops: int, seconds: float) -> float:
    """Operations a second, over so many seconds or four products at the least."""
    count, started = -1, 0.0
    while count < 1 or time.perf_counter() - started < seconds:
        for _ in range(3):
            multiply()
        multiply()[0, 0].item()
        if (count := count + 1) == 0:  # the first round loads the kernels
            started = time.perf_counter()
    return 4 * count * flops / (time.perf_counter() - started)


def product_rate(device: torch.device, seconds: float, widening: int = 1) -> float:
    """Floating-point operations a second in large matrix products."""
    side = 1024 if device.type == "cpu" else 6144
    widths = side, side * widening, side * widening
    a, b, out = (torch.randn(side, width, dtype=compute_dtype(device), device=device) for width in widths)
    return rate_of(lambda: torch.mm(a, b, out=out), 2 * side**3 * widening, seconds)


def least_healthy_rate(device: torch.device) -> float:
    """A card that has bf16 units and multiplies more slowly than this is stalled, or busy with something else."""
    return float(HEALTHY_PER_PROCESSOR * torch.cuda.get_device_properties(device).multi_processor_count)


def is_healthy(device: torch.device) -> bool:
    """Gives an idle card some seconds to raise its clocks."""
    return any(product_rate(device, 0.5) >= least_healthy_rate(device) for _ in range(HEALTH_TRIES))
