"""Each training option does what it says, and resumes exactly."""

import dataclasses
import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support.datasets import paint
from support.oracle import to_diffusers
from support.training import assert_same_state, claimed, events, refusal, relative_error, train_here
from support.transformers import CPU, TINY, random_model

from trainer_core.data.samples import Sample
from trainer_core.errors import UserError
from trainer_core.model.adapters import new_adapters
from trainer_core.model.linear import Linear
from trainer_core.presets import PRESETS
from trainer_core.settings import Settings, settings_from
from trainer_core.train import optimizer
from trainer_core.train.flow import noise_level
from trainer_core.train.optimizer import learning_rate
from trainer_core.train.schedule import Schedule
from trainer_core.weights.adaptation import Adaptation
from trainer_core.weights.architecture import FAMILIES
from trainer_core.weights.frozen import Weight
from trainer_core.weights.selection import chosen_matrices
from trainer_core.weights.tensor_files import load_tensors

DEV = FAMILIES["dev"].architecture


def lora_of(run):
    return load_tensors(run.lora_path("tiny", run.step))


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "prodigy", "warmup_steps": 4, "ema": 0.9, "timesteps": "uniform", "max_noise": 0.8},
        {
            "optimizer": "adamw8bit",
            "rank": 32,
            "gradient_accumulation": 2,
            "batch_size": 1,
            "scale_learning_rate": True,
        },
        {
            "adapter": "lokr",
            "lr_schedule": "cosine",
            "schedule_steps": 5,
            "layers": "img, linear2",
            "memory_plan": "lean",
        },
        {"blocks": "single", "ema": 0.5},
    ],
    ids=lambda options: " ".join(options),
)
def test_options_learn_and_resume_exactly(settings, tmp_path, options):
    settings = dataclasses.replace(settings, **options)
    train_here(dataclasses.replace(settings, steps=3), tmp_path / "run")
    run = train_here(settings, tmp_path / "run")
    assert_same_state(run, unbroken := train_here(settings, tmp_path / "unbroken"))
    assert run.lora_path("tiny", 6).read_bytes() == unbroken.lora_path("tiny", 6).read_bytes()
    losses = [event["held_out_loss"] for event in events(run, "checkpoint")]
    assert losses[-1] < losses[0]


def test_masks_references_captions_and_several_datasets_resume_exactly(settings, tmp_path):
    for name in "abcd":
        paint(tmp_path / "edits" / f"{name}.png", caption=f"edit {name}\nchange {name}")
        for folder in ("masks", "before", "others"):
            paint(tmp_path / folder / f"{name}.png", seed=[ord(name), len(folder)])
    folders = {
        key: str(tmp_path / name) for key, name in (("dataset", "edits"), ("masks", "masks"), ("references", "before"))
    }
    options = {
        "caption_lines": True,
        "caption_dropout": 0.3,
        "flip": True,
        "preserve_class": "thing",
        "extra_resolutions": "64",
    }
    others = [{"dataset": str(tmp_path / "others"), "regularisation": True}]
    settings = settings_from(dataclasses.asdict(settings) | folders | options | {"more_datasets": others})
    train_here(dataclasses.replace(settings, steps=3), tmp_path / "run")
    run = train_here(settings, tmp_path / "run")
    used = {key for sample in run.samples() for key in sample.stored()}
    assert used >= {"mask", "references", "flipped", "other_texts", "dropped_text", "class_text", "regularisation"}
    assert run.step == 6
    assert_same_state(run, train_here(settings, tmp_path / "unbroken"))


def test_the_learning_rate_warms_up_falls_to_a_tenth_and_scales():
    def rates(*steps, **options):
        return [learning_rate(Settings(learning_rate=1.0, steps=110, warmup_steps=10, **options), s) for s in steps]

    assert rates(1, 10, 60, 999) == pytest.approx([0.1, 1, 1, 1])
    assert rates(35, 60, 110, 999, lr_schedule="linear") == pytest.approx([0.775, 0.55, 0.1, 0.1])
    assert rates(35, 60, 110, lr_schedule="cosine") == pytest.approx([0.1 + 0.45 * (1 + math.sqrt(0.5)), 0.55, 0.1])
    assert rates(60, lr_schedule="cosine", schedule_steps=60) == pytest.approx([0.1])
    assert rates(10, batch_size=2, gradient_accumulation=8, scale_learning_rate=True) == pytest.approx([4])


