"""What previews and grids cost beyond their sampling, in a real ComfyUI: python -m benchmarks.previews grid|training

The models are the GGUF stand-ins of tests/support/models.py. They are tiny, so every fixed cost weighs more here than
beside a real model.
"""

import argparse
import shutil
import statistics
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from tests.support import comfy, graphs, models
from tests.support.graphs import node
from tests.support.loras import random_lora, write_lora
from tests.support.photos import CAPTIONS, write_photos
from tests.support.transformers import DEV
from trainer_core.events import read_events
from trainer_core.runs import Run

PROMPTS = "\n".join(f"[trigger] {place}" for place in ("at home", "at sea", "at night", "in snow"))
CHECKPOINTS, PREVIEWS, EVERY = 8, 10, 5


def training_graph(prompts: str, side: int, steps: int, **values: Any) -> dict[str, Any]:
    graph = graphs.training(models.DEV_GGUF, models.MISTRAL_GGUF, **values)
    graph["cache"]["inputs"]["preview_prompts"] = prompts
    size = {"width": side, "height": side, "sampling_steps": steps}
    return graph | {"previews": graphs.preview_settings(["encoders", 0], models.DEV_GGUF, every=EVERY, **size)}


def cpu_seconds(server: comfy.Server, graph: dict[str, Any]) -> Counter[str]:
    """What the server spends in each kind of node. Unlike the clock, this leaves out other programs."""
    spent: Counter[str] = Counter()
    process, marks = psutil.Process(server.process.pid), []

    def mark(message: dict[str, Any]) -> bool:
        if message["type"] in ("executing", "execution_success"):
            marks.append((message["data"].get("node"), sum(process.cpu_times()[:2])))
        return bool(message["type"] == "execution_success")

    server.queue(graph).until(mark)
    for (name, start), (_, end) in pairwise(marks):
        spent[graph[name]["class_type"] if name else ""] += end - start
    return spent


def grid(server: comfy.Server, side: int, steps: int, rounds: int) -> None:
    folder = server.root / "models" / "loras" / "bench"
    names = [
        write_lora(folder / f"a-{n}.safetensors", random_lora(DEV, seed=n, rank=16)).name for n in range(CHECKPOINTS)
    ]
    shared = training_graph(PROMPTS, side, steps)
    del shared["train"]
    server.run(shared | {"show": node("PreviewAny", source=["cache", 0])})  # encodes the prompts
    ours = shared | {"folder": graphs.checkpoints("bench", "ohwx")}
    ours["grid"] = graphs.grid(["folder", 0], prompts=PROMPTS, no_lora=False)
    stock = shared | {
        "model": graphs.model_loader(models.DEV_GGUF),
        "vae": node("VAELoader", vae_name=models.VAE),
        "guided": node("FluxGuidance", conditioning=["cache", 1], guidance=4),
    }
    for name in names:
        lora = str(Path("bench", name))
        stock[f"lora {name}"] = node("LoraLoaderModelOnly", model=["model", 0], lora_name=lora, strength_model=1)
        guider = node("BasicGuider", model=[f"lora {name}", 0], conditioning=["guided", 0])
        stock |= graphs.stock_render(name, guider, ["vae", 0], steps, width=side, height=side)

    for _ in range(rounds):
        shutil.rmtree(server.root / "models" / "flux2_trainer_cache" / "cells", ignore_errors=True)
        server.forget()
        theirs = cpu_seconds(server, stock)
        server.forget()
        whole, bare = cpu_seconds(server, ours)["Flux2TrainerGrid"], theirs["SamplerCustomAdvanced"]
        decoding = theirs["VAEDecode"]
        print(f"grid {whole:.1f} s, stock samplers {bare:.1f} s ({whole / bare:.3f}x), decoding {decoding:.1f} s")
    server.forget()
    print(f"again, from disk: {cpu_seconds(server, ours)['Flux2TrainerGrid']:.1f} s")
    write_lora(folder / "a.safetensors", random_lora(DEV, seed=CHECKPOINTS, rank=16))
    print(f"with one more checkpoint: {cpu_seconds(server, ours)['Flux2TrainerGrid']:.1f} s")


def training(server: comfy.Server, side: int, steps: int, rounds: int) -> None:
    last, host, resident = EVERY * PREVIEWS + 1, psutil.Process(server.process.pid), []
    graph = training_graph("[trigger] at home", side, steps, name="plain", save_every=last)
    graph["train"]["inputs"]["steps"] = last
    server.run(graph)
    graph["train"]["inputs"] |= {"name": "previewed", "previews": ["previews", 0]}
    job = server.queue(graph)
    for step in range(EVERY, last, EVERY):
        job.until_status(f"Preview of step {step} is ready")
        job.until_status("Loading the base model")
        resident.append(round(host.memory_info().rss / 2**20))
    job.succeed()
    print(f"ComfyUI's resident MiB after each preview: {resident}")

    plain, run = (Run(server.run_folder(name)) for name in ("plain", "previewed"))
    states = [each.lora_path(each.folder.name, last).read_bytes() for each in (plain, run)]
    tensors = [data[8 + int.from_bytes(data[:8], "little") :] for data in states]  # the headers hold the names
    print(f"the last LoRA is the same as with no previews: {tensors[0] == tensors[1]}")

    log = read_events(run.events_path)
    usual = statistics.median(event["step_s"] for event in log if event.get("step_s") and event["event"] == "step")

    def first(after: float, **fields: Any) -> float:
        return float(next(e["t"] for e in log if e["t"] >= after and fields.items() <= e.items()))

    parts = []
    for step in range(EVERY, last, EVERY):
        left = first(0, event="step", step=step)
        render, shown = first(left, phase="render"), first(left, event="preview", step=step)
        load, back = first(shown, phase="load"), first(shown, event="step") - usual
        parts.append((render - left, load - shown, back - load, back - left - (shown - render), shown - render))
    labels = (
        "saving and leaving",
        "releasing, and starting Python",
        "loading and warming up",
        "all three",
        "rendering",
    )
    for label, seconds in zip(labels, zip(*parts, strict=True), strict=True):
        print(f"{label}: median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["grid", "training"])
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--steps", type=int, default=20, help="Sampling steps.")
    parser.add_argument("--rounds", type=int, default=2, help="How often the grid and the stock graph take turns.")
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as temporary:
        models.write_models(Path(temporary, "models"))
        write_photos(Path(temporary, "input", "my_photos"), dict.fromkeys(CAPTIONS, "a photo"))
        with comfy.serve(comfy.find_comfyui(), Path(temporary)) as running:
            {"grid": grid, "training": training}[options.pop("what")](running, **options)
