"""ComfyUI's quantized files, made and decoded by ComfyUI's own code."""

import dataclasses
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from support.comfy import PACK, host_python
from support.training import events, relative_error, train_here
from support.transformers import TINY, weights_of, write_safetensors

from trainer_core.weights.base import open_base

FILES = {
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8",
    "old_scaled": "fp8",
    "prefixed": "fp8",
    "cast": "fp8",
    "mxfp8": "mxfp8",
    "nvfp4": "nvfp4",
    "nvfp4_smoothed": "nvfp4",
    "int8": "int8",
    "int8_rows": "int8",
    "int8_rotated": "int8",
    "int8_rotated_64": "int8",
    "mixed": "int8",
}


@pytest.fixture(scope="module")
def made(comfyui, tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    source = write_safetensors(folder / "bf16.safetensors", dataclasses.replace(TINY, width=256, context=128))
    script = PACK / "tests" / "support" / "comfy_formats.py"
    done = subprocess.run(
        [host_python(comfyui), "-I", script, source, folder], cwd=comfyui, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("name", FILES)
def test_each_format_decodes_as_comfyui_decodes_it(made, name):
    base = open_base(made / f"{name}.safetensors")
    assert FILES[name] in base.block_formats
    weights, expected = weights_of(base), load_file(made / f"{name}.expected")
    for layer, matrix in expected.items():
        assert relative_error(weights[layer].unpack(torch.float32), matrix) < 1e-6, layer
        assert relative_error(weights[layer].unpack(torch.bfloat16).float(), matrix) < 5e-3, layer
        assert weights[layer].parts[0].nbytes <= base.weights[layer].size


@pytest.mark.parametrize("quantization", ["none", "qint4"])
def test_a_mixed_file_trains_as_it_is_and_quantized(made, settings, tmp_path, quantization):
    def losses(name, quantization):
        changed = dataclasses.replace(settings, model=str(made / name), quantization=quantization)
        run = train_here(changed, tmp_path / name)
        assert events(run, "plan")[0]["storage"] == quantization
        return [event["loss"] for event in events(run, "step")]

    assert losses("mixed.safetensors", quantization) == pytest.approx(losses("bf16.safetensors", "none"), rel=0.05)
