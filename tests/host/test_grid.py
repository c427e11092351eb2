"""The Previewer, the Comparison Grid and Pick Checkpoint, against ComfyUI's own graph."""

import dataclasses
import os
import shutil

import numpy as np
import psutil
import pytest
import torch
from support import graphs, models
from support.graphs import node
from support.lora_layouts import LAYOUTS, write_layout
from support.loras import random_lora, write_lora
from support.predictions import random_latent, stored_latent
from support.transformers import DEV, TINY, random_state, write_gguf, write_safetensors

from trainer_core.demo import toy
from trainer_core.files import digest
from trainer_core.weights.architecture import FAMILIES

TOY = FAMILIES["toy"].architecture
TINY_KLEIN = dataclasses.replace(TINY, guidance=False)
PROMPT = "a plain red star, left, night"


def lora_folder(server, name):
    return server.root / "models" / "loras" / name


def stock_lora(name, strength=1):
    return node("LoraLoaderModelOnly", model=["model", 0], lora_name=name.replace("/", os.sep), strength_model=strength)


def test_devs_cells_are_the_stock_graphs_pixels_and_the_models_are_released(server):
    for seed, style in enumerate(("ours", "kohya")):
        write_lora(lora_folder(server, "dev") / f"dev-{seed + 1}.safetensors", random_lora(DEV, style, seed))
    graph = {
        "encoders": node("Flux2TrainerTextEncoder", text_encoder=models.MISTRAL_GGUF, vae=models.VAE),
        "previews": graphs.preview_settings(["encoders", 0], models.DEV_GGUF),
        "folder": graphs.checkpoints("dev"),
        "grid": graphs.grid(["folder", 0], prompts="a cat\nthe dog", strengths="0.5"),
        "cells": graphs.save(["grid", 1]),
    }
    server.forget()
    start = len(server.log())
    cells = server.run(graph).pictures("cells")
    assert server.log()[start:].count("gguf qtypes") == 2  # the encoder once, and the model once
    assert not any(".gguf" in region.path for region in psutil.Process(server.process.pid).memory_maps())
    assert server.get("/probe")["transformers"] == 0

    stock = {
        "model": graphs.model_loader(models.DEV_GGUF),
        "vae": node("VAELoader", vae_name=models.VAE),
        "clip": node("Flux2TrainerLoadCLIP", text_encoder=models.MISTRAL_GGUF),
        "text": node("CLIPTextEncode", clip=["clip", 0], text="a cat"),
        "guided": node("FluxGuidance", conditioning=["text", 0], guidance=4),
    } | {f"lora {number}": stock_lora(f"dev/dev-{number}.safetensors", 0.5) for number in (1, 2)}
    for column, model in enumerate(("model", "lora 1", "lora 2")):
        guider = node("BasicGuider", model=[model, 0], conditioning=["guided", 0])
        stock |= graphs.stock_render(f"column {column}", guider, ["vae", 0])
    job = server.run(stock)
    assert len({cell.tobytes() for cell in cells}) == 6
    for column in range(3):
        np.testing.assert_array_equal(cells[2 * column], job.pictures(f"column {column}")[0])


@pytest.fixture
def toy_grid(server, request):
    """A folder for the test's LoRAs, and a graph that compares them on the toy."""
    shutil.copy(toy.MODEL, server.root / "models" / "diffusion_models" / "grid toy.safetensors")
    (folder := lora_folder(server, digest(request.node.name))).mkdir(parents=True)
    return folder, {
        "demo": node("Flux2TrainerDemo"),
        "previews": graphs.preview_settings(["demo", 2], "grid toy.safetensors", sampling_steps=1),
        "folder": graphs.checkpoints(folder.name),
        "grid": graphs.grid(["folder", 0], prompts=f"{PROMPT}\n{request.node.name}"),
        "cells": graphs.save(["grid", 1]),
    }


