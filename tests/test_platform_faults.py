"""Failures of Windows, WSL2 and their drivers, injected where the libraries report them."""

import contextlib
import sysconfig
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch

from trainer_core.memory import room
from trainer_core.memory.estimate import GIB
from trainer_core.memory.pinning import try_pin_memory
from trainer_core.train import acceleration

CUDA = torch.device("cuda")


def test_commit_warning_is_skipped_without_performance_counters(monkeypatch):
    def raise_counter_error():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    monkeypatch.setattr(room, "os", SimpleNamespace(name="nt"))
    assert "pagefile" in room.commit_warning(10**6 * GIB)
    monkeypatch.setattr(psutil, "swap_memory", raise_counter_error)
    assert room.commit_warning(10**6 * GIB) is None


@pytest.mark.parametrize(("nvml_free_gib", "expected_gib"), [(17, 17), (23, 22), (None, 22)])
def test_free_vram_is_the_minimum_of_cuda_and_nvml(monkeypatch, nvml_free_gib, expected_gib):
    def get_memory_info(handle):
        if nvml_free_gib is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return {"GPU-1234": SimpleNamespace(free=nvml_free_gib * GIB)}[handle]

    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (22 * GIB, 24 * GIB))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="1234"))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", get_memory_info)

    assert room.get_free_vram(CUDA) == expected_gib * GIB
    assert room.measure_room(CUDA, 0).vram == expected_gib * GIB - room.VRAM_RESERVE


def test_try_pin_memory_returns_pageable_memory_when_pinning_fails(monkeypatch):
    original_empty_like = torch.empty_like
    pin_requests = []

    def empty_like(template, pin_memory=False, **options):
        pin_requests.append(pin_memory)
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return original_empty_like(template, **options)

    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch, "empty_like", empty_like)

    tensor = try_pin_memory(torch.ones(2, 3, dtype=torch.bfloat16), CUDA)

    assert (tensor.shape, tensor.dtype, tensor.device.type) == ((2, 3), torch.bfloat16, "cpu")
    assert pin_requests == [True, False]


@pytest.mark.parametrize(("platform", "expected"), [("win32", "include and libs directories"), ("linux", "-dev")])
def test_triton_advice_names_the_missing_python_header(monkeypatch, tmp_path, platform, expected):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setattr(acceleration, "sys", SimpleNamespace(platform=platform))

    assert expected in acceleration.get_triton_advice()
    (tmp_path / "Python.h").touch()
    assert "Python.h" not in acceleration.get_triton_advice()
