"""NVIDIA: the management library that comes with the driver."""

from collections.abc import Callable
from typing import Any

import pynvml

from ..card import Card
from . import Readings, busiest_other

THERMAL_REASONS = 0x20 | 0x40
"""Slowdown by the driver and by the hardware. Being held at the power limit is normal."""


class Nvml:
    def __init__(self, card: Card, pid: int) -> None:
        pynvml.nvmlInit()
        if card.pci:
            self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(f"0000{card.pci}".upper())
        else:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            if len(found := [each for each in handles if pynvml.nvmlDeviceGetName(each) == card.name]) != 1:
                raise LookupError(f"NVML lists {len(found)} cards that could be it")
            self._handle = found[0]
        self._pid, self._has_seen_pid, self._seen_until = pid, False, 0

    def _get(self, names: str, *arguments: Any, then: Callable[[Any], Any] = lambda value: value) -> Any:
        """From the first of the functions that this binding, driver and card have."""
        for name in names.split():
            try:
                return then(getattr(pynvml, f"nvmlDeviceGet{name}")(self._handle, *arguments))
            except (pynvml.NVMLError, AttributeError):
                continue
        return None

    def read(self) -> Readings:
        def watts(milliwatts: int) -> int:
            return round(milliwatts / 1000)

        loads = self._get("UtilizationRates")
        reasons = self._get("CurrentClocksEventReasons CurrentClocksThrottleReasons")
        return {
            "power_w": self._get("PowerUsage", then=watts),
            "power_limit_w": self._get("EnforcedPowerLimit", then=watts),
            "clock_mhz": self._get("ClockInfo", pynvml.NVML_CLOCK_SM),
            "load_pct": None if loads is None else loads.gpu,
            "memory_load_pct": None if loads is None else loads.memory,
            "temp_c": self._get("TemperatureV Temperature", pynvml.NVML_TEMPERATURE_GPU),
            "throttled": None if reasons is None else bool(reasons & THERMAL_REASONS),
            **self._others(),
        }

    def _others(self) -> Readings:
        samples = [each for each in self._get("ProcessUtilization", self._seen_until) or [] if each.pid]
        self._seen_until = max((each.timeStamp for each in samples), default=self._seen_until)
        loads = {each.pid: each.smUtil for each in sorted(samples, key=lambda each: each.timeStamp)}
        # In a container the driver gives the host's pids, and our own process would pass for another.
        self._has_seen_pid |= self._pid in loads
        return busiest_other(loads, self._pid) if self._has_seen_pid and loads else {}

    def close(self) -> None:
        pynvml.nvmlShutdown()
