"""Bring a model from its file to where it will be used."""

import gc
from collections.abc import Callable, Mapping

import torch

from ..progress import Progress, in_threads, silent
from .frozen import Weight, load_weight
from .stored import StoredWeight
from .tensor_files import ChecksumError

READERS = 2
"""One reads the disk while the other copies to the GPU."""

Loader = Callable[[StoredWeight, torch.device], Weight]


def load_weights(
    stored: Mapping[str, StoredWeight],
    device_of: Callable[[str], torch.device],
    progress: Progress = silent,
    load: Loader = load_weight,
) -> dict[str, Weight]:
    """Load every layer. If a cached quantized model fails its checksums, it is rebuilt once and loaded again."""
    try:
        return _load_in_file_order(stored, device_of, progress, load)
    except ChecksumError:
        rebuild = next(iter(stored.values())).rebuild
        if rebuild is None:
            raise
    gc.collect()  # the futures of the failed attempt hold its weights in a reference cycle
    rebuilt = rebuild()
    torch.cuda.empty_cache()
    return _load_in_file_order({layer: rebuilt[layer] for layer in stored}, device_of, progress, load)


def _load_in_file_order(
    stored: Mapping[str, StoredWeight], device_of: Callable[[str], torch.device], progress: Progress, load: Loader
) -> dict[str, Weight]:
    """In the order that the layers lie in the file, which a spinning disk needs."""
    layers = sorted(stored, key=lambda layer: [(part.path, part.offset) for part in stored[layer].parts])
    loaded = in_threads(
        lambda name: load(stored[name], device_of(name)), layers, READERS, "Loading the base model", progress
    )
    weights = dict(zip(layers, loaded, strict=True))
    return {layer: weights[layer] for layer in stored}
