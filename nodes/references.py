"""Reference pictures for previews, encoded as VAE Encode encodes them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from ..trainer_core.data.cache import Encoder
from ..trainer_core.errors import UserError
from ..trainer_core.files import digest
from ..trainer_core.weights.architecture import PIXELS_PER_TOKEN

MAX_REFERENCES, MAX_PIXELS = 10, 2048**2


@dataclass(frozen=True)
class Reference:
    key: str
    """Names the pixels and the VAE."""
    latents: Tensor


def encode_references(batches: Iterable[Tensor], vae: Encoder[Tensor]) -> list[Reference]:
    """Each picture of a batch is a reference of its own."""
    pictures = [picture[..., :3].cpu().float().contiguous() for batch in batches for picture in batch.split(1)]
    if len(pictures) > MAX_REFERENCES:
        raise UserError(f"That is {len(pictures)} reference pictures, and the limit is {MAX_REFERENCES}.")
    for _, height, width, _ in (picture.shape for picture in pictures):
        if height * width > MAX_PIXELS or min(height, width) < PIXELS_PER_TOKEN:
            raise UserError(
                f"A reference is {width}x{height}. It needs {PIXELS_PER_TOKEN} pixels a side, and at most the area of "
                "2048x2048. Pass it through Scale Image to Total Pixels."
            )
    if not pictures:
        return []
    keys = [digest("reference", vae.identity, x.shape, hashlib.sha256(x.numpy().data).hexdigest()) for x in pictures]
    with vae.open() as encode:
        return [Reference(key, latents.cpu()) for key, latents in zip(keys, encode(pictures), strict=True)]
