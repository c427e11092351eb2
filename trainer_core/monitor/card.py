"""The device that a process computes on, and what may be done about its stalls."""

import sys
from dataclasses import dataclass

from ..settings import Settings

BURST_BYTES = 2**30
"""504 MiB of matrices, and as much again for a second process's context and its BLAS workspace."""


@dataclass(frozen=True)
class Card:
    device: str
    """torch's name for it. Sensors number the cards differently, so they go by `pci`."""
    name: str = "CPU"
    vendor: str = ""
    """AMD or NVIDIA."""
    pci: str = ""
    """Like 0000:03:00.0, if torch knows it."""
    integrated: bool = False
    system: str = sys.platform

    @property
    def is_cpu(self) -> bool:
        return self.device.startswith("cpu")

    @property
    def is_stall_prone(self) -> bool:
        return self.vendor == "AMD" and self.system == "win32" and not self.integrated


def pci_address(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}.0"


def rescues(card: Card, settings: Settings) -> bool:
    return card.is_stall_prone if settings.rescue == "auto" else settings.rescue == "on"


def prevents(card: Card, settings: Settings, has_stalled: bool) -> bool:
    """A second process on the card can itself set off the stall, so a card that has never stalled is left alone."""
    if settings.preventive_bursts == "auto":
        return has_stalled and rescues(card, settings)
    return settings.preventive_bursts == "on"


def burst_room(card: Card, settings: Settings) -> int:
    """The bytes of VRAM to leave free."""
    return BURST_BYTES * (rescues(card, settings) or prevents(card, settings, has_stalled=True))