@pytest.mark.parametrize(("model", "asked", "steps"), [("klein-base.gguf", 2, 2), ("klein.safetensors", 0, 4)])
def test_klein_base_gets_real_cfg_and_the_distilled_one_four_steps(server, toy_grid, model, asked, steps):
    (folder, graph), path = toy_grid, server.root / "models" / "diffusion_models" / model
    write_gguf(path, random_state(TINY_KLEIN), ["Q8_0"]) if "base" in model else write_safetensors(path, TINY_KLEIN)
    write_lora(folder / "klein.safetensors", random_lora(TINY_KLEIN))
    graph["previews"]["inputs"] |= {"model": model, "sampling_steps": asked}
    graph["grid"]["inputs"]["prompts"] = PROMPT
    graph |= {text or "empty": node("CLIPTextEncode", clip=["demo", 4], text=text) for text in (PROMPT, "")}
    graph |= {"model": graphs.model_loader(model), "lora": stock_lora(f"{folder.name}/klein.safetensors")}
    guider = node("BasicGuider", model=["lora", 0], conditioning=[PROMPT, 0])
    if "base" in model:
        guider = node("CFGGuider", model=["lora", 0], positive=[PROMPT, 0], negative=["empty", 0], cfg=4)
    job = server.run(graph | graphs.stock_render("stock", guider, ["demo", 5], steps))
    np.testing.assert_array_equal(job.pictures("cells")[1], job.pictures("stock")[0])


def test_references_are_applied_as_the_stock_graph_applies_them(server, toy_grid):
    (folder, graph), model = toy_grid, "references-klein-base.safetensors"
    write_safetensors(server.root / "models" / "diffusion_models" / model, TINY_KLEIN)
    write_lora(folder / "klein.safetensors", random_lora(TINY_KLEIN))
    graph["previews"]["inputs"]["model"], graph["grid"]["inputs"]["prompts"] = model, PROMPT
    without = server.run(graph).pictures("cells")[1]

    graph |= {"model": graphs.model_loader(model), "lora": stock_lora(f"{folder.name}/klein.safetensors")}
    for side, text in (("positive", PROMPT), ("negative", "")):
        graph[f"{side} 0"] = node("CLIPTextEncode", clip=["demo", 4], text=text)
        for n in (0, 1):
            graph[f"latent {n}"] = node("VAEEncode", pixels=[f"reference{n}", 0], vae=["demo", 5])
            graph[f"{side} {n + 1}"] = node(
                "ReferenceLatent", conditioning=[f"{side} {n}", 0], latent=[f"latent {n}", 0]
            )
    guider = node("CFGGuider", model=["lora", 0], positive=["positive 2", 0], negative=["negative 2", 0], cfg=4)
    graph = graphs.with_references(graph) | graphs.stock_render("stock", guider, ["demo", 5], steps=1)
    seen = {without.tobytes()}
    for colour in (0x00FF00, 0xFFFFFF):
        graph["reference1"]["inputs"]["color"] = colour
        job = server.run(graph)
        np.testing.assert_array_equal(job.pictures("cells")[1], job.pictures("stock")[0])
        seen.add(job.pictures("cells")[1].tobytes())
    assert len(seen) == 3


def test_only_new_cells_are_rendered(server, toy_grid):
    folder, graph = toy_grid

    def rendered(node_id=None, **changes):
        graph.get(node_id, {}).get("inputs", {}).update(changes)
        return int(server.run(graph).status("grid").split()[1])

    write_lora(folder / "a_000000100.safetensors", random_lora(TOY, "kohya", seed=11))
    assert rendered("previews", seed=101) == 4
    last = write_lora(folder / "a.safetensors", lora := random_lora(TOY, "kohya", seed=12))
    assert rendered() == 2
    write_lora(last, lora | {"lora_unet_single_blocks_0_linear1.alpha": torch.tensor(3.0)})
    assert rendered() == 2
    last.rename(folder / "renamed.safetensors")
    assert rendered() == 0
    assert rendered("grid", strengths="0, 0.5, 1") == 4
    assert rendered("grid", strengths="1", seeds="101-102") == 6
    graph["grid"]["inputs"] |= {"seeds": "", "checkpoints": "100", "no_lora": False, "prompts": PROMPT}
    for change in ({"guidance": 2.0}, {"sampling_steps": 3}, {"sampler": "heun"}, {"width": 64}):
        assert rendered("previews", **change) == 1, change
    assert rendered("previews", every=5) == 0


