"""Pictures as the model sees them: upright, in sRGB, on white, and cropped to their bucket."""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

import pillow_heif
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageFile, ImageMath, ImageOps, JpegImagePlugin

from ..errors import UserError
from ..weights.architecture import PIXELS_PER_TOKEN
from .buckets import Size, crop_box
from .color import UnsupportedColorSpaceError, read_color_space

pillow_heif.register_heif_opener()

FORMATS = ("JPEG", "PNG", "HEIF", "WEBP", "AVIF", "BMP", "TIFF", "GIF")
PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif"),
    *(".heic", ".heif", ".hif", ".bmp", ".tif", ".tiff", ".gif"),
)
CONVERT_SUFFIXES = (".jxl", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw")
"""Pictures that need converting. They are refused by name rather than passed over."""
MAX_PIXELS = 175_000_000
"""Pillow's own limit is just above, and belongs to the whole process."""
MAX_JPEG_PIXELS = 400_000_000
"""A JPEG is decoded at as little as an eighth of its size."""
LARGE_PIXELS = 64_000_000
"""Larger images are decoded one at a time, and reduced before any conversion copies them."""
REDUCED_PIXELS = 24_000_000
STRIP_HEIGHT = 64
LARGE_IMAGE_LOCK = threading.RLock()
PIXEL_LIMIT_LOCK = threading.Lock()
DECODER_VERSION = 2
"""Version 1 ignores declared color spaces and 16-bit transparency, and converts large images at full size."""
SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""Pillow's exif_transpose also writes all the other tags anew, and fails on one that a camera or an editor mistyped."""


@contextmanager
def refusing_cut_off_files() -> Iterator[None]:
    """Other node packs tell Pillow to fill them up with grey."""
    before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before


def is_jpeg(image: Image.Image) -> bool:
    return isinstance(image, JpegImagePlugin.JpegImageFile)


def describe_unsupported_color_space(path: Path, error: UnsupportedColorSpaceError) -> str:
    return f"{path} uses {error}, which is not supported. Export it as an SDR image in sRGB."


def open_jpeg(source: Path | BinaryIO) -> Image.Image:
    """Parse the header without Pillow's process-wide pixel limit, which rejects a phone's 200 MP photos."""
    with PIXEL_LIMIT_LOCK:
        pixel_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS
        try:
            return JpegImagePlugin.JpegImageFile(source)
        finally:
            Image.MAX_IMAGE_PIXELS = pixel_limit


def _open_image(path: Path) -> Image.Image:
    with path.open("rb") as file:
        has_jpeg_signature = file.read(3) == b"\xff\xd8\xff"
    return open_jpeg(path) if has_jpeg_signature else Image.open(path, formats=FORMATS)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    if path.suffix.lower() in CONVERT_SUFFIXES:
        raise UserError(f"{path} is in a format that cannot be read. Convert it to JPEG or PNG.")
    try:
        with _open_image(path) as picture:
            pixel_count = picture.width * picture.height
            if pixel_count > (MAX_JPEG_PIXELS if is_jpeg(picture) else MAX_PIXELS):
                raise Image.DecompressionBombError
            with LARGE_IMAGE_LOCK if pixel_count > LARGE_PIXELS else nullcontext(), closing(picture):
                yield picture
    except Image.DecompressionBombError as error:
        limits = f"{MAX_PIXELS // 10**6} megapixels, or {MAX_JPEG_PIXELS // 10**6} for a JPEG"
        raise UserError(f"{path} has too many pixels. Scale it below {limits}.") from error
    except MemoryError as error:
        raise UserError(f"{path} cannot be decoded in the available memory. Scale it down.") from error
    except UnsupportedColorSpaceError as error:
        raise UserError(describe_unsupported_color_space(path, error)) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:  # the last two are HEIC's and AVIF's
        cause = str(error).strip()
        raise UserError(f"{path} cannot be read as a picture ({cause}). Save it again or remove it.") from error


def _upright(stored: Image.Image, turn: int, decoder_version: int) -> Image.Image:
    """`turn` is the EXIF orientation that a mask or a reference takes from its picture, or 0."""
    stored.load()  # which turns a TIFF, and removes its tag
    orientation = turn or stored.getexif().get(ExifTags.Base.Orientation, 0)
    image = stored
    if decoder_version > 1:
        image = _reduce_large_image(stored) if _is_large(stored) else _apply_16_bit_transparency(stored)
    return image.transpose(TURNS[orientation]) if orientation in TURNS else image


def _is_large(image: Image.Image) -> bool:
    return image.width * image.height > LARGE_PIXELS


def _has_16_bit_transparency(image: Image.Image) -> bool:
    if image.mode == "RGB":
        return any(level > 255 for level in image.info.get("transparency", ()))
    return image.mode.startswith("I") and "transparency" in image.info


def requires_decoder_version_2(image: Image.Image) -> bool:
    """Return whether the decoder versions can differ for a reason other than the color space."""
    return _is_large(image) or _has_16_bit_transparency(image)


def _apply_16_bit_transparency(image: Image.Image) -> Image.Image:
    """Convert the transparent level to an alpha channel, since scaling to 8 bits merges it with its neighbours."""
    if not _has_16_bit_transparency(image):
        return image
    if image.mode == "RGB":  # Pillow keeps the high byte of each sample, but not of the transparent color
        image.info["transparency"] = tuple(level >> 8 for level in image.info["transparency"])
        return image
    differences = ImageMath.lambda_eval(
        lambda operands: abs(operands["levels"] - image.info["transparency"]) * 255, levels=image.convert("I")
    )
    alpha = differences.convert("L")  # clips to 255
    merged = Image.merge("LA", (_to_8_bits(image), alpha))
    merged.info["icc_profile"] = image.info.get("icc_profile")
    return merged


def _reduce_large_image(image: Image.Image) -> Image.Image:
    """Reduce in strips, so that no second copy at full size exists."""
    factor = math.ceil(math.sqrt(image.width * image.height / REDUCED_PIXELS))
    mode = "CMYK" if image.mode == "CMYK" else "RGBA" if image.has_transparency_data else "RGB"
    reduced = Image.new(mode, (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    for top in range(0, image.height, STRIP_HEIGHT * factor):
        strip = image.crop((0, top, image.width, min(top + STRIP_HEIGHT * factor, image.height)))
        reduced.paste(_to_8_bits(_apply_16_bit_transparency(strip)).convert(mode).reduce(factor), (0, top // factor))
    reduced.info["icc_profile"] = image.info.get("icc_profile")
    return reduced


def fitted(stored: Image.Image, size: Size, turn: int = 0, decoder_version: int = DECODER_VERSION) -> Image.Image:
    stored.draft(None, (2 * max(size), 2 * max(size)))  # a large JPEG decodes at a fraction of its size
    return ImageOps.fit(_to_srgb(_upright(stored, turn, decoder_version)), size, Image.Resampling.LANCZOS)


def load_picture(path: Path, size: Size, turn: int = 0, decoder_version: int = DECODER_VERSION) -> Image.Image:
    with opened(path) as stored:
        color_space = read_color_space(path, stored) if decoder_version > 1 else None
        if color_space is None:
            return fitted(stored, size, turn, decoder_version)
        from .color_conversion import convert_to_srgb  # here, so that the command line starts without numpy

        stored.info.pop("icc_profile", None)  # a cICP chunk takes precedence
        return convert_to_srgb(fitted(stored, size, turn, decoder_version), color_space)


def mask_levels(stored: Image.Image, turn: int = 0, decoder_version: int = DECODER_VERSION) -> Image.Image:
    """White is learnt. Of a cut-out or of strokes on a clear layer, what is opaque is learnt."""
    if decoder_version > 1 and _is_large(stored):
        stored.draft(None, (stored.width // 4, stored.height // 4))
    mask = _to_8_bits(_upright(stored, turn, decoder_version))
    if not mask.has_transparency_data:
        return mask.convert("L")
    grey, alpha = mask.convert("RGBA").convert("LA").split()
    if alpha.getextrema() != (255, 255) and not _is_black_and_white(grey.histogram(alpha)):
        return alpha
    return ImageChops.multiply(grey, alpha)


def _is_black_and_white(histogram: list[int]) -> bool:
    """As a painted mask is, though an editor may have left it a clear margin or a few clear pixels."""
    black, white = sum(histogram[:8]), sum(histogram[-8:])
    return min(black, white) > 0.001 * sum(histogram) and black + white > 0.8 * sum(histogram)


def load_mask(path: Path, size: Size, turn: int = 0, decoder_version: int = DECODER_VERSION) -> Image.Image:
    """The mean level, from 0 to 255, under each token of a picture that is cropped to `size`."""
    with opened(path) as stored:
        levels = mask_levels(stored, turn, decoder_version)
    return levels.resize(size, Image.Resampling.BOX, crop_box(levels.size, size)).convert("F").reduce(PIXELS_PER_TOKEN)


def _to_8_bits(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):
        return picture.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if picture.mode == "F" and picture.getextrema()[1] < 2:  # type: ignore[operator]
        return picture.point(lambda value: value * 255 + 0.5).convert("L")
    return picture


def _to_srgb(picture: Image.Image) -> Image.Image:
    profile, alpha = picture.info.get("icc_profile"), None
    picture = _to_8_bits(picture)
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        alpha = picture.getchannel("A")
    if profile:
        with suppress(OSError, ImageCms.PyCMSError):  # viewers take a damaged profile for sRGB too
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            mode = {"GRAY": "L", "CMYK": "CMYK"}.get(source.profile.xcolor_space, "RGB")
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture.convert(mode), source, srgb, outputMode="RGB") or picture
    picture = picture.convert("RGB")
    return Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha) if alpha else picture
