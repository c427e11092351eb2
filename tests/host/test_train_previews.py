"""Previews in the course of a run, and chained Train nodes, on the toy."""

import dataclasses
import shutil
import time

import numpy as np
import pytest
from PIL import Image
from support import graphs, models
from support.training import assert_same_state, events, workers_of
from support.transformers import TINY, write_gguf, write_safetensors

from trainer_core.demo import toy
from trainer_core.runs import Run
from trainer_core.weights.tensor_files import load_tensors

SLOW = {"every": 2, "sampling_steps": 1000}


def shown(run):
    return [(event["step"], event["quick"]) for event in events(run, "preview")]


def picture(run, step, quick=False):
    (event,) = [each for each in events(run, "preview") if (each["step"], each["quick"]) == (step, quick)]
    return np.array(Image.open(run.folder / event["images"][0]["file"])).astype(int)


@pytest.fixture(scope="module")
def unwatched(server):
    server.run(graphs.toy_training(name="unwatched", steps=5))
    return Run(server.run_folder("unwatched"))


def test_previews_change_nothing_that_is_learnt_and_leave_no_model_behind(server, unwatched):
    write_gguf(server.root / "models" / "diffusion_models" / "previews.gguf", load_tensors(toy.MODEL), ["Q8_0"])
    graph = graphs.toy_previews({"model": "previews.gguf", "every": 3, "quick_every": 1}, name="watched", steps=5)
    graph["previewer"] = graphs.previewer(["train", 0], checkpoints="all", no_lora=True)
    job, run = server.queue(graph), Run(server.run_folder("watched"))
    job.until_status("Preview of step 3 is ready")
    job.until_status("Loading the base model")
    assert server.get("/probe")["transformers"] == 1  # the Demo node's own output
    job.succeed()

    assert_same_state(run, unwatched)
    assert [(event["step"], event["steps"]) for event in events(run, "step")] == [(step, 5) for step in range(1, 6)]
    assert shown(run) == [(0, True), (1, True), (2, True), (0, False), (3, False), (4, True), (5, False)]
    assert events(run, "preview")[-1]["images"][0] | {"file": ""} == {
        "file": "",
        "prompt": "zorbl, left, night",
        "seed": 7,
    }
    assert job.status("previewer").endswith("Rendered 0 pictures and took 3 from disk.")
    np.testing.assert_array_equal(job.pictures("previewer"), [picture(run, step) for step in (0, 3, 5)])
    assert not [
        path.name for path in run.state_folder.iterdir() if path.suffix in (".latents", "") or "pre" in path.name
    ]


def test_a_quick_preview_is_the_full_one_but_for_rounding(server):
    """On a klein, whose CFG needs the empty prompt from the cache too, and with references."""
    path = server.root / "models" / "diffusion_models" / "quick-klein-base.safetensors"
    write_safetensors(path, dataclasses.replace(TINY, guidance=False))
    graph = graphs.toy_previews({"every": 0, "quick_every": 100, "sampling_steps": 4}, name="quick")
    graph["base"] = graphs.node("Flux2TrainerBaseModel", model=path.name, quantization="none")
    graph["train"]["inputs"]["base_model"] = graph["cache"]["inputs"]["base_model"] = ["base", 0]
    server.run(graphs.with_references(graph) | {"previewer": graphs.previewer(["train", 0], no_lora=True)})
    run = Run(server.run_folder("quick"))
    assert len(events(run, "plan")) == 1  # one worker
    learnt = np.abs(picture(run, 3) - picture(run, 0)).mean()
    for step in (0, 3):
        assert np.abs(picture(run, step, quick=True) - picture(run, step)).mean() < learnt / 10


