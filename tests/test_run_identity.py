"""A run never loads, returns or overwrites another run's files."""

import dataclasses
import shutil

import pytest
from PIL import Image
from support.training import claimed, cli, events, refusal, train_here, work_here

from trainer_core.claims import plan_run
from trainer_core.errors import UserError
from trainer_core.local import prepare_run
from trainer_core.manifest import LINEAGE_KEY, RUN_ID_KEY, list_differences
from trainer_core.run_problems import list_run_problems
from trainer_core.runs import Run
from trainer_core.settings import SPECS
from trainer_core.supervisor import is_done, train_run
from trainer_core.weights.base import open_base
from trainer_core.weights.header import read_header


@pytest.fixture
def settings(settings):
    return dataclasses.replace(settings, steps=2, save_every=1, resolution=64, batch_size=1, arithmetic="exact")


@pytest.fixture
def run(settings, tmp_path):
    return train_here(settings, tmp_path / "tiny")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def plan_by_name(settings, directory):
    """As if the user had typed the directory's name into the Train node."""
    named_settings = dataclasses.replace(settings, name=directory.name)
    prepared = prepare_run(named_settings, directory, lambda event: None, SPECS.keys(), will_train=True)
    return plan_run(directory, prepared.settings, prepared.base, prepared.samples)


def test_checkpoints_carry_run_id_and_lineage(settings, run, tmp_path):
    child = train_here(dataclasses.replace(settings, start_lora=str(run.lora_path("tiny", 2))), tmp_path / "child")

    for path in (child.state_path(2), child.lora_path("tiny", 2)):
        metadata = read_header(path).metadata
        assert metadata[RUN_ID_KEY] == child.definition()["run_id"] != run.definition()["run_id"]
        assert metadata[LINEAGE_KEY] == f"{run.definition()['run_id']}:2"


def test_foreign_and_renamed_checkpoints_are_rejected_by_name(capsys, settings, run, tmp_path):
    other = train_here(dataclasses.replace(settings, trigger="other", seed=1), tmp_path / "other")
    shutil.copy(other.state_path(2), run.state_path(2))
    shutil.copy(other.lora_path("tiny", 2), run.lora_path("tiny", 2))
    run.lora_path("tiny", 1).rename(run.lora_path("tiny", 5))
    files = read_files(run.folder)

    message = refusal(capsys, "train", run.settings_path, "--steps", 3)

    assert message.splitlines()[1:4] == [
        "state/000002.state belongs to another run.",
        "tiny-000002.safetensors belongs to another run.",
        "tiny-000005.safetensors is a renamed checkpoint of step 1.",
    ]
    assert read_files(run.folder) == files


def test_list_run_problems_names_truncated_and_renamed_files(run, tiny_model):
    assert list_run_problems(run) == []
    run.lora_path("tiny", 1).rename(run.folder / "best.safetensors")
    run.state_path(1).write_bytes(run.state_path(1).read_bytes()[:-9])
    shutil.copy(tiny_model, run.folder / "model.safetensors")

    assert list_run_problems(run) == [
        "best.safetensors is a renamed checkpoint of step 1.",
        "model.safetensors is not a checkpoint of this run.",
        "state/000001.state is truncated or corrupted.",
    ]


def test_merge_keeps_both_runs_when_they_diverged(capsys, settings, run, tmp_path):
    remote = train_here(dataclasses.replace(settings, learning_rate=0.5, steps=1), tmp_path / "remote")
    local_files = read_files(run.folder)

    for _ in range(2):  # a repeated merge makes no second copy
        assert cli(capsys, "merge", remote.folder, run.folder)["run"] == str(tmp_path / "tiny-2")

    assert read_files(run.folder) == local_files
    assert Run(tmp_path / "tiny-2").get_reason() == "differs from tiny in learning_rate (0.001 to 0.5)"
    assert Run(tmp_path / "tiny-2").state_path(1).read_bytes() == remote.state_path(1).read_bytes()


def test_merge_extends_a_run_only_if_it_was_not_trained_meanwhile(capsys, settings, run, tmp_path):
    first, second = (shutil.copytree(run.folder, tmp_path / name) for name in ("first", "second"))
    train_here(dataclasses.replace(settings, steps=3), first)
    train_here(dataclasses.replace(settings, steps=4), second)

    assert cli(capsys, "merge", first, run.folder)["run"] == str(run.folder)
    assert cli(capsys, "merge", second, run.folder)["run"] == str(tmp_path / "tiny-2")
    assert [event["step"] for event in events(run, "step")] == run.lora_steps("tiny") == [1, 2, 3]