def test_warm_up_shortens_the_first_step(settings, tmp_path):
    run = train_here(dataclasses.replace(settings, steps=1, warmup_steps=10), tmp_path / "run")
    largest = max(tensor.abs().max().item() for key, tensor in lora_of(run).items() if "lora_B" in key)
    assert largest == pytest.approx(settings.learning_rate / 10, rel=0.01)


def test_accumulating_learns_what_one_large_batch_learns(settings, tmp_path):
    in_parts = train_here(dataclasses.replace(settings, batch_size=1, gradient_accumulation=2), tmp_path / "parts")
    assert_same_state(in_parts, train_here(settings, tmp_path / "whole"), rtol=1e-3, atol=2e-5)
    assert events(in_parts, "plan")[-1]["micro_batch"] == 1


def test_the_saved_lora_is_the_moving_average_and_training_is_as_without_it(settings, tmp_path):
    settings = dataclasses.replace(settings, steps=3, save_every=1)
    plain, averaged = (train_here(dataclasses.replace(settings, ema=ema), tmp_path / str(ema)) for ema in (0.0, 0.2))
    key = "diffusion_model.single_blocks.0.linear1.lora_B.weight"
    expected = 0
    for step, decay in enumerate((0.1, 2 / 11, 0.2), 1):
        expected = decay * expected + (1 - decay) * load_tensors(plain.lora_path("tiny", step))[key].float()
    assert (
        relative_error(lora_of(averaged)[key].float(), expected) < 0.01 < relative_error(lora_of(plain)[key], expected)
    )
    assert load_tensors(averaged.state_path(3))[key].equal(load_tensors(plain.state_path(3))[key])


def test_8_bit_adamw_follows_adamw_with_a_smaller_state(settings, tmp_path):
    small, full = (
        train_here(dataclasses.replace(settings, optimizer=name, rank=64, steps=3), tmp_path / name)
        for name in ("adamw8bit", "adamw")
    )
    assert small.state_path(3).stat().st_size < 0.55 * full.state_path(3).stat().st_size
    assert max(relative_error(value.float(), lora_of(full)[key]) for key, value in lora_of(small).items()) < 0.2


def test_a_missing_optimizer_package_is_named_before_anything_loads(settings, tmp_path, monkeypatch):
    monkeypatch.setitem(optimizer.PACKAGES, "adamw8bit", "not_installed")
    run = train_here(dataclasses.replace(settings, optimizer="adamw8bit"), tmp_path / "run")
    assert "pip install not_installed" in events(run, "error")[0]["message"]
    assert not events(run, "plan")


KINDS = ["shifted", "logit_normal", "uniform", "shifted_uniform"]


@given(st.sampled_from(KINDS), st.floats(0, 0.9), st.floats(0.01, 1), st.integers(16, 16384))
def test_a_range_cuts_the_distribution_of_noise_levels_and_keeps_its_shape(kind, low, span, tokens):
    high, normals = min(1, low + span), torch.special.ndtri((torch.arange(20000) + 0.5) / 20000)
    whole, cut = noise_level(normals, tokens, kind), noise_level(normals, tokens, kind, low, high)
    assert low - 1e-6 <= cut.min() <= cut.max() <= high + 1e-6
    if len(inside := whole[(whole >= low) & (whole <= high)]) > 200:
        assert cut.median().item() == pytest.approx(inside.median().item(), abs=2e-3)


def test_each_distribution_has_its_own_quartiles():
    quartiles = [noise_level(torch.tensor([-0.6745, 0]), 256, kind).logit().tolist() for kind in KINDS]
    third = math.log(1 / 3)
    assert quartiles == [
        pytest.approx(each, abs=1e-3) for each in ([-0.1745, 0.5], [-0.6745, 0], [third, 0], [third + 0.5, 0.5])
    ]


