"""What the nodes offer, and what they refuse."""

import pytest
import requests
from support import graphs, models
from support.comfy import PACK_NAME
from support.oracle import diffusers_model
from support.photos import write_photos
from support.transformers import KLEIN, random_state

from trainer_core.settings import SPECS

WIDGET_ORDER = {
    "Flux2TrainerDataset": ["folder", "trigger", "resolution", "held_out"],
    "Flux2TrainerDatasetFromImages": ["trigger", "resolution", "held_out", "captions"],
    "Flux2TrainerDatasetOptions": [
        *("repeats", "extra_resolutions", "regularisation", "masks", "references", "held_out_names"),
        *("default_caption", "caption_lines", "caption_extension", "plain_folder", "dataset_version"),
    ],
    "Flux2TrainerImport": ["config", "exclude"],
    "Flux2TrainerOptions": [
        *("preset", "caption_dropout", "flip", "preserve_class", "preservation_weight", "regularisation_weight"),
        *("optimizer", "warmup_steps", "lr_schedule", "schedule_steps", "gradient_accumulation"),
        *("scale_learning_rate", "timesteps", "min_noise", "max_noise", "ema", "layers", "blocks", "adapter"),
        *("lokr_factor", "start_lora"),
    ],
    "Flux2TrainerTextEncoder": ["text_encoder", "vae"],
    "Flux2TrainerBaseModel": ["model", "quantization"],
    "Flux2TrainerCache": ["preview_prompts"],
    "Flux2TrainerTrain": graphs.TRAIN_WIDGETS,
    "Flux2TrainerPack": [*graphs.TRAIN_WIDGETS[: graphs.TRAIN_WIDGETS.index("memory_plan")], "arithmetic", "gpus"],
    "Flux2TrainerPreviewSettings": [
        *("model", "every", "quick_every", "width", "height", "seed", "sampling_steps", "guidance", "sampler", "kind")
    ],
    "Flux2TrainerPreviewer": ["prompts", "checkpoints", "no_lora"],
    "Flux2TrainerGrid": ["prompts", "checkpoints", "no_lora", "seeds", "strengths"],
    "Flux2TrainerCheckpoints": ["folder", "trigger"],
    "Flux2TrainerPickCheckpoint": ["checkpoint", "strength", "export_as"],
    "Flux2TrainerLoadCLIP": ["text_encoder"],
    "Flux2TrainerLoadModel": ["model"],
    "Flux2TrainerLoadLora": ["lora_name", "strength"],
    "Flux2TrainerDemo": [],
    "Flux2TrainerStallMonitor": ["rescue", "preventive_bursts", "skip_stalled_previews"],
    "Flux2TrainerDoctor": [],
}


