"""Convert pixels from a declared color space to sRGB."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .color import SRGB, Chromaticities, ColorSpace


def _build_xyz_matrix(chromaticities: Chromaticities) -> NDArray[np.float64]:
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in chromaticities]).T
    matrix: NDArray[np.float64] = columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])
    return matrix


def convert_to_srgb(image: Image.Image, color_space: ColorSpace) -> Image.Image:
    """Convert an 8-bit RGB image. Colors outside the sRGB gamut are clipped."""
    levels = np.arange(256) / 255
    if color_space.gamma is None:
        linear_levels = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    else:
        linear_levels = levels**color_space.gamma
    matrix = np.linalg.solve(_build_xyz_matrix(SRGB), _build_xyz_matrix(color_space.primaries))
    linear = (linear_levels[np.asarray(image)] @ matrix.T).clip(0, 1)
    encoded = np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
    return Image.fromarray((encoded * 255).round().astype(np.uint8))
