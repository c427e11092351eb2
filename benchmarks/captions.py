"""Encode captions in ComfyUI with our Cache node and with the stock node: python -m benchmarks.captions

The encoder is one of the stand-ins of tests/support/models.py. They have the real width, depth and attention, but
almost no MLP.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

from PIL import Image

from tests.support import comfy, graphs, models

WORDS = ["a", "woman", "in", "the", "red", "coat", "stands", "by", "an", "old", "wall", "at", "dusk", "soft", "light"]


def main(count: int, stock_count: int, encoder: str) -> None:
    rng = random.Random(0)
    captions = [f"ohwx {index} " + " ".join(rng.choices(WORDS, k=rng.randint(4, 20))) for index in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        models.write_models(root / "models")
        (photos := root / "input" / "my_photos").mkdir(parents=True)
        for index, caption in enumerate(captions):
            Image.new("RGB", (64, 64)).save(photos / f"{index}.png")  # one picture, so that it is encoded once
            (photos / f"{index}.txt").write_text(caption)

        ours = graphs.training(models.DEV_FILE if "mistral" in encoder else models.KLEIN_FILE, encoder)
        ours["train"] = graphs.node("PreviewAny", source=["cache", 0])
        stock = {
            "clip": graphs.node(
                "CLIPLoaderGGUF" if ".gguf" in encoder else "CLIPLoader", clip_name=encoder, type="flux2"
            )
        }
        for index, caption in enumerate(captions[:stock_count]):
            stock[f"text{index}"] = graphs.node("CLIPTextEncode", clip=["clip", 0], text=caption)
            stock[f"show{index}"] = graphs.node("PreviewAny", source=[f"text{index}", 0])
        with comfy.serve(comfy.find_comfyui(), root) as server:
            for label, graph, done in (("ours", ours, count), ("stock", stock, stock_count)):
                started = time.perf_counter()
                server.run(graph)
                print(f"{label}: {time.perf_counter() - started:.0f} s for {done} captions", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--stock-count", type=int, default=200, help="The stock node takes captions one by one.")
    parser.add_argument("--encoder", default=models.MISTRAL)
    main(**vars(parser.parse_args()))
