"""Folders as people have them."""

import dataclasses
import json
import os
import shutil
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps
from support.datasets import item_of, messages, paint, planned, scanned
from support.training import cli, refusal

from trainer_core.cli import main
from trainer_core.data import dataset, facts, listing
from trainer_core.data.buckets import bucket_for
from trainer_core.data.captions import with_trigger
from trainer_core.data.dataset import scan_dataset
from trainer_core.data.pictures import load_picture
from trainer_core.data.sheet import contact_sheet
from trainer_core.errors import UserError
from trainer_core.runs import Run
from trainer_core.settings_file import save_settings

SIDES = st.integers(32, 9000)


@pytest.fixture(params=["decoded", "only checked"])
def depth(request, monkeypatch):
    """A large dataset is examined in another way, with the same result."""
    if request.param != "decoded":
        monkeypatch.setattr(dataset, "MAX_DECODED", 0)


@given(SIDES, SIDES, st.integers(2, 64).map(lambda n: 32 * n))
def test_a_bucket_fits_its_budget_and_never_enlarges(width, height, resolution):
    w, h = bucket_for((width, height), resolution)
    assert w % 32 == h % 32 == 0
    assert 32 <= w <= width
    assert 32 <= h <= height
    assert w * h <= resolution**2


@given(st.integers(2100, 6000), st.integers(2100, 6000), st.sampled_from([448, 512, 768, 1024]))
def test_a_large_photo_keeps_its_shape_and_most_of_the_budget(width, height, resolution):
    w, h = bucket_for((width, height), resolution)
    assert 0.9 < w / h / (width / height) < 1.11
    assert w * h > 0.8 * resolution**2


def test_usual_buckets():
    sizes = [(3000, 3000), (4032, 3024), (2000, 3000), (9000, 900)]
    assert [bucket_for(size, 512) for size in sizes] == [(512, 512), (576, 448), (416, 608), (1024, 256)]


@pytest.mark.parametrize(
    ("caption", "expected"),
    [("a cat", "sks, a cat"), ("", "sks"), ("a SKS cat", "a SKS cat"), ("two tusks", "sks, two tusks")],
)
def test_the_trigger_is_added_where_it_is_missing(caption, expected):
    assert with_trigger(caption, " sks ") == expected


def caption_of(settings, name):
    return next(item.caption for item in scan_dataset(settings).require_sound().items if item.path.stem == name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["coffee.txt", "Coffee.TXT", "coffee.caption", "coffee.jpg.txt"])
def test_captions_as_editors_and_taggers_save_them(settings, photos, encoding, name):
    (photos / "coffee.txt").unlink()
    (photos / name).write_bytes("[trigger] in a café,\r\n  “crème” on top\r\n".encode(encoding))
    assert caption_of(settings, "coffee") == "ohwx in a café, “crème” on top"


def test_accents_typed_as_two_characters_match_the_trigger(settings, photos):
    (photos / "coffee.txt").write_text("Rene\u0301 waves", encoding="utf-8")
    assert caption_of(dataclasses.replace(settings, trigger="Ren\xe9"), "coffee") == "Ren\xe9 waves"


def test_a_missing_caption_is_reported(settings, photos):
    (photos / "coffee.txt").unlink()
    assert caption_of(settings, "coffee") == "ohwx"
    assert "coffee.jpg has no caption" in scan_dataset(settings).summary()


def difference(path, picture, size):
    expected = ImageOps.fit(picture, size, Image.Resampling.LANCZOS)
    return np.abs(np.array(load_picture(path, size), float) - np.array(expected)).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif", "heic"])
def test_exif_rotation_is_applied(settings, photos, depth, suffix):
    upright = Image.open(photos / "coffee.jpg").copy()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(path := photos / f"turned.{suffix}", exif=exif.tobytes())
    assert item_of(settings, path.name).size == upright.size
    assert difference(path, upright, (96, 64)) < 2


