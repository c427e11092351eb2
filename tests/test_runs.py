"""Which run a set of settings continues."""

import dataclasses
import json
import shutil

import pytest
from support.training import claimed, train_here
from support.transformers import TINY, write_safetensors

from trainer_core.claims import introduce
from trainer_core.errors import UserError
from trainer_core.events import append_event, new_event, read_events
from trainer_core.settings import SPECS
from trainer_core.supervisor import train_run
from trainer_core.train.optimizer import Optimizer

CONTINUING = {
    "steps": 9,
    "save_every": 1,
    "arithmetic": "exact",
    "preview_prompts": "a dog",
    "memory_plan": "lean",
    "vram": 5.0,
    "triton": False,
    "compile": "off",
    "device": "auto",
    "gpus": 2,
    "rescue": "on",
    "preventive_bursts": "off",
    "skip_stalled_previews": False,
    "repeats": 3,  # against no other dataset
    "default_caption": "unused",
    "caption_lines": True,
    "plain_folder": True,
    "dataset_version": 1,
    "alpha": 4.0,  # what 0 stands for
}
DEFINING = {
    "trigger": "other",
    "resolution": 128,
    "held_out": 0,
    "extra_resolutions": "64",
    "held_out_names": "coffee, rocket",
    "caption_extension": "caption",
    "quantization": "qint8",
    "name": "other",
    "learning_rate": 0.5,
    "rank": 2,
    "batch_size": 1,
    "alpha": 1.0,
    "seed": 1,
    "weight_decay": 0.5,
    "max_grad_norm": 2.0,
    "guidance": 4.0,
    "caption_dropout": 0.1,
    "flip": True,
    "preservation_weight": 2.0,
    "regularisation_weight": 2.0,
    "optimizer": "prodigy",
    "warmup_steps": 3,
    "lr_schedule": "cosine",
    "schedule_steps": 9,
    "gradient_accumulation": 2,
    "scale_learning_rate": True,
    "timesteps": "uniform",
    "min_noise": 0.1,
    "max_noise": 0.9,
    "ema": 0.9,
    "layers": "attn",
    "blocks": "single",
    "adapter": "lokr",
    "lokr_factor": 4,
    "preserve_class": "man",
}


@pytest.fixture
def run(settings, tmp_path):
    return train_here(dataclasses.replace(settings, steps=1), tmp_path / "run")


@pytest.fixture
def folder_for(settings, run):
    def choose(**changes):
        with claimed(dataclasses.replace(settings, **changes), run.folder) as chosen:
            return chosen.folder.name

    return choose


def test_each_setting_either_continues_the_run_or_leaves_it_untouched(run, folder_for):
    assert {*CONTINUING, *DEFINING, "regularisation"} == {key for key, spec in SPECS.items() if not spec.is_path}
    assert {folder_for(**{key: value}) for key, value in CONTINUING.items()} == {"run"}
    before = {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()}
    for key, value in DEFINING.items():
        assert folder_for(**{key: value}) != "run", key
    assert {path: path.read_bytes() for path in before} == before


def test_files_count_by_content(folder_for, photos, tmp_path, tiny_model):
    moved = {"dataset": shutil.copytree(photos, tmp_path / "moved"), "model": shutil.copy(tiny_model, tmp_path / "m")}
    assert folder_for(**{key: str(path) for key, path in moved.items()}, cache_dir=str(tmp_path / "new")) == "run"
    assert folder_for(model=str(write_safetensors(tmp_path / "m", TINY, seed=1))) == "run-2"
    (photos / "coffee.txt").write_text("tea")
    assert folder_for() == "run-2"


def test_runs_are_numbered_and_each_is_found_again(settings, run, folder_for):
    for rank in (2, 3):
        train_here(dataclasses.replace(settings, steps=1, rank=rank), run.folder)
    assert [folder_for(rank=rank) for rank in (3, 4, 2, 5)] == ["run-3", "run", "run-2", "run-4"]
    shutil.rmtree(run.folder)
    assert folder_for(rank=3) == "run-3"


def test_a_new_run_joins_its_series_and_says_what_differs(settings, run):
    second = train_here(dataclasses.replace(settings, steps=1, rank=2), run.folder)
    with claimed(dataclasses.replace(settings, rank=2, seed=1, trigger="x"), second.folder) as third:
        assert introduce(third) == "Starting run-3, which differs from run-2 in trigger, seed (0 to 1), the captions"


def test_a_run_whose_state_was_deleted_keeps_its_loras(settings, run, folder_for):
    run.state_path(1).unlink()
    with claimed(finished := dataclasses.replace(settings, steps=1), run.folder) as same:
        assert train_run(same, finished, print, before_worker=pytest.fail).lora == run.lora_path("tiny", 1)
    assert folder_for(steps=2) == "run-2"


def test_only_our_own_partial_files_are_removed(settings, run):
    ours, theirs = run.folder / "tiny-000002.safetensors.0123abcd.part", run.folder / "video.mp4.part"
    ours.touch()
    theirs.touch()
    train_here(dataclasses.replace(settings, steps=2), run.folder)
    assert (ours.exists(), theirs.exists()) == (False, True)


def test_a_run_has_one_trainer_at_a_time(settings, run, folder_for):
    with claimed(settings, run.folder), pytest.raises(UserError, match="another process"):
        folder_for(steps=50)


def test_a_run_from_a_later_version_is_refused(run, folder_for):
    run.definition_path.write_text(json.dumps(run.definition() | {"format_version": 3}))
    with pytest.raises(UserError, match="newer version"):
        folder_for()


def test_the_log_goes_on_after_a_torn_line(tmp_path):
    (path := tmp_path / "events.jsonl").write_bytes(b'{"event": "step"}\n{"event": "st')
    append_event(path, new_event("step", loss=float("inf")))
    assert [event.get("loss", "absent") for event in read_events(path)] == ["absent", None]


def test_half_an_update_is_never_saved(settings, run, monkeypatch):
    step = Optimizer.step

    def crashing(optimizer, number):
        step(optimizer, number)
        if number == 3:
            raise OSError("exception: access violation")

    monkeypatch.setattr(Optimizer, "step", crashing)
    with pytest.raises(RuntimeError, match="mid-step"):
        train_here(settings, run.folder)
    assert run.state_steps() == [1]