def test_cancel_and_stop_during_a_preview_lose_no_step(server, unwatched):
    graph, run = graphs.toy_previews(SLOW, name="interrupted", steps=5), Run(server.run_folder("interrupted"))
    job = server.queue(graph)
    job.until_status("Rendering picture 1 of 2")
    assert not workers_of(server.process.pid)
    job.cancel()
    assert (run.step, server.get("/probe")["transformers"]) == (2, 1)

    graph["next"] = graphs.train(["demo", 1], run=["train", 0], steps=9)
    job = server.queue(graph)
    job.until_status("Rendering picture 1 of 2")
    (run.folder / "STOP_NOW").touch()
    assert job.succeed().status("train").startswith("interrupted stopped at step 2")
    assert run.step == 2

    server.run(graphs.toy_previews({"every": 2, "sampling_steps": 1, "kind": "dev"}, name="interrupted", steps=2))
    assert shown(run) == [(0, False), (2, False)]
    server.run(graphs.toy_training(name="interrupted", steps=5))
    assert_same_state(run, unwatched)


def test_preview_is_rendered_after_a_kill_that_follows_its_lora(server):
    job = server.queue(graphs.toy_previews({"every": 2, "sampling_steps": 1}, name="killed", steps=3))
    run = Run(server.run_folder("killed"))
    job.until_status("Loading the base model")
    (worker,) = workers_of(server.process.pid)
    while not run.lora_path("killed", 2).exists() and worker.is_running():
        time.sleep(0.0002)
    worker.kill()
    job.succeed()
    assert shown(run) == [(0, False), (2, False), (3, False)]


def test_preview_now_is_served_and_a_failed_preview_does_not_end_the_run(server):
    path = shutil.copy(toy.MODEL, server.root / "models" / "diffusion_models" / "vanishing.safetensors")
    graph = graphs.toy_previews({"model": path.name, "every": 0}, name="failing", steps=9999)
    job, run = server.queue(graph), Run(server.run_folder("failing"))
    job.until_status("Step ")
    path.unlink()
    (run.folder / "PREVIEW_NOW").touch()
    job.until_status("failed. Training is not affected")
    paused = run.step
    job.until_status("Step ")
    job.cancel()
    assert f"The preview of step {paused} failed" in "".join(event["message"] for event in events(run, "note"))
    assert [event["step"] for event in events(run, "step")] == list(range(1, run.step + 1))
    assert run.step > paused


def test_chained_train_nodes_carry_one_run_on(server, unwatched):
    graph = graphs.toy_training("[trigger], left, night", name="chained", steps=2)
    graph["previews"] = graphs.preview_settings(["demo", 2])
    graph["previewer"] = graphs.previewer(["train", 0])
    graph["next"] = graphs.train(["demo", 1], run=["previewer", 0], steps=5, rank=8)
    graph["grid"] = graphs.grid(["train", 0], ["next", 0], ["other", 0], checkpoints="last")
    graph["other"] = graphs.checkpoints("flux2-trainer/unwatched")
    job, run = server.run(graph), Run(server.run_folder("chained"))
    assert_same_state(run, unwatched)
    assert "The run keeps its own rank 4" in job.status("next")
    assert shown(run) == [(2, False)]
    assert events(run, "preview")[0]["t"] < events(run, "step")[2]["t"]
    assert job.status("grid") == "Rendered 3 pictures and took 1 from disk."
    assert "chained: step 2." in server.run(graph).status("previewer")

    graph["base"] = graphs.node("Flux2TrainerBaseModel", model="chained.safetensors", quantization="qint8")
    shutil.copy(toy.MODEL, server.root / "models" / "diffusion_models" / "chained.safetensors")
    graph["next"]["inputs"]["base_model"] = ["base", 0]
    assert "cannot be continued: this Train node differs from it in quantization" in server.queue(graph).fail()


def test_previews_that_cannot_work_are_refused_before_training(server):
    graph = graphs.toy_previews({}, prompts="", name="refused")
    assert "Type some into Cache's preview_prompts" in server.queue(graph).fail()
    graph = graphs.toy_previews({}, name="refused", preview_model=["model", 0])
    assert "does not fit" in server.queue(graph | {"model": graphs.model_loader(models.DEV_GGUF)}).fail()
    assert not server.run_folder("refused").exists()
