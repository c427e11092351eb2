"""Quantize a model, layer by layer, into a file of its own. After a kill it goes on where it was."""

import dataclasses
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from ..errors import UserError
from ..files import ABANDONED_S, digest, naming_a_full_disk, remove_partial_files, replace, stamp, write_bytes
from ..progress import Progress, silent
from .architecture import tensor_key
from .base import QUANTIZED_VERSION, BaseFile, open_base
from .formats import quanto_parts
from .frozen import Weight, load_weight
from .header import read_header, tensor_bytes
from .identity import hash_model
from .model_files import model_files, model_fingerprint
from .rounding import quantize_weight
from .seal import matches_version_1_checksum, read_checksums, seal_path, write_checksums
from .stored import StoredWeight
from .tensor_files import CPU, DTYPES, Layout, TensorWriter, bytes_of

BOOKMARK_EVERY_S = 10


def _layouts(base: BaseFile, qtype: str) -> dict[str, Layout]:
    """The tensors that each layer becomes. Those outside the blocks are kept as plain floats."""
    blocks, layouts = base.architecture.block_matrices(), {}
    for layer, stored in base.weights.items():
        plain = {"": (stored.float_format, stored.shape)}
        parts = quanto_parts(qtype, stored.shape) if layer in blocks else plain
        layouts[layer] = {tensor_key(layer) + suffix: part for suffix, part in parts.items()}
    return layouts


def _converted(base: BaseFile, qtype: str, layers: Sequence[str], device: torch.device) -> Iterator[list[Tensor]]:
    """Each layer's tensors, in RAM. The next layer is read while this one is quantized."""
    blocks = base.architecture.block_matrices()

    def convert(layer: str, weight: Weight) -> list[Tensor]:
        if layer not in blocks:
            return [weight.unpack(DTYPES[base.weights[layer].float_format]).cpu()]
        parts = [part.cpu() for part in quantize_weight(weight, qtype)]
        if not all(scale.isfinite().all() for scale in parts[1:]):
            raise UserError(f"{base.path} holds NaN or infinite weights in {layer}. Download it again.")
        return parts

    with ThreadPoolExecutor(1) as reader:
        reads = (reader.submit(load_weight, base.weights[layer], device) for layer in layers)
        upcoming = next(reads, None)
        for layer in layers:
            assert upcoming
            weight, upcoming = upcoming.result(), next(reads, None)
            yield convert(layer, weight)


def quantize_model(
    base: BaseFile,
    qtype: str,
    out: Path,
    device: torch.device,
    progress: Progress = silent,
    with_checksums: bool = False,
) -> None:
    """`out` appears only when it is whole. Until then, a bookmark says how many layers are safely on disk."""
    unfinished, bookmark = (out.with_name(f"{out.name}.{suffix}") for suffix in ("unfinished", "bookmark"))
    layouts = _layouts(base, qtype)
    # The stamps keep a model with the same sampled fingerprint from continuing another's file.
    stamps = digest([stamp(file) for file in model_files(base.path)])
    job = [model_fingerprint(base.path), stamps, qtype, QUANTIZED_VERSION]
    layout = {key: part for parts in layouts.values() for key, part in parts.items()}
    done, kept = _read_bookmark(bookmark, job, unfinished)
    _require_space(out, sum(tensor_bytes(*part) for part in layout.values()) - kept)

    metadata = {"flux2_trainer.format_version": QUANTIZED_VERSION, "flux2_trainer.quantization": qtype}
    layers, label, marked = list(layouts), f"Quantizing to {qtype} (only once)", time.monotonic()
    with naming_a_full_disk(out), unfinished.open("r+b" if done else "wb") as file, ThreadPoolExecutor(1) as disk:
        writer = TensorWriter(file, layout, metadata)

        def store(count: int, tensors: list[Tensor]) -> None:
            nonlocal marked
            for key, tensor in zip(layouts[layers[count - 1]], tensors, strict=True):
                writer.write(key, tensor)
            if count == len(layers) or time.monotonic() - marked >= BOOKMARK_EVERY_S:
                file.flush()
                os.fsync(file.fileno())
                write_bytes(bookmark, json.dumps({"job": job, "layers": count, "bytes": file.tell()}).encode())
                marked = time.monotonic()

        progress(label, done, len(layers))
        writing = disk.submit(file.flush)
        for count, tensors in enumerate(_converted(base, qtype, layers[done:], device), done + 1):
            writing.result()
            writing = disk.submit(store, count, tensors)
            progress(label, count, len(layers))
        writing.result()
    if with_checksums:
        write_checksums(unfinished, seal_path(out), progress)
    replace(unfinished, out)
    bookmark.unlink()


def _read_bookmark(bookmark: Path, job: list[str], unfinished: Path) -> tuple[int, int]:
    """The layers and the bytes that an earlier try of this same job left."""
    with suppress(OSError, ValueError):
        mark = json.loads(bookmark.read_bytes())
        if mark["job"] == job and unfinished.stat().st_size >= mark["bytes"]:
            return mark["layers"], mark["bytes"]
    bookmark.unlink(missing_ok=True)
    unfinished.unlink(missing_ok=True)
    return 0, 0


