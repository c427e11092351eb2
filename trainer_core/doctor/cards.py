"""The graphics cards that the system has, whatever torch can see."""

import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..monitor.sensors.sysfs import PCI_DEVICES

VENDORS = {0x1002: "AMD", 0x10DE: "NVIDIA"}
DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"


@dataclass(frozen=True)
class Card:
    vendor: str
    name: str
    driver: str = ""
    """Windows' version number of it."""


def linux_cards(devices: Path = Path(PCI_DEVICES)) -> list[Card]:
    cards = []
    for device in sorted(devices.glob("*")):
        with suppress(OSError, ValueError):
            vendor, kind = (int((device / name).read_text(), 16) for name in ("vendor", "class"))
            if vendor in VENDORS and kind >> 16 in (0x03, 0x12):  # display controllers, and accelerators
                cards.append(Card(VENDORS[vendor], f"{VENDORS[vendor]} GPU at {device.name}"))
    return cards


def windows_card(device_id: str, name: str, driver: str) -> list[Card]:
    match = re.search(r"ven_([0-9a-f]{4})", device_id.lower())
    vendor = match and VENDORS.get(int(match[1], 16))
    return [Card(vendor, name, driver)] if vendor else []


def installed_cards() -> list[Card]:
    if sys.platform != "win32":
        return linux_cards()
    import winreg

    cards = []
    for index in range(64):
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"{DISPLAY_ADAPTERS}\{index:04d}") as key:
            values = (winreg.QueryValueEx(key, name)[0] for name in ("MatchingDeviceId", "DriverDesc", "DriverVersion"))
            cards += windows_card(*values)
    return cards
