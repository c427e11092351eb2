"""What this machine has free, and the cap that keeps the driver from spilling into RAM."""

import os

import psutil
import pynvml
import torch

from .estimate import GIB, Room

VRAM_RESERVE = 3 * GIB // 4
"""For the kernels that load later, and for the desktop."""
UNSEEN_RESERVE = GIB
"""ROCm on Windows reports memory as free that other programs hold."""
RAM_RESERVE = 2 * GIB


def is_rocm_on_windows() -> bool:
    return bool(torch.version.hip) and os.name == "nt"


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def get_free_vram(device: torch.device) -> int:
    """On NVIDIA under Windows, CUDA counts other programs' VRAM as free, since the driver could evict it."""
    free_bytes = torch.cuda.mem_get_info(device)[0]
    if torch.version.hip:
        return free_bytes
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        return min(free_bytes, int(pynvml.nvmlDeviceGetMemoryInfo(handle).free))
    except pynvml.NVMLError:  # no NVML, a MIG slice, or unified memory
        return free_bytes


def measure_room(device: torch.device, limit_gib: float, left_free: int = 0) -> Room:
    memory = psutil.virtual_memory()
    vram = ram = max(memory.available - RAM_RESERVE, memory.available // 2)
    shared = True
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = get_free_vram(device)
        total = torch.cuda.mem_get_info(device)[1]
        # An APU with more memory than the system sees has had it set aside in the firmware.
        shared = bool(getattr(torch.cuda.get_device_properties(device), "is_integrated", 0)) and total <= memory.total
        if shared and not torch.version.hip:  # NVIDIA's unified machines count the file cache as taken
            free = memory.available
        vram = max(0, free - left_free - VRAM_RESERVE - UNSEEN_RESERVE * is_rocm_on_windows())
    if limit_gib:
        vram = min(vram, int(limit_gib * GIB))
    # Copies on a second stream have deadlocked ROCm on Windows.
    overlap = device.type == "cuda" and not is_rocm_on_windows()
    return Room(vram, ram, shared, overlap, float_bytes=compute_dtype(device).itemsize)


def reserved_vram(device: torch.device) -> int | None:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else None


def commit_warning(needed: int) -> str | None:
    """Windows may count what is on the GPU against RAM and pagefile too. Only a warning, as a pagefile can grow."""
    if os.name != "nt":
        return None
    try:
        free = psutil.virtual_memory().available + psutil.swap_memory().free
    except (RuntimeError, OSError):  # psutil reads the pagefile from performance counters, which can be disabled
        return None
    if needed <= free:
        return None
    return (
        f"Windows may need {needed / GIB:.0f} GiB of free RAM and pagefile for this run, and has {free / GIB:.0f}. "
        "If loading fails, close other programs or let Windows manage the pagefile."
    )


def cap_allocator(device: torch.device, room: Room) -> None:
    """Past the cap torch raises. Windows' drivers would go on in system RAM, tens of times slower."""
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, room.vram / torch.cuda.mem_get_info(device)[1]))
