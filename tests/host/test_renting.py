"""The command line's encoders against ComfyUI's, and a run that is packed in the graph and comes back to it."""

import shutil

import pytest
from support import graphs
from support.host_encoding import awkward_texts, errors_of_cache_command, packing, tokens_of_both
from support.models import DEV_FILE, KLEIN_FILE, MISTRAL_GGUF, QWEN
from support.text_encoders import tekken_json
from support.training import cli

from trainer_core.demo import toy
from trainer_core.settings_file import load_settings


def test_awkward_captions_get_comfyuis_tokens(comfyui, tmp_path):
    theirs, ours = tokens_of_both(comfyui, tekken_json(), awkward_texts(300), tmp_path)
    assert ours == theirs


@pytest.mark.thorough
@pytest.mark.parametrize(("model", "encoder"), [(DEV_FILE, MISTRAL_GGUF), (KLEIN_FILE, QWEN)])
def test_the_cache_command_gives_comfyuis_entries_under_comfyuis_keys(comfyui, server, tmp_path, model, encoder):
    """benchmarks/encoders.py has the other two kinds of file."""
    server.run(packing(graphs.training(model, encoder, name=(name := f"encoded {model[:8]}"))))
    errors = errors_of_cache_command(comfyui, server, name, tmp_path)
    assert errors["pictures"] < 1e-4
    assert errors["captions"] < 1e-3  # a few values fall on the other side of a bf16 rounding


def test_a_run_is_packed_untrained_and_comes_back_to_be_previewed_and_continued(capsys, server, tmp_path):
    graph = graphs.toy_training("[trigger], left, night", name="rented", steps=2, save_every=1, arithmetic="exact")
    assert "to train from the start" in server.run(packing(graph)).status("pack")
    (packed,) = server.root.glob("output/flux2-trainer-packs/*/rented")
    assert load_settings(packed / "run.toml").arithmetic == "exact"
    away, model = shutil.move(packed, tmp_path / "rented"), shutil.copy(toy.MODEL, tmp_path / "there.safetensors")
    assert cli(capsys, "train", away / "run.toml", "--model", model, "--cache-dir", tmp_path / "cache")["step"] == 2

    cli(capsys, "merge", away, server.run_folder("rented"))
    at_home = shutil.move(model, server.root / "models" / "diffusion_models" / "here.safetensors")
    assert server.get("/flux2_trainer/run?name=rented")["run"] == "rented"
    judging = {"run": graphs.checkpoints("flux2-trainer/rented"), "previews": graphs.preview_settings(["demo", 2])}
    job = server.run(judging | {"demo": graph["demo"], "grid": graphs.grid(["run", 0])})
    at_home.unlink()
    assert job.status("run") == "2 checkpoints, step 1 to step 2."
    assert job.status("grid") == "Rendered 3 pictures."

    graph["train"]["inputs"]["steps"] = 3
    (job := server.queue(graph)).until_status("Continuing rented from step 2")
    assert "rented finished at step 3" in job.succeed().status("train")
    assert "to train from step 3" in server.run(packing(graph)).status("pack")
