"""A cell is one picture of one checkpoint. Its file is named by everything that decides its pixels."""

import dataclasses
import functools
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ..errors import UserError
from ..files import atomic_write, content_hash, digest
from ..weights.header import read_header
from ..weights.lora_scale import METADATA_KEY, PEFT_CONFIG_NAME, PEFT_WEIGHTS_NAME
from .settings import Recipe

CELL_VERSION = 1
MAX_CELLS, MAX_PIXELS = 1024, 2**28
"""ComfyUI passes pictures in float32, so these pixels are 3 GiB."""


@dataclass(frozen=True)
class Cell:
    lora: Path | None
    strength: float
    prompt: str
    seed: int
    folder: Path
    step: int | None = None


def _get_lora_identity(path: Path) -> str:
    """Version 0.2 ignored an alpha outside the tensors, so the cells of such a file need other names."""
    file_hash = content_hash(path)
    config_path = path.with_name(PEFT_CONFIG_NAME)
    if path.name == PEFT_WEIGHTS_NAME and config_path.is_file():
        return digest(file_hash, content_hash(config_path))
    return digest(file_hash, METADATA_KEY) if _has_peft_metadata(path, file_hash) else file_hash


@functools.lru_cache(maxsize=4096)
def _has_peft_metadata(path: Path, file_hash: str) -> bool:
    with suppress(UserError):  # a damaged file is reported when it is applied
        return METADATA_KEY in read_header(path).metadata
    return False


def cell_path(cell: Cell, recipe: Recipe, renderer: str) -> Path:
    """`renderer` stands for the model, the encoders, the references and the machine."""
    lora = (_get_lora_identity(cell.lora), cell.strength) if cell.lora else None
    key = digest(CELL_VERSION, renderer, dataclasses.asdict(recipe), lora, cell.prompt, cell.seed)
    return cell.folder / (f"{key}.png" if cell.step is None else f"{cell.step:06d}-{key[:20]}.png")


def require_within_limits(count: int, recipe: Recipe) -> None:
    if count > (most := min(MAX_CELLS, MAX_PIXELS // (recipe.width * recipe.height))):
        raise UserError(
            f"That is {count} pictures, and at {recipe.width}x{recipe.height} the limit is {most}. "
            "Choose fewer checkpoints, prompts, seeds or strengths."
        )


def is_rendered(path: Path) -> bool:
    try:
        with Image.open(path) as picture:
            picture.verify()
    except (OSError, SyntaxError):  # Pillow's name for a bad checksum
        return False
    return True


def save_picture(path: Path, picture: Image.Image) -> None:
    with atomic_write(path) as file:
        picture.save(file, "PNG", compress_level=1)


def load_cell(path: Path) -> Image.Image:
    with Image.open(path) as picture:
        return picture.convert("RGB")
