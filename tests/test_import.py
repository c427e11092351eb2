"""Other trainers' configs."""

import json
import sys

import pytest
import yaml
from support.datasets import paint, scanned
from support.training import cli, refusal

from trainer_core.errors import UserError
from trainer_core.importers.config import import_config
from trainer_core.settings import settings_from
from trainer_core.settings_file import load_settings

AI_TOOLKIT = """
job: extension
config:
  name: "my/cat v1"
  process:
    - type: sd_trainer
      trigger_word: ohwx
      network: {type: lora, linear: 32, linear_alpha: 16}
      save: {save_every: 200, hf_token: secret}
      datasets:
        - {folder_path: class, is_reg: true, default_caption: a cat}
        - folder_path: /workspace/photos
          caption_ext: txt
          caption_dropout_rate: 0.05
          resolution: [512, 768, 1000]
          num_repeats: 3
          flip_x: true
          mask_path: masks
          control_path_1: before
          control_path_2: 'C:\\sets\\style'
          shuffle_tokens: true
      train:
        steps: 1500
        batch_size: 2
        gradient_accumulation: 4
        lr: 2e-4
        optimizer: adafactor
        optimizer_params: {weight_decay: 1e-4}
        timestep_type: weighted
        ema_config: {use_ema: true, ema_decay: 0.99}
        diff_output_preservation: true
        diff_output_preservation_class: cat
      model: {arch: flux2, name_or_path: black-forest-labs/FLUX.2-dev}
      sample:
        samples:
          - prompt: "[trigger] on the moon --w 768"
          - {prompt: a dog, seed: 3}
"""
MUSUBI = """
[general]
resolution = [960, 544]
caption_extension = ".txt"
batch_size = 2
enable_bucket = true

[[datasets]]
image_directory = "photos"
control_directory = "before"
num_repeats = 5
cache_directory = "cache"

[[datasets]]
video_directory = "clips"
"""
ARGUMENTS = """
dataset_config = "dataset.toml"
network_module = "networks.lora_flux_2"
network_dim = 32
[optimizer]
learning_rate = 1e-3
optimizer_type = "AdamW8bit"
optimizer_args = ["weight_decay=0.1", "betas=0.9,0.99"]
lr_scheduler = "cosine"
lr_warmup_steps = 0.1
timestep_sampling = "flux2_shift"
max_train_epochs = 16
save_every_n_epochs = 2
"""
KOHYA = """
[general]
caption_extension = ".caption"
flip_aug = true
[[datasets]]
resolution = 768
  [[datasets.subsets]]
  image_dir = "photos"
  class_tokens = "ohwx cat"
  num_repeats = 10
  keep_tokens = 1
  [[datasets.subsets]]
  image_dir = "class"
  is_reg = true
  flip_aug = false
"""


@pytest.fixture
def imported(capsys, tmp_path, photos):
    for folder in ("class", "masks", "before", "style"):
        for picture in photos.glob("*.jpg"):
            paint(tmp_path / folder / picture.name)

    def run(name, text, *flags):
        (tmp_path / name).write_text(text, encoding="utf-8-sig")
        result = cli(capsys, "import", tmp_path / name, "--out", out := tmp_path / "out" / "run.toml", *flags)
        settings = load_settings(out)
        assert all(getattr(settings, key) == value for key, value in result["settings"].items() if "more" not in key)
        return result, settings

    return run


def test_ai_toolkit(imported, tmp_path):
    result, _ = imported("job.yaml", AI_TOOLKIT, "--seed", 7)
    assert result["settings"] == {
        "name": "my_cat v1",
        "trigger": "ohwx",
        "rank": 32,
        "alpha": 32,
        "adapter": "lora",
        "seed": 7,
        "steps": 1500,
        "save_every": 200,
        "batch_size": 2,
        "gradient_accumulation": 4,
        "learning_rate": 2e-4,
        "optimizer": "adamw",
        "weight_decay": 1e-4,
        "lr_schedule": "constant",
        "timesteps": "uniform",
        "ema": 0.99,
        "preserve_class": "cat",
        "preview_prompts": "[trigger] on the moon\na dog",
        "caption_dropout": 0.05,
        "held_out": 0,
        "dataset": str(tmp_path / "photos"),
        "resolution": 992,
        "extra_resolutions": "512, 768",
        "repeats": 3,
        "flip": True,
        "masks": str(tmp_path / "masks"),
        "plain_folder": True,
        "references": f"{tmp_path / 'before'}\n{tmp_path / 'style'}",
        "more_datasets": [
            {"dataset": str(tmp_path / "class"), "regularisation": True, "default_caption": "a cat"}
            | {"resolution": 512, "extra_resolutions": "", "plain_folder": True}
        ],
    }
    assert {line.partition(":")[0] for line in result["ignored"]} == {
        *("network.linear_alpha", "save.hf_token", "datasets[1].shuffle_tokens", "model.arch"),
        *("model.name_or_path", "sample.samples[1].seed"),
    }
    assert "secret" not in str(result) + (tmp_path / "out" / "run.toml").read_text()
    assert "The resolution 1000 became 992" in result["report"]


