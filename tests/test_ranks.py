"""Several GPUs, played by real processes on the CPU with gloo."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.machines import CARD, two_machines
from support.training import assert_same_state, claimed, cli, events, relative_error, train_here, workers_of
from support.transformers import TINY, write_safetensors
from support.waiting import wait_for

from trainer_core.data.cache_files import save_entry
from trainer_core.data.samples import Sample
from trainer_core.errors import UserError
from trainer_core.ranks import joining
from trainer_core.runs import Run
from trainer_core.settings import Settings
from trainer_core.settings_file import load_settings
from trainer_core.supervisor import train_run
from trainer_core.train import job
from trainer_core.train.batches import training_batches
from trainer_core.train.schedule import Schedule
from trainer_core.train.team import ALONE
from trainer_core.weights.identity import hash_model
from trainer_core.weights.tensor_files import load_tensors

ROOT = Path(__file__).parents[1]
ROUNDING = {"rtol": 1e-3, "atol": 2e-5}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
HERE = [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1"]
TRAIN = ["-m", "trainer_core", "train"]
FAULTY = ["-m", "tests.support.faulty_rank", "train"]
ENDLESS = ["--steps", "9999", "--save-every", "9999"]


@pytest.fixture
def settings(settings):
    return dataclasses.replace(settings, batch_size=1, arithmetic="exact")


@pytest.fixture
def alone(settings, tmp_path):
    """The same run on one rank, at batch 2."""
    return lambda **changes: train_here(dataclasses.replace(settings, batch_size=2, **changes), tmp_path / "alone")


@pytest.fixture
def start():
    started = []

    def launch(command, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        variables = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"} | variables
        started.append(psutil.Popen(list(map(str, command)), cwd=ROOT, env=variables, **pipes))
        return started[-1]

    yield launch
    for process in started:
        with suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                each.kill()


def result_of(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return json.loads(out) if out else None


def last_step(run):
    return max((event["step"] for event in events(run, "step")), default=0)


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    for key, value in {
        "square": torch.ones(128, 2, 2),
        "wide": torch.ones(128, 1, 4),
        "text": torch.ones(3, 8),
    }.items():
        save_entry(folder, key, value)
    return Settings(cache_dir=str(folder))


@given(st.integers(1, 9), st.integers(0, 9), st.integers(1, 8), st.integers(1, 6), st.integers(1, 30))
def test_the_ranks_shares_make_up_the_step(stored, squares, wides, pictures, ranks, step):
    samples = [Sample("square", "text", 32, 32, False)] * squares + [Sample("wide", "text", 64, 16, False)] * wides
    schedule = Schedule(samples, pictures, 0)

    def seen(*share):
        batches = training_batches(stored, schedule, step, *share)
        return [(x.shape, x.sum().item(), t.item()) for b in batches for x, t in zip(b.noise, b.t, strict=True)]

    shares = [seen(rank, ranks) for rank in range(ranks)]
    assert sorted(each for share in shares for each in share) == sorted(seen())
    assert len(shares[0]) == max(map(len, shares)) <= min(map(len, shares)) + 1
    if not squares % pictures and not wides % pictures:
        assert len({shape for share in shares for shape, _, _ in share}) == 1


def test_two_ranks_at_batch_1_equal_one_at_batch_2_and_go_on_with_one_or_three(
    capsys, run_toml, tmp_path, alone, start
):
    options = {"steps": 9, "optimizer": "prodigy", "ema": 0.9, "flip": True, "preserve_class": "man"}
    options |= {"arithmetic": "auto", "quantization": "qint8"}
    toml, run = run_toml(**options), Run(tmp_path / "run")
    assert cli(capsys, "train", toml, "--out", run.folder, "--gpus", 2, "--stop-at", 3)["step"] == 3
    assert not workers_of()
    assert cli(capsys, "train", toml, "--out", run.folder, "--batch-size", 2, "--stop-at", 5)["run"] == str(run.folder)
    result = result_of(start([*HERE, "--nproc-per-node", 3, *TRAIN, toml, "--out", run.folder, "--json"]))

    assert result["lora"] == str(run.lora_path("tiny", 9))
    assert any("GPUs at work: 2 of 3. A run keeps" in event["message"] for event in events(run, "note"))
    expected = alone(**options)
    for key, tolerance in {"step": 0, "tokens": 0, "loss": 1e-4, "grad_norm": 1e-3}.items():
        ours, theirs = ([event[key] for event in events(each, "step")] for each in (run, expected))
        assert ours == pytest.approx(theirs, rel=tolerance), key
    ours, theirs = ([sorted(p[:2] for p in e["pictures"]) for e in events(each, "step")] for each in (run, expected))
    assert ours == theirs
    loras = [load_tensors(each.lora_path("tiny", 9)) for each in (run, expected)]
    assert max(relative_error(loras[0][key].float(), value.float()) for key, value in loras[1].items()) < 2e-3


def test_a_run_is_told_from_one_with_another_step(settings, tmp_path):
    run = train_here(dataclasses.replace(settings, batch_size=4, steps=1), tmp_path / "run")

    def folder_for(batch_size, gpus):
        with claimed(dataclasses.replace(settings, batch_size=batch_size, gpus=gpus), run.folder) as chosen:
            return chosen.folder.name, chosen.as_begun(settings).pictures_per_step

    assert [folder_for(*step) for step in [(4, 8), (2, 2), (1, 4)]] == [("run", 4)] * 3
    assert load_settings(run.settings_path).batch_size == 4
    assert [folder_for(*step) for step in [(2, 4), (2, 1)]] == [("run-2", 8), ("run-2", 2)]
    train_here(dataclasses.replace(settings, batch_size=2, steps=1), run.folder)
    assert folder_for(2, 2) == ("run-2", 2)


def test_a_dead_rank_restarts_the_job_and_loses_no_step(settings, tmp_path, alone):
    settings, killed = dataclasses.replace(settings, gpus=2, steps=30), []

    def kill_once(event):
        if event["event"] == "step" and not killed:
            killed.extend(workers_of(workers_of()[0].pid))
            killed[0].kill()

    with claimed(settings, tmp_path / "run") as run:
        train_run(run, settings, kill_once)
    assert ["A rank was lost" in event["message"] for event in events(run, "restart")] == [True]
    assert [event["step"] for event in events(run, "step")] == list(range(1, 31))
    assert_same_state(run, alone(steps=30), **ROUNDING)


def test_no_rank_outlives_a_killed_rank_0(settings, tmp_path):
    settings, others = dataclasses.replace(settings, gpus=2, steps=9999), []

    def kill_and_cancel(event):
        if event["event"] == "step":
            others.extend(workers_of((first := workers_of()[0]).pid))
            first.kill()
            raise KeyboardInterrupt

    with claimed(settings, tmp_path / "run") as run, pytest.raises(KeyboardInterrupt):
        train_run(run, settings, kill_and_cancel)
    assert len(others) == 1
    wait_for(lambda: is_gone(others[0]), 20)


def test_a_rank_that_fails_in_mid_pass_takes_the_others_to_a_plainer_way(run_toml, tmp_path, alone, start):
    run, toml = Run(tmp_path / "run"), run_toml(steps=10)
    result_of(
        start(
            [
                *HERE,
                "--nproc-per-node",
                2,
                *FAULTY,
                toml,
                "--json",
                "--out",
                run.folder,
            ]
        )
    )
    notes = " ".join(event["message"] for event in events(run, "note"))
    assert "Out of memory, so the step is redone" in notes
    assert "without the hand-written backward pass, which failed. RuntimeError: on rank 1" in notes
    first, *_, last = events(run, "plan")
    assert "of 3.0 GiB" in first["message"]
    assert (first["recompute"], last["recompute"]) == (False, True)
    assert_same_state(run, alone(steps=10), **ROUNDING)


def test_torchrun_restarts_after_a_kill_and_saves_when_any_rank_is_told_to_end(run_toml, tmp_path, start):
    run = Run(tmp_path / "run")
    agent = start(
        [*HERE, "--nproc-per-node", 2, "--max-restarts", 1, *TRAIN, run_toml(), "--out", run.folder, "--json", *ENDLESS]
    )
    wait_for(lambda: last_step(run))

    def rank_1():
        return next(child for child in agent.children() if child.environ().get("RANK") == "1")

    rank_1().kill()
    wait_for(lambda: run.step and last_step(run) > run.step + 1 and len(events(run, "device")) == 2)
    ranks = agent.children()
    rank_1().terminate()
    result_of(agent)
    assert [event["step"] for event in events(run, "step")] == list(range(1, run.step + 1))
    assert all(map(is_gone, ranks))


def test_a_stop_saves_every_step_though_a_rank_hangs(run_toml, tmp_path, start):
    run = Run(tmp_path / "run")
    agent = start(
        [*HERE, "--nproc-per-node", 2, *FAULTY, run_toml(), "--out", run.folder, *ENDLESS],
        HANGS=str(tmp_path / "hangs"),
    )
    wait_for((tmp_path / "hangs").exists)
    agent.terminate()
    assert "it does not finish its step" in agent.communicate(timeout=120)[1]
    assert run.step == 3


@pytest.mark.thorough
def test_two_machines_train_one_lora_and_end_when_the_cable_is_pulled(run_toml, tmp_path, settings, alone, start):
    toml, run, there = run_toml(), Run(tmp_path / "run"), tmp_path / "there"
    there.mkdir()
    own = ["--model", shutil.copy(settings.model, there), "--cache-dir", there / "cache", "--out", there / "run"]

    def on_both(port, *flags, **variables):
        place = ["--nnodes", 2, "--master-addr", machines[0].address, "--master-port", port]
        return [
            start(
                machine.command(*TORCHRUN, *place, "--node-rank", rank, *TRAIN, toml, "--json", *flags, *its_own),
                GLOO_SOCKET_IFNAME=CARD,
                **variables,
            )
            for rank, (machine, its_own) in enumerate(zip(machines, (["--out", run.folder], own), strict=True))
        ]

    with two_machines() as machines:
        first, second = map(result_of, on_both(29500))
        assert (first["step"], second, (there / "run").exists()) == (6, None, False)
        assert_same_state(run, alone(), **ROUNDING)

        agents = on_both(29501, *ENDLESS, FLUX2_TRAINER_RANK_TIMEOUT="10")
        wait_for(lambda: last_step(run) > 6)
        ranks = [child for agent in agents for child in agent.children()]
        machines[1].unplug()
        wait_for(lambda: all(map(is_gone, ranks)), 60)
        assert "A rank was lost" in agents[0].communicate(timeout=60)[1]
    assert run.step == last_step(run) > 6


def test_a_machine_with_another_model_is_refused(settings, tmp_path):
    class Crew:
        def be_briefed(self):
            return settings, [], hash_model(Path(settings.model), settings.cache_path)

    with pytest.raises(UserError, match="not the model that rank 0 trains on"):
        joining.follow(Crew(), {"model": str(write_safetensors(tmp_path / "other.safetensors", TINY, seed=1))})


def test_too_few_gpus_and_a_torch_without_distributed_are_named(settings, tmp_path, monkeypatch):
    with monkeypatch.context() as two_cards:
        two_cards.setattr(torch.cuda, "device_count", lambda: 2)
        assert joining.devices_for("cuda:1", 2) == ["cuda:1", "cuda:0"]
        with pytest.raises(UserError, match="3 GPUs were asked for, but torch sees 2"):
            joining.devices_for("cuda", 3)
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    refused = train_here(dataclasses.replace(settings, gpus=2), tmp_path / "run")
    assert "without torch.distributed" in events(refused, "error")[0]["message"]
    assert train_here(settings, tmp_path / "run").step == 6


def test_gpus_that_get_no_picture_do_not_scale_the_learning_rate(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_own_team", lambda *_: nullcontext(ALONE))  # one process takes the whole step
    settings = dataclasses.replace(settings, scale_learning_rate=True)
    many = train_here(dataclasses.replace(settings, gpus=64), tmp_path / "many")
    assert "GPUs at work: 3 of 64. A step takes each picture once" in events(many, "note")[0]["message"]
    assert_same_state(many, train_here(dataclasses.replace(settings, batch_size=3), tmp_path / "one"))
