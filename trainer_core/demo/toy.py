"""The toy's files and encoders, and the lesson that the demo gives it."""

import itertools
import random
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from torch import Tensor

from ..data.cache import Encoder
from ..files import atomic_write, write_bytes
from ..settings import TOY, Settings
from . import codecs, scenes

MODEL = Path(__file__).with_name("toy.safetensors").resolve()
TEXT_ENCODER = Encoder[str](TOY, "toy text 1", lambda: nullcontext(partial(map, codecs.encode_text)))
VAE = Encoder[Tensor](TOY, "toy vae 1", lambda: nullcontext(partial(map, codecs.encode_pixels)))

PROMPTS = [
    scenes.caption(scenes.SUBJECT, "meadow", "middle"),
    scenes.caption(scenes.SUBJECT, "night", "left"),
    scenes.caption(scenes.SUBJECT, "desert", "right"),
]
LESSON = Settings(
    name="zorbl",
    trigger=scenes.SUBJECT,
    resolution=scenes.SIDE,
    held_out=4,
    model=str(MODEL),
    quantization="qint4",
    text_encoder=TOY,
    vae=TOY,
    preview_prompts="\n".join(PROMPTS),
    steps=300,
    save_every=100,
    learning_rate=3e-3,
    batch_size=2,
)


def draw_photos(folder: Path) -> None:
    """Two captioned pictures of the subject in each place and setting. Files that exist are left alone."""
    rng = random.Random(0)
    for setting, place, take in itertools.product(scenes.SETTINGS, scenes.PLACES, (1, 2)):
        path, jitter = folder / f"{setting}-{place}-{take}.png", scenes.random_jitter(rng)
        if not path.exists():
            write_bytes(path.with_suffix(".txt"), scenes.caption("[trigger]", setting, place).encode())
            with atomic_write(path) as file:
                scenes.draw_scene(scenes.subject, setting, place, jitter, (scenes.SIDE, scenes.SIDE)).save(file, "PNG")
