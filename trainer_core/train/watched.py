"""What a computing process does for the stall monitor."""

import dataclasses
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from ..monitor import timing
from ..monitor.card import Card, burst_room, pci_address
from ..settings import Settings
from .channel import Channel
from .product_rate import least_healthy_rate, product_rate

RATE_TEST_S, FIRST_RATES, MOST_RATES = 0.2, 4, 30
RATED_DEVICE = "cuda"


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(str(device), device.type.upper())
    about = torch.cuda.get_device_properties(device)
    address = [getattr(about, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]  # not in torch 2.6
    return Card(
        str(device),
        about.name,
        "AMD" if torch.version.hip else "NVIDIA",
        "" if None in address else pci_address(*address),  # type: ignore[arg-type]
        bool(getattr(about, "is_integrated", 0)),
    )


def report_to_monitor(device: torch.device, settings: Settings, channel: Channel) -> int:
    """Name the card and this process to the watchdog. Returns the bytes of VRAM that the plan must leave to bursts."""
    card = card_of(device)
    # Our own pid, since on Windows a virtual environment's python.exe only launches the real one.
    channel.emit("device", card=dataclasses.asdict(card), pid=os.getpid(), message=f"Device: {card.name}")
    return burst_room(card, settings)


class RateCheck:
    """Shows a start that is stalled where the sensors cannot: the rate of this process's own products.

    Call it after loading and after each step. It measures the first few times, and then while the rate is too low.
    """

    def __init__(self, device: torch.device, channel: Channel, release_vram: Callable[[], None]) -> None:
        self._device = device
        self._channel = channel
        self._release_vram = release_vram
        self._count = 0
        self._was_slow = False

    def __call__(self) -> None:
        if self._device.type != RATED_DEVICE or self._count >= (MOST_RATES if self._was_slow else FIRST_RATES):
            return
        self._count += 1
        self._release_vram()
        with suppress(RuntimeError):  # no room for its 216 MiB
            rate, least = product_rate(self._device, RATE_TEST_S), least_healthy_rate(self._device)
            if rate < least:  # an idle card takes a moment to raise its clocks
                rate = max(rate, product_rate(self._device, RATE_TEST_S))
            self._was_slow = rate < least
            self._channel.send("rate", tflops=rate / 1e12, least_tflops=least / 1e12)


@contextmanager
def kept_awake(device: torch.device) -> Iterator[None]:
    """A tiny kernel now and then, so that a Radeon never idles with our weights on it, as in compiling or saving.

    After ten idle seconds some of AMD's Windows drivers move a program's VRAM to RAM (ROCm/TheRock#7221).
    """
    done = threading.Event()

    def beat() -> None:
        while not done.wait(timing.KEEP_AWAKE_S):
            with suppress(RuntimeError):  # a card that is full or gone is the step's to report
                pulse.add_(1).item()

    if not card_of(device).is_stall_prone:
        yield
        return
    pulse, thread = torch.zeros((), device=device), threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(timing.KEEP_AWAKE_S)
