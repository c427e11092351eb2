"""Verify the SHA-256 that this trainer stores in each LoRA file."""

import hashlib
from pathlib import Path

from ..errors import UserError
from .header import Header, read_header

HASH_KEY = "modelspec.hash_sha256"
LEADING_KEYS = ["flux2_trainer.format_version", "flux2_trainer.step", "flux2_trainer.base"]


def _has_own_checksum(header: Header) -> bool:
    """Tools that merge, resize or cast a LoRA often keep its stale hash. Their writer reorders the metadata."""
    return HASH_KEY in header.metadata and list(header.metadata)[: len(LEADING_KEYS)] == LEADING_KEYS


def verify_lora_checksum(path: Path) -> None:
    """Raise UserError if the file is truncated, or if this trainer wrote it and its tensors have changed since."""
    header = read_header(path)
    if not _has_own_checksum(header):
        return
    content_hash = hashlib.sha256()
    for entry in sorted(header.entries.values(), key=lambda entry: entry.offset):
        content_hash.update(entry.read())
    if header.metadata[HASH_KEY] != f"0x{content_hash.hexdigest()}":
        raise UserError(f"{path} is damaged: its tensors do not match its SHA-256 checksum. Restore it from a backup.")


def is_lora_intact(path: Path) -> bool:
    try:
        verify_lora_checksum(path)
    except UserError:
        return False
    return True
