"""A run's problems are reported together, before anything is encoded."""

import dataclasses

import pytest
import torch
from support.training import cli, refusal

from trainer_core import validation
from trainer_core.data.samples import entries_folder
from trainer_core.local import prepare_run
from trainer_core.settings import SPECS
from trainer_core.train import optimizer


@pytest.fixture(autouse=True)
def uninstall_bitsandbytes(monkeypatch):
    monkeypatch.setitem(optimizer.PACKAGES, "adamw8bit", "uninstalled_package")


def test_all_problems_are_reported_before_encoding(capsys, run_toml, settings, photos, tmp_path):
    (photos / "empty.png").touch()
    changes = {"blocks": "single 99", "start_lora": str(tmp_path / "missing.safetensors"), "optimizer": "adamw8bit"}

    message = refusal(capsys, "train", run_toml(**changes, device="cuda:99"))

    assert "The run has 5 problems" in message
    for expected in ("empty.png", "99", "missing.safetensors", "uninstalled_package", "device 'cuda:99'"):
        assert expected in message
    assert not list(entries_folder(settings.cache_path).glob("*"))


def test_run_that_cannot_fit_is_rejected_before_encoding(capsys, run_toml, settings):
    assert "does not fit" in refusal(capsys, "train", run_toml(vram=0.001))
    assert not list(entries_folder(settings.cache_path).glob("*"))


def test_wrong_text_encoder_is_rejected_before_images_are_encoded(capsys, run_toml, settings, tiny_model):
    assert str(tiny_model) in refusal(capsys, "train", run_toml(text_encoder=str(tiny_model)))
    assert not list(entries_folder(settings.cache_path).glob("*"))


def test_pack_ignores_the_limits_of_this_machine(capsys, run_toml, tmp_path):
    config_path = run_toml(vram=0.001, optimizer="adamw8bit")

    assert cli(capsys, "pack", config_path, "--out", tmp_path / "away" / "tiny")["step"] == 0


def test_too_many_gpus_are_rejected_before_encoding(capsys, monkeypatch, run_toml, settings, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(validation, "_validate_memory", lambda *arguments: None)  # it queries the GPU

    message = refusal(capsys, "train", run_toml(device="cuda", gpus=4))

    assert "3 GPUs were asked for, but torch sees 2" in message  # 3 training images leave the fourth idle
    assert not list(entries_folder(settings.cache_path).glob("*"))
    # torchrun starts the ranks itself, and ignores `gpus`.
    rank_settings = dataclasses.replace(settings, device="cuda", gpus=4)
    assert prepare_run(rank_settings, tmp_path / "tiny", lambda event: None, SPECS.keys(), will_train=True).samples
