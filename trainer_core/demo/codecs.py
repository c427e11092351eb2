"""The toy's VAE and text encoder. Both are formulas with no weights."""

import functools
import hashlib
import math
import re

import torch
import torch.nn.functional as F
from torch import Tensor

from ..weights.architecture import CHANNELS, FAMILIES, PIXELS_PER_TOKEN

CONTEXT = FAMILIES["toy"].architecture.context


@functools.cache
@torch.inference_mode(False)
def _basis() -> tuple[Tensor, Tensor]:
    """The 128 smoothest cosine patterns of a 16 px patch, [128, 3, 16, 16], and a gain for each.

    Half of them carry brightness and the rest colour. The gain lifts fine detail, which is faint.
    """
    side = torch.arange(PIXELS_PER_TOKEN)
    waves = F.normalize(torch.cos(math.pi * side[:, None] * (side + 0.5) / PIXELS_PER_TOKEN), dim=1)
    colours = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]), dim=1)
    frequencies = sorted(torch.cartesian_prod(side, side).tolist(), key=lambda pair: math.hypot(*pair))
    patterns, gains = [], []
    for colour, count in zip(colours, (CHANNELS // 2, CHANNELS // 4, CHANNELS // 4), strict=True):
        for down, across in frequencies[:count]:
            patterns.append(colour[:, None, None] * torch.outer(waves[down], waves[across]))
            gains.append(0.25 * (1 + math.hypot(down, across)) ** 0.75)
    return torch.stack(patterns), torch.tensor(gains)[:, None, None]


def encode_pixels(pixels: Tensor) -> Tensor:
    """[batch, height, width, 3] in 0..1 to [batch, 128, height / 16, width / 16]."""
    patterns, gains = _basis()
    return F.conv2d(pixels.float().movedim(-1, 1) * 2 - 1, patterns, stride=PIXELS_PER_TOKEN) * gains


def decode_latents(latents: Tensor) -> Tensor:
    patterns, gains = _basis()
    pixels = F.conv_transpose2d(latents.float() / gains, patterns, stride=PIXELS_PER_TOKEN)
    return (pixels / 2 + 0.5).clamp(0, 1).movedim(1, -1)


def encode_text(text: str) -> Tensor:
    """[1, words + 1, 128], unpadded like dev's. A word's row is the bits of its hash, as -1 and 1."""
    words = ["<start>", *re.findall(r"\w+", text.lower())]
    hashes = torch.tensor([list(hashlib.shake_128(word.encode()).digest(CONTEXT)) for word in words])
    return (hashes % 2 * 2.0 - 1)[None]
