"""Saving in the background and by the clock, and what becomes of damaged files."""

import dataclasses
import errno
import os
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.training import assert_same_state, claimed, events, train_here

from trainer_core import files
from trainer_core.errors import UserError
from trainer_core.runs import Run
from trainer_core.supervisor import train_run
from trainer_core.train import learner, pass_inputs, saver
from trainer_core.train.flow import flow_losses
from trainer_core.train.snapshot import Snapshot
from trainer_core.weights.tensor_files import CHECKSUM, CPU, load_tensors, save_tensors, with_checksum


class PowerCut(BaseException):
    """Nothing is saved on its way out."""


def at_step(step, action):
    return lambda event: event["event"] == "step" and event["step"] == step and action()


def cut_power():
    raise PowerCut


def flip(path, at=-100):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.fixture
def paced(monkeypatch):
    """Each step takes so many seconds on the saver's clock, and writing takes none."""
    now, after = [0.0], saver.Saver.after
    monkeypatch.setattr(saver, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def pace(seconds):
        def timed(self, *arguments):
            self._wait()
            now[0] += seconds
            after(self, *arguments)

        monkeypatch.setattr(saver.Saver, "after", timed)

    return pace


@pytest.mark.parametrize(("step_s", "saved"), [(10, []), (70, [4]), (140, [2, 4, 6]), (400, [1, 2, 3, 4, 5, 6])])
def test_the_clock_saves_a_state_before_the_next_step_would_make_it_late(settings, tmp_path, paced, step_s, saved):
    paced(step_s)
    run = train_here(settings, tmp_path / "run")
    assert [event["step"] for event in events(run, "state")] == saved
    assert run.lora_steps("tiny") == [6]


def test_a_state_without_a_lora_is_continued_and_ends_no_run(settings, tmp_path, paced):
    paced(140)
    with pytest.raises(PowerCut):
        train_here(settings, tmp_path / "run", at_step(5, cut_power))
    run = Run(tmp_path / "run")
    assert (run.step, run.lora_steps("tiny")) == (4, [])
    with claimed(shorter := dataclasses.replace(settings, steps=4), run.folder) as same:
        assert train_run(same, shorter, print).lora == run.lora_path("tiny", 4)
    assert_same_state(train_here(settings, run.folder), train_here(settings, tmp_path / "unbroken"))
    assert [event["step"] for event in events(run, "step")] == [1, 2, 3, 4, 5, 5, 6]


@pytest.mark.parametrize("options", [{}, {"ema": 0.9, "adapter": "lokr", "optimizer": "prodigy"}], ids=str)
def test_steps_go_on_during_a_write_and_do_not_reach_its_files(settings, tmp_path, monkeypatch, options):
    settings, run = dataclasses.replace(settings, save_every=3, **options), Run(tmp_path / "run")
    has_moved_on, write_state, announced = threading.Event(), saver.write_state, []

    def slowly(*arguments):
        assert has_moved_on.wait(60)
        write_state(*arguments)

    def watch(event):
        at_step(5, has_moved_on.set)(event)
        if event.get("lora"):
            announced.append((has_moved_on.is_set(), run.has_lora("tiny", event["step"]), run.step))

    short = train_here(dataclasses.replace(settings, steps=3), tmp_path / "short")
    monkeypatch.setattr(saver, "write_state", slowly)
    train_here(settings, run.folder, watch)
    assert announced == [(True, True, 3), (True, True, 6)]
    assert run.state_path(3).read_bytes() == short.state_path(3).read_bytes()
    assert run.lora_path("tiny", 3).read_bytes() == short.lora_path("tiny", 3).read_bytes()


@pytest.mark.parametrize(
    ("device", "overlap"),
    [
        ("cpu", False),
        ("cpu", True),
        pytest.param("cuda", True, marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
    ],
)
def test_a_snapshot_reuses_its_memory_and_misses_the_next_update(device, overlap):
    weight = torch.ones(5000, 5000, device=device, requires_grad=True)
    tensors = {"weight": weight, "count": torch.zeros((), device=device), "odd": torch.ones(3, dtype=torch.uint8)}
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], lr=1)
    snapshot, places = Snapshot(weight.device, overlap), set()
    for expected in (1, 0, -1):
        snapshot.take(tensors)
        optimizer.step()
        copies = snapshot.tensors()
        assert copies["weight"].eq(expected).all() and copies["odd"].tolist() == [1, 1, 1]
        places.add(tuple(copy.data_ptr() for copy in copies.values()))
    snapshot.close()
    assert len(places) == 1