def test_loras_that_do_not_fit_are_named_and_not_rendered(server, toy_grid):
    folder, graph = toy_grid
    good, wide = random_lora(TOY), dataclasses.replace(TOY, width=384)
    first, layer = next(iter(good)), "diffusion_model.single_blocks.0.linear2"
    attention = "transformer.transformer_blocks.0.attn.to_k"
    fitting = {
        "lokr": random_lora(TOY, "lokr"),
        "peft": random_lora(TOY, "peft"),
        "difference": {f"{layer}.diff": torch.ones(256, 1024) / 100},
        "diffusers": {
            f"{attention}.lora_A.weight": torch.ones(1, 256),
            f"{attention}.lora_B.weight": good[first].T[:, :1],
        },
    }
    turned = {f"{layer}.lora_A.weight": torch.ones(4, 256), f"{layer}.lora_B.weight": torch.ones(1024, 4)}
    unfit = {
        "deeper": (random_lora(dataclasses.replace(TOY, singles=4)), "4 of its 32 keys match nothing"),
        "wider": (random_lora(wide), "another model's"),
        "wider lokr": (random_lora(wide, "lokr"), "another model's"),
        "turned": (good | turned, "linear2.weight is 256x1024 here"),
        "half": ({key: value for key, value in good.items() if key != first}, f"lacks {first}"),
        "alphas": (good | {f"{layer}.alpha": torch.ones(2)}, "not one number"),
        "stray difference": ({f"{layer}.diff": torch.ones(256, 1024), "x.diff": torch.ones(1)}, "1 of its 2 keys"),
        "nan": (good | {first: good[first] * torch.nan}, "NaN"),
    }
    for name, tensors in (fitting | {name: tensors for name, (tensors, _) in unfit.items()}).items():
        write_lora(folder / f"{name}.safetensors", {key: value.contiguous().clone() for key, value in tensors.items()})
    (folder / "cut.safetensors").write_bytes((folder / "nan.safetensors").read_bytes()[:-9])
    graph["grid"]["inputs"]["prompts"] = PROMPT
    job = server.run(graph)
    reasons = {line.split(".safetensors")[0]: line for line in job.status("grid").splitlines()[:-1]}
    assert set(reasons) == {*unfit, "cut"}
    assert all(reason in reasons[name] for name, (_, reason) in unfit.items()), reasons
    assert len({cell.tobytes() for cell in job.pictures("cells")}) == len(job.pictures("cells")) == 5

    graph["grid"]["inputs"]["checkpoints"] = "wider*"
    assert "wider lokr.safetensors was not applied" in server.queue(graph).fail()
    del graph["grid"], graph["cells"]
    graph["pick"] = graphs.pick(["folder", 0], checkpoint="deeper", model=["demo", 3])
    assert "deeper.safetensors was not applied" in server.queue(graph).fail()
    graph["pick"] = graphs.pick(["folder", 0], checkpoint="nan", export_as="nan copy")
    assert "nan.safetensors was rejected: it holds NaN" in server.queue(graph).fail()
    assert not lora_folder(server, "nan copy.safetensors").exists()