def test_widgets_keep_their_order_and_every_input_has_a_tooltip(server):
    ours = {name: info for name, info in server.get("/object_info").items() if PACK_NAME in info["python_module"]}
    assert set(ours) == set(WIDGET_ORDER)
    for name, info in ours.items():
        inputs = info["input"]["required"] | info["input"].get("optional", {})
        widgets = [key for key, (kind, _) in inputs.items() if kind in ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")]
        assert widgets == WIDGET_ORDER[name]
        assert all(options["tooltip"] for _, options in inputs.values())
        assert all(info["output_tooltips"])


@pytest.fixture(scope="module")
def bad_files(server):
    (server.root / "input" / "empty").mkdir()
    write_photos(server.root / "private")
    (server.root / "input" / "linked").mkdir()
    (server.root / "input" / "linked" / "a.jpg").symlink_to(server.root / "private" / "coffee.jpg")
    whole = (server.root / "models" / "diffusion_models" / models.DEV_FILE).read_bytes()
    (server.root / "models" / "diffusion_models" / "cut.safetensors").write_bytes(whole[:-1000])
    (server.root / "models" / "text_encoders" / "unet.safetensors").write_bytes(whole)
    (server.root / "models" / "vae" / "unet.safetensors").write_bytes(whole)


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({"folder": "empty"}, ["empty holds no pictures"]),
        ({"folder": "absent"}, ["absent does not exist", "Drop your photos"]),
        ({"folder": "../private"}, ["private lies outside", "extra_model_paths.yaml"]),
        ({"folder": "linked"}, ["a.jpg lies outside"]),
        ({"model": "cut.safetensors"}, ["cut.safetensors is cut off", "Download it again"]),
        ({"text_encoder": models.QWEN_GGUF}, [models.QWEN_GGUF, models.DEV_FILE, "Choose Mistral"]),
        ({"model": models.KLEIN_GGUF}, [models.MISTRAL, "Choose Qwen3 4B"]),
        ({"text_encoder": "unet.safetensors"}, ["unet.safetensors is not a FLUX.2 text encoder"]),
        ({"vae": "unet.safetensors"}, ["unet.safetensors is not the FLUX.2 VAE"]),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(server, bad_files, changes, parts):
    job = server.queue(graphs.training(**{"model": models.DEV_FILE, "text_encoder": models.MISTRAL} | changes))
    message = job.fail()
    assert all(part in message for part in parts), message
    assert not any("Loading" in status["text"] for status in job.sent("flux2_trainer.status"))


def test_a_bad_name_is_refused_at_the_queue(server):
    assert "cannot be a file name" in str(server.queue(graphs.toy_training(name="../up")).refusal)


def test_a_registered_root_is_read_by_name_or_by_path(server):
    folder = write_photos(server.root / "elsewhere" / "trip")
    for name in ("trip", f'"{folder}"'):
        job = server.run({"dataset": graphs.dataset(name)})
        assert job.status("dataset").startswith("Pictures: 3 to train on, 1 held out.")
        assert job.outputs["dataset"]["images"]


def test_uploads_stay_inside_their_folder_and_replace_nothing_unasked(server):
    def put(folder, name, data=b"x", **more):
        query = {"folder": folder, "name": name, **more}
        return requests.put(f"{server.url}/api/flux2_trainer/dataset", data, params=query).status_code

    assert put("up", "a.txt", b"first") == 200
    for folder, name in [("up", "a.txt"), ("up", "../b.txt"), ("..", "b.txt"), ("up", "run.py"), ("", "b.txt")]:
        assert put(folder, name) == 400
    assert (server.root / "input" / "up" / "a.txt").read_bytes() == b"first"
    assert not list(server.root.rglob("b.txt"))
    assert put("up", "a.txt", b"second", replace="true") == 200
    assert (server.root / "input" / "up" / "a.txt").read_bytes() == b"second"


def test_the_doctor_node_reports_on_the_worker(server):
    report = server.run({"doctor": graphs.node("Flux2TrainerDoctor")}).status("doctor")
    assert all(topic in report for topic in ("torch:", "attention:", "TFLOP/s", "RAM:", "disk:"))
    assert "cudaMallocAsync" not in report


def test_a_diffusers_model_is_listed_once_and_recognised(server):
    folder = server.root / "models" / "diffusers" / "FLUX.2-klein-4B" / "transformer"
    diffusers_model(KLEIN, random_state(KLEIN)).bfloat16().save_pretrained(folder, max_shard_size="3MB")
    offered = server.get("/object_info/Flux2TrainerBaseModel")["Flux2TrainerBaseModel"]["input"]["required"]["model"]
    (name,) = [name for name in offered[1]["options"] if "transformer" in name]
    graph = graphs.training(name, models.MISTRAL)
    job = server.queue(graph)
    assert "is FLUX.2 klein 4B" in job.fail()
    assert "WARNING" in job.status("base")


def test_a_run_keeps_options_that_the_train_node_after_it_leaves_at_their_defaults(server):
    options = {key: SPECS[key].default for key in WIDGET_ORDER["Flux2TrainerOptions"][1:]}
    options |= {"preset": "none", "start_lora": "none", "warmup_steps": 5}
    graph = graphs.toy_training(name="warming", steps=1) | {"options": graphs.node("Flux2TrainerOptions", **options)}
    graph["plain"] = graphs.toy_training()["cache"]
    graph["cache"]["inputs"]["options"] = ["options", 0]
    graph["next"] = graphs.train(["demo", 1], run=["train", 0], steps=2)
    graph["next"]["inputs"]["cache"] = ["plain", 0]
    assert "finished at step 2. The run keeps its own warmup_steps 5." in server.run(graph).status("next")
