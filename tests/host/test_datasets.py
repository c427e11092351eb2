"""The dataset nodes in ComfyUI."""

import json
import shutil

import pytest
from PIL import Image
from support import graphs
from support.datasets import paint
from support.photos import write_photos
from support.training import cli

from trainer_core.runs import Run
from trainer_core.settings import DATASET_OPTIONS, SPECS
from trainer_core.settings_file import load_settings


def options(**values):
    return graphs.node("Flux2TrainerDatasetOptions", **{key: SPECS[key].default for key in DATASET_OPTIONS} | values)


def folder(name, **inputs):
    return graphs.node("Flux2TrainerDataset", **graphs.dataset(name)["inputs"] | inputs)


def test_folders_and_sockets_combine_and_continue_from_the_command_line(server, capsys):
    inputs = server.root / "input"
    for name in ("edit/after/a.heic", "edit/before/a.png", "edit/masks/a.png", "class/b.png", "loose.png"):
        paint(inputs / name)
    graph = graphs.toy_training(name="combined", steps=2) | {
        "class options": options(regularisation=True, default_caption="a thing"),
        "class": folder("class", trigger="", options=["class options", 0]),
        "edit options": options(repeats=2, references="edit/before", masks="edit/masks", extra_resolutions="64"),
        "edit": folder("edit/after", options=["edit options", 0], add_to=["class", 0]),
        "loaded": graphs.node("LoadImage", image="loose.png"),
        "inverted": graphs.node("ImageInvert", image=["loaded", 0]),
        "batch": graphs.node("ImageBatch", image1=["loaded", 0], image2=["inverted", 0]),
        "text": graphs.node("PrimitiveStringMultiline", value="plain\ninverted"),
        "mask": graphs.node("SolidMask", value=1.0, width=96, height=64),
        "sockets": graphs.node(
            "Flux2TrainerDatasetFromImages",
            **{"images": ["batch", 0], "captions": ["text", 0], "masks": ["mask", 0], "references": ["loaded", 0]}
            | {"trigger": "sks", "resolution": 64, "held_out": 0, "add_to": ["edit", 0]},
        ),
    }
    graph["cache"]["inputs"]["dataset"] = ["sockets", 0]
    job = server.run(graph)
    assert job.status("sockets").startswith("Pictures: 3 to train on, 0 held out. 1 for regularisation.")
    assert "3 with a mask, 3 with references, 1 with repeats" in job.status("sockets")
    run = Run(server.run_folder("combined"))
    assert [(own.trigger, own.regularisation) for own in load_settings(run.settings_path).datasets()] == [
        *(("ohwx", False), ("sks", False), ("", True))
    ]
    assert not {"class", "edit", "sockets"} & server.run(graph).executed()
    result = cli(capsys, "train", run.settings_path, "--steps", 3)
    assert result["lora"] == str(run.lora_path("combined", 3))

    Image.new("L", (96, 64)).save(inputs / "edit" / "masks" / "a.png")
    assert "a.png is all black" in server.queue(graph).fail()


def test_an_imported_config_trains(server):
    write_photos(server.root / "input" / "job" / "photos")
    (server.root / "input" / "job" / "config.yaml").write_text(
        "config: {name: imported, process: [{network: {linear: 2}, train: {steps: 2, lr: 1e-3, dtype: bf16, "
        "noise_offset: 0.1}, "
        "datasets: [{folder_path: /workspace/photos, resolution: 64, flip_x: true}]}]}"
    )
    graph = graphs.toy_training(name="replaced", steps=1, rank=16, alpha=4.0)
    graph["import"] = graphs.node("Flux2TrainerImport", config="job/config.yaml", exclude="steps")
    graph["cache"]["inputs"]["dataset"] = ["import", 0]
    lines = server.run(graph).status("import").splitlines()
    assert lines[0].startswith("WARNING: There is no noise_offset here")
    assert lines[-1] == "Ignored: train.dtype; train.noise_offset."
    run = Run(server.run_folder("imported"))
    settings = load_settings(run.settings_path)
    assert (run.step, settings.rank, settings.learning_rate, settings.alpha) == (1, 2, 1e-3, 2)
    assert settings.timesteps == "logit_normal"
    assert sum(bool(sample.flipped) for sample in run.samples()) == 4


