"""Photos in, and a LoRA out that ComfyUI's own loader applies."""

import shutil

import psutil
import pytest
from safetensors.torch import load_file, save_file
from support import graphs, models
from support.comfy import serve
from support.graphs import node
from support.photos import CAPTIONS, write_photos
from support.predictions import comfyuis_prediction, our_prediction
from support.training import cli, relative_error
from support.transformers import write_gguf

from trainer_core.data.cache_files import load_entry
from trainer_core.demo import codecs, toy
from trainer_core.runs import Run


def holds_encoder(server, name):
    mapped = any(name in region.path for region in psutil.Process(server.process.pid).memory_maps())
    return mapped or bool(server.get("/probe")["text_encoder_layers"])


@pytest.mark.parametrize(
    ("model", "text_encoder", "quantization", "clip_loader"),
    [
        (models.DEV_FILE, models.MISTRAL, "qint4", "CLIPLoader"),
        (models.DEV_GGUF, models.MISTRAL_GGUF, "qint4", "Flux2TrainerLoadCLIP"),
        pytest.param(models.KLEIN_FILE, models.QWEN, "none", "CLIPLoader", marks=pytest.mark.thorough),
        pytest.param(models.KLEIN_GGUF, models.QWEN_GGUF, "qint8", "CLIPLoaderGGUF", marks=pytest.mark.thorough),
    ],
)
def test_the_stock_loader_gives_the_trainers_own_prediction(server, model, text_encoder, quantization, clip_loader):
    name, earlier = model.replace(".", "_"), len(server.log())
    server.run(graphs.training(model, text_encoder, quantization=quantization, name=name))
    run, path = Run(server.run_folder(name)), server.root / "models" / "diffusion_models" / model
    lora = run.lora_path(name, 3)
    text = load_entry(server.root / "models" / "flux2_trainer_cache", run.samples()[0].text)

    ours = clip_loader.startswith("Flux2")
    clip = node(clip_loader, **{"text_encoder": text_encoder} if ours else {"clip_name": text_encoder, "type": "flux2"})
    stock = {
        "model": graphs.model_loader(model),
        "clip": clip,
        "text": node("CLIPTextEncode", clip=["clip", 0], text="ohwx, a photo"),
        "lora": node(
            "LoraLoaderModelOnly",
            model=["model", 0],
            lora_name=str(lora.relative_to(server.root / "output" / "loras")),
            strength_model=1,
        ),
    }
    with_lora = comfyuis_prediction(server, stock, ["lora", 0], ["text", 0])
    without = comfyuis_prediction(server, stock, ["model", 0], ["text", 0])
    assert "lora key not loaded" not in server.log()[earlier:]
    # The cache keeps captions in bf16, and ComfyUI-GGUF decodes through float16.
    assert relative_error(our_prediction(path, text), without) < 2e-3
    assert relative_error(our_prediction(path, text, lora), with_lora) < 2e-3
    assert relative_error(without, with_lora) > 0.05
    if ours:
        assert 30 in server.get("/probe")["text_encoder_layers"]  # of the file's 40


@pytest.mark.parametrize(
    ("model", "text_encoder"),
    [(models.DEV_FILE, models.MISTRAL), pytest.param(models.KLEIN_FILE, models.QWEN, marks=pytest.mark.thorough)],
)
def test_on_equal_inputs_the_output_is_comfyuis(server, model, text_encoder):
    graph = graphs.training(model, text_encoder) | {"model": graphs.model_loader(model)}
    del graph["train"]
    graph["cache"]["inputs"]["preview_prompts"] = "[trigger] on the moon"
    theirs = comfyuis_prediction(server, graph, ["model", 0], ["cache", 1])
    entries = (server.root / "models" / "flux2_trainer_cache" / "encoded").iterdir()
    text = load_file(max(entries, key=lambda path: path.stat().st_mtime_ns))["value"]
    assert relative_error(our_prediction(server.root / "models" / "diffusion_models" / model, text), theirs) < 1e-4


@pytest.mark.parametrize("name", ["toy.safetensors", "toy.gguf"])
def test_the_toy_loads_in_the_stock_loaders(server, name):
    path = server.root / "models" / "diffusion_models" / name
    write_gguf(path, load_file(toy.MODEL), ["Q8_0"]) if path.suffix == ".gguf" else shutil.copy(toy.MODEL, path)
    graph = {
        "demo": node("Flux2TrainerDemo"),
        "model": graphs.model_loader(name),
        "text": node("CLIPTextEncode", clip=["demo", 4], text="a plain red star"),
    }
    theirs = comfyuis_prediction(server, graph, ["model", 0], ["text", 0])
    assert relative_error(our_prediction(path, codecs.encode_text("a plain red star")[0]), theirs) < 2e-3


@pytest.mark.parametrize(
    "text_encoder", [pytest.param(models.MISTRAL, marks=pytest.mark.thorough), models.MISTRAL_GGUF]
)
def test_an_edit_encodes_one_caption_and_the_encoder_is_gone_before_training(server, text_encoder):
    server.forget()
    folder = write_photos(server.root / "input" / text_encoder, dict.fromkeys(CAPTIONS, "a photo"))
    graph = graphs.training(models.DEV_FILE, text_encoder, folder.name, name="edited", steps=1)
    server.run(graph)
    (folder / "coffee.txt").write_text("a cup")
    graph["train"]["inputs"]["steps"] = 9999
    job = server.queue(graph)
    job.until_status("Loading the text encoder")
    job.until_status("Step ")
    assert not holds_encoder(server, text_encoder)
    job.cancel()
    assert job.status("cache").startswith("Encoded 0 of 4 pictures and 1 of 2 texts")

    server.forget()
    graph["train"]["inputs"] |= {"name": "edited_again", "steps": 1}
    log_length = len(server.log())
    assert server.run(graph).status("cache").startswith("Encoded 0 of 4 pictures and 0 of 2 texts")
    assert "load" not in server.log()[log_length:]