def test_pixel_formats_give_the_same_picture(photos):
    colour = Image.open(photos / "coffee.jpg").copy()
    grey = colour.convert("L")
    Image.fromarray(np.array(grey).astype(np.uint16) * 257).save(photos / "deep.png")
    colour.convert("CMYK").save(photos / "print.jpg", quality=95)
    colour.save(photos / "tagged.png", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    colour.save(photos / "damaged.jpg", quality=95, icc_profile=b"not a profile")
    Image.new("RGBA", colour.size, (255, 0, 0, 0)).save(photos / "clear.png")
    twins = {"deep.png": grey.convert("RGB"), "print.jpg": colour, "tagged.png": colour, "damaged.jpg": colour}
    for name, twin in (twins | {"clear.png": Image.new("RGB", colour.size, "white")}).items():
        assert difference(photos / name, twin, (96, 64)) < 1.5, name


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("coffee.jpg", lambda whole: whole[: len(whole) // 2], "cannot be read as a picture"),
        ("coffee.jpg", lambda whole: b"", "cannot be read as a picture"),
        ("camera.NEF", lambda whole: whole, "Convert it"),
        ("coffee.txt", lambda whole: b"word " * 2000, "Shorten it"),
        ("coffee.txt", lambda whole: "a photo of a кот".encode("cp1251"), "Save it as UTF-8"),
        ("coffee.txt", lambda whole: "a cat".encode("utf-16-le"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named(settings, photos, name, content, cause):
    (photos / name).write_bytes(content((photos / "coffee.jpg").read_bytes()))
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        scan_dataset(settings).require_sound()


def test_a_placeholder_needs_a_trigger(settings, photos):
    (photos / "coffee.txt").write_text("a [trigger]")
    with pytest.raises(UserError, match=r"coffee.txt.*Set the trigger"):
        scan_dataset(dataclasses.replace(settings, trigger="")).require_sound()


def test_subfolders_count_and_clutter_does_not(settings, photos):
    for folder in ("more 猫", ".thumbnails", "_latent_cache"):
        (photos / folder).mkdir()
        shutil.copy(photos / "coffee.jpg", photos / folder / "copy.JPG")
    (photos / "._coffee.jpg").write_bytes(b"resource fork")
    found = scan_dataset(settings).require_sound()
    assert len(found.items) == 5
    assert found.clutter == ["._coffee.jpg", ".thumbnails", "_latent_cache"]
    assert contact_sheet(found).size == (608, 488)


def test_a_picture_with_a_copy_is_never_held_out(settings, photos):
    (first,) = [item.path for item in scan_dataset(settings).items if item.held_out]
    shutil.copy(first, photos / "copy.jpg")
    (second,) = [item.path for item in scan_dataset(settings).items if item.held_out]
    assert second not in (first, photos / "copy.jpg")


def test_inspect_exports_what_the_model_will_see(capsys, photos, tmp_path):
    (photos / "broken.png").write_bytes(b"no")
    flags = ["--cache-dir", str(tmp_path), "--resolution", "256", "--export", str(tmp_path / "seen"), "--json"]
    assert main(["inspect", str(photos), *flags]) == 2
    result = json.loads(capsys.readouterr().out)
    assert [list(Image.open(item["exported"]).size) for item in result["items"]] == [
        i["bucket"] for i in result["items"]
    ]
    assert result["items"][0]["caption"] == "an astronaut in an orange suit"
    assert [problem["file"] for problem in result["problems"]] == [str(photos / "broken.png")]
    assert "inside the dataset" in refusal(
        capsys, "inspect", photos, "--cache-dir", tmp_path, "--export", photos / "seen"
    )


FORMATS = ["JPG", "Png", "webp", "AVIF", "HEIC", "tif", "BMP"]


@pytest.mark.parametrize("suffix", FORMATS)
def test_each_format_is_read_whole_and_refused_when_cut_off(settings, photos, depth, monkeypatch, suffix):
    twin = Image.open(photos / "coffee.jpg").resize((192, 128))
    twin.save(path := photos / f"قهوة ☕.{suffix}", **({} if suffix == "tif" else {"quality": 95}))
    assert item_of(settings, path.name).size == (192, 128)
    assert difference(path, twin, (96, 64)) < 2
    assert not facts._examine(path, facts.STRUCTURE).thumbnail, "it had to be decoded"
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as some node packs leave it
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(UserError, match=f"{path.name} cannot be read as a picture"):
        scanned(settings)


def png_chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def test_what_follows_the_pixels_is_heeded_and_does_no_harm(settings, photos, depth):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 8
    whole = paint(photos / "late.png").read_bytes()
    (photos / "late.png").write_bytes(whole[:-12] + png_chunk(b"eXIf", exif.tobytes()[6:]) + whole[-12:])
    (photos / "motion.jpg").write_bytes(paint(photos / "motion.jpg").read_bytes() + b"a phone's video")
    assert [item_of(settings, name).size for name in ("late.png", "motion.jpg")] == [(64, 96), (96, 64)]


def test_palettes_floats_and_profiles_give_the_same_picture(photos):
    colour = Image.open(photos / "coffee.jpg").resize((192, 128))
    grey, palette = colour.convert("L"), colour.quantize()
    palette.save(photos / "palette.png")
    Image.fromarray(np.array(grey, np.float32) / 255).save(photos / "float.tif")
    Image.fromarray(np.array(grey).astype(">u2") * 257).save(photos / "deep.tif")
    Image.new("P", colour.size).save(photos / "clear.gif", transparency=0)
    # A profile whose red and blue primaries have changed places, and pixels to match.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    for suffix in ("png", "heic"):
        Image.merge("RGB", colour.split()[::-1]).save(photos / f"swapped.{suffix}", icc_profile=profile, quality=95)
    twins = {"palette.png": palette, "float.tif": grey, "deep.tif": grey, "swapped.png": colour, "swapped.heic": colour}
    for name, twin in (twins | {"clear.gif": Image.new("RGB", colour.size, "white")}).items():
        assert difference(photos / name, twin.convert("RGB"), (96, 64)) < 2, name


def test_the_audit_names_all_that_is_odd(settings, photos, tmp_path):
    paint(photos / "strip.png", (900, 40), "a strip")
    paint(photos / "stamp.png", (40, 40), "word " * 600)
    paint(photos / "coffee.png")
    paint(photos / "moving.gif", caption="a loop", save_all=True, append_images=[Image.new("RGB", (96, 64))])
    paint(photos / "masks" / "rocket.png")
    shutil.copy(photos / "rocket.jpg", photos / "rocket (1).jpg")
    Image.open(photos / "chelsea.jpg").reduce(2).save(photos / "smaller.webp", quality=85)
    for name in ("gone.txt", "clip.mp4", "train.jsonl", "Thumbs.db", "coffee_0600x0400_f2.safetensors"):
        (photos / name).write_text("text")
    (photos / "rocket.caption").write_text("another")
    (photos / "linked").symlink_to(tmp_path, target_is_directory=True)
    report = scanned(settings).summary(shown=9)
    for part in (
        "strip.png loses 82% in the crop to 128x32",
        "stamp.png is small, so it is trained at 32x32",
        "stamp.png has a caption of about 512 tokens",
        "coffee.jpg and coffee.png have one stem",
        "moving.gif has several frames",
        "The folder masks is trained as pictures",
        "rocket.jpg is a duplicate of rocket (1).jpg",
        "gone.txt is the caption of no picture",
        "clip.mp4 is neither a picture nor a caption",
        "train.jsonl is neither a picture nor a caption, and is not used. If it lists captions",
        "Clutter, passed over: Thumbs.db, coffee_0600x0400_f2.safetensors",
        "rocket.caption.",
        "linked links to a folder",
    ):
        assert part in report
    (alike,) = [line for line in report.splitlines() if "looks like a duplicate" in line]
    assert {"smaller.webp", "chelsea.jpg"} <= set(alike.rstrip(".").split())


def test_many_problems_of_one_kind_hide_no_other(settings, photos):
    for number in range(9):
        paint(photos / f"{number}.png")
    paint(photos / "z.png", (40, 40), "small")
    assert "... and 7 more.\nz.png is small" in scanned(settings).summary()


def test_names_that_differ_in_case_or_accents_keep_their_captions(settings, photos):
    paint(photos / "Cat.png", caption="upper")
    paint(photos / "cat.png", caption="lower")
    paint(photos / "cafe\u0301.png")
    (photos / "caf\xe9.txt").write_text("composed")
    captions = {item.name: item.caption for item in scanned(settings, trigger="").items}
    assert (captions["cat.png"], captions["cafe\u0301.png"]) == ("lower", "composed")
    assert captions.get("Cat.png") == "upper" or (photos / "Cat.png").samefile(photos / "cat.png")


def test_limits_are_refused_by_name(settings, photos, monkeypatch):
    paint(photos / "icon.png", (31, 200))
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", 60000, 60000, 8, 2, 0, 0, 0))
    (photos / "vast.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", b"") + png_chunk(b"IEND", b""))
    (photos / "coffee.txt").write_bytes(b"x" * 300_000)
    (photos / "lost.jpg").symlink_to(photos / "nowhere")
    said = messages(settings)
    for part in ("icon.png is only 31x200", "vast.png has too many pixels", "coffee.txt is larger", "lost.jpg leads"):
        assert part in said
    monkeypatch.setattr(listing, "MAX_PICTURES", 3)
    with pytest.raises(UserError, match="more than 3 pictures"):
        scanned(settings)


def test_a_second_visit_opens_only_what_has_changed(settings, photos, monkeypatch):
    opened, examine = [], facts._examine
    monkeypatch.setattr(facts, "_examine", lambda path, depth: opened.append(path.name) or examine(path, depth))

    def visit():
        opened.clear()
        return scanned(settings).items, sorted(opened)

    path = paint(photos / "plain.bmp")
    before = {each: each.read_bytes() for each in photos.iterdir()}
    monkeypatch.setattr(facts, "SETTLED_NS", 10**12)
    assert visit() == visit()  # files this fresh could change again unnoticed
    monkeypatch.setattr(facts, "SETTLED_NS", 0)
    first, _ = visit()
    assert visit() == (first, [])
    assert {each: each.read_bytes() for each in photos.iterdir()} == before

    status = path.stat()
    paint(photos / "other.bmp", seed=1).replace(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    second, names = visit()
    assert (second != first, names) == (True, ["plain.bmp"])
    (memory,) = facts.audits_folder(settings.cache_path).iterdir()
    memory.write_bytes(memory.read_bytes()[:50])
    assert visit()[0] == second


def test_a_mistyped_exif_tag_does_no_harm(settings, photos, depth):
    sideways, resolution_as_text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 4, b"72")
    path = paint(photos / "odd.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + sideways + resolution_as_text + bytes(4))
    assert item_of(settings, "odd.jpg").size == (64, 96)
    expected = Image.open(path).rotate(-90, expand=True)
    assert load_picture(path, (64, 96)).tobytes() == expected.tobytes()


def test_a_caption_in_rich_text_is_refused(settings, photos):
    (photos / "coffee.txt").write_text(r"{\rtf1\ansi\ansicpg1252 a cup}")
    assert "coffee.txt is rich text" in messages(settings)


def test_run_inside_its_dataset_trains_and_resumes(capsys, settings, photos):
    save_settings(settings, photos / "run.toml")
    assert 'dataset = "."' in (photos / "run.toml").read_text()
    cli(capsys, "train", photos / "run.toml", "--steps", 1)
    paint(Run(photos / "tiny").previews_folder / "000001.png")

    result = cli(capsys, "train", photos / "run.toml", "--steps", 2)

    assert result["lora"] == str(Run(photos / "tiny").lora_path("tiny", 2))


def test_damage_that_only_decoding_finds_is_not_cached(settings, photos, monkeypatch):
    data = bytearray((path := paint(photos / "a.png")).read_bytes())
    data[200:400] = b"\xff" * 200
    path.write_bytes(data)
    monkeypatch.setattr("trainer_core.data.dataset.MAX_DECODED", 0)
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    assert item_of(settings, "a.png")
    with pytest.raises(UserError, match=r"a\.png cannot be read"):
        planned(settings, fill=True)


def test_a_chain_of_datasets_reads_each_once_and_gives_what_one_scan_does(settings, photos, tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "copy.jpg").write_bytes((photos / "coffee.jpg").read_bytes())
    first = dataclasses.replace(settings, regularisation=True)
    both = first.with_datasets([first, dataclasses.replace(settings, dataset=str(other))])
    earlier, whole = scan_dataset(first), scan_dataset(both)
    photos.rename(tmp_path / "gone")
    assert scan_dataset(both, earlier=earlier) == whole
    assert "duplicate of" in whole.summary()


def get_validation_names(settings, **changes):
    return sorted(item.name for item in scanned(settings, **changes).items if item.held_out)


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: image.reduce(2),
        ImageOps.mirror,
        lambda image: ImageOps.crop(image, 8),
        lambda image: image.point(lambda level: level * 0.8),
    ],
    ids=["resized", "mirrored", "cropped", "darkened"],
)
def test_image_with_near_duplicate_is_not_chosen_for_validation(settings, photos, tmp_path, transform):
    (first_name,) = get_validation_names(settings)
    (tmp_path / "more").mkdir()
    transform(Image.open(photos / first_name)).save(tmp_path / "more" / "copy.jpg")
    more_datasets = ({"dataset": str(tmp_path / "more")},)

    (second_name,) = get_validation_names(settings, more_datasets=more_datasets)

    assert second_name != first_name
    assert get_validation_names(settings, more_datasets=more_datasets, dataset_version=1) == [first_name]


def test_named_validation_image_takes_its_duplicate_cluster(settings, photos):
    Image.open(photos / "coffee.jpg").reduce(2).save(photos / "small.png")
    assert get_validation_names(settings, held_out_names="coffee") == ["coffee.jpg", "small.png"]


def test_epoch_size_above_limit_is_rejected(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_EPOCH_SIZE", 3000)
    paint(tmp_path / "more" / "a.png")
    assert scanned(settings, repeats=1000, held_out=0).items
    with pytest.raises(UserError, match="come to 4,001 in an epoch, above the limit of 3,000"):
        scanned(settings, repeats=1000, held_out=0, more_datasets=({"dataset": str(tmp_path / "more")},))


def test_export_writes_captions_beside_images(capsys, photos, tmp_path):
    paint(photos / "coffee.png")
    cli(capsys, "inspect", photos, "--cache-dir", tmp_path, "--trigger", "ohwx", "--export", tmp_path / "export")
    names = sorted(path.name for path in (tmp_path / "export").glob("coffee*"))
    assert names == ["coffee-2.png", "coffee-2.txt", "coffee.png", "coffee.txt"]
    assert (tmp_path / "export" / "chelsea.txt").read_text() == "ohwx, a tabby cat, close up\n"


@pytest.mark.parametrize("run_name", ["tiny", "."])
def test_scan_excludes_run_and_cache_directories(settings, photos, run_name):
    expected = [item.name for item in scanned(settings).items]
    run = Run(photos / run_name)
    paint(run.previews_folder / "000001.png")
    paint(photos / "cache" / "received" / "a.png")
    run.state_folder.mkdir()
    run.definition_path.write_text("{}")
    run.events_path.write_text("")

    actual = scanned(settings, cache_dir=photos / "cache")

    assert [item.name for item in actual.items] == expected
    assert not actual.problems
