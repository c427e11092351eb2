"""RAM and time at full size, on sparse files. Linux only.

    python -m benchmarks.host_memory quantize FOLDER    dev's 64 GB file to qint4, which takes 18 GB of disk
    python -m benchmarks.host_memory load FOLDER        that result, beside a plain read of it
    python -m benchmarks.host_memory encoder FOLDER     the 46 GB Mistral in ComfyUI, ours and the stock loader

The figure is private writable memory (VmData), under RLIMIT_DATA. That is what Windows charges against RAM and
pagefile, and resident size does not show it.
"""

import os
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from tests.support import comfy, graphs, models, photos, text_encoders
from tests.support.transformers import write_sparse
from trainer_core.memory.estimate import GIB
from trainer_core.weights.architecture import FAMILIES, is_modulation
from trainer_core.weights.base import open_base
from trainer_core.weights.loading import load_weights
from trainer_core.weights.tensor_files import CPU


@contextmanager
def measured(label: str, pid: int, limit_gib: int) -> Iterator[None]:
    """Limits the process, and prints the peak of it and its children together."""
    resource.prlimit(pid, resource.RLIMIT_DATA, (limit_gib * GIB, resource.RLIM_INFINITY))
    process, sizes, done, started = psutil.Process(pid), [], threading.Event(), time.perf_counter()

    def watch() -> None:
        while not done.is_set():
            with suppress(psutil.Error):
                sizes.append(sum(each.memory_info().data for each in [process, *process.children()]) / GIB)
            done.wait(0.02)

    threading.Thread(target=watch).start()
    try:
        yield
    finally:
        done.set()
    print(f"{label}: {time.perf_counter() - started:.1f} s, from {sizes[0]:.2f} GiB to a peak of {max(sizes):.2f} GiB")


def quantize(folder: Path) -> None:
    source = write_sparse(folder / "dev.safetensors", FAMILIES["dev"].architecture)
    worker = subprocess.Popen(
        [sys.executable, "-m", "trainer_core", "quantize", source, "--out", folder / "qint4.safetensors"]
    )
    with measured("quantize", worker.pid, 4):
        assert worker.wait() == 0


def load(folder: Path) -> None:
    """With no GPU, tensors go to the meta device, which leaves out the upload."""
    path, device = folder / "qint4.safetensors", torch.device("cuda" if torch.cuda.is_available() else "meta")
    torch.empty(1, device=device)

    def read() -> None:
        with path.open("rb", buffering=0) as file:
            buffer = bytearray(2**24)
            while file.readinto(buffer):
                pass

    def load_model() -> None:
        load_weights(open_base(path).weights, lambda layer: CPU if is_modulation(layer) else device)

    for label, action in 3 * [("read", read), ("load", load_model)]:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with measured(label, os.getpid(), 4):
            action()


def encoder(folder: Path) -> None:
    root, name = folder / "comfyui", "mistral-bf16.safetensors"
    models.write_models(root / "models")
    text_encoders.write_full_size_mistral(root / "models" / "text_encoders" / name)
    photos.write_photos(root / "input" / "my_photos")
    stock = {
        "clip": graphs.node("CLIPLoader", clip_name=name, type="flux2"),
        "text": graphs.node("CLIPTextEncode", clip=["clip", 0], text="a photo"),
        "show": graphs.node("PreviewAny", source=["text", 0]),
    }
    with comfy.serve(comfy.find_comfyui(), root) as server:
        with measured("the training workflow", server.process.pid, 24):
            server.run(graphs.training(models.DEV_FILE, name))
        print("the stock loader:", server.queue(stock).finish().ending["data"].get("exception_message", "ran"))


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    {"quantize": quantize, "load": load, "encoder": encoder}[sys.argv[1]](Path(sys.argv[2]).resolve())