def test_directories_with_one_name_are_told_apart_by_their_parents(server, toy_grid):
    _, graph = toy_grid
    del graph["folder"], graph["cells"]
    for seed, parent in enumerate(("lr_low", "lr_high")):
        write_lora(lora_folder(server, parent) / "checkpoints" / "cat-100.safetensors", random_lora(TOY, seed=seed))
        graph[parent] = graphs.checkpoints(f"{parent}/checkpoints")
    graph["grid"] = graphs.grid(["lr_low", 0], ["lr_high", 0], prompts=PROMPT, no_lora=False)
    graph["pick"] = graphs.pick(["lr_high", 0])

    job = server.run(graph)

    assert job.status("pick") == "Picked cat-100.safetensors from lr_high/checkpoints."


def test_grid_is_rendered_beside_a_pick_of_a_truncated_newest_file(server, toy_grid):
    directory, graph = toy_grid
    complete = write_lora(directory / "cat-100.safetensors", random_lora(TOY))
    (directory / "cat-200.safetensors").write_bytes(complete.read_bytes()[:-9])
    graph["grid"]["inputs"]["prompts"] = PROMPT
    job = server.run(graph | {"pick": graphs.pick(["folder", 0])})
    assert len(job.pictures("cells")) == 2
    assert job.status("grid").startswith("cat-200.safetensors was not applied: it is damaged")
    assert job.status("pick").startswith("cat-200.safetensors was rejected: it is damaged")


@pytest.mark.parametrize(
    "layout",
    [
        name if name in ("diffusers", "onetrainer") else pytest.param(name, marks=pytest.mark.thorough)
        for name in LAYOUTS
    ],
)
def test_converted_layout_patches_every_layer_as_its_trainer_intends(server, toy_grid, layout):
    """The reference is a file of plain weight differences, which ComfyUI applies with no conversion."""
    directory, graph = toy_grid
    deltas = write_layout(directory / "1.safetensors", TOY, layout)
    write_lora(directory / "2.safetensors", {f"diffusion_model.{layer}.diff": delta for layer, delta in deltas.items()})
    graph["grid"]["inputs"]["prompts"] = PROMPT
    graph["pick"] = graphs.pick(["folder", 0], checkpoint="1", export_as=f"exported {layout}")
    job = server.run(graph)
    assert f"Picked 1.safetensors from {directory.name}." in job.status("pick")
    base, actual, expected = (cell.astype(int) for cell in job.pictures("cells"))
    assert np.abs(actual - expected).max() <= 1 < np.abs(base - expected).mean()

    graph |= {
        "model": graphs.model_loader("grid toy.safetensors"),
        "lora": stock_lora(f"exported {layout}.safetensors"),
    }
    graph["text"] = node("CLIPTextEncode", clip=["demo", 4], text=PROMPT)
    graph["guided"] = node("FluxGuidance", conditioning=["text", 0], guidance=4)
    guider = node("BasicGuider", model=["lora", 0], conditioning=["guided", 0])
    job = server.run(graph | graphs.stock_render("stock", guider, ["demo", 5], steps=1))
    np.testing.assert_array_equal(job.pictures("stock")[0], actual)


def test_the_model_socket_is_lazy_and_gives_the_same_pixels(server, toy_grid):
    folder, graph = toy_grid
    write_lora(folder / "one.safetensors", random_lora(TOY))
    by_name = server.run(graph).pictures("cells")
    graph["model"] = graphs.model_loader("grid toy.safetensors")
    graph["previews"]["inputs"]["model"], graph["grid"]["inputs"]["model"] = "same as training", ["model", 0]
    server.forget()
    job = server.run(graph)
    assert "model" in job.executed()
    np.testing.assert_array_equal(job.pictures("cells"), by_name)
    server.forget()
    assert "model" not in server.run(graph).executed()

    # What this socket brings changes with a folder's content, which no value in the graph shows.
    other = write_lora(lora_folder(server, "beneath") / "beneath.safetensors", random_lora(TOY, seed=5))
    graph |= {"beneath": graphs.checkpoints("beneath"), "pick": graphs.pick(["beneath", 0], model=["model", 0])}
    graph["grid"]["inputs"]["model"] = ["pick", 0]
    before = server.run(graph).pictures("cells")
    write_lora(other, random_lora(TOY, seed=6))
    assert not np.array_equal(server.run(graph).pictures("cells")[0], before[0])


