"""Runs from earlier versions resume with the values that they were trained with."""

import json
import shutil

import pytest
import torch
from support.released import FIXTURE, released_run
from support.training import cli, events, work_here

from trainer_core import local, settings_file
from trainer_core.migrations import DEFAULTS, DEFAULTS_VERSION, VALUE_DEFAULTS
from trainer_core.settings import SPECS, Settings, settings_from
from trainer_core.supervisor import outcome_of
from trainer_core.train.choices import Choices
from trainer_core.weights.tensor_files import load_tensors


@pytest.fixture(autouse=True)
def train_without_subprocess(monkeypatch):
    def train_run(run, settings, on_event, stop_at):
        work_here(run, settings.steps)
        return outcome_of(run, settings.name, settings.steps)

    monkeypatch.setattr(local, "train_run", train_run)


def assert_resumed(run, fixture_name):
    assert [event["step"] for event in events(run, "step")] == [1, 2, 3, 4, 5, 6]
    assert run.definition_path.read_bytes() == (FIXTURE.with_name(fixture_name) / "state" / "run.json").read_bytes()
    expected = load_tensors(FIXTURE.with_name(f"{fixture_name}-step-6.safetensors"))
    torch.testing.assert_close(load_tensors(run.lora_path("old", 6)), expected, rtol=0, atol=1e-3)


def test_every_defining_setting_has_its_default_recorded():
    defaults = {key: spec.default for key, spec in SPECS.items() if spec.defines_run and not spec.is_path}

    assert DEFAULTS[DEFAULTS_VERSION] == defaults
    assert all(table.keys() == defaults.keys() for table in DEFAULTS.values())
    assert Settings().definition().keys() == VALUE_DEFAULTS.keys()


@pytest.mark.parametrize("fixture_name", ["run-0.1.0", "run-v1", "run-v2"])
def test_run_resumes_after_a_default_changes(capsys, monkeypatch, tmp_path, fixture_name):
    run = released_run(tmp_path / "old", fixture_name)
    lines = run.settings_path.read_text().splitlines()
    unset_keys = ("timesteps", "dataset_version", "plain_folder")
    config_path = run.folder / "config.toml"
    config_path.write_text("\n".join(line for line in lines if not line.startswith(unset_keys)))
    monkeypatch.setattr(settings_file, "settings_from", lambda values: settings_from({"timesteps": "uniform"} | values))
    assert settings_file.load_settings(config_path).timesteps == "uniform"
    arithmetic = "exact" if fixture_name == "run-0.1.0" else "auto"  # 0.1.0 had no approximations

    assert cli(capsys, "train", config_path, "--arithmetic", arithmetic)["run"] == str(run.folder)

    assert_resumed(run, fixture_name)


def test_explicit_value_overrides_the_old_default(capsys, tmp_path):
    run = released_run(tmp_path / "old", "run-0.1.0")

    result = cli(capsys, "train", run.settings_path, "--no-plain-folder", "--steps", 1)

    assert result["run"] == str(tmp_path / "old-2")


def test_version_1_run_keeps_its_probe_choice(tmp_path):
    assert Choices(released_run(tmp_path / "old")).at(4).shortcuts.stand_ins == 32


def test_version_2_manifest_stores_settings_that_equal_their_default(capsys, tmp_path):
    run = released_run(tmp_path / "old")

    cli(capsys, "train", run.settings_path, "--steps", 1, "--seed", 1)

    stored = json.loads((tmp_path / "old-2" / "state" / "run.json").read_bytes())
    assert stored["settings"] == VALUE_DEFAULTS | {
        "name": "old",
        "learning_rate": 0.01,
        "rank": 1,
        "alpha": 1.0,
        "blocks": "single",
        "seed": 1,
    }
    assert stored["reason"] == "differs from old in seed (0 to 1)"
    assert [stored[key] for key in ("format_version", "gpus", "start_lora")] == [2, 1, None]


def test_run_directory_inside_the_dataset_is_not_scanned(capsys, tmp_path):
    fixture = released_run(tmp_path / "fixture")
    dataset = fixture.folder / "photos"
    config_path = dataset / "run.toml"
    config_path.write_text(fixture.settings_path.read_text().replace('"photos"', '"."'))
    flags = ["--model", fixture.folder / "base.bin"]
    cli(capsys, "train", config_path, *flags, "--steps", 1)
    (dataset / "old" / "previews").mkdir()
    shutil.copy(FIXTURE.with_name("run-v2") / "photos" / "2_dog" / "a.png", dataset / "old" / "previews")

    assert cli(capsys, "train", config_path, *flags, "--steps", 2)["run"] == str(dataset / "old")
