"""The sensor bindings against C libraries with the documented layouts, and sysfs against a folder tree."""

import ctypes
import dataclasses
import os
import shutil
import subprocess
from pathlib import Path

import pynvml
import pytest
from support.stalling import PCI, StallingCard, write_sysfs
from support.training import workers_of
from support.waiting import wait_for

from trainer_core.doctor import checks
from trainer_core.monitor import timing
from trainer_core.monitor.card import Card
from trainer_core.monitor.helpers import Sensors
from trainer_core.monitor.sensors.reader import Reader

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the stand-ins for the drivers are made for Linux")

RADEON = Card("cuda:0", "AMD Radeon RX 7900 XTX", "AMD", "0000:0c:00.0", system="win32")
GEFORCE = Card("cuda:0", "RTX", "NVIDIA", "0000:0c:00.0", system="linux")
ON_LINUX = Card("cuda:0", "Radeon", "AMD", PCI, system="linux")
COUNTERS = {"spill_mib": 700, "resident_mib": 20000, "dedicated_mib": 20600, "other_pct": 35}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("SENSOR TESTS SKIPPED: no C compiler")
    folder = tmp_path_factory.mktemp("drivers")
    for source in Path(__file__).with_name("support").glob("drivers/*.c"):
        subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / f"{source.stem}.dll", source], check=True)
    return folder


@pytest.fixture
def system32(built, tmp_path):
    """A copy, so that each test loads the libraries anew."""
    return shutil.copytree(built, tmp_path / "System32")


def adl_variable(system32, name):
    return ctypes.c_int.in_dll(ctypes.CDLL(system32 / "atiadlxx.dll"), name)


def read(reader):
    return {key: value for key, value in reader.read().items() if key != "other_program"}


@pytest.mark.parametrize("pci", [RADEON.pci, ""])
@pytest.mark.parametrize(("has_shared_log", "clock"), [(1, 3100), (0, 3099)])
def test_adl_reads_the_card_and_not_the_igpu_before_it(system32, pci, has_shared_log, clock):
    adl_variable(system32, "has_shared_log").value = has_shared_log
    reader = Reader(dataclasses.replace(RADEON, pci=pci), 42, libraries=system32)
    sensors = {"power_w": 240, "clock_mhz": clock, "load_pct": 100, "memory_load_pct": 4, "temp_c": 78}
    assert read(reader) == sensors | {"throttled": True} | COUNTERS
    adl_variable(system32, "has_board_power").value = 0
    assert reader.read()["power_w"] == 31
    adl_variable(system32, "fails").value = 1
    assert read(reader) == COUNTERS
    reader.close()
    assert adl_variable(system32, "open_things").value == 0


def test_an_apu_has_no_memory_activity_and_no_spill(system32):
    apu = dataclasses.replace(RADEON, pci="0000:12:00.0", integrated=True)
    assert not {"memory_load_pct", "spill_mib", "resident_mib"} & set(
        readings := Reader(apu, 42, libraries=system32).read()
    )
    assert readings["power_w"] == 31


@pytest.mark.parametrize("pci", ["0000:0d:00.0", "0000:2d:00.0"])
def test_another_card_is_never_read_in_its_place(system32, pci):
    reader = Reader(dataclasses.replace(RADEON, pci=pci), 43, libraries=system32)
    assert (reader.read(), list(reader.failures)) == ({}, ["ADL"])


@pytest.fixture
def nvml(system32, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(system32 / "nvml.dll"))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})


@pytest.mark.parametrize("pci", [GEFORCE.pci, ""])
def test_nvml_through_the_real_binding(nvml, pci):
    reader = Reader(dataclasses.replace(GEFORCE, pci=pci), 42)
    sensors = {
        "power_w": 412,
        "clock_mhz": 2700,
        "load_pct": 99,
        "memory_load_pct": 0,
        "temp_c": 71,
        "throttled": False,
    }
    assert read(reader) == sensors | {"other_pct": 44}
    assert read(reader) == sensors
    reader.close()


def test_our_own_process_under_another_pid_is_not_another_program(nvml):
    assert "other_pct" not in Reader(GEFORCE, 1).read()


def test_nvidias_fallback_to_ram_is_read_from_windows(nvml, system32):
    readings = Reader(dataclasses.replace(GEFORCE, system="win32"), 42, libraries=system32).read()
    assert (readings["power_w"], readings["spill_mib"]) == (412, 700)


def test_sysfs_of_a_card_beside_an_apu(tmp_path):
    hwmon = {"power1_average": 385_000_000, "power1_cap": 402_000_000, "freq1_input": 2_500_000_000}
    hwmon |= {"temp1_label": "edge", "temp1_input": 65000, "temp2_label": "junction", "temp2_input": 91000}
    hwmon |= {"temp2_crit": 110000}
    files = {"gpu_busy_percent": 99, "mem_busy_percent": 0, "mem_info_gtt_used": 30 * 2**20}
    write_sysfs(tmp_path, files | {f"hwmon/hwmon4/{name}": value for name, value in hwmon.items()})
    files = {"gpu_busy_percent": 7, "mem_info_gtt_used": 2**35, "hwmon/hwmon1/power1_input": 54_000_000}
    write_sysfs(tmp_path, files | {"hwmon/hwmon1/temp1_input": 50000, "hwmon/hwmon1/freq1_input": ""}, "0000:01:00.0")

    def read_at(pci):
        return Reader(dataclasses.replace(ON_LINUX, pci=pci), 1, devices=tmp_path).read()

    expected = {"power_w": 385, "power_limit_w": 402, "clock_mhz": 2500, "load_pct": 99, "memory_load_pct": 0}
    assert read_at(PCI) == expected | {"temp_c": 91, "temp_limit_c": 110, "spill_mib": 30}
    assert read_at("0000:01:00.0") == {"power_w": 54, "load_pct": 7, "temp_c": 50}
    assert read_at("") == read_at("0000:09:00.0") == {}


def test_a_sensor_process_that_dies_is_replaced_and_one_that_hangs_reads_unknown(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "SAMPLE_S", 0.02)
    card = StallingCard(tmp_path)
    sensors = Sensors(ON_LINUX, 1, devices=str(tmp_path))
    assert wait_for(sensors.read)["power_w"] == 385
    (first,) = workers_of()
    assert not any("torch" in mapped.path for mapped in first.memory_maps())
    monkeypatch.setattr(timing, "STALE_S", 0.3)
    first.suspend()
    wait_for(lambda: not sensors.read())
    first.kill()
    card.become("stalled")
    assert wait_for(sensors.read)["power_w"] == 240
    sensors.close()
    assert not workers_of()


def test_the_doctor_shows_what_the_monitor_reads(system32, tmp_path):
    finding = checks.sensors(RADEON, libraries=system32)
    assert finding.level == "ok"
    assert finding.message.startswith("240 W, 3100 MHz, 100% load, 4% memory activity, 78 C, from ADL")
    finding = checks.sensors(RADEON, libraries=tmp_path)
    assert (finding.level, "ADL failed" in finding.message, "Step times alone" in finding.message) == (
        "warning",
        True,
        True,
    )