def test_a_picked_checkpoint_is_applied_and_exported_without_overwriting(server, toy_grid):
    folder, graph = toy_grid
    files = [write_lora(folder / f"b-step{n}.safetensors", random_lora(TOY, seed=n)) for n in (900, 1000)]
    graph["grid"]["inputs"] |= {"prompts": PROMPT, "strengths": "0.7"}
    graph["pick"] = graphs.pick(["folder", 0], checkpoint="900", model=["demo", 3], strength=0.7, export_as="猫 1")
    graph["text"] = node("CLIPTextEncode", clip=["demo", 4], text=PROMPT)
    graph["guided"] = node("FluxGuidance", conditioning=["text", 0], guidance=4)
    guider = node("BasicGuider", model=["pick", 0], conditioning=["guided", 0])
    job = server.run(graph | graphs.stock_render("picked", guider, ["demo", 5], steps=1))
    np.testing.assert_array_equal(job.pictures("picked")[0], job.pictures("cells")[1])

    for checkpoint, name in (("last", "猫 1-2"), ("900", "猫 1")):
        graph["pick"]["inputs"]["checkpoint"] = checkpoint
        assert f"Exported as {name}.safetensors" in server.run(graph).status("pick")
    exported = sorted(lora_folder(server, ".").glob("猫*"), reverse=True)
    assert [path.read_bytes() for path in exported] == [path.read_bytes() for path in files]


@pytest.mark.parametrize(
    ("node_id", "change", "message"),
    [
        ("folder", {"folder": "../vae"}, "not among ComfyUI's LoRA folders"),
        ("folder", {"folder": "/"}, "not among ComfyUI's LoRA folders"),
        ("previews", {"model": "same as training"}, "their model is unknown"),
        ("previews", {"model": models.DEV_GGUF}, "Choose Mistral"),
        ("previews", {"kind": "klein base"}, "Set kind to auto"),
        ("grid", {"prompts": ""}, "There are no prompts"),
        ("grid", {"prompts": "[trigger]"}, "no trigger is set"),
        ("grid", {"checkpoints": "5"}, "It has c-1"),
        ("grid", {"seeds": "1-400"}, "the limit is 1024"),
        ("pick", {"export_as": "../c"}, "cannot be a file name"),
    ],
)
def test_a_mistake_is_named(server, toy_grid, node_id, change, message):
    folder, graph = toy_grid
    write_lora(folder / "c-1.safetensors", random_lora(TOY))
    graph["pick"] = graphs.pick(["folder", 0])
    graph[node_id]["inputs"] |= change
    job = server.queue(graph)
    assert message in (str(job.refusal) if job.refusal else job.fail())


@pytest.mark.parametrize(
    ("rows", "columns", "tiles"), [(32, 32, 1), (16, 64, 1), (33, 32, 2), (17, 70, 3), (45, 61, 6)]
)
def test_a_large_quick_preview_is_decoded_in_tiles_that_join_without_a_seam(server, rows, columns, tiles):
    """The toy's VAE decodes each token alone, so a tile that is misplaced or wrongly blended shows."""
    inputs = {"vae": ["demo", 5], "samples": ["latent", 0]}
    graph = {
        "demo": node("Flux2TrainerDemo"),
        "latent": node("LoadLatent", latent=stored_latent(server, random_latent(rows, columns))),
        "tiles": node("ProbeTiledDecode", **inputs),
        "at once": node("VAEDecode", **inputs),
        "count": node("PreviewAny", source=["tiles", 1]),
    }
    job = server.run(graph | {"tiled": graphs.save(["tiles", 0]), "whole": graphs.save(["at once", 0])})
    np.testing.assert_allclose(job.pictures("tiled"), job.pictures("whole"), rtol=0, atol=1)
    assert int(job.outputs["count"]["text"][0]) == tiles
