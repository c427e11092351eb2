"""Each feature's CPU seconds at the usual size and at ten times it, from the command line and in a real ComfyUI.

python -m benchmarks.growth [--only cli|nodes] [--scales 1 10] [--seed N]

Size 1 is 40 photos of 6 sizes, 8 checkpoints, a history of 2,000 steps, and 48 steps that are really trained.
The model is tiny and the encoders are the toy's, so that what is timed is everything around them. Linux only.
"""

import argparse
import dataclasses
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import requests

from tests.support import comfy, graphs
from tests.support.datasets import paint
from tests.support.host_encoding import packing
from tests.support.run_folders import STEP_S, WrittenRun
from tests.support.transformers import TINY, write_safetensors
from trainer_core.settings import TOY, Settings
from trainer_core.settings_file import save_settings

PICTURES, BUCKETS, CHECKPOINTS, HISTORY, TRAINED = 40, 6, 8, 2000, 48
Jobs = Iterator[tuple[str, Callable[[], object]]]
"""What is done between two jobs is not timed."""


def write_photos(folder: Path, scale: int, rng: random.Random) -> Path:
    sizes = [(rng.randrange(96, 400), rng.randrange(96, 400)) for _ in range(BUCKETS * scale)]
    words = ["red", "old", "cat", "street", "at night", "in the rain", "close up", "smiling", "left", "meadow"]
    for number in range(PICTURES * scale):
        caption = f"{', '.join(rng.choices(words, k=12))}, {number}"
        paint(folder / f"{number % 7}" / f"{number}.jpg", rng.choice(sizes), caption, rng.randrange(2**32))
    time.sleep(2)  # the audit does not remember files that are newer
    return folder


def write_sets(folder: Path, scale: int, rng: random.Random) -> list[Path]:
    """As many photos again, in two datasets at size 1."""
    sets = [folder / str(number) for number in range(2 * scale)]
    for number in range(PICTURES * scale):
        paint(sets[number % len(sets)] / f"{number}.jpg", (256, 256), "a photo", rng.randrange(2**32))
    time.sleep(2)
    return sets


def write_history(folder: Path, scale: int) -> None:
    """Logs as long as a real run's, ahead of this one's own."""
    run, steps = WrittenRun(folder), HISTORY * scale
    own = run.events_path.read_bytes()
    for log in ("events.jsonl", "telemetry.jsonl"):
        (folder / log).unlink(missing_ok=True)
    run.train(1, steps, steps, pictures=[["0123456789ab", 0.5, 0.5]])
    run.watch(0, steps * STEP_S)
    with run.events_path.open("ab") as log:
        log.write(own)


