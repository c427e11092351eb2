"""Real processes against kills, full disks, changed files, rivals, moves and upgrades."""

import dataclasses
import json
import os
import random
import shlex
import shutil
import subprocess

import pytest
import torch
from support import killing
from support.comfy import PACK
from support.released import FIXTURE, released_run
from support.training import (
    COMMAND,
    assert_same_state,
    claimed,
    cli,
    events,
    refusal,
    train_here,
    work_here,
    workers_of,
)
from support.transformers import TINY, write_safetensors
from support.waiting import wait_for

from trainer_core.panel.shelf import RunShelf
from trainer_core.previews.series import series_of_run
from trainer_core.runs import Run
from trainer_core.settings_file import load_settings, save_settings
from trainer_core.supervisor import MAX_RESTARTS, train_run
from trainer_core.weights.tensor_files import load_tensors

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and limits")


@posix
def test_a_seeded_handful_of_kills_changes_no_bit(tmp_path):
    """benchmarks/kills.py makes two hundred, in ComfyUI too."""
    host, moments = killing.CommandLine(tmp_path), ["cache write", "quantizing", "any", "save", "save"]
    with killing.trapped(tmp_path / "orders"):
        killing.train_through(host, [])
        unbroken = killing.outcome(host.run)
        kills = killing.train_through(host, list(killing.orders_for(random.Random(2), moments)))
    assert [kill["moment"] for kill in kills] == moments
    assert {kill["victim"] for kill in kills} == {"worker", "host", "both"}
    killing.require_unharmed(host.run, unbroken)


def test_a_run_that_gets_on_is_restarted_however_often_it_is_killed(settings, tmp_path):
    settings, killed = dataclasses.replace(settings, steps=9999, save_every=1), set()
    resumed = [0]

    def kill_after_a_save(event):
        if event["event"] == "restart":
            assert (event["killed"], "Restart 1 of" in event["message"]) == (True, True)
            if len(killed) > MAX_RESTARTS:
                raise KeyboardInterrupt
            resumed.append(run.step)
        elif event.get("lora") and event["step"] > resumed[-1]:  # not one that the last worker still owed
            killed.update(workers := [each for each in workers_of() if "train" in each.cmdline()])
            [worker.kill() for worker in workers]

    with claimed(settings, tmp_path / "run") as run, pytest.raises(KeyboardInterrupt):
        train_run(run, settings, kill_after_a_save)
    assert len(events(run, "restart")) == MAX_RESTARTS + 1


def test_a_disk_that_fills_up_costs_no_step(run_toml, settings, tmp_path):
    """A real file system of 1 MB, in a mount namespace of its own. It holds two states and a few LoRAs."""
    (disk := tmp_path / "disk").mkdir()
    mount = f"mount -t tmpfs -o size=1m none {shlex.quote(str(disk))}"
    if not shutil.which("unshare") or subprocess.run(["unshare", "-Urm", "sh", "-c", mount]).returncode:
        pytest.skip("no file system can be mounted here")
    train = shlex.join(map(str, [*COMMAND, "train", run_toml(steps=40, save_every=2), "--out", disk / "run"]))
    copy = shlex.join(map(str, ["cp", "-r", disk / "run", tmp_path]))
    script = f"{mount}; {train}; echo $?; {copy}"
    done = subprocess.run(["unshare", "-Urm", "sh", "-c", script], cwd=PACK, capture_output=True, text=True)
    assert (done.stdout, "Traceback" in done.stderr) == ("2\n", False), done.stderr
    assert "flux2-trainer: The disk is full" in done.stderr
    run = Run(tmp_path / "run")
    assert 4 < run.step == events(run, "step")[-1]["step"] < 40
    assert not [*events(run, "restart"), *run.folder.rglob("*.part")]
    longer = dataclasses.replace(settings, steps=run.step + 2, save_every=2)
    assert_same_state(train_here(longer, run.folder), train_here(longer, tmp_path / "unbroken"))
    assert set(run.lora_steps("tiny")) >= set(range(2, run.step + 1, 2))


