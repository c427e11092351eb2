"""The doctor's verdicts on machines as their vendors describe them, and its run on this one."""

import pytest
from support.training import cli

from trainer_core import environment
from trainer_core.doctor import checks, findings
from trainer_core.doctor.cards import Card, linux_cards, windows_card

RADEON, GEFORCE = Card("AMD", "AMD Radeon RX 7900 XTX"), Card("NVIDIA", "NVIDIA GeForce RTX 4090")


@pytest.mark.parametrize(
    ("build", "sees_gpu", "cards", "level", "words"),
    [
        ("CUDA", False, [RADEON], "problem", "Install the ROCm build"),
        ("CPU", False, [RADEON], "problem", "Install the ROCm build"),
        ("CPU", False, [RADEON, GEFORCE], "problem", "Install the CUDA build"),
        ("ROCm", False, [RADEON], "problem", "cannot reach the GPU"),
        ("CUDA", False, [], "problem", "no AMD or NVIDIA GPU"),
        ("ROCm", True, [RADEON], "ok", "sees a GPU"),
    ],
)
def test_torchs_build_against_the_card(build, sees_gpu, cards, level, words):
    finding = findings.torch_build("2.12.0", build, sees_gpu, cards)
    assert (finding.level, words in finding.message) == (level, True)


@pytest.mark.parametrize(
    ("target", "built_for", "level"),
    [
        ("gfx1100", ["gfx1100", "gfx1201"], "ok"),
        ("gfx90a", ["gfx90a:xnack-"], "ok"),
        ("gfx1151", ["gfx1100"], "warning"),
        ("sm_89", ["sm_80", "sm_86", "sm_90"], "ok"),
        ("sm_120", ["sm_80", "sm_90"], "problem"),
        ("sm_120", ["sm_90", "compute_90"], "ok"),
        ("sm_75", ["sm_75"], "warning"),
    ],
)
def test_the_cards_target(target, built_for, level):
    assert findings.gpu_target(target, built_for).level == level


@pytest.mark.parametrize(
    ("version", "level"), [("32.0.31021.5001", "warning"), ("32.0.32015.2008", "ok"), ("32.0.21025.1024", "ok")]
)
def test_known_bad_drivers(version, level):
    (card,) = windows_card(r"PCI\VEN_1002&DEV_744C&REV_C8", RADEON.name, version)
    assert findings.driver(card).level == level
    assert not windows_card(r"PCI\VEN_8086&DEV_A780", "Intel UHD", version)


def test_cards_are_found_in_sysfs(tmp_path):
    for address, vendor, kind in [
        ("03:00.0", "0x1002", "0x030000"),
        ("03:00.1", "0x1002", "0x040300"),
        ("00:02.0", "0x8086", "0x030000"),
    ]:
        (device := tmp_path / address.replace(":", "-")).mkdir()
        (device / "vendor").write_text(vendor + "\n")
        (device / "class").write_text(kind + "\n")
    (card,) = linux_cards(tmp_path)
    assert (card.vendor, card.name) == ("AMD", "AMD GPU at 03-00.0")


def test_a_closed_device_file_is_named_with_the_fix(tmp_path):
    finding = checks.permissions([tmp_path, tmp_path / "kfd"])
    assert (finding.level, "kfd" in finding.message, "usermod" in finding.message) == ("problem", True, True)


def test_a_device_that_cannot_be_used_is_a_finding(capsys):
    assert "PROBLEM device" in cli(capsys, "doctor", "--device", "cuda:99")["report"]


def test_the_doctor_examines_this_machine(capsys, tmp_path):
    found = {each["topic"]: each for each in cli(capsys, "doctor", "--cache-dir", tmp_path / "new")["findings"]}
    assert {"torch", "sensors", "allocator", "RAM", "disk", "attention", "speed"} <= set(found)
    assert float(found["speed"]["message"].split()[0]) > 0


@pytest.mark.parametrize(
    ("given", "nvidia", "expected"),
    [
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512,backend:cudaMallocAsync"}, False, "max_split_size_mb:512"),
        ({"PYTORCH_HIP_ALLOC_CONF": "expandable_segments:True"}, False, "expandable_segments:True"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, False, None),
        ({}, True, "expandable_segments:True"),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, True, "expandable_segments:False"),
    ],
)
def test_the_worker_sets_its_own_allocator(monkeypatch, tmp_path, given, nvidia, expected):
    monkeypatch.setattr(environment.os, "environ", given)
    monkeypatch.setattr(environment, "NVIDIA_ON_LINUX", tmp_path if nvidia else tmp_path / "absent")
    variables = environment.worker_environment()
    assert variables.pop("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL") == "1"
    assert variables == ({"PYTORCH_CUDA_ALLOC_CONF": expected} if expected else {})