def test_musubi_with_its_alpha_of_1_and_its_epochs(imported, tmp_path):
    (tmp_path / "dataset.toml").write_text(MUSUBI)
    result, settings = imported("train.toml", ARGUMENTS)
    assert (settings.rank, settings.alpha, settings.learning_rate, settings.weight_decay) == (32, 1, 1e-3, 0.1)
    assert (settings.steps, settings.save_every, settings.warmup_steps, settings.batch_size) == (160, 20, 16, 2)
    assert (settings.optimizer, settings.lr_schedule, settings.timesteps) == ("adamw8bit", "cosine", "shifted")
    assert (settings.resolution, settings.repeats, settings.references) == (736, 5, str(tmp_path / "before"))
    assert result["ignored"] == [
        "optimizer_args: betas",
        "dataset.toml: datasets[0].cache_directory",
        "dataset.toml: datasets[1].video_directory",
    ]


def test_kohyas_subsets_train_after_import(imported, capsys, tmp_path, tiny_model):
    models = ("--model", tiny_model, "--text-encoder", "toy", "--vae", "toy", "--cache-dir", tmp_path / "cache")
    result, settings = imported("dataset.toml", KOHYA.replace("768", "64"), *models, "--device", "cpu")
    first, second = settings.datasets()
    assert (first.repeats, first.default_caption, first.caption_extension, first.flip) == (
        10,
        "ohwx cat",
        ".caption",
        True,
    )
    assert (second.repeats, second.regularisation, second.resolution) == (1, True, 64)
    assert "alpha" not in result["settings"]
    assert "differ in flip" in result["report"]
    assert cli(capsys, "train", tmp_path / "out" / "run.toml", "--steps", 2)["step"] == 2
    assert "exists" in refusal(capsys, "import", tmp_path / "dataset.toml", "--out", tmp_path / "out" / "run.toml")


