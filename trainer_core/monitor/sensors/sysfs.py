"""AMD under Linux: the files of the amdgpu driver."""

from contextlib import suppress
from pathlib import Path

from ..card import Card
from . import Readings

PCI_DEVICES = "/sys/bus/pci/devices"


def _value(path: Path | None, unit: float = 1) -> float | None:
    with suppress(OSError, ValueError):  # a sleeping card refuses some reads
        return None if path is None else round(int(path.read_text()) / unit)
    return None


class Sysfs:
    def __init__(self, card: Card, devices: str) -> None:
        found = [path.parent for path in Path(devices).glob(f"{card.pci or '*'}/gpu_busy_percent")]
        if len(found) != 1:
            raise LookupError(f"sysfs lists {len(found)} cards that could be it")
        self._folder, self._integrated = found[0], card.integrated
        self._hwmon = min(self._folder.glob("hwmon/hwmon*"), default=self._folder / "hwmon")
        labels = {path.read_text().strip(): path.name[: -len("_label")] for path in self._hwmon.glob("temp*_label")}
        self._temperature = labels.get("junction", "temp1")

    def read(self) -> Readings:
        folder, hwmon = self._folder, self._hwmon
        # An APU has no memory activity to report, and works in system RAM by design.
        has_own_memory = not self._integrated and (folder / "mem_busy_percent").exists()
        return {
            "power_w": _value(hwmon / "power1_average", 1e6) or _value(hwmon / "power1_input", 1e6) or None,
            "power_limit_w": _value(hwmon / "power1_cap", 1e6) or None,
            "clock_mhz": _value(hwmon / "freq1_input", 1e6),
            "load_pct": _value(folder / "gpu_busy_percent"),
            "memory_load_pct": _value(folder / "mem_busy_percent"),
            "temp_c": _value(hwmon / f"{self._temperature}_input", 1e3),
            "temp_limit_c": _value(hwmon / f"{self._temperature}_crit", 1e3) or None,
            "spill_mib": _value(folder / "mem_info_gtt_used" if has_own_memory else None, 2**20),
        }

    def close(self) -> None:
        """Nothing is held open."""
