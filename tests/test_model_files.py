"""Reading, recognising and quantizing model files."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support.oracle import diffusers_model
from support.training import COMMAND, cli, refusal
from support.transformers import (
    CPU,
    DEV,
    KLEIN,
    TINY,
    random_state,
    weights_of,
    write_gguf,
    write_safetensors,
    write_sparse,
)

from trainer_core.errors import UserError
from trainer_core.files import fingerprint
from trainer_core.progress import silent
from trainer_core.weights import quantize, rounding
from trainer_core.weights.architecture import FAMILIES, tensor_key
from trainer_core.weights.base import open_base
from trainer_core.weights.formats import GGUF, QUANTO
from trainer_core.weights.header import read_header
from trainer_core.weights.model_files import model_fingerprint
from trainer_core.weights.tensor_files import DTYPES, load_tensors, save_tensors

SHAPES = st.lists(st.integers(1, 4), max_size=3)


@given(
    st.dictionaries(
        st.text("ab.é猫", min_size=1),
        st.tuples(st.sampled_from([d for kind, d in DTYPES.items() if "F8" not in kind]), SHAPES),
    )
)
def test_our_safetensors_and_the_librarys_read_each_other(tmp_path_factory, layout):
    path = tmp_path_factory.getbasetemp() / "round-trip.safetensors"
    tensors = {name: (50 * torch.rand(shape)).to(dtype) for name, (dtype, shape) in layout.items()}
    save_tensors(path, tensors, {"note": "猫"})
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
    save_file(tensors, path)
    torch.testing.assert_close(load_tensors(path), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("key", "billions"), [("dev", 32.2), ("klein-9b", 9.1), ("klein-4b", 3.9)])
def test_full_size_models_are_recognised_from_the_header(tmp_path, key, billions):
    family = FAMILIES[key]
    path = write_sparse(tmp_path / "model.safetensors", family.architecture)
    assert round(path.stat().st_size / 2e9, 1) == billions
    assert open_base(path).describe("qint4").startswith(f"{family.name}, BF16, quantized")


def test_a_gguf_of_mixed_types_loads_as_the_gguf_package_reads_it(tmp_path):
    path = write_gguf(tmp_path / "mixed.gguf", random_state(DEV), list(GGUF))
    base = open_base(path)
    assert len(base.block_formats) > 6
    assert base.storages("qint4") == base.storages() == ["none"]
    expected = {t.name: gguf.quants.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    for layer, weight in weights_of(base).items():
        torch.testing.assert_close(weight.unpack(torch.float32), torch.tensor(expected[tensor_key(layer)]))


def test_comfyuis_spelling_of_the_keys_is_accepted(tmp_path):
    state = {"model.diffusion_model." + k.replace(".scale", ".weight"): v for k, v in random_state(TINY).items()}
    state["model.diffusion_model.single_blocks.0.comfy_attention.config"] = torch.zeros(2, dtype=torch.uint8)
    save_file(state | {"vae.bn.running_mean": torch.zeros(1)}, tmp_path / "saved.safetensors")
    assert open_base(tmp_path / "saved.safetensors").architecture == TINY


FIRST = "single_blocks.0.linear1.weight"


def marker(text):
    return {"single_blocks.0.linear1.comfy_quant": torch.tensor(list(text), dtype=torch.uint8)}


WRONG_MODELS = {
    "not a FLUX.2 transformer": lambda state: {"encoder.conv_in.weight": torch.zeros(2)},
    "a LoRA": lambda state: {"diffusion_model.img_in.lora_A.weight": torch.zeros(2)},
    "FLUX.1": lambda state: {"double_blocks.0.img_mod.lin.weight": torch.zeros(2)},
    "weight_scale that is not understood": lambda state: state | {FIRST + "_scale": torch.ones(())},
    "as I8": lambda state: state | {FIRST: state[FIRST].to(torch.int8)},
    "format convrot_w4a4": lambda state: state | marker(b'{"format": "convrot_w4a4"}'),
    "format next_years": lambda state: state | marker(b'{"format": "next_years"}'),
    "damaged description": lambda state: state | marker(b"[1"),
    "as BF16": lambda state: state | marker(b'{"format": "nvfp4"}'),
    f"no tensor {FIRST}": lambda state: {key: value for key, value in state.items() if key != FIRST},
    "in the shape": lambda state: state | {FIRST: state[FIRST][1:].clone()},
    "img_in.bias that is not understood": lambda state: state | {"img_in.bias": torch.zeros(128)},
    "only a part": lambda state: {key: value for key, value in state.items() if "single_blocks" not in key},
}


@pytest.mark.parametrize("cause", WRONG_MODELS)
def test_other_files_are_refused_by_name(tmp_path, cause):
    save_file(WRONG_MODELS[cause](random_state(TINY)), path := tmp_path / "wrong.safetensors")
    with pytest.raises(UserError) as refused:
        open_base(path)
    assert all(part in str(refused.value) for part in (str(path), cause, "Choose"))


@pytest.fixture(scope="module")
def whole_files(tmp_path_factory, tiny_model):
    path = write_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf", random_state(TINY), ["Q4_0"])
    return [tiny_model.read_bytes(), path.read_bytes()]


@given(which=st.integers(0, 1), length=st.integers(0, 4000) | st.integers(0, 800_000))
def test_a_file_cut_off_anywhere_is_refused(tmp_path_factory, whole_files, which, length):
    (path := tmp_path_factory.getbasetemp() / "cut").write_bytes(whole_files[which][:length])
    with pytest.raises(UserError, match=r"cut off.*Download it again"):
        open_base(path)


def test_a_header_that_lies_about_a_tensors_length_is_refused(tmp_path):
    table = json.dumps({"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 4]}}).encode()
    (tmp_path / "liar").write_bytes(struct.pack("<Q", len(table)) + table + bytes(4))
    with pytest.raises(UserError, match="damaged"):
        read_header(tmp_path / "liar")


@pytest.mark.parametrize("qtype", QUANTO)
def test_quantizing_in_pieces_equals_quantizing_whole(tmp_path, capsys, monkeypatch, qtype):
    monkeypatch.setattr(rounding, "CHUNK_WEIGHTS", 50 * 256)
    source = write_safetensors(tmp_path / "klein.safetensors", KLEIN)
    cli(capsys, "quantize", source, "--out", tmp_path / "out.safetensors", "--quantization", qtype)
    state, weights = load_file(source), weights_of(open_base(tmp_path / "out.safetensors"))
    for layer, weight in weights.items():
        tensor = state[tensor_key(layer)]
        expected = rounding.quantize_matrix(tensor, qtype) if layer in KLEIN.block_matrices() else (tensor,)
        torch.testing.assert_close(weight.parts, expected, rtol=0, atol=0)
    assert "quantized already" in refusal(capsys, "quantize", tmp_path / "out.safetensors", "--out", tmp_path / "b")
    assert "exists" in refusal(capsys, "quantize", source, "--out", source)


def test_a_model_is_quantized_once_and_again_if_its_cache_is_damaged(tmp_path, tiny_model):
    def build(model):
        labels = []
        built = quantize.cached_quantized(open_base(model), "qint4", tmp_path, CPU, lambda *args: labels.append(args))
        return built.path, any(label.startswith("Quantizing") for label, _, _ in labels)

    path, worked = build(tiny_model)
    whole = path.read_bytes()
    (copy := tmp_path / "renamed.safetensors").write_bytes(tiny_model.read_bytes())
    assert worked
    assert build(copy) == (path, False)
    path.write_bytes(whole[:-1])
    assert build(copy) == (path, True)
    assert path.read_bytes() == whole
    assert build(write_safetensors(copy, TINY, seed=1))[0] != path


KILLED_WHILE_QUANTIZING = """
import os, sys, pathlib, torch
from trainer_core.weights import base, quantize
quantize.BOOKMARK_EVERY_S = 0
model, out = map(pathlib.Path, sys.argv[1:])
die = lambda label, done, total: done == total - 4 and os._exit(9)
quantize.quantize_model(base.open_base(model), "qint4", out, torch.device("cpu"), die)
"""


def test_quantizing_resumes_after_a_kill_and_never_looks_whole_before_it_is(tmp_path, tiny_model):
    out, base, done = tmp_path / "out.safetensors", open_base(tiny_model), []
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_QUANTIZING, tiny_model, out], cwd=Path(__file__).parents[1]
    )
    assert killed.returncode == 9
    assert not list(tmp_path.glob("*.safetensors"))
    quantize.quantize_model(base, "qint4", out, CPU, lambda label, count, total: done.append(total - count))
    assert 4 <= done[0] <= 6
    quantize.quantize_model(base, "qint4", tmp_path / "unbroken.safetensors", CPU)
    assert out.read_bytes() == (tmp_path / "unbroken.safetensors").read_bytes()
    assert not list(tmp_path.glob("*.unfinished")) + list(tmp_path.glob("*.bookmark"))


def test_disk_space_is_checked_first(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(quantize.shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="Make room"):
        quantize.quantize_model(open_base(tiny_model), "qint4", tmp_path / "out.safetensors", CPU)
    assert not list(tmp_path.iterdir())


def test_quantizing_survives_a_broken_diffusers(tmp_path, tiny_model):
    (tmp_path / "diffusers.py").write_text("raise ImportError('too old for this transformers')")
    command = [*COMMAND, "quantize", tiny_model, "--out", tmp_path / "out.safetensors"]
    subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    assert open_base(tmp_path / "out.safetensors").block_formats == ["qint4"]


@pytest.mark.parametrize(("architecture", "shard_size"), [(DEV, "1GB"), (KLEIN, "3MB")])
def test_diffusers_folders_and_shards_load_as_the_single_file(tmp_path, architecture, shard_size):
    state = random_state(architecture)
    diffusers_model(architecture, state).bfloat16().save_pretrained(tmp_path / "transformer", max_shard_size=shard_size)
    files = sorted((tmp_path / "transformer").glob("*.safetensors"))
    assert len(files) > 1 or shard_size == "1GB"
    for path in (tmp_path, tmp_path / "transformer", files[-1]):
        loaded = {tensor_key(name): weight.parts[0] for name, weight in weights_of(open_base(path)).items()}
        torch.testing.assert_close(loaded, state, rtol=0, atol=0)
        assert model_fingerprint(path) == model_fingerprint(files[0])
    if files[1:]:
        files[1].unlink()
        with pytest.raises(UserError, match=f"{files[1].name} is missing"):
            open_base(tmp_path)


@pytest.mark.parametrize(
    ("name", "index", "warns"),
    [
        ("flux-2-klein-4b.safetensors", None, True),
        ("Flux2-Klein-9B-distilled.safetensors", None, True),
        ("flux-2-klein-base-4b.safetensors", None, False),
        ("my-model.safetensors", None, False),
        ("x/transformer/model.safetensors", {"is_distilled": True}, True),
        ("klein/transformer/model.safetensors", {"is_distilled": False}, False),
    ],
)
def test_a_distilled_klein_is_warned_of(tmp_path, name, index, warns):
    path = write_safetensors(tmp_path / "models" / name, KLEIN)
    if index:
        (path.parents[1] / "model_index.json").write_text(json.dumps(index))
    assert ("WARNING" in open_base(path).describe("auto")) == warns


def test_weights_that_are_not_finite_are_refused(tmp_path):
    state = random_state(TINY)
    state[FIRST][5, 5] = float("nan")
    save_file(state, tmp_path / "nan.safetensors")
    with pytest.raises(UserError, match="NaN"):
        quantize.cached_quantized(open_base(tmp_path / "nan.safetensors"), "qint4", tmp_path, CPU, silent)


def test_a_fine_tune_of_one_matrix_has_another_fingerprint(tmp_path):
    names = []
    for index, patch in enumerate([b"", b"\1" * 6144 * 6144 * 2]):
        with (tmp_path / str(index)).open("wb") as file:
            file.truncate(64 * 10**9)
            file.seek(31_234_567_890)
            file.write(patch)
        names.append(fingerprint(tmp_path / str(index)))
    assert names[0] != names[1]