@pytest.mark.parametrize("deleted_patterns", [["state/*.state"], ["state/*.state", "*.safetensors"]])
def test_directory_with_results_is_not_reused_under_another_name(settings, run, deleted_patterns):
    for pattern in deleted_patterns:
        for path in run.folder.glob(pattern):
            path.unlink()
    files = read_files(run.folder)

    with claimed(dataclasses.replace(settings, name="tiny_v2"), run.folder) as new_run:
        assert new_run.folder.name == "tiny-2"

    assert read_files(run.folder) == files


def test_directory_name_continues_a_numbered_run(settings, run):
    second_settings = dataclasses.replace(settings, rank=2)
    second = train_here(second_settings, run.folder)

    assert plan_by_name(second_settings, second.folder).describe() == "Continuing tiny-2 from step 2"
    changed_plan = plan_by_name(dataclasses.replace(second_settings, seed=1), second.folder)
    assert changed_plan.describe() == "Starting tiny-3, which differs from tiny-2 in seed (0 to 1)"


def test_renaming_the_directory_stops_training_and_the_run_resumes(settings, tmp_path):
    errors = []

    def rename_at_step_3(event):
        if event["event"] == "step" and event["step"] == 3:
            (tmp_path / "tiny").rename(tmp_path / "kitty")
        if event["event"] == "error":
            errors.append(event["message"])

    train_here(dataclasses.replace(settings, steps=9, save_every=100), tmp_path / "tiny", rename_at_step_3)

    assert "was renamed to kitty, so training stopped and step 3 was saved there" in errors[0]
    assert not (tmp_path / "tiny").exists()
    assert plan_by_name(settings, tmp_path / "kitty").describe() == "Continuing kitty from step 3"


def test_lower_steps_give_the_last_lora_at_or_before_them(settings, tmp_path):
    run = train_here(dataclasses.replace(settings, steps=5, save_every=2), tmp_path / "tiny")
    notes = []

    outcome = train_run(run, dataclasses.replace(settings, steps=3), notes.append, before_worker=pytest.fail)

    assert outcome.lora == run.lora_path("tiny", 2)
    assert notes[-1]["message"] == "tiny is at step 5, beyond the requested 3. The result is the LoRA of step 2."
    with pytest.raises(UserError, match="Set steps to one of 2, 4, 5"):
        train_run(run, dataclasses.replace(settings, steps=1), print, before_worker=pytest.fail)


def test_corrupted_final_lora_is_rewritten_from_the_state(settings, run):
    path = run.lora_path("tiny", 2)
    expected = path.read_bytes()
    path.write_bytes(expected[:-1024] + bytes(1024))
    assert not is_done(run, settings, 2)

    work_here(run, 2)

    assert path.read_bytes() == expected


def test_reason_names_the_nearest_sibling_and_what_changed(settings, run, photos):
    train_here(dataclasses.replace(settings, rank=2, seed=1, steps=1), run.folder)

    def get_reason():
        with claimed(settings, run.folder) as new_run:
            return new_run.get_reason()

    (photos / "coffee.txt").write_text("tea")
    assert get_reason() == "differs from tiny in the captions"
    Image.new("RGB", (99, 99), "red").save(photos / "red.png")
    assert get_reason().startswith("differs from tiny in the images (1 added, 0 removed), the captions")


def test_list_differences_tells_an_encoder_from_its_inputs(run):
    stored = run.definition()
    samples = [sample | {"text": sample["text"][::-1]} for sample in stored["samples"]]
    requested = stored | {"samples": samples, "encoders": stored["encoders"] | {"text_encoder": "other"}}

    assert list_differences(stored, requested) == ["the text encoder"]


def test_model_with_the_same_fingerprint_and_another_hash_is_another_run(settings, run, tiny_model):
    plan = plan_run(run.folder, settings, open_base(tiny_model), run.samples(), model_hash="other")

    assert plan.describe() == "Starting tiny-2, which differs from tiny in the model"
