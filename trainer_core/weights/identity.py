"""Identify a model by all of its bytes. A file is hashed once, and its hash is cached under its file stamp."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from ..errors import UserError
from ..files import digest, fingerprint, write_bytes
from ..progress import Progress, in_threads, silent
from .model_files import model_files

CHUNK_BYTES = 2**24
"""Part of the hash's definition: chunks are hashed separately, so that threads can share the work."""
THREAD_COUNT = 4
HASH_DIRECTORY = Path("hashes", "v1")


def _get_record_path(path: Path, cache_directory: Path) -> Path:
    """On POSIX, `st_ctime_ns` also reveals a write after which the modification time was restored."""
    status = path.stat()
    key = digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, fingerprint(path))
    return cache_directory / HASH_DIRECTORY / f"{key}.hash"


def _read_record(record_path: Path) -> str | None:
    """Return the stored hash, or None if the record is missing or corrupted."""
    with suppress(OSError, UnicodeDecodeError):
        file_hash, _, checksum = record_path.read_text("ascii").partition(" ")
        if re.fullmatch("[0-9a-f]{64}", file_hash) and checksum == digest(file_hash):
            return file_hash
    return None


def _write_record(record_path: Path, file_hash: str) -> None:
    with suppress(OSError):  # without the record, the next call hashes the file again
        write_bytes(record_path, f"{file_hash} {digest(file_hash)}".encode())


def _hash_file(path: Path, cache_directory: Path, progress: Progress) -> str:
    def hash_chunk(offset: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return hashlib.sha256(file.read(CHUNK_BYTES)).digest()

    record_path = _get_record_path(path, cache_directory)
    file_hash = _read_record(record_path)
    if file_hash is None:
        size = path.stat().st_size
        label = f"Hashing {path.name} (only once)"
        chunk_hashes = in_threads(hash_chunk, range(0, size, CHUNK_BYTES), THREAD_COUNT, label, progress)
        if path.stat().st_size != size:
            raise UserError(f"{path} changed size while it was read. Let its download or copy finish.")
        file_hash = hashlib.sha256(b"".join(chunk_hashes)).hexdigest()
        _write_record(record_path, file_hash)
    return file_hash


def hash_model(path: Path, cache_directory: Path, progress: Progress = silent) -> str:
    """Return a hash of every byte of every shard. It does not depend on the files' names or location."""
    return digest(*(_hash_file(file, cache_directory, progress) for file in model_files(path)))


def get_cached_model_hash(path: Path, cache_directory: Path) -> str | None:
    """Return what `hash_model` would, or None if that needs a pass over the model."""
    file_hashes = [_read_record(_get_record_path(file, cache_directory)) for file in model_files(path)]
    return digest(*file_hashes) if all(file_hashes) else None


def get_encoder_identity(path: Path, cache_directory: Path, progress: Progress = silent) -> str:
    """Return the identity of a text encoder, VAE or preview model for cache keys. Any changed byte changes it.

    Stored runs hold cache keys made from the sampled fingerprint. So the first content that `cache_directory` sees
    with a fingerprint keeps that identity, and any other content with the same fingerprint gets its own.
    """
    sampled = fingerprint(path)
    file_hash = _hash_file(path, cache_directory, progress)
    owner_path = cache_directory / HASH_DIRECTORY / f"{sampled}.owner"
    owner_hash = _read_record(owner_path)
    if owner_hash is None:
        _write_record(owner_path, file_hash)
        return sampled
    return sampled if owner_hash == file_hash else digest(sampled, file_hash)