def test_kohyas_folder_arguments(imported, tmp_path):
    paint(tmp_path / "img" / "7_ohwx" / "a.png")
    text = 'train_data_dir = "img"\nresolution = "512,512"\nnetwork_dim = 8\nnetwork_alpha = 4\nmax_train_epochs = 3'
    _, settings = imported("config.toml", text)
    assert (settings.steps, settings.alpha / settings.rank, settings.plain_folder) == (21, 0.5, False)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", AI_TOOLKIT.replace("1500", "many"), "train.steps must be a whole number, not 'many'"),
        ("a.yaml", AI_TOOLKIT.replace("linear: 32", "linear: 4096"), "network.linear: rank must be from 1 to 512"),
        ("a.yaml", AI_TOOLKIT.replace("'", '"'), "line 20 is not valid YAML"),
        ("a.yaml", "config: !!python/name:os.getcwd", "is not valid YAML"),
        ("a.yaml", "- a list", "must be a table"),
        ("a.yaml", "services: {web: 1}", "is no ai-toolkit training config"),
        ("a.toml", "rank = 8", "is no musubi or kohya config"),
        ("a.toml", "datasets = 3", "datasets must be a list"),
        ("a.toml", "network_dim = 8\nlr_warmup_steps = nan", "lr_warmup_steps must be"),
        ("a.txt", "", "is no config file"),
    ],
)
def test_a_bad_config_is_named(capsys, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    said = refusal(capsys, "import", tmp_path / name)
    assert name in said
    assert cause in said


def test_every_path_in_a_config_passes_the_guard(tmp_path, photos):
    def guard(path):
        if not path.resolve().is_relative_to(photos):
            raise UserError("outside")

    (tmp_path / "private").mkdir()
    for line in ("image_directory = '../private'", "image_directory = '.'\ncontrol_directory = '../private'"):
        (photos / "a.toml").write_text(f"[[datasets]]\n{line}")
        with pytest.raises(UserError, match="_directory: outside"):
            import_config(photos / "a.toml", guard)


def imported_text(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    result = import_config(tmp_path / name)
    return result.values, "\n".join(result.notes)


@pytest.mark.parametrize(
    ("theirs", "rate", "expected"),
    [
        ("prodigyplus.ProdigyPlusScheduleFree", 1, ("prodigy", 1)),
        ("DAdaptAdam", 1, ("prodigy", 1)),
        ("Adafactor", 1, ("adamw", 1e-4)),
        ("PagedAdamW8bit", 3e-4, ("adamw8bit", 3e-4)),
    ],
)
def test_a_rate_of_1_never_goes_to_adamw(tmp_path, theirs, rate, expected):
    values, notes = imported_text(tmp_path, "a.toml", f"optimizer_type = '{theirs}'\nlearning_rate = {rate}")
    assert (values["optimizer"], values["learning_rate"]) == expected
    assert f"became {expected[0]}" in notes


def test_ai_toolkits_older_accumulation_counts_batches(tmp_path):
    values, _ = imported_text(tmp_path, "a.yaml", AI_TOOLKIT.replace("accumulation:", "accumulation_steps:"))
    assert (values["gradient_accumulation"], values["steps"], values["save_every"]) == (4, 375, 50)


def test_what_would_be_learnt_otherwise_is_said(tmp_path):
    text = AI_TOOLKIT.replace("linear: 32", "linear: 32, network_kwargs: {only_if_contains: [attn]}")
    _, notes = imported_text(tmp_path, "a.yaml", text.replace("shuffle_tokens", "alpha_mask"))
    assert "no only_if_contains here" in notes
    assert "no alpha_mask here" in notes
    assert "no caption_prefix here" in imported_text(tmp_path, "a.toml", "caption_prefix = 'ohwx'" + KOHYA)[1]
    with pytest.raises(UserError, match=r"datasets\[1\].invert_mask is on"):
        imported_text(tmp_path, "a.yaml", AI_TOOLKIT.replace("shuffle_tokens", "invert_mask"))


def test_two_moved_folders_are_not_taken_for_one(tmp_path, photos):
    text = "[[datasets]]\nimage_directory = 'D:/cat/photos'\n"
    assert f"D:/cat/photos was taken to be {photos}" in imported_text(tmp_path, "a.toml", text * 2)[1]
    with pytest.raises(UserError, match="would both be"):
        imported_text(tmp_path, "a.toml", text + text.replace("cat", "dog"))


def import_ai_toolkit(tmp_path, **process):
    process = {
        "network": {"type": "lora"},
        "model": {"arch": "flux2"},
        "datasets": [{"folder_path": "photos"}],
    } | process
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"config": {"name": "anna", "process": [process]}}))
    return import_config(tmp_path / "job.yaml")


def import_toml(tmp_path, text):
    (tmp_path / "config.toml").write_text(text)
    return import_config(tmp_path / "config.toml")


def assert_values(imported, expected):
    settings = settings_from(imported.values)
    assert {key: getattr(settings, key) for key in expected} == expected


FLOWMATCH = {"noise_scheduler": "flowmatch"}


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        ({}, {"steps": 1000, "save_every": 1000, "learning_rate": 1e-6, "rank": 4, "alpha": 4, "held_out": 0}),
        ({"max_denoising_steps": 300}, {"min_noise": 0.7, "max_noise": 1}),
        ({"min_denoising_steps": 0, "max_denoising_steps": 999}, {"min_noise": 0, "max_noise": 1}),
        (FLOWMATCH | {"timestep_type": "linear", "min_denoising_steps": 200}, {"min_noise": 0, "max_noise": 0.8}),
        (FLOWMATCH | {"timestep_type": "sigmoid", "max_denoising_steps": 300}, {"min_noise": 0.6282}),
        (FLOWMATCH | {"timestep_type": "shift", "max_denoising_steps": 500}, {"min_noise": 0.6525}),
        ({"linear_timesteps": True}, {"timesteps": "uniform"}),
        ({"cfg_scale": 2.5, "reg_weight": 0.5}, {"guidance": 2.5, "regularisation_weight": 0.5}),
        ({"optimizer": "adam"}, {"optimizer": "adamw", "weight_decay": 0}),
        ({"optimizer": "prodigy"}, {"optimizer": "prodigy", "weight_decay": 0}),
        ({"lr_scheduler": "constant_with_warmup"}, {"warmup_steps": 1000}),
        ({"lr_scheduler": "linear"}, {"lr_schedule": "constant"}),
        ({"lr_scheduler": "cosine_with_restarts"}, {"lr_schedule": "cosine"}),
        (
            {"lr": 1e-3, "lr_scheduler": "linear", "lr_scheduler_params": {"start_factor": 0.5, "end_factor": 0.05}},
            {"lr_schedule": "linear", "learning_rate": 5e-4},
        ),
    ],
)
def test_ai_toolkit_training_values(tmp_path, photos, train, expected):
    assert_values(import_ai_toolkit(tmp_path, train=train), expected)


