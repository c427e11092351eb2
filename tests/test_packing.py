"""A run goes to a machine that has only the model, and comes back."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from support.loras import random_lora
from support.photos import CAPTIONS
from support.training import COMMAND, assert_same_state, cli, events, refusal, train_here
from support.transformers import TINY, write_safetensors

from trainer_core.claims import plan_run
from trainer_core.runs import Run
from trainer_core.settings_file import load_settings
from trainer_core.weights.base import open_base
from trainer_core.weights.header import read_header
from trainer_core.weights.lora_reader import read_lora

ROOT = Path(__file__).parents[1]


@pytest.fixture
def packed(capsys, run_toml, tmp_path):
    cli(capsys, "pack", run_toml(), "--out", tmp_path / "away" / "tiny")
    return tmp_path / "away" / "tiny"


def test_a_run_that_goes_away_and_comes_back_ends_where_one_at_home_does(capsys, run_toml, tmp_path, tiny_model):
    (masks := tmp_path / "masks").mkdir()
    Image.linear_gradient("L").resize((600, 400)).save(masks / "coffee.png")
    earlier = train_here(load_settings(run_toml(steps=1)), tmp_path / "earlier")
    options = {"flip": True, "caption_dropout": 0.3, "preserve_class": "thing", "masks": str(masks)}
    options |= {"start_lora": str(earlier.lora_path("tiny", 1)), "default_caption": "my secret"}
    unbroken = train_here(load_settings(run_toml(**options)), tmp_path / "unbroken")
    home = train_here(load_settings(toml := run_toml(**options, steps=2, save_every=1)), tmp_path / "tiny")
    assert cli(capsys, "pack", toml, "--out", tmp_path / "packed", "--steps", 4)["step"] == 2

    files = [path for path in (tmp_path / "packed").rglob("*") if path.is_file()]
    everything = b"".join(path.read_bytes() + path.name.encode() for path in files)
    for private in (*CAPTIONS.values(), "my secret", tmp_path.name, tiny_model.parent.name + os.sep):
        assert private.encode() not in everything
    assert [path.name for path in files if path.suffix == ".safetensors"] == ["tiny-000002.safetensors"]

    # The other machine reaches its disk through a link, and has the model under another name.
    (rented := tmp_path / "rented").mkdir()
    (tmp_path / "workspace").symlink_to(rented, target_is_directory=True)
    (tmp_path / "packed").rename(rented / "tiny")
    shutil.copy(tiny_model, rented / "base.safetensors")
    for folder in ("photos", "masks", "cache", "earlier"):
        (tmp_path / folder).rename(tmp_path / f"{folder}-hidden")
    command = [*COMMAND, "train", "workspace/tiny/run.toml", "--model", "workspace/base.safetensors", "--device", "cpu"]
    there = {"PYTHONPATH": str(ROOT), "HOME": str(rented), "USERPROFILE": str(rented)}
    subprocess.run(command, cwd=tmp_path, env=os.environ | there, check=True)
    assert [event["step"] for event in events(Run(rented / "tiny"), "step")] == [1, 2, 3, 4]
    assert ".jpg" in Run(rented / "tiny").picture_losses_path.read_text()
    assert any((rented / ".cache" / "flux2-trainer" / "encoded").iterdir())

    assert cli(capsys, "merge", rented / "tiny", home.folder)["run"] == str(home.folder)
    for folder in ("photos", "masks", "earlier"):
        (tmp_path / f"{folder}-hidden").rename(tmp_path / folder)
    assert train_here(load_settings(run_toml(**options, save_every=250)), home.folder) == home
    assert [event["step"] for event in events(home, "step")] == [1, 2, 3, 4, 5, 6]
    assert_same_state(home, unbroken)


def test_a_run_that_has_not_begun_takes_another_rank_in_its_own_folder(capsys, packed, tiny_model, tmp_path):
    flags = ["--model", tiny_model, "--cache-dir", tmp_path / "other", "--steps", 1, "--learning-rate", 0.5]
    assert cli(capsys, "train", packed / "run.toml", *flags, "--rank", 2)["run"] == str(packed)
    assert Run(packed).definition()["settings"]["rank"] == 2
    assert "may hold a run" in refusal(capsys, "pack", tmp_path / "run.toml", "--out", packed)


def test_a_pack_keeps_its_folder_at_home_and_cannot_come_back_over_another_run(capsys, packed, tmp_path):
    other = ["pack", tmp_path / "run.toml", "--rank", 2, "--out"]
    assert "would come back over another run" in refusal(capsys, *other, tmp_path / "second" / "tiny")
    local_directory = tmp_path / "tiny-2"
    assert f'merge PATH/TO/tiny-2 "{local_directory}"' in cli(capsys, *other, tmp_path / "second" / "tiny-2")["report"]
    assert Run(tmp_path / "tiny").definition() == Run(packed).definition()
    assert "that this run has here" in refusal(capsys, *other, tmp_path / "new", "--name", "new")


def test_what_went_into_the_entries_cannot_change(capsys, packed, tiny_model, tmp_path):
    before = (toml := packed / "run.toml").read_text()
    for flag, *value in (
        ("--resolution", 128),
        ("--trigger", "other"),
        ("--held-out", 0),
        ("--repeats", 2),
        ("--flip",),
        ("--caption-dropout", 0.1),
        ("--preserve-class", "cat"),
        ("--vae", "toy"),
        ("--masks", tmp_path),
    ):
        said = refusal(capsys, "train", toml, "--model", tiny_model, flag, *value)
        assert f"changing {flag[2:].replace('-', '_')} would" in said
    assert toml.read_text() == before
    toml.write_text(f"{before}\n[[more_datasets]]\ndataset = 'more'\n")
    assert "changing more_datasets" in refusal(capsys, "train", toml, "--model", tiny_model)


def test_a_wrong_model_and_a_bad_copy_are_named(capsys, packed, tiny_model, tmp_path):
    def said(*flags):
        return refusal(capsys, "train", packed / "run.toml", "--cache-dir", tmp_path / "other", *flags)

    assert "has no photos" in refusal(capsys, "inspect", packed / "run.toml")
    assert "packed for tiny.safetensors" in said()
    other = write_safetensors(tmp_path / "tiny.safetensors", TINY, seed=5)
    assert f"{other} is not the model" in said("--model", other)
    entry, contents = next(packed.glob("packed/*.entry")), packed / "packed" / "contents.json"
    entry.write_bytes(entry.read_bytes()[:-4] + b"oops")
    assert f"{entry} is missing or damaged" in said("--model", tiny_model)
    contents.write_text(json.dumps(json.loads(contents.read_text()) | {"format_version": 2}))
    assert "newer version" in said("--model", tiny_model)
    contents.write_text("{")
    assert f"{contents} is missing or damaged" in said("--model", tiny_model)


def test_pack_strips_private_metadata_from_start_lora(capsys, settings, run_toml, tmp_path, tiny_model):
    metadata = {
        "ss_tag_frequency": json.dumps({"10_anna": {"private tag": 3}}),
        "ss_sd_model_name": "C:/Users/anna/flux.safetensors",
    }
    start_lora = tmp_path / "start.safetensors"
    save_file(random_lora(TINY, rank=4), start_lora, metadata)
    packed = tmp_path / "away" / "tiny"

    cli(capsys, "pack", run_toml(start_lora=str(start_lora)), "--out", packed)

    copy = packed / "packed" / "start.lora"
    assert read_header(copy).metadata == {}
    torch.testing.assert_close(read_lora(copy, TINY).tensors, read_lora(start_lora, TINY).tensors, rtol=0, atol=0)
    assert plan_run(
        packed, load_settings(packed / "run.toml"), open_base(tiny_model), Run(packed).samples()
    ).is_existing
