"""What the Train node asks of its worker: when to make way for a preview, and how to draw a quick one."""

import dataclasses
import json
from dataclasses import dataclass

from ..files import write_bytes
from ..runs import Run
from .settings import PreviewSettings, Recipe

ORDER_VERSION = 1


@dataclass(frozen=True)
class Order:
    settings: PreviewSettings
    recipe: Recipe
    """Of the quick previews, like all below."""
    sigmas: list[float]
    """From ComfyUI's scheduler."""
    prompts: list[str]
    """Keys of cache entries."""
    negative: str | None
    references: list[str]


def place_order(run: Run, order: Order) -> None:
    write_bytes(run.order_path, json.dumps({"format_version": ORDER_VERSION, **dataclasses.asdict(order)}).encode())


def read_order(run: Run) -> Order | None:
    if not run.order_path.is_file():
        return None
    fields = json.loads(run.order_path.read_bytes())
    if fields.pop("format_version") != ORDER_VERSION:  # the pack was updated while ComfyUI ran
        return None
    return Order(**fields | {"settings": PreviewSettings(**fields["settings"]), "recipe": Recipe(**fields["recipe"])})