def test_ai_toolkit_name_placeholder_becomes_job_name(tmp_path, photos):
    imported = import_ai_toolkit(
        tmp_path,
        trigger_word="[name]",
        sample={"prompts": ["[name] at sea"]},
        datasets=[{"folder_path": "photos", "default_caption": "a photo of [name]"}],
    )
    expected = {"trigger": "anna", "preview_prompts": "anna at sea", "default_caption": "a photo of anna"}
    assert_values(imported, expected)


def test_ai_toolkit_newer_keys_replace_older_ones(tmp_path, photos):
    dataset = {"folder_path": "photos", "control_path": "old", "control_path_1": "new", "batch_size": 3}
    sample = {"prompts": ["old"], "samples": [{"prompt": "new"}]}
    imported = import_ai_toolkit(tmp_path, datasets=[dataset], sample=sample, train={"batch_size": 2})
    assert_values(imported, {"references": str(tmp_path / "new"), "preview_prompts": "new", "batch_size": 3})


def test_adamw8bit_without_bitsandbytes_becomes_adamw(tmp_path, photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    imported = import_ai_toolkit(tmp_path, train={"optimizer": "adamw8bit"})
    assert imported.values["optimizer"] == "adamw"
    assert imported.notes == ["The optimizer adamw8bit became adamw, since bitsandbytes is not installed."]


@pytest.mark.parametrize(
    ("process", "key"),
    [
        ({"train": {"noise_offset": 0.1}}, "noise_offset"),
        ({"train": {"loss_type": "mae"}}, "loss_type"),
        ({"train": {"content_or_style": "style"}}, "content_or_style"),
        ({"train": {"lr_scheduler": "linear"}}, "lr_scheduler"),
        ({"train": {"optimizer_params": {"betas": [0.9, 0.99]}}}, "betas"),
        ({"network": {"type": "lokr", "lokr_factor": 4}}, "lokr_full_rank"),
        ({"network": {"type": "dora"}}, "network.type"),
        ({"network": {"pretrained_lora_path": "absent.safetensors"}}, "pretrained_lora_path"),
        ({"model": {"arch": "sdxl"}}, "model.arch"),
    ],
)
def test_unsupported_key_is_the_first_note(tmp_path, photos, process, key):
    imported = import_ai_toolkit(tmp_path, datasets=[{"folder_path": "photos", "resolution": 1000}], **process)
    (warning,) = imported.warnings
    assert key in warning
    assert imported.notes == [f"WARNING: {warning}", "The resolution 1000 became 992, a square of about that area."]


def test_neutral_values_give_no_warning(tmp_path, photos):
    train = {"noise_offset": 0.0, "loss_type": "mse", "train_unet": True, "noise_multiplier": "1.0", "do_cfg": "false"}
    assert import_ai_toolkit(tmp_path, train=train).warnings == []


MUSUBI_MODULE = "network_module = 'networks.lora_flux_2'\n"
FLUX_MODULE = "network_module = 'networks.lora_flux'\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (MUSUBI_MODULE, {"learning_rate": 2e-6, "steps": 1600, "rank": 4, "alpha": 1, "timesteps": "uniform"}),
        (MUSUBI_MODULE + "guidance_scale = 4.0", {"guidance": 1}),
        (MUSUBI_MODULE + "max_timestep = 300", {"min_noise": 0.7, "max_noise": 1}),
        (MUSUBI_MODULE + "max_timestep = 300\ntimestep_sampling = 'uniform'", {"min_noise": 0, "max_noise": 0.3}),
        (MUSUBI_MODULE + "timestep_sampling = 'shift'", {"timesteps": "logit_normal"}),
        (MUSUBI_MODULE + "weighting_scheme = 'logit_normal'", {"timesteps": "logit_normal"}),
        (MUSUBI_MODULE + "lr_scheduler = 'polynomial'", {"lr_schedule": "linear"}),
        (MUSUBI_MODULE + "[[datasets]]\nimage_directory = 'photos'", {"resolution": 736}),
        (FLUX_MODULE, {"guidance": 3.5, "timesteps": "shifted_uniform"}),
        (FLUX_MODULE + "guidance_scale = 1.0\nmax_timestep = 300", {"guidance": 1, "max_noise": 1}),
        (FLUX_MODULE + "use_8bit_adam = true", {"optimizer": "adamw8bit"}),
        (
            "network_module = 'lycoris.kohya'\nnetwork_args = ['algo=lokr', 'factor=4']",
            {"adapter": "lokr", "lokr_factor": 4},
        ),
        ("[general]\nnetwork_dim = 32\nlearning_rate = 0.002", {"rank": 32, "learning_rate": 0.002}),
        ("learning_rate = 0.002\n[general]\nnetwork_dim = 32", {"rank": 32}),
        (
            "[general]\nnetwork_dim = 32\nresolution = 64\n[[datasets]]\nimage_directory = 'photos'",
            {"rank": 32, "resolution": 64},
        ),
    ],
)
def test_kohya_and_musubi_values(tmp_path, photos, text, expected):
    assert_values(import_toml(tmp_path, text), expected)


