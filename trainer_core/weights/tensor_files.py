"""Tensors to and from disk with plain reads and writes: nothing is mapped, nothing is unpickled."""

import functools
import json
import struct
import threading
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from ..errors import UserError
from ..files import atomic_write
from .header import Entry, read_header, tensor_bytes

DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
}
KINDS = {dtype: kind for kind, dtype in DTYPES.items()}
CPU = torch.device("cpu")
STAGE_BYTES = 16 * 2**20
CHECKSUM = "flux2_trainer.crc32"
CHECKSUM_BLOCK_BYTES = 4096

Layout = dict[str, tuple[str, tuple[int, ...]]]
"""The kind and shape of each tensor of a file."""


class ChecksumError(UserError):
    """A tensor's bytes do not match `Entry.checksum`."""


def compute_checksum(tensor: Tensor) -> int:
    """Return the CRC-32 of the wrapping 64-bit sums of each 4 KiB block, followed by the remaining bytes.

    The sums are computed on the tensor's device at memory bandwidth, so a GPU verifies weights at almost no cost.
    """
    raw = tensor.view(-1).view(torch.uint8)
    block_end = len(raw) - len(raw) % CHECKSUM_BLOCK_BYTES
    block_sums = raw[:block_end].view(torch.int64).view(-1, CHECKSUM_BLOCK_BYTES // 8).sum(1)
    return zlib.crc32(raw[block_end:].cpu().numpy().data, zlib.crc32(block_sums.cpu().numpy().data))


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)
def _stage(thread: int) -> Tensor:
    """Kept, since a new one for each tensor fragments the heap by gigabytes."""
    return torch.empty(STAGE_BYTES, dtype=torch.uint8, device=CPU)


def read_tensor(entry: Entry, device: torch.device = CPU) -> Tensor:
    """Read one tensor. A block format comes as its raw bytes.

    On the way to a GPU the bytes pass through one small buffer: touching fresh RAM costs as much as the read.
    """
    raw = torch.empty(entry.size, dtype=torch.uint8, device=device)
    stage = None if raw.is_cpu else _stage(threading.get_ident())
    with entry.path.open("rb") as file:
        file.seek(entry.offset)
        for piece in raw.split(STAGE_BYTES):
            landing = piece if stage is None else stage[: len(piece)]
            if file.readinto(landing.numpy().data) != len(piece):
                raise UserError(f"{entry.path} became shorter while it was read. Let its download or copy finish.")
            piece.copy_(landing)
    if entry.checksum is not None and compute_checksum(raw) != entry.checksum:
        raise ChecksumError(
            f"{entry.path} is damaged: the tensor at offset {entry.offset} does not match its checksum."
        )
    return raw.view(DTYPES[entry.kind]).view(entry.shape) if entry.kind in DTYPES else raw


def load_tensors(path: Path) -> dict[str, Tensor]:
    header = read_header(path)
    tensors = {name: read_tensor(entry) for name, entry in header.entries.items()}
    if CHECKSUM in header.metadata and header.metadata != with_checksum(tensors, header.metadata):
        raise UserError(f"{path} is damaged: its content does not match its checksum.")
    return tensors


def with_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> dict[str, str]:
    """Metadata with which `load_tensors` notices any change to the file. Other threads run while it is computed."""
    others = {key: value for key, value in metadata.items() if key != CHECKSUM}
    names = sorted(tensors)
    layout = [(name, str(tensors[name].dtype), *tensors[name].shape) for name in names]
    checksum = zlib.crc32(json.dumps([others, layout], sort_keys=True).encode())
    for name in names:
        checksum = zlib.crc32(bytes_of(tensors[name]), checksum)
    return others | {CHECKSUM: f"{checksum:08x}"}


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class TensorWriter:
    """Writes a safetensors file one tensor at a time, in any order, so that it may be larger than RAM."""

    def __init__(self, file: BinaryIO, layout: Layout, metadata: Mapping[str, str]) -> None:
        table: dict[str, object] = {"__metadata__": dict(metadata)}
        offsets, end = {}, 0
        for name, (kind, shape) in layout.items():
            offsets[name], end = end, end + tensor_bytes(kind, shape)
            table[name] = {"dtype": kind, "shape": shape, "data_offsets": [offsets[name], end]}
        text = json.dumps(table, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(struct.pack("<Q", len(text)) + text)
        self._file = file
        self._offsets = {name: file.tell() + offset for name, offset in offsets.items()}

    def write(self, name: str, tensor: Tensor) -> None:
        self._file.seek(self._offsets[name])
        self._file.write(bytes_of(tensor))


def write_tensors(file: BinaryIO, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    layout = {name: (KINDS[tensor.dtype], tuple(tensor.shape)) for name, tensor in tensors.items()}
    writer = TensorWriter(file, layout, metadata)
    for name, tensor in tensors.items():
        writer.write(name, tensor)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    with atomic_write(path) as file:
        write_tensors(file, tensors, metadata)