@pytest.mark.thorough
def test_one_connection_carries_rank_alpha_and_rate_of_a_kohya_config(server):
    (server.root / "input" / "kohya.toml").write_text(
        "network_dim = 32\nnetwork_alpha = 4\nlearning_rate = 0.002\noutput_name = 'kohya'\nmax_train_steps = 1\n"
        "[[datasets]]\nimage_directory = 'my_photos'\nresolution = 64"
    )
    graph = graphs.toy_training(rank=16, alpha=16.0, learning_rate=1e-4)
    graph["import"] = graphs.node("Flux2TrainerImport", config="kohya.toml")
    graph["cache"]["inputs"]["dataset"] = ["import", 0]

    server.run(graph)

    stored = Run(server.run_folder("kohya")).read_manifest()["settings"]
    assert (stored["rank"], stored["alpha"], stored["learning_rate"]) == (32, 4, 0.002)


@pytest.mark.thorough
def test_imported_run_of_an_earlier_release_keeps_its_validation_image(server):
    write_photos(server.root / "input" / "earlier")
    graph = graphs.toy_training(name="earlier", steps=1)
    graph["dataset"] = graphs.node("Flux2TrainerDataset", folder="earlier", trigger="", resolution=64, held_out=1)
    graph["cache"]["inputs"]["dataset"] = ["dataset", 0]
    server.run(graph)
    run = Run(server.run_folder("earlier"))
    run.definition_path.write_text(json.dumps(run.read_manifest() | {"defaults_version": 1}))
    (server.root / "input" / "earlier.toml").write_text("[[datasets]]\nimage_directory = 'earlier'\nresolution = 64")
    graph["dataset"] = graphs.node("Flux2TrainerImport", config="earlier.toml")
    graph["train"]["inputs"]["steps"] = 2

    assert server.run(graph).status("train").startswith("earlier finished at step 2.")


def test_a_file_that_a_table_names_elsewhere_is_watched(server):
    picture = paint(server.root / "elsewhere" / "far" / "a.png")
    (server.root / "input" / "far.jsonl").write_text(json.dumps({"image_path": str(picture), "caption": "far"}))
    assert "96x64" in server.run({"dataset": folder("far.jsonl")}).status("dataset")
    paint(picture, (64, 96))
    assert "64x96" in server.run({"dataset": folder("far.jsonl")}).status("dataset")


def test_a_caption_with_its_own_extension_is_watched_beside_a_tables_picture(server):
    picture = paint(server.root / "input" / "tagged" / "a.png")
    (server.root / "input" / "tagged.jsonl").write_text(json.dumps({"image_path": "tagged/a.png"}))
    graph = {"options": options(caption_extension="en.tags"), "dataset": folder("tagged.jsonl", options=["options", 0])}
    assert "has no caption" in server.run(graph).status("dataset")
    picture.with_suffix(".en.tags").write_text("a cat")
    assert "has no caption" not in server.run(graph).status("dataset")
    assert "dataset" not in server.run(graph).executed()
    picture.with_suffix(".en.tags").write_text("a cat, " * 500)
    assert "512 tokens or more" in server.run(graph).status("dataset")


def test_no_path_leads_out_of_the_roots(server):
    private, inputs = write_photos(server.root / "not shared"), server.root / "input"
    for name in ("by row", "by column", "by caption", "by table", "fine"):
        paint(inputs / name / "coffee.png")
    (inputs / "by row" / "metadata.csv").write_text("file_name,text\n../../not shared/coffee.jpg,x")
    (inputs / "by column" / "metadata.csv").write_text(f"file_name,mask_path\ncoffee.png,{private / 'coffee.jpg'}")
    (inputs / "by caption" / "coffee.txt").symlink_to(private / "coffee.txt")
    (inputs / "by table" / "metadata.csv").symlink_to(private / "coffee.txt")
    (inputs / "linked.jpg").symlink_to(private / "coffee.jpg")
    (inputs / "by link.jsonl").write_text('{"image_path": "linked.jpg"}')
    (inputs / "out.toml").write_text(f"[[datasets]]\nimage_directory = '{private}'")
    shutil.copy(inputs / "out.toml", private)
    for graph in (
        *({"dataset": folder(name)} for name in ("by row", "by column", "by caption", "by table", "by link.jsonl")),
        {"options": options(masks="../not shared"), "dataset": folder("fine", options=["options", 0])},
        {"options": options(references=f"class\n{private}"), "dataset": folder("fine", options=["options", 0])},
        *(
            {"import": graphs.node("Flux2TrainerImport", config=name)}
            for name in ("out.toml", "../not shared/out.toml")
        ),
    ):
        assert "lies outside" in server.queue(graph).fail(), graph
