"""What model hashes and checksums cost on a sparse file of dev's size.

    python -m benchmarks.content_identity DIRECTORY

Each weight is dropped once it is loaded, so any GPU will do. With none, the CPU loads and verifies all weights.
"""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from tests.support.transformers import write_sparse
from trainer_core.progress import silent
from trainer_core.weights.architecture import FAMILIES
from trainer_core.weights.base import QUANTIZED_VERSION, BaseFile, open_base
from trainer_core.weights.frozen import Weight, load_weight
from trainer_core.weights.header import tensor_bytes
from trainer_core.weights.identity import hash_model
from trainer_core.weights.loading import load_weights
from trainer_core.weights.quantize import _layouts, cached_quantized, quantized_path
from trainer_core.weights.seal import seal_path, write_checksums
from trainer_core.weights.stored import StoredWeight
from trainer_core.weights.tensor_files import TensorWriter

QTYPE = "qint4"
ROUND_COUNT = 3


def measure_seconds(action: Callable[[], object]) -> tuple[float, float]:
    """Return the elapsed time and the CPU time."""
    start = time.perf_counter()
    cpu_start = time.process_time()
    action()
    return time.perf_counter() - start, time.process_time() - cpu_start


def write_sparse_cache(base: BaseFile, path: Path) -> None:
    layout = {key: part for parts in _layouts(base, QTYPE).values() for key, part in parts.items()}
    metadata = {"flux2_trainer.format_version": QUANTIZED_VERSION, "flux2_trainer.quantization": QTYPE}
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        TensorWriter(file, layout, metadata)
        file.truncate(file.tell() + sum(tensor_bytes(*part) for part in layout.values()))
    write_checksums(path, seal_path(path), silent)


def load_and_drop(stored: StoredWeight, device: torch.device) -> Weight:
    load_weight(stored, device)
    return Weight.plain(torch.empty(0))


def main(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    model_path = directory / "dev.safetensors"
    if not model_path.exists():
        write_sparse(model_path, FAMILIES["dev"].architecture)
    base = open_base(model_path)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print("first hash: {:.1f} s, {:.1f} CPU s".format(*measure_seconds(lambda: hash_model(model_path, directory))))
    cache_path = quantized_path(base, QTYPE, directory)
    if not cache_path.exists():
        write_sparse_cache(base, cache_path)

    def load_model(model: BaseFile) -> None:
        load_weights(model.weights, lambda layer: device, load=load_and_drop)

    actions: dict[str, Callable[[], object]] = {
        "cached hash": lambda: hash_model(model_path, directory),
        "load": lambda: load_model(open_base(cache_path)),
        "verified load": lambda: load_model(cached_quantized(base, QTYPE, directory, device, silent)),
    }
    timings = defaultdict(list)
    for _ in range(ROUND_COUNT):
        for label, action in actions.items():
            timings[label].append(measure_seconds(action))
    for label, rounds in timings.items():
        print("{}: {:.4f} s, {:.4f} CPU s".format(label, *map(statistics.median, zip(*rounds, strict=True))))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
