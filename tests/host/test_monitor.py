"""The Stall Monitor in a real ComfyUI, with real workers and bursts, on a card that stalls on request."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import requests
from support import graphs
from support.loras import random_lora, write_lora
from support.stalling import StallingCard
from support.training import crash, events, workers_of
from support.waiting import wait_for

from trainer_core.demo import toy
from trainer_core.monitor.card import BURST_BYTES
from trainer_core.monitor.telemetry import Log
from trainer_core.runs import Run
from trainer_core.settings import SPECS
from trainer_core.weights.architecture import FAMILIES


@pytest.fixture
def card(server, tmp_path):
    card = StallingCard(tmp_path / "card")
    requests.post(f"{server.url}/probe/card", data=str(card.folder)).raise_for_status()
    yield card
    requests.delete(f"{server.url}/probe/card").raise_for_status()
    assert not workers_of(server.process.pid)


def monitor(**values):
    widgets = {key: SPECS[key].default for key in ("rescue", "preventive_bursts", "skip_stalled_previews")}
    return graphs.node("Flux2TrainerStallMonitor", **widgets | values)


def until_node_says(job, node, text):
    job.until(lambda m: m["type"] == "flux2_trainer.status" and m["data"]["node"] == node and text in m["data"]["text"])


def test_training_is_rescued_and_a_preview_that_cannot_be_is_skipped(server, card):
    graph = graphs.toy_previews(
        {"every": 0, "sampling_steps": 100}, name="stalling", steps=9999, monitor=["monitor", 0]
    )
    job, run = server.queue(graph | {"monitor": monitor(rescue="on")}), Run(server.run_folder("stalling"))
    card.become("stalled")  # from the start, as most are
    until_node_says(job, "monitor", "The GPU is stalled")
    job.until_status("A rescue burst ran at")
    card.become("healthy")
    until_node_says(job, "train", "Speed is back")

    card.set(bursts="crash")
    (run.folder / "PREVIEW_NOW").touch()
    wait_for(lambda: any(sample.phase == "render" and sample.step > 8 for sample in Log(run.folder)))
    card.become("stalled")
    job.until_status("It was skipped")
    card.become("healthy")
    paused = run.step
    job.until_status(" of 9999")
    job.cancel()
    assert [event["step"] for event in events(run, "step")] == list(range(1, run.step + 1))
    assert run.step > paused
    assert sum("failed" in burst["message"] for burst in events(run, "burst")) == 3
    assert any("No burst helped" in verdict["message"] for verdict in events(run, "verdict"))
    assert {sample.phase for sample in Log(run.folder) if sample.power_w == 240} >= {"train", "burst", "render"}


def test_an_ordinary_sampler_is_rescued_and_renders_the_same(server, card):
    def render(model):
        guider = graphs.node("BasicGuider", model=model, conditioning=["text", 0])
        text = graphs.node("CLIPTextEncode", clip=["demo", 4], text="a plain red star, left, night")
        return {"demo": graphs.node("Flux2TrainerDemo"), "text": text} | graphs.stock_render(
            "picture", guider, ["demo", 5], steps=25
        )

    card.become("stalled")
    card.set(step_s=3)
    job = server.queue(render(["monitor", 1]) | {"monitor": monitor(rescue="on", model=["demo", 3])})
    until_node_says(job, "monitor", "A rescue burst ran at")
    card.become("healthy")
    until_node_says(job, "monitor", "Speed is back")
    card.set(step_s=0)
    watched = job.succeed().pictures("picture")
    np.testing.assert_array_equal(watched, server.run(render(["demo", 3])).pictures("picture"))
    with_room, *_, without = map(int, (card.folder / "reserves").read_text().split())
    assert with_room - without == BURST_BYTES
    log = job.status("monitor").rpartition("log is ")[2]
    assert {sample.power_w for sample in Log(Path(log)) if sample.phase == "render"} >= {240, 385}
    assert "nothing is connected" in server.queue(render(["monitor", 1]) | {"monitor": monitor()}).fail()


def test_the_previewer_and_the_grid_are_watched_with_the_node_or_without(server, card):
    graph = {
        "demo": graphs.node("Flux2TrainerDemo"),
        "folder": graphs.checkpoints("stalls"),
        "monitor": monitor(rescue="on"),
    }
    graph["previews"] = graphs.preview_settings(["demo", 2], "stalls.safetensors", sampling_steps=100)
    shutil.copy(toy.MODEL, server.root / "models" / "diffusion_models" / "stalls.safetensors")
    (folder := server.root / "models" / "loras" / "stalls").mkdir(parents=True)
    write_lora(folder / "one.safetensors", random_lora(FAMILIES["toy"].architecture, "ours", 0))
    card.set(bursts="crash", step_s=0.2)  # at full speed, a render can finish before its verdict
    card.become("stalled")
    for make, wire, node, verdict in [
        (graphs.grid, {}, "judge", "set rescue to on"),
        (graphs.previewer, {"monitor": ["monitor", 0]}, "monitor", "answers with a burst"),
        (graphs.grid, {"monitor": ["monitor", 0]}, "judge", "taken as the usual"),
    ]:
        job = server.queue(graph | {"judge": make(["folder", 0], prompts="a star", **wire)})
        until_node_says(job, node, verdict)
        job.until(lambda message: message["type"] == "progress")  # it is reported, and goes on
        job.cancel()


def test_neither_a_crash_in_warming_up_nor_a_lost_gpu_is_forgotten_after_a_preview(server, card):
    graph = graphs.toy_previews({"every": 1, "sampling_steps": 2}, name="faulty", steps=3)
    card.set(hung=True)
    job, run = server.queue(graph), Run(server.run_folder("faulty"))
    wait_for(lambda: events(run, "probe"))
    crash(workers_of(server.process.pid)[0])
    job.until_status("without Triton or compiling")
    card.set(hung=False)
    job.until_status("Rendering picture")
    card.set(lost=True)
    job.until_status("has lost the GPU")
    (worker,) = wait_for(lambda: [each for each in workers_of(server.process.pid) if "train" in each.cmdline()])
    assert "--plain" in worker.cmdline()
    card.set(lost=False)
    assert "faulty finished at step 3" in job.succeed().status("train")
    assert len(events(run, "device")) == 3  # it no longer makes way


def test_a_slow_quick_preview_holds_up_neither_the_steps_nor_cancel(server, card):
    card.set(decoding_waits=True, step_s=0)
    job = server.queue(graphs.toy_previews({"every": 0, "quick_every": 1}, name="decoding", steps=9999))
    job.until_status("was dropped")
    requests.post(f"{server.url}/interrupt").raise_for_status()
    wait_for(lambda: not workers_of(server.process.pid) and events(Run(server.run_folder("decoding")), "end"))
    card.set(decoding_waits=False)
    assert job.finish().ending["type"] == "execution_interrupted"