def test_conditioning_data_dir_requires_masked_loss_to_be_stated(tmp_path, photos):
    text = "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'photos'\nconditioning_data_dir = 'other'"
    other = str(tmp_path / "other")
    assert_values(import_toml(tmp_path, f"masked_loss = true\n{text}"), {"masks": other, "references": ""})
    assert_values(import_toml(tmp_path, f"masked_loss = false\n{text}"), {"masks": "", "references": other})
    with pytest.raises(UserError, match="add masked_loss = true for masks, or masked_loss = false"):
        import_toml(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'photos'\nmetadata_file = 'meta.json'\nnum_repeats = 3",
        "train_data_dir = 'photos'\nin_json = 'meta.json'\ndataset_repeats = 3",
    ],
)
def test_kohya_metadata_captions_images_in_another_directory(tmp_path, photos, settings, text):
    (photos / "coffee.txt").unlink()
    (tmp_path / "meta.json").write_text(json.dumps({"coffee": {"caption": "a cup", "tags": "red, saucer"}}))

    (item,) = scanned(settings, trigger="", **import_toml(tmp_path, text).values).items

    assert (item.path, item.caption, item.repeats) == (photos / "coffee.jpg", "a cup, red, saucer", 3)


def test_train_data_dir_trains_only_numbered_subdirectories(tmp_path, settings):
    for name in ("05_cat/a.png", "2_dog/b.png", "rejected/c.png", "d.png"):
        paint(tmp_path / "img" / name)
    items = scanned(settings, trigger="", **import_toml(tmp_path, "train_data_dir = 'img'").values).items
    assert [(item.name, item.caption, item.repeats) for item in items] == [("a.png", "cat", 5), ("b.png", "dog", 2)]


@pytest.mark.parametrize(
    ("source", "caption", "expected"),
    [
        ("image_directory = 'photos'", "", "musubi skips them"),
        ("image_dir = 'photos'", "a cup\na saucer", "kohya takes the first"),
        ("image_dir = 'photos'\nenable_wildcard = true", "a {red|white} cup", "not expanded"),
    ],
)
def test_captions_that_the_peer_reads_differently_give_a_warning(tmp_path, photos, source, caption, expected):
    (photos / "coffee.txt").write_text(caption)
    (warning,) = import_toml(tmp_path, f"[[datasets]]\nenable_bucket = true\n{source}").warnings
    assert expected in warning


@pytest.mark.parametrize("written", ["D:/lora/anna/input", "/workspace/anna/images"])
def test_generic_directory_name_is_not_relocated_into_shared_directory(tmp_path, written):
    paint(tmp_path / "input" / "images" / "unrelated.png")
    imported = import_ai_toolkit(tmp_path / "input", datasets=[{"folder_path": written}])
    assert not imported.values["dataset"].startswith(str(tmp_path))
    assert imported.notes[0].endswith("does not exist here. Correct folder_path.")
