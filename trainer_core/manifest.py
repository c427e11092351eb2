"""Build the manifest that defines a run, and list how two manifests differ."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .data.samples import Sample
from .files import content_hash, digest
from .migrations import DEFAULTS_VERSION, MANIFEST_VERSION
from .settings import Settings
from .weights.base import BaseFile
from .weights.header import read_header
from .weights.model_files import model_fingerprint

Manifest = dict[str, Any]

RUN_ID_KEY = "flux2_trainer.run_id"
LINEAGE_KEY = "flux2_trainer.lineage"
STEP_KEY = "flux2_trainer.step"
SAMPLE_FIELD_LABELS = {
    "held_out": "the validation set",
    "repeats": "the repeats",
    "mask": "the masks",
    "references": "the references",
    "regularisation": "the regularisation images",
}


def build_manifest(
    settings: Settings,
    base: BaseFile,
    samples: Sequence[Sample],
    model_hash: str | None,
    gpu_count: int,
    encoders: Mapping[str, str],
) -> Manifest:
    """`run_id` is a hash of the definition, so a repeated run writes the same bytes."""
    storages = base.storages(settings.quantization)
    definition = {
        "settings": settings.definition(),
        "model": model_fingerprint(base.path),
        "model_hash": model_hash,
        "quantization": "auto" if len(storages) > 1 else storages[0],
        "gpus": gpu_count,
        "start_lora": hash_start_lora(settings),
        "samples": [sample.stored() for sample in samples],
    }
    return {
        "format_version": MANIFEST_VERSION,
        "run_id": digest(definition),
        "lineage": _read_lineage(Path(settings.start_lora)) if settings.start_lora else [],
        "defaults_version": DEFAULTS_VERSION,
        "reason": "",
        "encoders": dict(encoders),
        **definition,
    }


def get_source_hash_path(lora_path: Path) -> Path:
    """Return the file in which a pack records the hash that its `start_lora` had before its metadata was stripped."""
    return lora_path.with_name(f"{content_hash(lora_path)[:32]}.source")


def hash_start_lora(settings: Settings) -> str | None:
    if not settings.start_lora:
        return None
    source_hash_path = get_source_hash_path(Path(settings.start_lora))
    if source_hash_path.is_file():
        return source_hash_path.read_text("ascii", "replace")
    return content_hash(Path(settings.start_lora))


def _read_lineage(lora_path: Path) -> list[str]:
    """Return `run_id:step` for each checkpoint that led to this LoRA, ending with its own."""
    metadata = read_header(lora_path).metadata
    if RUN_ID_KEY not in metadata:
        return []
    return [*str(metadata.get(LINEAGE_KEY, "")).split(), f"{metadata[RUN_ID_KEY]}:{metadata.get(STEP_KEY)}"]


def get_identity_metadata(manifest: Manifest | None) -> dict[str, str]:
    """Return the keys that tie a state or a LoRA to its run. A benchmark's run has no manifest."""
    if not manifest:
        return {}
    metadata = {RUN_ID_KEY: manifest["run_id"]}
    if manifest["lineage"]:
        metadata[LINEAGE_KEY] = " ".join(manifest["lineage"])
    return metadata


def list_differences(stored: Manifest, requested: Manifest, has_begun: bool = False) -> list[str]:
    """Return a label for each difference that makes `requested` another run than `stored`.

    A run that `has_begun` keeps its images per step on any GPU count, so neither that count nor a `batch_size`
    that compensates for it is a difference.
    """
    before = stored["settings"] | {"quantization": stored["quantization"], "gpus": stored["gpus"]}
    after = requested["settings"] | {"quantization": requested["quantization"], "gpus": requested["gpus"]}
    has_same_step_size = before["batch_size"] * before["gpus"] == after["batch_size"] * after["gpus"]
    if has_begun and (has_same_step_size or before["batch_size"] == after["batch_size"]):
        after |= {"batch_size": before["batch_size"], "gpus": before["gpus"]}
    changed_keys = [key for key in after if before[key] != after[key]]
    if all(values["alpha"] == values["rank"] for values in (before, after)) and "alpha" in changed_keys:
        changed_keys.remove("alpha")  # it only follows the rank
    differences = [f"{key} ({before[key]} to {after[key]})" for key in changed_keys]

    model_hashes = {stored["model_hash"], requested["model_hash"]} - {None}
    if stored["model"] != requested["model"] or len(model_hashes) > 1:
        differences.append("the model")
    if stored["start_lora"] != requested["start_lora"]:
        differences.append("start_lora")
    if stored["samples"] != requested["samples"]:
        sample_differences = _list_sample_differences(stored, requested)
        # These settings add cache entries, which explains a difference that has no label of its own.
        if not sample_differences and not {"flip", "caption_dropout"} & set(changed_keys):
            sample_differences = ["the samples"]
        differences += sample_differences
    return differences


def _list_sample_differences(stored: Manifest, requested: Manifest) -> list[str]:
    before = {fields["latent"]: Sample.from_stored(fields) for fields in stored["samples"]}
    after = {fields["latent"]: Sample.from_stored(fields) for fields in requested["samples"]}
    pairs = [(before[latent], after[latent]) for latent in before.keys() & after.keys()]

    def compare_encoder(key: str, has_common_entries: bool) -> bool | None:
        """Return whether the encoder changed, or None if a version 1 manifest leaves that unknown."""
        if has_common_entries:
            return False
        if key in stored["encoders"] and key in requested["encoders"]:
            return bool(stored["encoders"][key] != requested["encoders"][key])
        return None

    differences = []
    if before.keys() != after.keys():
        images = f"the images ({len(after.keys() - before.keys())} added, {len(before.keys() - after.keys())} removed)"
        labels = {True: "the VAE", False: images, None: "the images or the VAE"}
        differences.append(labels[compare_encoder("vae", bool(pairs))])

    old_texts = {sample.text for sample in before.values()}
    new_texts = {sample.text for sample in after.values()}
    text_encoder_changed = compare_encoder("text_encoder", bool(old_texts & new_texts))
    captions_changed = any((old.text, old.other_texts) != (new.text, new.other_texts) for old, new in pairs)
    if text_encoder_changed:
        differences.append("the text encoder")
    elif captions_changed or (not pairs and old_texts != new_texts):
        differences.append("the captions or the text encoder" if text_encoder_changed is None else "the captions")

    for field, label in SAMPLE_FIELD_LABELS.items():
        if any(getattr(old, field) != getattr(new, field) for old, new in pairs):
            differences.append(label)
    return differences