def test_the_second_stream_waits_for_the_step_and_is_waited_for(monkeypatch):
    """The CPU has no streams that could race, so only the order of the calls is seen."""
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    backend, weight = MagicMock(), torch.ones(3, requires_grad=True)
    snapshot = Snapshot(CPU, overlap=True)
    snapshot.take({"weight": weight})
    torch.optim.SGD([weight]).step()
    snapshot.tensors()
    snapshot.close()
    calls = [name.rpartition(".")[2] for name, *_ in backend.mock_calls if "." in name and "bool" not in name]
    assert calls == ["wait_stream", "__enter__", "record", "__exit__", "wait", "synchronize"]


def test_a_write_that_fails_in_the_background_ends_the_run_and_names_the_file(settings, tmp_path, monkeypatch):
    def failing_drive(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    settings = dataclasses.replace(settings, steps=9999, save_every=2)
    break_it = at_step(2, lambda: monkeypatch.setattr(files.os, "fsync", failing_drive))
    run = train_here(settings, tmp_path / "run", break_it)
    assert ".state could not be written" in events(run, "error")[0]["message"]
    assert events(run, "step")[-1]["step"] <= 4
    assert [event["lora"] for event in events(run, "checkpoint")] == [None]
    assert not [*run.lora_steps("tiny"), *tmp_path.rglob("*.part")]


def test_a_lora_that_could_not_be_written_is_made_at_the_next_start(settings, tmp_path, monkeypatch):
    settings, has_moved_on = dataclasses.replace(settings, steps=9, save_every=3), threading.Event()

    def no_room(*arguments):
        assert has_moved_on.wait(60)
        raise files.DiskFull("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr(saver, "write_lora", no_room)
        run = train_here(settings, tmp_path / "run", at_step(4, has_moved_on.set))
    assert (run.state_steps()[0], run.step > 3, run.lora_steps("tiny")) == (3, True, [])
    train_here(settings, run.folder)
    unbroken = train_here(settings, tmp_path / "unbroken")
    assert all(run.lora_path("tiny", n).read_bytes() == unbroken.lora_path("tiny", n).read_bytes() for n in (3, 6, 9))


def test_a_run_without_states_is_not_trained_again_over_its_loras(settings, tmp_path):
    run = train_here(settings := dataclasses.replace(settings, steps=2, save_every=1), tmp_path / "run")
    for step in run.state_steps():
        run.state_path(step).unlink()
    run.lora_path("tiny", 2).write_bytes(bytes(100))
    with claimed(settings, run.folder) as chosen:
        assert chosen.folder.name == "run-2"


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot flush a folder")
def test_a_state_is_flushed_with_its_folder_before_an_older_one_goes(settings, tmp_path, monkeypatch):
    run, fsync, seen = Run(tmp_path / "run"), os.fsync, []

    def flush(descriptor):
        if run.state_folder.exists() and os.path.samestat(os.fstat(descriptor), run.state_folder.stat()):
            seen.append(run.state_steps())
        fsync(descriptor)

    monkeypatch.setattr(files.os, "fsync", flush)
    train_here(dataclasses.replace(settings, save_every=2), run.folder)
    assert seen == [[2], [2, 4], [2, 4, 6]]


def test_pruning_deletes_only_our_older_states(settings, tmp_path):
    run = train_here(dataclasses.replace(settings, steps=1), tmp_path / "run")
    kept = [run.folder / "favourite.safetensors", run.lora_path("other", 1), run.state_folder / "000001.state.bak"]
    kept.append(run.lora_path("tiny", 1).rename(run.state_folder / "000001.safetensors"))
    for path in kept:
        path.touch()
    train_here(dataclasses.replace(settings, steps=8, save_every=1), run.folder)
    assert (run.lora_steps("tiny"), run.state_steps()) == (list(range(1, 9)), [7, 8])
    assert all(path.exists() for path in kept)


@given(st.data())
def test_no_flipped_bit_changes_what_a_file_with_a_checksum_gives(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "checked.safetensors"
    tensors = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(4, dtype=torch.bfloat16)}
    save_tensors(path, tensors, with_checksum(tensors, {"step": "1"}))
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content)
    try:
        loaded = load_tensors(path)
    except UserError:
        return
    assert CHECKSUM.encode() not in content
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(settings, tmp_path):
    settings = dataclasses.replace(settings, save_every=2)
    unbroken, run = train_here(settings, tmp_path / "unbroken"), Run(tmp_path / "run")
    for damage in (
        flip,
        lambda path: path.write_bytes(path.read_bytes()[:-8]),
        lambda path: path.write_bytes(path.read_bytes()[:-4096] + bytes(4096)),
    ):
        train_here(settings, run.folder)
        damage(run.state_path(6))
        with run.events_path.open("ab") as log:
            log.write(bytes(4096))  # as a power cut leaves it
        assert_same_state(train_here(settings, run.folder), unbroken)
    assert sum("step 6 is damaged" in event["message"] for event in events(run, "note")) == 3

    run.lora_path("tiny", 6).write_bytes(bytes(100))
    train_here(settings, run.folder)
    assert run.lora_path("tiny", 6).read_bytes() == unbroken.lora_path("tiny", 6).read_bytes()

    for step in run.state_steps():
        flip(run.state_path(step))
    train_here(settings, run.folder)
    assert "no earlier state is whole" in events(run, "error")[0]["message"]
    assert (run.state_steps(), run.lora_steps("tiny")) == ([4, 6], [2, 4, 6])


def test_an_entry_that_is_damaged_in_mid_run_costs_no_step_and_is_encoded_again(settings, tmp_path):
    settings = dataclasses.replace(settings, steps=8)
    entries = settings.cache_path / "encoded"
    run = train_here(settings, tmp_path / "run", at_step(2, lambda: [flip(path) for path in entries.iterdir()]))
    assert "was damaged. Start the run again" in events(run, "error")[0]["message"]
    assert 2 <= run.step == events(run, "step")[-1]["step"] < 8
    train_here(settings, run.folder)
    fresh = dataclasses.replace(settings, cache_dir=str(tmp_path / "fresh"))
    assert_same_state(run, train_here(fresh, tmp_path / "unbroken"))


@pytest.fixture
def poisoned(monkeypatch):
    """The steps whose loss is NaN."""
    steps, step = set(), learner.Learner.step

    def poisoning(self, batches, number):
        factor = torch.nan if number in steps else 1
        monkeypatch.setattr(pass_inputs, "flow_losses", lambda *arguments: flow_losses(*arguments) * factor)
        return step(self, batches, number)

    monkeypatch.setattr(learner.Learner, "step", poisoning)
    return steps


def test_skipped_steps_change_no_weight_and_are_counted_across_workers(settings, tmp_path, poisoned):
    poisoned.update((3, 5))
    run = train_here(dataclasses.replace(settings, steps=3, save_every=1), tmp_path / "run")
    torch.testing.assert_close(load_tensors(run.state_path(3)), load_tensors(run.state_path(2)), rtol=0, atol=0)
    train_here(settings, run.folder)
    *_, skipped, summary = (event["message"] for event in events(run, "note"))
    assert skipped.startswith("Step 5 was skipped") and skipped.endswith("so far: 2.")
    assert summary.startswith("2 of 6 steps had no finite loss")


def test_a_loss_that_stays_infinite_stops_the_run_at_its_last_good_step(settings, tmp_path, poisoned):
    settings = dataclasses.replace(settings, steps=100, save_every=4)
    poisoned.update(range(8, 100))
    for _ in range(2):
        run = train_here(settings, tmp_path / "run")
        message = events(run, "error")[-1]["message"]
        assert "10 steps in a row" in message and "up to 7 are saved" in message
        assert run.state_steps() == [4, 7]
    poisoned.clear()
    settings = dataclasses.replace(settings, steps=9)
    assert_same_state(train_here(settings, run.folder), train_here(settings, tmp_path / "unbroken"))


def test_an_error_just_after_a_skipped_step_saves_the_good_ones(settings, tmp_path, poisoned):
    def fail():
        raise UserError("the cache has gone")

    poisoned.add(4)
    run = train_here(settings, tmp_path / "run", lambda event: event.get("skipped") and fail())
    assert (run.state_steps(), run.lora_steps("tiny")) == ([3], [3])


def test_weights_that_have_overflowed_are_never_saved(settings, tmp_path, monkeypatch):
    step = learner.Learner.step

    def overflowing(self, batches, number):
        figures = step(self, batches, number)
        next(iter(self.optimizer.tensors.values())).data.mul_(torch.inf if number == 4 else 1)
        return figures

    monkeypatch.setattr(learner.Learner, "step", overflowing)
    run = train_here(dataclasses.replace(settings, steps=4, save_every=2), tmp_path / "run")
    assert "weights of step 4 are not finite" in events(run, "error")[0]["message"]
    assert (run.state_steps(), run.lora_steps("tiny")) == ([2], [2])
