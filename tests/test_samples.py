"""From masks, references and several datasets to the samples and their cache entries."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from support.datasets import changed, item_of, messages, paint, planned, scanned
from support.training import cli, refusal

from trainer_core.data.cache import CachePlan, as_pixels
from trainer_core.data.cache_files import load_entry
from trainer_core.data.pictures import load_picture
from trainer_core.data.received import store_received
from trainer_core.data.sheet import contact_sheet
from trainer_core.demo import codecs, toy
from trainer_core.errors import UserError
from trainer_core.migrations import to_version_1_settings
from trainer_core.progress import silent
from trainer_core.settings_file import load_settings, save_settings
from trainer_core.weights.base import open_base


def test_a_run_of_version_0_1_keeps_its_definition(settings, tmp_path):
    """The expected values are those that the released code gave for these files."""
    (folder := tmp_path / "old" / "sub").mkdir(parents=True)
    for number, size in enumerate([(200, 100), (100, 200), (64, 64), (130, 97)]):
        Image.new("RGB", size, (number, 0, 0)).save(folder / f"{number}.bmp", dpi=(96, 96))
    for number, caption in enumerate(["a cat\non two lines", "[trigger] sits", ""]):
        (folder / f"{number}.txt").write_text(caption)
    samples = planned(settings, dataset=folder.parent, dataset_version=1).samples
    assert [list(sample.stored().values()) for sample in samples] == [
        ["29587c535a95aff79a5b8d0829fb2b1a", "c13d8307a2192da420d265297f22f0ca", 96, 64, False],
        ["41ac8acf2c5ca41cd311943b0ce3a20c", "25288d73212edbec7d20ae11455999fe", 128, 64, True],
        ["437cb059abab162279410819d6f132ef", "1f7e770ee1132626f3009ba97367869b", 64, 128, False],
        ["eca614d73664dda97c6c0a06fb6ada09", "c13d8307a2192da420d265297f22f0ca", 64, 64, False],
    ]
    assert list(planned(settings).samples[0].stored()) == ["latent", "text", "width", "height", "held_out"]
    assert to_version_1_settings(settings.definition()) == {
        "name": "tiny",
        "learning_rate": 0.001,
        "rank": 4,
        "batch_size": 2,
        "alpha": 4.0,
        "seed": 0,
        "weight_decay": 0.01,
        "max_grad_norm": 1.0,
        "guidance": 1.0,
    }


@pytest.fixture
def one(settings, tmp_path):
    """A picture of 150 x 64, which resolution 96 crops to 128 x 64."""
    paint(tmp_path / "one" / "a.png", (150, 64), "a thing")
    return changed(settings, dataset=tmp_path / "one")


def save_mask(path, size=(150, 64), white=(0, 0, 35, 32), mode="L"):
    mask = Image.new("L", size)
    mask.paste(255, white)
    path.parent.mkdir(exist_ok=True)
    if mode == "cut-out":
        Image.merge("LA", [Image.new("L", size, 40), mask]).save(path)
    else:
        (Image.fromarray(np.array(mask, np.uint16) * 257) if mode == "deep" else mask.convert(mode)).save(path)


def entry(plan, key):
    return load_entry(plan.folder, key)


@pytest.mark.parametrize("mode", ["L", "1", "P", "RGBA", "deep", "cut-out"])
@pytest.mark.parametrize("place", ["masks/a.png", "one/masks/A.PNG", "one/a-masklabel.png"])
def test_a_mask_is_cropped_with_its_picture_and_averaged(one, tmp_path, place, mode):
    save_mask(path := tmp_path / place, mode=mode)
    plan = planned(one, fill=True, masks="" if "label" in place else path.parent)
    expected = torch.zeros(4, 8)
    expected[:2, :2] = torch.tensor([1, 0.5])  # the crop takes 11 px from the left
    (sample,) = plan.samples
    torch.testing.assert_close(entry(plan, sample.mask), expected)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_masks_and_references_turn_with_their_picture(one, tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.open(paint(tmp_path / "one" / "a.png", (128, 64), exif=exif))

    def entries(folder, picture, **options):
        (tmp_path / folder).mkdir()
        Image.fromarray(np.array(picture)).save(tmp_path / folder / "a.png", **options)
        plan = planned(
            one,
            fill=True,
            references=tmp_path / folder,
            masks=shutil.copytree(tmp_path / folder, tmp_path / f"{folder} masks"),
        )
        (sample,) = plan.samples
        torch.testing.assert_close(entry(plan, sample.references[0]), entry(plan, sample.latent))
        return entry(plan, sample.mask)

    upright = ImageOps.exif_transpose(stored)
    expected = torch.from_numpy(np.array(upright.convert("L").convert("F").reduce(16))) / 255
    torch.testing.assert_close(entries("as stored", stored), expected)
    assert "a.png, which has none, turns with it" in messages(one, references=tmp_path / "as stored")
    torch.testing.assert_close(entries("tagged", stored, exif=exif), expected)
    if orientation > 4:
        torch.testing.assert_close(entries("upright", upright), expected)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ({"white": (0, 0, 0, 0)}, "is all black, so"),
        ({"white": (0, 0, 8, 64)}, "is all black inside its picture's crop"),
        ({"size": (64, 64)}, "is 64x64, but its picture is 150x64"),
    ],
)
def test_a_useless_mask_is_named(one, tmp_path, mask, cause):
    save_mask(tmp_path / "masks" / "a.png", **mask)
    with pytest.raises(UserError, match=f"masks.a.png {cause}"):
        planned(one, fill=True, masks=tmp_path / "masks")


def test_unpaired_masks_and_references_are_named(one, tmp_path):
    save_mask(tmp_path / "other" / "b.png")
    assert "a.png has no mask" in messages(one, masks=tmp_path / "other")
    assert "b.png belongs to no picture" in messages(one, masks=tmp_path / "other")
    with pytest.raises(UserError, match=r"a\.png has no reference in .*other"):
        scanned(one, references=tmp_path / "other")
    for suffix in ("jpg", "webp"):
        paint(tmp_path / "other" / f"a.{suffix}")
    with pytest.raises(UserError, match=r"a\.jpg and a\.webp could both belong"):
        scanned(one, references=tmp_path / "other")


def test_references_in_each_convention(one, tmp_path):
    first, second = paint(tmp_path / "c1" / "a.png", (300, 128), seed=1), paint(tmp_path / "c2" / "a.png", (400, 400))
    (sample,) = planned(one, references=f"{first.parent}\n{second.parent}\n").samples
    assert sample.reference_tokens == 8 * 4 + 6 * 6  # the first lies on the picture, the second fills the resolution
    (tmp_path / "musubi").mkdir()
    shutil.copy(first, tmp_path / "musubi" / "a_2.png")
    shutil.copy(second, tmp_path / "musubi" / "a_0010.png")
    assert planned(one, references=tmp_path / "musubi").samples == [sample]
    row = {
        "image_path": "one/a.png",
        "caption": "a thing",
        "control_path_10": str(second),
        "control_path_2": "c1/a.png",
    }
    (tmp_path / "edit.jsonl").write_text(json.dumps(row))
    assert planned(one, dataset=tmp_path / "edit.jsonl").samples == [sample]

    paint(tmp_path / "one" / "a_2.png")
    assert [view.path.name for view in item_of(one, "a.png", references=tmp_path / "musubi").references] == [
        "a_0010.png"
    ]


def test_a_flip_encodes_the_mirrored_pictures(one, tmp_path):
    save_mask(tmp_path / "masks" / "a.png")
    reference = paint(tmp_path / "control" / "a.png", (64, 96), seed=1)
    plan = planned(one, fill=True, flip=True, masks=tmp_path / "masks", references=reference.parent)
    (sample,) = plan.samples
    latent, mask, mirrored = (entry(plan, key) for key in sample.flipped)
    for value, path, size in ((latent, tmp_path / "one" / "a.png", (128, 64)), (mirrored, reference, (64, 96))):
        torch.testing.assert_close(value, codecs.encode_pixels(as_pixels(load_picture(path, size)).flip(2))[0])
    torch.testing.assert_close(mask, entry(plan, sample.mask).flip(1))
    assert planned(one, flip=True).samples[0].flipped[1:] == ("",)


def test_dropped_and_class_captions_and_regularisation(one, tmp_path):
    for name in "bcde":
        paint(tmp_path / "class" / f"{name}.png", caption="a man")
    tables = ({"dataset": str(tmp_path / "class"), "regularisation": True},)
    plan = planned(one, caption_dropout=0.1, preserve_class="man", more_datasets=tables)
    texts = {sample.name: [plan.texts.wanted[key][0] for key in sample.texts] for sample in plan.samples}
    assert (texts["a.png"], texts["b.png"]) == (["ohwx, a thing", "ohwx", "man, a thing"], ["a man", ""])
    assert Counter((s.regularisation, s.held_out) for s in plan.samples) == {(False, False): 1, (True, False): 4}
    assert len(planned(one).texts.wanted) == 1
    with pytest.raises(UserError, match="no trigger is set"):
        planned(one, preserve_class="man", trigger="")
    with pytest.raises(UserError, match="nothing to train on"):
        planned(one, regularisation=True)


def test_each_picture_comes_at_each_resolution(settings):
    samples = planned(settings, extra_resolutions="64, 160,96", held_out_names="Coffee.JPG, rocket").samples
    assert set(Counter(sample.name for sample in samples).values()) == {3}
    assert [(s.width, s.held_out) for s in sorted(samples, key=lambda s: s.width) if s.name == "astronaut.jpg"] == [
        (side, False) for side in (64, 96, 160)
    ]
    assert Counter(sample.name for sample in samples if sample.held_out) == {"coffee.jpg": 3, "rocket.jpg": 3}
    with pytest.raises(UserError, match="held_out_names has tea, which fits no picture"):
        scanned(settings, held_out_names="tea")
    with pytest.raises(UserError, match="extra_resolutions must be multiples of 32"):
        changed(settings, extra_resolutions="500")


def test_datasets_combine_and_survive_run_toml(capsys, settings, one, photos, tmp_path):
    save_mask(tmp_path / "masks" / "a.png")
    second = changed(one, repeats=6, resolution=64, trigger="sks", masks=tmp_path / "masks")
    again = changed(settings, resolution=64, repeats=2, held_out=0)
    together = settings.with_datasets([changed(settings, repeats=2), second, again])
    save_settings(together, path := tmp_path / "run.toml")
    save_settings(changed(together, steps=1), path)
    assert 'masks = "masks"' in path.read_text()
    assert load_settings(path) == changed(together, steps=1)
    samples = planned(load_settings(path)).samples
    assert Counter((s.name == "a.png", s.repeats, s.held_out) for s in samples) == {
        (False, 1, False): 6,
        (False, 1, True): 2,  # in the dataset that holds none out as well
        (True, 3, False): 1,
    }
    result = cli(capsys, "inspect", path, "--export", tmp_path / "seen")
    assert len({item["exported"] for item in result["items"]}) == 9
    assert (tmp_path / "seen" / "a.mask.png").exists()
    assert contact_sheet(scanned(together)).size == (608, 728)
    path.write_text(path.read_text() + "rank = 8\n")
    assert "'rank' is not a setting of a dataset" in refusal(capsys, "inspect", path)
    save_settings(settings, path)
    assert load_settings(path) == settings


def test_a_file_that_changes_after_the_audit_is_not_cached(one, tiny_model, tmp_path):
    plan = CachePlan(one, scanned(one), toy.TEXT_ENCODER, toy.VAE)
    paint(tmp_path / "one" / "a.png", seed=2)
    with pytest.raises(UserError, match=r"a\.png has changed since"):
        plan.fill(open_base(tiny_model))
    assert plan.missing_pictures()


def test_pictures_from_sockets_give_what_their_files_give(one, tmp_path):
    save_mask(tmp_path / "masks" / "a.png")
    paths = [tmp_path / "one" / "a.png", tmp_path / "masks" / "a.png", paint(tmp_path / "control" / "a.png", seed=1)]
    image, mask, reference = (as_pixels(Image.open(path))[0] for path in paths)
    table = store_received(one.cache_path, [image], ["a\nthing"], [mask], [[reference]], silent)
    plans = (
        planned(one, fill=True, dataset=table),
        planned(one, fill=True, masks=paths[1].parent, references=paths[2].parent),
    )
    values = [
        [entry(plan, key) for s in plan.samples for key in (s.latent, s.text, s.mask, *s.references)] for plan in plans
    ]
    torch.testing.assert_close(*values, rtol=0, atol=0)

    for texts, expected in {
        ("x\ny\n",): ["x", "y"],
        ("x",): ["x", "x"],
        ("x\nz", "y"): ["x z", "y"],
        (): ["", ""],
    }.items():
        table = store_received(one.cache_path, [image, reference], texts, [], [], silent)
        assert [item.caption for item in scanned(one, dataset=table, trigger="").items] == expected
    with pytest.raises(UserError, match="2 images came with 3 lines of captions"):
        store_received(one.cache_path, [image, reference], ["x\ny\nz"], [], [], silent)
    with pytest.raises(UserError, match="Mask 1 is all black"):
        store_received(one.cache_path, [image], [], [mask * 0], [], silent)


@pytest.mark.parametrize("clear", [(149, 63, 150, 64), (100, 0, 150, 64)])
def test_a_black_and_white_mask_with_clear_pixels_is_still_black_and_white(one, tmp_path, clear):
    save_mask(tmp_path / "masks" / "a.png")
    save_mask(path := tmp_path / "edited" / "a.png", mode="RGBA")
    (edited := Image.open(path).copy()).paste((255, 255, 255, 0), clear)
    edited.save(path)
    plans = [planned(one, fill=True, masks=tmp_path / name) for name in ("masks", "edited")]
    torch.testing.assert_close(*(entry(plan, plan.samples[0].mask) for plan in plans))


def test_a_half_turn_follows_the_quarter_turns_in_its_folder(one, tmp_path):
    exif = Image.Exif()
    for name, exif[ExifTags.Base.Orientation] in (("a.png", 3), ("b.png", 6)):
        paint(tmp_path / "one" / name, exif=exif)
        paint(tmp_path / "stored" / name)
        paint(tmp_path / "upright" / name, (96, 64) if name == "a.png" else (64, 96))
    for name, turn in (("stored", 3), ("upright", 0)):
        assert item_of(one, "a.png", masks=tmp_path / name).mask.turn == turn
        assert item_of(one, "a.png", references=tmp_path / name).references[0].turn == turn


def test_what_a_deleted_picture_left_behind_is_not_taken_silently(one, tmp_path):
    save_mask(tmp_path / "masks" / "a_2.png")
    assert item_of(one, "a.png", masks=tmp_path / "masks").mask is None
    for name in ("one/b", "one/c", "before/a", "before/a_2", "before/b", "before/c"):
        paint(tmp_path / f"{name}.png")
    assert "a.png has 2 references, not 1" in messages(one, references=tmp_path / "before")


def test_regularisation_inside_the_dataset_is_not_learnt_as_the_subject(one, tmp_path):
    inner = paint(tmp_path / "one" / "class" / "b.png").parent
    with pytest.raises(UserError, match=r"b\.png is both trained and for regularisation"):
        scanned(one, more_datasets=[{"dataset": str(inner), "regularisation": True}])
