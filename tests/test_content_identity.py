"""Model hashes, and the checksums of cached quantized models and LoRAs."""

import json
import os
import random
import shutil
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.training import train_here

from trainer_core import files
from trainer_core.errors import UserError
from trainer_core.files import fingerprint, stamp
from trainer_core.weights.base import open_base
from trainer_core.weights.header import read_header
from trainer_core.weights.identity import get_cached_model_hash, get_encoder_identity, hash_model
from trainer_core.weights.loading import load_weights
from trainer_core.weights.lora_checksum import is_lora_intact, verify_lora_checksum
from trainer_core.weights.model_files import model_fingerprint
from trainer_core.weights.quantize import cached_quantized, quantize_model, quantized_path
from trainer_core.weights.seal import seal_path
from trainer_core.weights.tensor_files import CPU, compute_checksum

NORM = "single_blocks.0.norm.key_norm"


def flip_bit(path, offset):
    """Keep the size and the modification time."""
    status = path.stat()
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def fine_tune(tiny_model, tmp_path, monkeypatch):
    """A copy with one norm changed. The fingerprint samples one window, so it misses the change as it does on dev."""
    monkeypatch.setattr(files, "WINDOWS", 1)
    files._fingerprint.cache_clear()
    path = shutil.copy(tiny_model, tmp_path / "fine-tune.safetensors")
    flip_bit(path, open_base(path).weights[NORM].parts[0].offset)
    assert fingerprint(path) == fingerprint(tiny_model)
    yield path
    files._fingerprint.cache_clear()


def load_quantized(model_path, cache_directory):
    """Return the loaded tensors, and the first word of each progress label."""
    labels = set()

    def record_label(label, done, total):
        labels.add(label.split()[0])

    cached = cached_quantized(open_base(model_path), "qint8", cache_directory, CPU, record_label)
    weights = load_weights(cached.weights, lambda layer: CPU)
    return {layer: weight.parts for layer, weight in weights.items()}, labels


def write_legacy_cache(model_path, cache_directory):
    path = cache_directory / "quantized" / f"{model_fingerprint(model_path)}-qint8-v1.safetensors"
    quantize_model(open_base(model_path), "qint8", path, CPU)
    fields = {"format_version": 1, "stamp": stamp(path), "crc32": zlib.crc32(path.read_bytes())}
    seal_path(path).write_text(json.dumps(fields))
    return path


def test_hash_model_covers_unsampled_bytes_and_ignores_the_name(tiny_model, fine_tune, tmp_path):
    renamed = shutil.copy(tiny_model, tmp_path / "renamed.safetensors")
    assert get_cached_model_hash(renamed, tmp_path) is None
    assert hash_model(renamed, tmp_path) == hash_model(tiny_model, tmp_path) != hash_model(fine_tune, tmp_path)
    assert get_cached_model_hash(renamed, tmp_path) == hash_model(tiny_model, tmp_path)


def test_encoder_identity_keeps_the_fingerprint_only_for_the_first_content(tiny_model, fine_tune, tmp_path):
    identities = [get_encoder_identity(path, tmp_path) for path in (tiny_model, fine_tune, tiny_model, fine_tune)]
    assert identities[0] == identities[2] == fingerprint(tiny_model)
    assert identities[1] == identities[3] != identities[0]


@pytest.mark.parametrize("write_cache", [load_quantized, write_legacy_cache])
def test_fine_tune_does_not_use_the_quantized_base(tiny_model, fine_tune, tmp_path, write_cache):
    write_cache(tiny_model, tmp_path)
    weights, _ = load_quantized(fine_tune, tmp_path)
    assert torch.equal(weights[NORM][0], load_file(fine_tune)[f"{NORM}.scale"])
    assert "Quantizing" not in load_quantized(tiny_model, tmp_path)[1]


@pytest.mark.parametrize("is_corrupted", [False, True])
def test_legacy_cache_is_migrated_unless_corrupted(tiny_model, tmp_path, is_corrupted):
    legacy_path = write_legacy_cache(tiny_model, tmp_path)
    expected = legacy_path.read_bytes()
    assert quantized_path(open_base(tiny_model), "qint8", tmp_path) == legacy_path
    if is_corrupted:
        flip_bit(legacy_path, open_base(legacy_path).weights["single_blocks.0.linear1"].parts[0].offset)
    assert ("Quantizing" in load_quantized(tiny_model, tmp_path)[1]) == is_corrupted
    assert [path.read_bytes() for path in legacy_path.parent.glob("*.safetensors")] == [expected]


def test_corrupted_cache_with_unchanged_stamp_is_rebuilt_while_loading(tiny_model, tmp_path):
    expected, _ = load_quantized(tiny_model, tmp_path)
    assert load_quantized(tiny_model, tmp_path)[1] == set()
    path = quantized_path(open_base(tiny_model), "qint8", tmp_path)
    flip_bit(path, path.stat().st_size // 2)
    actual, labels = load_quantized(tiny_model, tmp_path)
    assert "Quantizing" in labels
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_compute_checksum_detects_flipped_bits_and_swapped_blocks():
    rng = random.Random(0)
    for size in (1, 4095, 4096, 8192, 20_001):
        original = torch.tensor(list(rng.randbytes(size)), dtype=torch.uint8)
        for _ in range(20):
            corrupted = original.clone()
            corrupted[rng.randrange(size)] ^= 1 << rng.randrange(8)
            assert compute_checksum(corrupted) != compute_checksum(original)
    swapped = torch.cat([original[4096:8192], original[:4096], original[8192:]])
    assert compute_checksum(swapped) != compute_checksum(original)


def test_lora_checksum_rejects_corruption_but_not_another_tools_rewrite(settings, tmp_path):
    path = train_here(settings, tmp_path / "run").lora_path(settings.name, settings.steps)
    assert is_lora_intact(path)
    halved = {key: tensor / 2 for key, tensor in load_file(path).items()}
    metadata = dict(sorted(read_header(path).metadata.items()))
    save_file(halved, tmp_path / "halved.safetensors", metadata)
    assert is_lora_intact(tmp_path / "halved.safetensors")
    flip_bit(path, path.stat().st_size // 2)
    with pytest.raises(UserError, match=f"{path.name} is damaged.*SHA-256"):
        verify_lora_checksum(path)
