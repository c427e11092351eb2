"""One reader for every LoRA layout: what it rejects, and what a run that starts from each one computes and saves."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.lora_layouts import LAYOUTS, write_layout
from support.loras import random_lora, write_lora
from support.training import events, train_here
from support.transformers import TINY

from trainer_core.errors import UserError
from trainer_core.model.adapters import build_frozen_tensors, merge_frozen_tensors, new_adapters, to_lora
from trainer_core.settings import Settings
from trainer_core.weights.adaptation import Adaptation
from trainer_core.weights.architecture import FAMILIES, tensor_key
from trainer_core.weights.base import open_base
from trainer_core.weights.loading import load_weights
from trainer_core.weights.lora_files import read_modules
from trainer_core.weights.lora_reader import read_lora
from trainer_core.weights.tensor_files import CPU

LAYER = "diffusion_model.single_blocks.0.linear2"


def get_delta(tensors, layer):
    prefix = f"diffusion_model.{layer}."
    parts = {key.removeprefix(prefix): tensor.float() for key, tensor in tensors.items() if key.startswith(prefix)}
    if "lokr_w1" in parts:
        return torch.kron(parts["lokr_w1"], parts["lokr_w2_a"] @ parts["lokr_w2_b"])
    return parts["diff"] if "diff" in parts else parts["lora_B.weight"] @ parts["lora_A.weight"]


def assert_same_deltas(tensors, expected):
    for layer, delta in expected.items():
        assert (get_delta(tensors, layer) - delta).norm() < 0.01 * delta.norm(), layer


@pytest.mark.parametrize("layout", LAYOUTS)
def test_start_lora_reproduces_each_layout(tiny_model, tmp_path, layout):
    path = tmp_path / "start.safetensors"
    expected = write_layout(path, TINY, layout)
    adaptation = Adaptation.of(Settings(start_lora=str(path), adapter="lokr" if "lokr" in layout else "lora"), TINY)
    adapters = new_adapters(adaptation, 4, 1, torch.Generator(), CPU)
    assert_same_deltas(to_lora(adapters) | build_frozen_tensors(adaptation), expected)
    assert adaptation.weights(4) == sum(adapter.down.numel() + adapter.up.numel() for adapter in adapters.values())

    weights = load_weights(open_base(tiny_model).weights, lambda layer: CPU)
    for layer, merged in merge_frozen_tensors(weights, adaptation).items():
        delta = 0 if layer in adapters else expected.get(layer, 0)
        reference = weights[layer].unpack(torch.float32) + delta
        torch.testing.assert_close(merged.unpack(torch.float32), reference, rtol=0.01, atol=2e-3)


@pytest.mark.parametrize("layout", ["comfyui-extract", "ai-toolkit-lokr"])
def test_run_trains_with_and_saves_all_of_its_start_lora(settings, tmp_path, layout):
    """The reference is a run with no start_lora on a model that has the changes merged in."""
    path = tmp_path / "start.safetensors"
    expected = write_layout(path, TINY, layout)
    state = {key: tensor.float() for key, tensor in load_file(settings.model).items()}
    for layer, delta in expected.items():
        state[tensor_key(layer)] += delta
    save_file(state, tmp_path / "merged.safetensors")
    adapter = "lokr" if "lokr" in layout else "lora"
    settings = dataclasses.replace(settings, steps=1, learning_rate=1e-8, adapter=adapter, quantization="none")

    run = train_here(dataclasses.replace(settings, start_lora=str(path)), tmp_path / "run")
    reference = train_here(
        dataclasses.replace(settings, model=str(tmp_path / "merged.safetensors")), tmp_path / "merged"
    )

    assert events(run, "step")[0]["loss"] == pytest.approx(events(reference, "step")[0]["loss"], rel=3e-3)
    assert_same_deltas(read_lora(run.lora_path(settings.name, 1), TINY).tensors, expected)


@pytest.mark.parametrize(("config", "scale"), [({"lora_alpha": 8}, 2), ({"lora_alpha": 8, "use_rslora": True}, 4)])
def test_peft_alpha_is_read_from_adapter_config(tmp_path, config, scale):
    path = write_lora(tmp_path / "adapter_model.safetensors", random_lora(TINY, "peft", rank=4))
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert {module.scale for module in read_modules(path, TINY)} == {scale}


@pytest.mark.parametrize(
    "text",
    ["[", "[]", '{"lora_alpha": NaN}', '{"lora_alpha": "8"}', '{"lora_alpha": 8, "alpha_pattern": {"(a*)*": 1}}'],
)
def test_invalid_peft_metadata_is_rejected(tmp_path, text):
    save_file(random_lora(TINY), tmp_path / "lora.safetensors", {"lora_adapter_metadata": text})
    with pytest.raises(UserError, match="peft configuration is invalid"):
        read_lora(tmp_path / "lora.safetensors", TINY)


def build_pair(name, row_count, column_count):
    return {f"{name}.lora_down.weight": torch.ones(1, column_count), f"{name}.lora_up.weight": torch.ones(row_count, 1)}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (build_pair("lora_unet_input_blocks_4_1_proj_in", 640, 640), "2 of its 2 keys match nothing"),  # SDXL
        (build_pair("lora_unet_single_blocks_0_linear1", 21504, 3072), "fit no FLUX.2 model"),  # FLUX.1
        (build_pair("transformer.transformer_blocks.7.attn.to_q", 3072, 3072), "fit no FLUX.2 model"),
        (build_pair(LAYER, 128, 512) | {f"{LAYER}.alpha": torch.tensor(torch.inf)}, "NaN or infinity"),
        ({f"{LAYER}.diff": torch.full((128, 512), torch.nan)}, "NaN or infinity"),
        ({}, "it is empty"),
    ],
)
def test_read_lora_rejects_a_file_without_a_model(tmp_path, tensors, message):
    with pytest.raises(UserError, match=f"bad.safetensors.*{message}"):
        read_lora(write_lora(tmp_path / "bad.safetensors", tensors), None)


def test_lora_for_another_model_names_that_model(tmp_path):
    path = write_lora(tmp_path / "klein.safetensors", build_pair(LAYER, 3072, 12288))
    assert not read_lora(path, None).is_converted
    with pytest.raises(UserError, match=r"another model's \(FLUX.2 klein 4B\)"):
        read_lora(path, FAMILIES["dev"].architecture)


@pytest.mark.parametrize(
    "shapes",
    [
        {"hada_w1_a": (128, 2), "hada_w1_b": (2, 512), "hada_w2_a": (128, 2), "hada_w2_b": (2, 512)},
        {"lokr_w1_a": (4, 1), "lokr_w1_b": (1, 8), "lokr_w2": (32, 64)},
        {"lora_A.weight": (2, 512), "lora_B.weight": (128, 2), "dora_scale": (128, 1)},
        {"a1.weight": (512, 2), "a2.weight": (2, 512), "b1.weight": (128, 2), "b2.weight": (2, 512)},
        {"oft_blocks": (4, 32, 32)},
    ],
)
def test_other_adapter_types_are_checked_by_shape(tmp_path, shapes):
    architecture = dataclasses.replace(TINY, width=128)
    tensors = {f"{LAYER}.{role}": torch.ones(shape) for role, shape in shapes.items()}
    path = write_lora(tmp_path / "lora.safetensors", tensors)
    assert read_lora(path, architecture).tensors.keys() == tensors.keys()
    with pytest.raises(UserError, match="does not fit"):
        read_lora(path, dataclasses.replace(TINY, width=256))


def test_corrupted_own_lora_is_rejected_by_the_reader_and_as_start_lora(settings, tmp_path):
    path = train_here(dataclasses.replace(settings, steps=1), tmp_path / "run").lora_path(settings.name, 1)
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(UserError, match="SHA-256"):
        read_lora(path, None)
    with pytest.raises(UserError, match="SHA-256"):
        new_adapters(Adaptation.of(Settings(start_lora=str(path)), TINY), 4, 4, torch.Generator(), CPU)