def _require_space(out: Path, needed: int) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(out.parent).free) < needed:
        raise UserError(
            f"The quantized model needs {needed / 1e9:.1f} GB in {out.parent}, and {free / 1e9:.1f} GB is free. "
            "Make room, move the cache, or train from a GGUF."
        )


@contextmanager
def sole_writer(out: Path, progress: Progress) -> Iterator[None]:
    out.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out.with_name(f"{out.name}.lock"), timeout=1)
    with ExitStack() as stack:
        while not lock.is_locked:
            try:
                stack.enter_context(lock)
            except Timeout:
                progress("Waiting for another process that quantizes this model", 0, 1)
        yield


def _get_cache_path(identity: str, qtype: str, cache_dir: Path) -> Path:
    return cache_dir / "quantized" / f"{identity}-{qtype}-v{QUANTIZED_VERSION}.safetensors"


def _find_legacy_cache(base: BaseFile, qtype: str, cache_dir: Path) -> Path | None:
    """Find a file that version 0.2 or earlier named by the sampled fingerprint, if it was made from `base`.

    The fingerprint samples every block matrix. All other tensors are stored unquantized, and are compared here.
    """
    path = _get_cache_path(model_fingerprint(base.path), qtype, cache_dir)
    with suppress(UserError, OSError):
        cached = open_base(path)
        if cached.architecture != base.architecture:
            return None
        for layer in base.weights.keys() - base.architecture.block_matrices().keys():
            stored = base.weights[layer]
            expected = load_weight(stored, CPU).unpack(DTYPES[stored.float_format])
            if bytes_of(expected).tobytes() != cached.weights[layer].parts[0].read():
                return None
        return path
    return None


def quantized_path(base: BaseFile, qtype: str, cache_dir: Path) -> Path:
    """Return the path of the cached quantized model, which may not exist yet."""
    path = _get_cache_path(hash_model(base.path, cache_dir), qtype, cache_dir)
    if path.exists():
        return path
    return _find_legacy_cache(base, qtype, cache_dir) or path


def _migrate_legacy_cache(base: BaseFile, qtype: str, cache_dir: Path, out: Path, progress: Progress) -> None:
    legacy_name = _get_cache_path(model_fingerprint(base.path), qtype, cache_dir).name
    for suffix in ("unfinished", "bookmark"):
        out.with_name(f"{legacy_name}.{suffix}").unlink(missing_ok=True)
    legacy_path = _find_legacy_cache(base, qtype, cache_dir)
    if legacy_path is None:
        return
    if matches_version_1_checksum(legacy_path, progress):
        write_checksums(legacy_path, seal_path(out), progress)
        replace(legacy_path, out)
    legacy_path.unlink(missing_ok=True)
    seal_path(legacy_path).unlink(missing_ok=True)


def _open_with_checksums(path: Path, rebuild: Callable[[], Mapping[str, StoredWeight]]) -> BaseFile:
    """Open a cached model whose tensors are verified when they are read. Raise UserError if any has no checksum."""
    cached = open_base(path)
    entries = read_header(path).entries
    checksums = read_checksums(path)
    if checksums.keys() != entries.keys():
        raise UserError(f"{seal_path(path)} is missing or damaged.")
    verified = {entry.offset: dataclasses.replace(entry, checksum=checksums[name]) for name, entry in entries.items()}
    weights = {
        layer: dataclasses.replace(stored, parts=tuple(verified[part.offset] for part in stored.parts), rebuild=rebuild)
        for layer, stored in cached.weights.items()
    }
    return dataclasses.replace(cached, weights=weights)


def cached_quantized(base: BaseFile, qtype: str, cache_dir: Path, device: torch.device, progress: Progress) -> BaseFile:
    """Return the quantized model from the cache, building it if needed. `load_weights` rebuilds a corrupted one."""
    out = _get_cache_path(hash_model(base.path, cache_dir, progress), qtype, cache_dir)

    def open_or_build(corrupted_stamp: tuple[int, int] | None) -> BaseFile:
        def open_cached() -> BaseFile:
            opened_stamp = stamp(out)
            return _open_with_checksums(out, lambda: open_or_build(opened_stamp).weights)

        with sole_writer(out, progress):
            if not out.exists():
                _migrate_legacy_cache(base, qtype, cache_dir, out, progress)
            with suppress(UserError, FileNotFoundError):
                if stamp(out) != corrupted_stamp:  # another process may have rebuilt it already
                    return open_cached()
            out.unlink(missing_ok=True)
            remove_partial_files(out.parent, ABANDONED_S)
            quantize_model(base, qtype, out, device, progress, with_checksums=True)
            return open_cached()

    return open_or_build(None)
