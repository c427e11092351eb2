"""Declared color spaces, corrupted JPEGs and very large images."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageChops, PngImagePlugin
from support.datasets import item_of, messages, planned, sample_of, scanned

from trainer_core.data import dataset, pictures
from trainer_core.data.cache_files import load_entry
from trainer_core.data.jpeg_integrity import ZERO_RUN, has_zero_filled_region
from trainer_core.data.pictures import load_mask, load_picture
from trainer_core.errors import UserError

SIZE = (64, 64)
SRGB_RED = (200, 40, 30)
ADOBE_RGB_RED = (172, 44, 35)
DISPLAY_P3_RED = (184, 57, 42)


def save_adobe_rgb(path):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.ColorSpace: 0xFFFF,
        ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: "R03"},
    }
    Image.new("RGB", SIZE, ADOBE_RGB_RED).save(path, quality=100, exif=exif.tobytes())


def save_with_code_points(path, primaries, transfer):
    image = Image.new("RGB", SIZE, DISPLAY_P3_RED)
    if path.suffix == ".png":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
        image.save(path, pnginfo=chunks)
        return
    image.save(path, quality=100)
    data = path.read_bytes()
    offset = data.index(b"colrnclx") + 8
    path.write_bytes(data[:offset] + struct.pack(">HH", primaries, transfer) + data[offset + 4 :])


def test_adobe_rgb_declared_in_exif_is_converted(tmp_path):
    save_adobe_rgb(tmp_path / "red.jpg")
    assert load_picture(tmp_path / "red.jpg", SIZE).getpixel((9, 9)) == pytest.approx(SRGB_RED, abs=2)


@pytest.mark.parametrize("name", ["red.png", "red.heic", "red.avif"])
def test_display_p3_code_points_are_converted(tmp_path, name):
    save_with_code_points(tmp_path / name, 12, 13)
    assert load_picture(tmp_path / name, SIZE).getpixel((9, 9)) == pytest.approx(SRGB_RED, abs=3)


@pytest.mark.parametrize(("name", "transfer", "expected"), [("a.heic", 16, "PQ"), ("a.png", 18, "HLG")])
def test_hdr_transfer_function_is_rejected_by_name(settings, photos, name, transfer, expected):
    save_with_code_points(photos / name, 9, transfer)
    with pytest.raises(UserError, match=f"{name} uses the HDR transfer function {expected}"):
        scanned(settings)
    assert planned(settings, fill=True, dataset_version=1).samples


def test_only_converted_images_get_new_cache_entries(settings, photos):
    save_adobe_rgb(photos / "red.jpg")
    old_plan = planned(settings, fill=True, dataset_version=1)
    new_plan = planned(settings, fill=True)

    assert sample_of(old_plan, "coffee.jpg").latent == sample_of(new_plan, "coffee.jpg").latent
    old_latent, new_latent = (
        load_entry(plan.folder, sample_of(plan, "red.jpg").latent) for plan in (old_plan, new_plan)
    )
    assert not old_latent.allclose(new_latent, atol=0.01)
    assert load_picture(photos / "red.jpg", SIZE, 0, 1).getpixel((9, 9)) == pytest.approx(ADOBE_RGB_RED, abs=1)


def test_transparent_level_of_16_bit_png_becomes_white(tmp_path):
    levels = np.full(SIZE, 30000, np.uint16)
    levels[:, 32:] = 30001
    Image.fromarray(levels).save(tmp_path / "grey.png", transparency=30000)

    image = load_picture(tmp_path / "grey.png", SIZE)
    mask = load_mask(tmp_path / "grey.png", SIZE)

    assert [image.getpixel((x, 0)) for x in (0, 63)] == [(255, 255, 255), (117, 117, 117)]
    assert [mask.getpixel((x, 0)) for x in (0, 3)] == [0, 255]


def test_transparent_color_of_16_bit_rgb_png_becomes_white(tmp_path):
    pixel = struct.pack(">HHH", 30000, 0, 30000)
    with (tmp_path / "color.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">IIBBBBB", *SIZE, 16, 2, 0, 0, 0))
        PngImagePlugin.putchunk(file, b"tRNS", pixel)
        PngImagePlugin.putchunk(file, b"IDAT", zlib.compress((b"\0" + pixel * SIZE[0]) * SIZE[1]))
        PngImagePlugin.putchunk(file, b"IEND")
    assert load_picture(tmp_path / "color.png", SIZE).getpixel((0, 0)) == (255, 255, 255)


def encode_jpeg(image, **options):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=92, **options)
    return buffer.getvalue()


JPEG_OPTIONS = [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_rows": 1}]


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_zero_filled_jpeg_is_rejected(settings, photos, monkeypatch, options):
    monkeypatch.setattr(dataset, "MAX_DECODED", 0)
    data = encode_jpeg(Image.open(photos / "astronaut.jpg"), **options)
    middle = len(data) // 2
    (photos / "half.jpg").write_bytes(data[:middle] + bytes(middle))
    (photos / "hole.jpg").write_bytes(data[:8192] + bytes(4096) + data[8192 + 4096 :])

    errors = [problem.file.name for problem in dataset.scan_dataset(settings).problems if problem.is_error]

    assert sorted(errors) == ["half.jpg", "hole.jpg"]


@pytest.mark.parametrize("options", JPEG_OPTIONS[1:3], ids=str)
def test_flat_background_encoded_as_zeros_is_accepted(photos, options):
    image = Image.new("RGB", (1200, 1200), "white")
    image.paste(Image.open(photos / "coffee.jpg"), (300, 400))
    data = encode_jpeg(image, **options)
    (photos / "product.jpg").write_bytes(data)
    assert ZERO_RUN in data
    assert not has_zero_filled_region(photos / "product.jpg")


def test_zero_padding_in_jpeg_is_accepted(photos):
    data = encode_jpeg(Image.open(photos / "coffee.jpg"), comment=bytes(1000))
    (photos / "padded.jpg").write_bytes(data[:-2] + bytes(3000) + data[-2:] + bytes(3000))
    assert not has_zero_filled_region(photos / "padded.jpg")


def test_200_megapixel_jpeg_is_read_at_reduced_size(settings, photos):
    # Every 8 x 8 block of a mid-grey image has the same code, so a tall file is the rows of a short one, repeated.
    data = encode_jpeg(Image.new("L", (16320, 8), 128))
    header, _, scan = data[:-2].partition(b"\x00\x3f\x00")
    header = header.replace(struct.pack(">HH", 8, 16320), struct.pack(">HH", 12240, 16320))
    (photos / "phone.jpg").write_bytes(header + b"\x00\x3f\x00" + scan * (12240 // 8) + data[-2:])

    item = item_of(settings, "phone.jpg")

    assert item.size == (16320, 12240)
    assert load_picture(item.path, item.bucket).getextrema() == ((128, 128),) * 3


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L"])
def test_large_image_reduced_in_strips_matches_full_size_conversion(photos, monkeypatch, mode):
    image = Image.open(photos / "coffee.jpg").convert(mode)
    if mode == "RGBA":
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save(photos / "large.png", compress_level=0)
    expected = load_picture(photos / "large.png", (96, 64))
    monkeypatch.setattr(pictures, "LARGE_PIXELS", 100_000)
    monkeypatch.setattr(pictures, "REDUCED_PIXELS", 60_000)

    actual = load_picture(photos / "large.png", (96, 64))

    assert 0 < np.mean(ImageChops.difference(actual, expected)) < 1


def test_memory_error_while_decoding_names_the_file(settings, photos, monkeypatch):
    def raise_memory_error(*arguments):
        raise MemoryError

    monkeypatch.setattr(pictures, "_to_srgb", raise_memory_error)
    assert "coffee.jpg cannot be decoded in the available memory" in messages(settings)