@posix
@pytest.mark.parametrize(("limit", "culprit"), [(10_000, "encoded"), (200_000, "quantized")])
def test_no_room_for_the_cache_is_named_and_leaves_nothing_half_written(run_toml, tmp_path, limit, culprit):
    import resource

    done = subprocess.run(
        [*COMMAND, "train", toml := run_toml(quantization="qint4", steps=1)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        cwd=PACK,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert f"flux2-trainer: The disk is full, so {tmp_path / 'cache' / culprit}" in done.stderr
    assert not [*tmp_path.rglob("*.part"), *tmp_path.glob("cache/quantized/*.safetensors")]
    assert train_here(load_settings(toml), tmp_path / "tiny").step == 1


@pytest.mark.parametrize("change", ["base", "no base", "run.toml", "cache", "dataset"])
def test_files_that_change_between_two_workers_are_never_learnt_from(settings, tmp_path, photos, change):
    settings = dataclasses.replace(settings, model=str(shutil.copy(settings.model, tmp_path / "base.safetensors")))
    unbroken = train_here(settings, tmp_path / "unbroken")
    act, message = {
        "base": (lambda: write_safetensors(tmp_path / "base.safetensors", TINY, seed=1), "the model changed"),
        "no base": (lambda: os.remove(settings.model), "base.safetensors"),
        "run.toml": (lambda: save_settings(dataclasses.replace(settings, seed=8), run.settings_path), "seed (0 to 8)"),
        "cache": (lambda: shutil.rmtree(settings.cache_path), "has gone from the cache"),
        "dataset": (lambda: shutil.rmtree(photos), None),
    }[change]
    with claimed(settings, tmp_path / "run") as run:
        work_here(run, 3)
        act()
        work_here(run, 6)
    if message:
        (error,) = events(run, "error")
        assert (message in error["message"], error["is_user_error"], run.step) == (True, True, 3)
    else:
        assert_same_state(run, unbroken)


def test_a_second_process_is_turned_away_and_disturbs_nothing(capsys, run_toml, tmp_path):
    run, toml = Run(tmp_path / "tiny"), run_toml(steps=9999)
    with subprocess.Popen([*COMMAND, "train", toml], cwd=PACK) as first:
        try:
            wait_for(lambda: events(run, "step"))
            before = run.settings_path.read_bytes()
            assert "being trained by another process" in refusal(capsys, "train", toml, "--steps", 5)
            assert run.settings_path.read_bytes() == before
        finally:
            (run.folder / "STOP_NOW").touch()
    assert first.returncode == 0
    assert [event["step"] for event in events(run, "step")] == list(range(1, run.step + 1))
    assert not workers_of()


def test_a_run_goes_on_elsewhere_with_other_paths_and_another_device(capsys, settings, tmp_path, photos):
    settings = dataclasses.replace(settings, quantization="qint4")
    unbroken = train_here(settings, tmp_path / "unbroken")
    old = train_here(dataclasses.replace(settings, steps=3), tmp_path / "run")
    (there := tmp_path / "другая машина").mkdir()
    run = Run(old.folder.rename(there / "renamed"))
    model = shutil.copy(settings.model, there / "m.safetensors")
    shutil.rmtree(settings.cache_path)
    probe = run.state_folder / "probe.json"
    probe.write_text(probe.read_text().replace("the CPU", "Radeon RX 7900 XTX"))
    windows = {"model": r"D:\models\tiny.safetensors", "dataset": r"D:\photos", "cache_dir": r"D:\cache"}
    save_settings(dataclasses.replace(settings, device="cuda:7", **windows), run.settings_path)

    assert "tiny.safetensors" in refusal(capsys, "train", run.settings_path)
    flags = ["--model", model, "--dataset", photos.rename(there / "p"), "--cache-dir", there / "c", "--device", "cpu"]
    assert cli(capsys, "train", run.settings_path, *flags)["run"] == str(run.folder)
    assert [choice["step"] for choice in json.loads(probe.read_text())["choices"]] == [1, 4]
    assert_same_state(run, unbroken)


def test_a_version_1_run_opens_and_continues(capsys, tmp_path):
    run = released_run(tmp_path / "old")
    assert [each.step for each in series_of_run(run).checkpoints] == [3]
    assert RunShelf(tmp_path).state(None, "old", "loss", "")["now"]["saved"] == 3
    entries = {path: path.read_bytes() for path in (run.folder / "cache" / "encoded").iterdir()}

    assert cli(capsys, "train", run.settings_path)["lora"] == str(run.lora_path("old", 6))
    assert [event["step"] for event in events(run, "step")] == [1, 2, 3, 4, 5, 6]
    assert {path: path.read_bytes() for path in (run.folder / "cache" / "encoded").iterdir()} == entries
    assert run.lora_path("old", 3).read_bytes() == (FIXTURE / "old-000003.safetensors").read_bytes()
    # Where that release ended. The noise comes from torch's generator, and a step moves a weight by about 0.01.
    expected = load_tensors(FIXTURE.with_name("run-v1-step-6.safetensors"))
    torch.testing.assert_close(load_tensors(run.lora_path("old", 6)), expected, rtol=0, atol=1e-3)