def test_training_draws_only_inside_the_range(settings, tmp_path):
    run = train_here(dataclasses.replace(settings, min_noise=0.1, max_noise=0.2), tmp_path / "run")
    levels = [t for event in events(run, "step") for _, t, _ in event["pictures"]]
    assert len(levels) == 9
    assert 0.1 <= min(levels) < max(levels) <= 0.2


@given(st.lists(st.integers(1, 3), min_size=1, max_size=5), st.integers(1, 12), st.integers(1, 4))
def test_repeats_count_and_regularisation_pictures_take_turns_one_for_one(repeats, others, batch_size):
    trained = [Sample(f"t{index}", "", 32, 32, False, count) for index, count in enumerate(repeats)]
    regularising = [Sample(f"r{index}", "", 64, 32, False, regularisation=True) for index in range(others)]
    schedule, per_epoch = Schedule(trained + regularising, batch_size, 0), math.ceil(2 * sum(repeats) / batch_size)
    seen = Counter(sample for step in range(1, others * per_epoch + 1) for sample in schedule.at(step))
    assert seen == {each: others * each.repeats for each in trained} | dict.fromkeys(regularising, sum(repeats))


@pytest.mark.parametrize(
    ("layers", "blocks", "count"),
    [
        ("all", "all", 160),
        ("", " ", 160),
        ("IMG_ATTN linear1", "all", 64),
        ("mlp", "double 0\u20133; 7", 20),
        ("all", "single_blocks.4, double 1", 10),
    ],
)
def test_layers_and_blocks_as_people_write_them(layers, blocks, count):
    assert len(chosen_matrices(DEV, layers, blocks)) == count


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"layers": "to_q"}, "layers has 'to_q'"),
        ({"blocks": "0-7"}, "blocks has '0-7'"),
        ({"blocks": "single 7-3"}, "blocks has 'single 7-3'"),
        ({"blocks": "single 5"}, "run from 0 to 0"),
        ({"blocks": "single", "layers": "attn"}, "only linear1 and linear2"),
        ({"min_noise": 0.5, "max_noise": 0.5}, "must be below"),
        ({"lokr_factor": 6}, "power of two"),
    ],
)
def test_options_that_cannot_be_met_are_refused(capsys, run_toml, options, named):
    assert named in refusal(capsys, "train", run_toml(), *(f"--{k.replace('_', '-')}={v}" for k, v in options.items()))


def test_only_chosen_layers_are_trained_and_earlier_blocks_have_no_backward_pass(settings, tmp_path, monkeypatch):
    settings = dataclasses.replace(settings, layers="linear2", steps=1, held_out=0, batch_size=1, arithmetic="exact")
    settings = dataclasses.replace(settings, memory_plan="recompute")  # no weight cache, so each matmul unpacks
    unpack, shapes = Weight.unpack, Counter()
    monkeypatch.setattr(Weight, "unpack", lambda weight, dtype: shapes.update([weight.shape]) or unpack(weight, dtype))
    run = train_here(settings, tmp_path / "run")
    assert set(lora_of(run)) == {f"diffusion_model.single_blocks.0.linear2.lora_{x}.weight" for x in "AB"}
    assert shapes[TINY.width, 3 * TINY.width] == 2  # the last layer of each stream of the double block


def test_a_lokr_adds_its_kronecker_product():
    layer, rng = "single_blocks.0.linear2", torch.Generator().manual_seed(0)
    weight = random_model(TINY, "qint4", CPU)[layer]
    adapter = new_adapters(Adaptation({layer: weight.shape}, factor=4), 3, 6, rng, CPU)[layer]
    adapter.up.data.normal_(generator=rng)
    x = torch.randn(2, 5, weight.shape[1], generator=rng, requires_grad=True)
    merged = weight.unpack(torch.float32) + 2 * torch.kron(adapter.mix, adapter.up @ adapter.down)
    ours, expected = (
        (y, *torch.autograd.grad(y.square().sum(), [x, *adapter.tensors]))
        for y in (Linear(weight, adapter)(x), x @ merged.T)
    )
    assert max(map(relative_error, ours, expected)) < 1e-5


