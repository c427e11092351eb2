"""Color spaces that a file declares without an ICC profile: in EXIF, an nclx box or a PNG cICP chunk."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image

Chromaticities = tuple[tuple[float, float], ...]
"""CIE xy of red, green, blue and white."""

D65 = (0.3127, 0.3290)
SRGB: Chromaticities = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06), D65)
ADOBE_RGB: Chromaticities = ((0.64, 0.33), (0.21, 0.71), (0.15, 0.06), D65)
ADOBE_RGB_GAMMA = 563 / 256
SMPTE_170: Chromaticities = ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070), D65)

# The keys are the code points of ITU-T H.273. 2 means unspecified.
PRIMARIES: dict[int, Chromaticities] = {
    1: SRGB,
    2: SRGB,
    5: ((0.64, 0.33), (0.29, 0.60), (0.15, 0.06), D65),
    6: SMPTE_170,
    7: SMPTE_170,
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046), D65),
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060), D65),
}
GAMMAS: dict[int, float | None] = {4: 2.2, 5: 2.8, 8: 1.0, **dict.fromkeys((1, 2, 6, 13, 14, 15))}
"""None is the sRGB curve, which image viewers also apply to the SDR video transfer functions."""
HDR_TRANSFER_NAMES = {16: "PQ", 18: "HLG"}
MAX_AVIF_HEADER_BYTES = 2**16


class UnsupportedColorSpaceError(Exception):
    """The message names the primaries or the transfer function."""


@dataclass(frozen=True)
class ColorSpace:
    primaries: Chromaticities
    gamma: float | None


def read_color_space(path: Path, image: Image.Image) -> ColorSpace | None:
    """Return the declared color space, or None if it is sRGB or an ICC profile takes precedence."""
    code_points = _read_png_cicp(path) if image.format == "PNG" else None
    if code_points is None:
        if image.info.get("icc_profile"):
            return None
        code_points = _read_nclx(path, image)
    if code_points is None or code_points == (2, 2):
        return ColorSpace(ADOBE_RGB, ADOBE_RGB_GAMMA) if _declares_adobe_rgb(image) else None
    primaries, transfer = code_points
    if transfer in HDR_TRANSFER_NAMES:
        raise UnsupportedColorSpaceError(f"the HDR transfer function {HDR_TRANSFER_NAMES[transfer]}")
    if transfer not in GAMMAS:
        raise UnsupportedColorSpaceError(f"the H.273 transfer function {transfer}")
    if primaries not in PRIMARIES:
        raise UnsupportedColorSpaceError(f"the H.273 color primaries {primaries}")
    color_space = ColorSpace(PRIMARIES[primaries], GAMMAS[transfer])
    return None if color_space == ColorSpace(SRGB, None) else color_space


def _read_png_cicp(path: Path) -> tuple[int, int] | None:
    with path.open("rb") as file:
        file.seek(8)
        while len(header := file.read(10)) == 10:
            size, chunk_type, primaries, transfer = struct.unpack(">I4sBB", header)
            if chunk_type == b"cICP":
                return primaries, transfer
            if chunk_type == b"IDAT":
                break
            file.seek(size + 2, os.SEEK_CUR)
    return None


def _read_nclx(path: Path, image: Image.Image) -> tuple[int, int] | None:
    profile = image.info.get("nclx_profile")
    if profile:
        return profile["color_primaries"], profile["transfer_characteristics"]
    if image.format != "AVIF":
        return None
    with path.open("rb") as file:  # Pillow does not expose the box
        payload = file.read(MAX_AVIF_HEADER_BYTES).partition(b"colrnclx")[2]
    return struct.unpack_from(">HH", payload) if len(payload) >= 4 else None


def _declares_adobe_rgb(image: Image.Image) -> bool:
    """Cameras write an uncalibrated ColorSpace with the interoperability index R03, or the nonstandard value 2."""
    exif = Image.Image.getexif(image)  # PNG's override would decode the pixels
    camera_tags = exif.get_ifd(ExifTags.IFD.Exif)
    color_space = camera_tags.get(ExifTags.Base.ColorSpace)
    if color_space == 0xFFFF and ExifTags.IFD.Interop in camera_tags:
        return exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"
    return color_space == 2
