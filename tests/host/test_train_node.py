"""Stopping, continuing and starting anew, on the toy."""

import shutil

import pytest
from support.graphs import toy_training
from support.training import assert_same_state, events, workers_of

from trainer_core.runs import Run


def test_cancel_saves_and_the_next_queue_continues_at_that_step(server):
    job, run = server.queue(toy_training(name="cancel", steps=9999)), Run(server.run_folder("cancel"))
    job.until_status("s a step")
    job.cancel()
    stopped = run.step
    assert stopped == events(run, "step")[-1]["step"] >= 2
    assert f"stopped at step {stopped}" in job.sent("flux2_trainer.status")[-1]["text"]
    assert not workers_of(server.process.pid)

    job = server.run(toy_training(name="cancel", steps=stopped + 3, save_every=1, preview_prompts="a star"))
    assert [bar["value"] for bar in job.sent("progress") if bar["node"] == "train"][-1] == stopped + 3
    assert "held-out loss" in job.status("train")
    server.run(toy_training(name="unbroken", steps=stopped + 3))
    assert_same_state(run, Run(server.run_folder("unbroken")))


def test_the_same_graph_continues_after_a_stop_and_rests_once_finished(server):
    graph, run = toy_training(name="stop", steps=30), Run(server.run_folder("stop"))
    for marker in ("Loading the base", "Step "):
        job = server.queue(graph)
        job.until_status(marker)
        (run.folder / "STOP_NOW").touch()
        assert "stop stopped at step" in job.succeed().status("train")
    assert 0 < run.step < 30
    assert "stop finished at step 30" in server.run(graph).status("train")
    assert [event["step"] for event in events(run, "step")] == list(range(1, 31))
    server.run(graph)
    assert "train" not in server.run(graph).executed()


def test_changes_continue_the_run_or_start_a_numbered_one(server):
    def queue(**values):
        return server.run(toy_training(name="numbered", **values)).status("train").splitlines()[0]

    assert queue(steps=1) == "numbered finished at step 1."
    assert queue(steps=1, rank=2) == "numbered-2 finished at step 1."
    assert queue(steps=2, memory_plan="lean") == "numbered finished at step 2."
    shutil.rmtree(server.run_folder("numbered-2"))
    shutil.rmtree(server.root / "models" / "flux2_trainer_cache" / "quantized")
    for entry in (server.root / "models" / "flux2_trainer_cache" / "encoded").iterdir():
        if entry.stat().st_size < 20_000:  # the toy's
            entry.unlink()
    assert queue(steps=3) == "numbered finished at step 3."


@pytest.mark.thorough
def test_a_dead_worker_is_reported_and_restarted(server):
    job = server.queue(toy_training(name="dies", steps=20, save_every=2))
    job.until_status("Saved dies-000002")
    workers_of(server.process.pid)[0].kill()
    status = job.succeed().status("train")
    assert all(part in status for part in ("finished at step 20", "The worker died", "Restart 1 of 3"))


def test_cancel_while_the_worker_starts(server):
    job = server.queue(toy_training(name="early"))
    job.until_status("Starting early")
    job.cancel()
    assert not workers_of(server.process.pid)


@pytest.mark.thorough
def test_two_gpus_cancel_whole_and_the_run_goes_on_with_one(server):
    job, run = server.queue(toy_training(name="pair", steps=9999, gpus=2)), Run(server.run_folder("pair"))
    job.until_status("s a step")
    (other,) = workers_of(workers_of(server.process.pid)[0].pid)
    job.cancel()
    assert not other.is_running()
    assert "pair finished" in server.run(toy_training(name="pair", steps=run.step + 1)).status("train")
    assert [(e["step"], len(e["pictures"])) for e in events(run, "step")] == [(1 + n, 2) for n in range(run.step)]
