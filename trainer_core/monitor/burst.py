"""The burst process: large bf16 products, which bring a stalled Radeon back to speed. It must be a fresh process."""

import threading
import time
from collections.abc import Callable

import torch

from ..events import new_event, to_line
from ..train.product_rate import least_healthy_rate, product_rate

WIDENING = 3
"""6144 x 6144 by 6144 x 18432 is the one shape that is known to cure."""


def main(write: Callable[[bytes], object], stop: threading.Event, device: str, seconds: float, report_s: float) -> None:
    # It has the environment of the process that it helps, so the same name means the same card.
    card, started = torch.device(device), None
    least = least_healthy_rate(card) if card.type == "cuda" else 0.0
    while not stop.is_set() and (started is None or time.monotonic() - started < seconds):
        rate = product_rate(card, 0 if started is None else report_s, WIDENING)
        write(to_line(new_event("rate", tflops=rate / 1e12, least_tflops=least / 1e12)))
        started = started or time.monotonic()
