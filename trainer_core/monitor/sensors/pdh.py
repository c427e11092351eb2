"""Any card under Windows: the performance counters for where a process's memory lies, and for who else computes."""

import ctypes
import re
from collections import defaultdict
from ctypes import POINTER, byref, c_double, c_uint32, c_void_p, c_wchar_p

from . import Readings, busiest_other

MEMORY = {
    "spill_mib": "Non Local Usage",
    "resident_mib": "Local Usage",
    "shared_mib": "Shared Usage",
    "dedicated_mib": "Dedicated Usage",
}
"""The first two are what lies in RAM and in VRAM. The others are only committed, and would miss an eviction."""
ENGINES = r"\GPU Engine(*)\Utilization Percentage"
AS_DOUBLE, NOT_CAPPED_AT_100 = 0x200, 0x8000
MORE_DATA = 0x800007D2
INSTANCE = re.compile(r"pid_(\d+)_luid_(0x[0-9a-f]+_0x[0-9a-f]+)_phys_\d+(?:$|.*engtype_.*(?:3d|comput|cuda|graphics))")
"""Memory, or an engine that competes with ours. A playing video keeps another one busy."""
SYSTEM_PID = 4
"""It does the paging, so it is busiest just when we spill."""


class Item(ctypes.Structure):
    _fields_ = (("name", c_wchar_p), ("status", c_uint32), ("value", c_double))


class Pdh:
    def __init__(self, pid: int, library: str) -> None:
        self._library, self._pid, self._query = ctypes.CDLL(library), pid, c_void_p()
        if self._library.PdhOpenQueryW(None, None, byref(self._query)):
            raise OSError("the performance counters did not open")
        self._memory = {field: self._add(rf"\GPU Process Memory(*)\{name}") for field, name in MEMORY.items()}
        self._engines = self._add(ENGINES)

    def _add(self, path: str) -> c_void_p:
        counter = c_void_p()
        self._library.PdhAddEnglishCounterW(self._query, path, None, byref(counter))
        return counter

    def _values(self, counter: c_void_p) -> list[tuple[int, str, float]]:
        """Each instance's process, adapter and value."""
        size, count, get = c_uint32(), c_uint32(), self._library.PdhGetFormattedCounterArrayW
        asked = counter, AS_DOUBLE | NOT_CAPPED_AT_100, byref(size), byref(count)
        if not counter or get(*asked, None) & 0xFFFFFFFF != MORE_DATA:
            return []
        if get(*asked, memory := ctypes.create_string_buffer(size.value)):
            return []
        items = [item for item in ctypes.cast(memory, POINTER(Item))[: count.value] if item.status in (0, 1)]
        named = [(INSTANCE.match(item.name.lower()), item.value) for item in items]
        return [(int(match[1]), match[2], value) for match, value in named if match]

    def read(self) -> Readings:
        if self._library.PdhCollectQueryData(self._query):
            return {}
        held: dict[str, dict[str, float]] = defaultdict(dict)
        for field, counter in self._memory.items():
            for pid, adapter, value in self._values(counter):
                if pid == self._pid:
                    held[adapter][field] = round(value / 2**20)
        if not held:
            return {}
        # torch does not know Windows' id of its card. It is the one where our process holds most.
        ours, loads = max(held, key=lambda adapter: sum(held[adapter].values())), dict[int, float]()
        for pid, adapter, value in self._values(self._engines):
            if adapter == ours and pid != SYSTEM_PID:
                loads[pid] = max(loads.get(pid, 0), value)
        return held[ours] | (busiest_other(loads, self._pid) if loads else {})

    def close(self) -> None:
        self._library.PdhCloseQuery(self._query)
