"""AMD under Windows: the AMD Display Library, which comes with the driver."""

import ctypes
from ctypes import POINTER, byref, c_char, c_int, c_uint, c_void_p
from typing import Any

from ..card import Card, pci_address
from . import Readings

CLOCK, EDGE_TEMPERATURE, LOAD, MEMORY_LOAD, CHIP_POWER, HOT_SPOT, THROTTLING, BOARD_POWER = 1, 8, 19, 20, 23, 27, 35, 73
THERMAL_BIT = 2
LOG_EVERY_MS = 1000
Text = c_char * 256


class AdapterInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_int),
        ("index", c_int),
        ("udid", Text),
        ("bus", c_int),
        ("device", c_int),
        ("function", c_int),
        ("vendor", c_int),
        ("name", Text),
        ("display_name", Text),
        ("present", c_int),
        ("exists", c_int),
        ("driver_path", Text),
        ("driver_path_extension", Text),
        ("pnp", Text),
        ("display_index", c_int),
    )


class SensorValue(ctypes.Structure):
    _fields_ = (("supported", c_int), ("value", c_int))


class SensorValues(ctypes.Structure):
    _fields_ = (("size", c_int), ("sensors", SensorValue * 256))


class Adl:
    def __init__(self, card: Card, library: str) -> None:
        self._library, self._context = ctypes.CDLL(library), c_void_p()
        self._allocated: list[ctypes.Array[c_char]] = []
        self._allocate = ctypes.CFUNCTYPE(c_void_p, c_int)(self._new_memory)  # ADL keeps the pointer
        if self._library.ADL2_Main_Control_Create(self._allocate, 1, byref(self._context)) < 0:
            raise OSError("ADL did not start")
        self._adapter = self._find(card)
        self._shared = self._start_shared_log()

    def _new_memory(self, size: int) -> int:
        self._allocated.append(memory := ctypes.create_string_buffer(size))
        return ctypes.addressof(memory)

    def _call(self, name: str, *arguments: Any) -> bool:
        """Whether it worked. An older driver lacks the newer functions."""
        function = getattr(self._library, f"ADL2_{name}", None)
        return function is not None and function(self._context, *arguments) >= 0

    def _find(self, card: Card) -> int:
        count = c_int()
        self._call("Adapter_NumberOfAdapters_Get", byref(count))
        adapters = (AdapterInfo * count.value)()
        self._call("Adapter_AdapterInfo_Get", adapters, ctypes.sizeof(adapters))
        # A card is listed once for each of its outputs. Its vendor is given in decimal, and at times negative.
        found: dict[str, int] = {}
        for adapter in adapters:
            address = pci_address(0, adapter.bus, adapter.device)
            is_it = (
                address[4:] == card.pci[4:] if card.pci else adapter.name.decode(errors="replace").strip() == card.name
            )
            if is_it and (abs(adapter.vendor) == 1002 or b"VEN_1002" in adapter.udid):
                found.setdefault(address, adapter.index)
        if len(found) != 1:
            raise LookupError(f"ADL lists {len(found)} cards that could be it")
        return found.popitem()[1]

    def _start_shared_log(self) -> tuple[Any, ...] | None:
        """The successor of QueryPMLogData, which AMD calls inefficient. Returns the arguments for reading it."""
        supported, count, handle, kinds, memory = c_int(), c_int(), c_uint(), POINTER(c_int)(), c_void_p()
        log, adapter = "Overdrive8_PMLog_ShareMemory", self._adapter
        started = (
            self._call(f"{log}_Support", adapter, byref(supported), 0)
            and supported.value > 0
            and self._call("Device_PMLog_Device_Create", adapter, byref(handle))
            and self._call("Overdrive8_PMLogSenorType_Support_Get", adapter, byref(count), byref(kinds))  # sic
            and self._call(f"{log}_Start", adapter, LOG_EVERY_MS, -1, None, byref(handle), byref(memory), 0)
        )
        self._handle = handle
        return (count, kinds, byref(memory)) if started else None

    def read(self) -> Readings:
        out = SensorValues()
        if not self._shared or not self._call(
            "Overdrive8_PMLog_ShareMemory_Read", self._adapter, *self._shared, byref(out)
        ):
            out = SensorValues()
            if not self._call("New_QueryPMLogData_Get", self._adapter, byref(out)):
                return {}

        def first(*indices: int) -> int | None:
            return next((out.sensors[index].value for index in indices if out.sensors[index].supported), None)

        throttling = first(THROTTLING)
        return {
            "power_w": first(BOARD_POWER, CHIP_POWER) or None,  # from RX 7000 on, only the first is valid
            "clock_mhz": first(CLOCK),
            "load_pct": first(LOAD),
            "memory_load_pct": first(MEMORY_LOAD),
            "temp_c": first(HOT_SPOT, EDGE_TEMPERATURE),
            "throttled": None if throttling is None else bool(throttling & THERMAL_BIT),
        }

    def close(self) -> None:
        if self._shared:
            self._call("Overdrive8_PMLog_ShareMemory_Stop", self._adapter, byref(self._handle))
        if self._handle:
            self._call("Device_PMLog_Device_Destroy", self._handle)
        self._call("Main_Control_Destroy")