def as_trainers_save_it(style):
    """A LoRA's tensors, and the change that each layer's weight is meant to get."""
    torch.manual_seed(0)
    tensors, changes = {}, {}
    for layer, (outputs, inputs) in TINY.block_matrices().items():
        names = (
            [layer]
            if style != "diffusers"
            else [key[:-7] for key in to_diffusers({f"{layer}.weight": torch.empty(outputs, 1)})]
        )
        parts = [(torch.randn(outputs // len(names), 3) / 9, torch.randn(3, inputs) / 9) for _ in names]
        changes[layer] = torch.cat([up @ down for up, down in parts]) * (2 / 3 if style == "kohya" else 1)
        for name, (up, down) in zip(names, parts, strict=True):
            if style == "kohya":
                name = f"lora_unet_{name.replace('.', '_')}"
                tensors |= {
                    f"{name}.lora_up.weight": up,
                    f"{name}.lora_down.weight": down,
                    f"{name}.alpha": torch.tensor(2),
                }
            else:
                name = f"{'transformer' if style == 'diffusers' else 'diffusion_model'}.{name}"
                tensors |= {f"{name}.lora_B.weight": up, f"{name}.lora_A.weight": down}
    return tensors, changes


@pytest.mark.parametrize("style", ["ai-toolkit", "kohya", "diffusers"])
def test_a_run_starts_from_another_trainers_lora(settings, tmp_path, style):
    tensors, changes = as_trainers_save_it(style)
    save_file(tensors, path := tmp_path / "start.safetensors")
    settings = dataclasses.replace(settings, start_lora=str(path), steps=1, learning_rate=1e-8, alpha=1.0)
    lora = lora_of(run := train_here(settings, tmp_path / "run"))
    for layer, change in changes.items():
        up, down = (lora[f"diffusion_model.{layer}.lora_{x}.weight"].float() for x in "BA")
        assert len(down) == (9 if style == "diffusers" and layer.endswith("qkv") else 4)
        assert relative_error(up @ down, change) < 0.01
    assert train_here(dataclasses.replace(settings, steps=2), run.folder) == run
    save_file({key: 2 * value for key, value in tensors.items()}, path)
    with claimed(settings, run.folder) as other:
        assert other != run


def test_a_run_starts_from_our_own_lokr(settings, tmp_path):
    settings = dataclasses.replace(settings, adapter="lokr", steps=2)
    first = train_here(settings, tmp_path / "first")
    settings = dataclasses.replace(settings, start_lora=str(first.lora_path("tiny", 2)), seed=1)
    losses = [
        event["held_out_loss"]
        for run in (first, train_here(settings, tmp_path / "next"))
        for event in events(run, "checkpoint")
    ]
    assert losses[2] == pytest.approx(losses[1], abs=(losses[0] - losses[1]) / 10)


@pytest.mark.parametrize(
    ("change", "options", "named"),
    [
        ({"diffusion_model.img_in.lora_A.weight": torch.ones(3, 128)}, {}, "lacks diffusion_model.img_in.lora_B"),
        ({"diffusion_model.single_blocks.0.linear1.dora_scale": torch.ones(1, TINY.width)}, {}, "Only a plain LoRA"),
        ({"diffusion_model.single_blocks.0.linear1.lora_A.weight": torch.ones(3, 64)}, {}, "does not fit this model"),
        ({}, {"layers": "attn"}, "which layers and blocks leave out"),
        ({}, {"adapter": "lokr"}, "Set adapter to lora"),
    ],
)
def test_a_lora_that_cannot_be_started_from_whole_is_refused(settings, tmp_path, change, options, named):
    save_file(as_trainers_save_it("ai-toolkit")[0] | change, path := tmp_path / "start.safetensors")
    with (
        pytest.raises(UserError, match=named),
        claimed(dataclasses.replace(settings, start_lora=str(path), **options), tmp_path),
    ):
        pass


@pytest.mark.parametrize("preset", ["person", "style", "edit"])
def test_a_preset_is_made_of_settings_that_differ_from_the_defaults(preset):
    changed_values = Settings(**PRESETS[preset]).definition().items() - Settings().definition().items()
    assert dict(changed_values) == PRESETS[preset]