@pytest.mark.parametrize(
    ("model", "text_encoder", "loader"),
    [
        (models.DEV_FILE, models.MISTRAL, "CLIPLoader"),
        pytest.param(models.KLEIN_FILE, models.QWEN_GGUF, "CLIPLoaderGGUF", marks=pytest.mark.thorough),
    ],
)
def test_a_caption_in_a_batch_is_encoded_as_the_stock_node_encodes_it(server, model, text_encoder, loader):
    captions = dict.fromkeys(CAPTIONS, "a caption with a few more words") | {"coffee": "a shorter one"}
    graph = graphs.training(model, text_encoder, write_photos(server.root / "input" / "batched", captions).name)
    del graph["train"]
    graph["clip"] = node(loader, clip_name=text_encoder, type="flux2")
    graph["text"] = node("CLIPTextEncode", clip=["clip", 0], text="ohwx, a shorter one")
    graph["ours"] = node("PreviewAny", source=["cache", 0])
    graph["stock"] = node("ProbeSaveConditioning", conditioning=["text", 0], name="stock")
    server.run(graph)
    stock = load_file(server.root / "output" / "stock")["0"][0].bfloat16().float()
    entries = map(load_file, (server.root / "models" / "flux2_trainer_cache" / "encoded").iterdir())
    alike = [entry["value"].float() for entry in entries if entry["value"].shape == stock.shape]
    assert min(relative_error(ours, stock) for ours in alike) < 2e-4  # a few values round to another bf16


def test_cancel_while_encoding_releases_the_encoder(server):
    server.forget()
    write_photos(server.root / "input" / "captioned")
    job = server.queue(graphs.training(models.KLEIN_FILE, models.QWEN_GGUF, "captioned", name="cancelled"))
    job.until_status("Encoding captions")
    job.cancel()
    server.run({"dataset": graphs.dataset()})
    assert not holds_encoder(server, models.QWEN_GGUF)
    assert not server.run_folder("cancelled").exists()


@pytest.mark.thorough
def test_sockets_are_lazy_and_their_run_continues_from_the_command_line(server, capsys):
    graph = graphs.training(models.KLEIN_GGUF, models.QWEN, name="sockets")
    del graph["encoders"], graph["cache"]["inputs"]["encoders"]
    graph["clip"] = node("CLIPLoaderGGUF", clip_name=models.QWEN_GGUF, type="flux2")
    graph["vae"] = node("VAELoader", vae_name=models.VAE)
    graph["cache"]["inputs"] |= {"clip": ["clip", 0], "vae": ["vae", 0]}
    server.forget()
    assert {"clip", "vae"} <= server.run(graph).executed()
    server.forget()
    assert not {"clip", "vae"} & server.run(graph).executed()
    assert cli(capsys, "train", server.run_folder("sockets") / "run.toml", "--steps", 4)["step"] == 4

    state = load_file(server.root / "models" / "vae" / models.VAE)
    save_file({key: 2 * value for key, value in state.items()}, server.root / "models" / "vae" / "other.safetensors")
    graph["vae"]["inputs"]["vae_name"] = "other.safetensors"
    job = server.run(graph)
    assert {"clip", "vae"} & job.executed() == {"vae"}
    assert job.status("train").startswith("sockets-2 finished")


@pytest.mark.thorough
def test_without_the_gguf_pack_a_gguf_trains_and_an_encoder_or_preview_says_what_to_install(comfyui, server, tmp_path):
    write_photos(tmp_path / "input" / "my_photos", dict.fromkeys(CAPTIONS, "a photo"))
    write_photos(tmp_path / "input" / "new", {"coffee": "never encoded"})
    (tmp_path / "models").symlink_to(server.root / "models", target_is_directory=True)
    with serve(comfyui, tmp_path, with_gguf=False) as bare:
        assert not {"gguf", "optimum.quanto", "diffusers"} & set(bare.get("/probe")["modules"])
        assert "finished at step 3" in bare.run(graphs.training(models.KLEIN_GGUF, models.QWEN)).status("train")
        assert (
            "needs the ComfyUI-GGUF pack"
            in bare.queue(graphs.training(models.KLEIN_GGUF, models.QWEN_GGUF, "new")).fail()
        )
        write_gguf(server.root / "models" / "diffusion_models" / "bare.gguf", load_file(toy.MODEL), ["Q8_0"])
        for preview_model in ("bare.gguf", "same as training"):
            graph = graphs.toy_previews({"model": preview_model}, name="previewed")
            graph["base"] = node("Flux2TrainerBaseModel", model="bare.gguf", quantization="auto")
            graph["train"]["inputs"]["base_model"] = ["base", 0]
            assert "bare.gguf needs the ComfyUI-GGUF pack" in bare.queue(graph).fail()
        assert not bare.run_folder("previewed").exists()