def commands(root: Path, scale: int, rng: random.Random) -> Jobs:
    def command(*words: object) -> Callable[[], object]:
        line = [sys.executable, "-m", "trainer_core", *map(str, words)]
        return lambda: subprocess.run(line, check=True, capture_output=True)

    photos, model = write_photos(root / "photos", scale, rng), write_safetensors(root / "tiny.safetensors", TINY)
    settings = Settings(dataset=str(photos), model=str(model), text_encoder=TOY, vae=TOY, cache_dir=str(root / "cache"))
    steps, run = TRAINED * scale, root / settings.name
    settings = dataclasses.replace(settings, resolution=256, steps=steps, save_every=TRAINED // CHECKPOINTS, rank=4)
    save_settings(settings, toml := root / "run.toml")
    tables = (f"[[datasets]]\nimage_directory = '{each}'\n" for each in write_sets(root / "sets", scale, rng))
    (root / "kohya.toml").write_text("".join(tables))

    yield "start-up (`--help`)", command("--help")
    yield "`import`, 2 datasets", command("import", root / "kohya.toml")
    yield "`inspect`", command("inspect", toml)
    yield "`inspect` again", command("inspect", toml)
    yield "`inspect --export`", command("inspect", toml, "--export", root / "exported")
    yield "`cache`", command("cache", toml)
    yield "`cache` again", command("cache", toml)
    yield "`train`", command("train", toml)
    write_history(run, scale)
    yield "`diagnose`", command("diagnose", run)
    yield "`report`", command("report", run, "--out", root / "report.json")
    yield "`train` one step more", command("train", toml, "--steps", steps + 1)
    yield "`pack`", command("pack", toml, "--out", root / "away")
    there = ["--model", model, "--cache-dir", root / "there", "--steps", steps + 2]
    yield "`train` one step of the pack", command("train", root / "away" / "run.toml", *there)


def nodes(server: comfy.Server, scale: int, rng: random.Random) -> Jobs:
    def queue(graph: dict[str, Any]) -> Callable[[], object]:
        return lambda: server.run(graph)

    name, steps = f"size {scale}", TRAINED * scale
    photos = write_photos(server.root / "input" / name, scale, rng)
    dataset = {"dataset": graphs.node("Flux2TrainerDataset", folder=name, trigger="ohwx", resolution=256, held_out=1)}
    yield "Dataset", queue(dataset)
    yield "Dataset, unchanged", queue(dataset)
    next(photos.rglob("*.txt")).write_text("another caption")
    yield "Dataset, one caption edited", queue(dataset)
    targets_url = f"{server.url}/flux2_trainer/dataset/targets?folder={name}"
    yield "upload: list the folder", lambda: requests.put(targets_url, json=["new.txt"]).raise_for_status()

    chain: dict[str, Any] = {}
    for link, folder in enumerate(write_sets(server.root / "input" / f"sets {scale}", scale, rng)):
        chain[f"{link}"] = graphs.dataset(str(folder))
        chain[f"{link}"]["inputs"] |= {"add_to": [f"{link - 1}", 0]} if link else {}
    yield "Dataset, a chain of 2", queue(chain)
    images = graphs.node("EmptyImage", width=256, height=192, batch_size=PICTURES * scale, color=scale)
    noisy = graphs.node("ImageAddNoise", image=["images", 0], seed=0, strength=0.2)
    received = graphs.node("Flux2TrainerDatasetFromImages", images=["noisy", 0], trigger="", resolution=256, held_out=1)
    yield "Dataset From Images", queue({"images": images, "noisy": noisy, "dataset": received})

    graph = graphs.toy_training("a cat", name=name, steps=steps, save_every=TRAINED // CHECKPOINTS, learning_rate=1e-4)
    graph |= dataset | {"base": graphs.node("Flux2TrainerBaseModel", model="tiny.safetensors", quantization="none")}
    graph["cache"]["inputs"] |= {"dataset": ["dataset", 0], "base_model": ["base", 0]}
    graph["train"]["inputs"]["base_model"] = ["base", 0]
    caching = {key: graph[key] for key in graph if key != "train"}
    caching["show"] = graphs.node("PreviewAny", source=["cache", 1])
    server.run(
        {key: graph[key] for key in ("dataset", "demo")} | {"show": graphs.node("PreviewAny", source=["demo", 2])}
    )
    yield "Cache", queue(caching)
    graph["cache"]["inputs"]["preview_prompts"] = "a dog"
    yield "Cache, one prompt edited", queue(caching)
    yield "Train", queue(graph)
    write_history(server.run_folder(name), scale)
    yield "panel, first view", lambda: server.get(f"/flux2_trainer/run?name={name}&view=gpu")
    yield "panel, 100 views more", lambda: [server.get(f"/flux2_trainer/run?name={name}") for _ in range(100)]
    graph["train"]["inputs"]["steps"] += 1
    yield "Train one step more", queue(graph)
    yield "Pack Run", queue(packing(graph))

    run = {"run": graphs.checkpoints(f"flux2-trainer/{name}"), "demo": graph["demo"]}
    yield "Checkpoints, Pick best", queue(run | {"pick": graphs.pick(["run", 0], checkpoint="best")})
    run["previews"] = graphs.preview_settings(["demo", 2])
    yield "Previewer, all", queue(run | {"shown": graphs.previewer(["run", 0], checkpoints="all")})
    yield "Grid, from disk", queue(run | {"grid": graphs.grid(["run", 0], no_lora=False)})
    yield "Grid, 2 more seeds", queue(run | {"grid": graphs.grid(["run", 0], seeds="1, 2")})


def measure(jobs: Jobs, process: psutil.Process, table: dict[str, list[float]]) -> None:
    """The process's own time, and that of the children that it has waited for."""
    for label, job in jobs:
        before = sum(process.cpu_times()[:4])
        job()
        table[label].append(sum(process.cpu_times()[:4]) - before)
        print(json.dumps([label, round(table[label][-1], 2)]), file=sys.stderr)


def main(only: str | None, scales: list[int], seed: int, root: Path) -> None:
    table: dict[str, list[float]] = defaultdict(list)
    rng = random.Random(seed)
    for scale in scales if only != "nodes" else ():
        measure(commands(root / f"size {scale}", scale, rng), psutil.Process(), table)
    if only != "cli":
        write_safetensors(root / "models" / "diffusion_models" / "tiny.safetensors", TINY)
        with comfy.serve(comfy.find_comfyui(), root) as server:
            server.run(graphs.toy_previews({}, steps=1))  # what is imported on first use
            for scale in scales:
                measure(nodes(server, scale, rng), psutil.Process(server.process.pid), table)
    print(f"| CPU seconds | {' | '.join(f'{scale}x' for scale in scales)} |\n|{'---|' * (len(scales) + 1)}")
    for label, seconds in table.items():
        print(f"| {label} | {' | '.join(f'{each:.2f}' for each in seconds)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("cli", "nodes"))
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--seed", type=int, default=0, help="Other pictures, sizes and captions.")
    with tempfile.TemporaryDirectory() as scratch:
        main(**vars(parser.parse_args()), root=Path(scratch))
