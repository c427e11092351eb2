"""What the Previewer, the Comparison Grid and Train's previews share: columns of cells, rendered and logged."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..trainer_core.claims import ORPHAN_WAIT_S
from ..trainer_core.data.cache import require_fit
from ..trainer_core.errors import UserError
from ..trainer_core.events import append_event, new_event
from ..trainer_core.previews.cells import Cell, require_within_limits
from ..trainer_core.previews.record import Record, preview_event
from ..trainer_core.previews.series import Series
from ..trainer_core.previews.table import Column, Row, columns_of
from ..trainer_core.progress import Progress, silent, tracked
from ..trainer_core.runs import Run
from ..trainer_core.weights.base import open_base
from .folders import cache_folder
from .model_source import ModelSource, from_file, from_socket
from .renderer import Renderer
from .sockets import Previews
from .trained_model import trained_model


def choose_model(hidden: Any, socket: str, model: Any, previews: Previews, trained: Path | None) -> ModelSource:
    if source := from_socket(hidden, socket, model) or previews.model:
        return source
    if not trained:
        raise UserError("These LoRAs are no run of ours, so their model is unknown. Choose one in Preview Settings.")
    return from_file(trained)


def renderer_for(hidden: Any, model: Any, previews: Previews, series: Sequence[Series]) -> Renderer:
    trained = next(filter(None, map(trained_model, series)), None)
    source = choose_model(hidden, "model", model, previews, trained)
    base = source.base or (open_base(trained) if trained and trained.exists() else None)
    if base:
        require_fit(previews.encoders.text.name, previews.encoders.context, base)
    return Renderer(previews, source, previews.encoders.text, previews.settings.kind_for(base))


class Comparison:
    def __init__(
        self, renderer: Renderer, series: Sequence[Series], words: str, rows: Sequence[Row], no_lora: bool
    ) -> None:
        self.renderer, self.rows = renderer, rows
        # A run that is connected twice, as from two chained Train nodes, is shown once.
        chosen = list({each.path: (one, each) for one in series for each in one.choose(words)}.values())
        require_within_limits((len(chosen) + no_lora) * len(rows), renderer.recipe)
        self.columns = columns_of(chosen, rows, cache_folder() / "cells", no_lora)
        self._runs = {one.run.folder: one.run for one in series if one.run}.values()

    def missing(self, progress: Progress = silent) -> list[Cell]:
        columns = tracked(self.columns, "Reading the checkpoints", progress)
        return self.renderer.missing(cell for column in columns for cell in column.cells)

    def render(self, progress: Progress, logged_in: Run | None = None) -> str:
        """Says what was done. With a run, each column goes into its log as soon as it is whole."""
        missing, unlogged = self.missing(progress), list(self.columns) if logged_in else []
        record = Record(logged_in) if logged_in else None

        def log_whole_columns() -> None:
            for column in [each for each in unlogged if all(self.renderer.path(cell).exists() for cell in each.cells)]:
                assert record
                unlogged.remove(column)
                pictures = [(self.renderer.path(cell), cell.prompt, cell.seed) for cell in column.cells]
                record.add(preview_event(record.run, column.step, False, self.renderer.group, pictures))

        with ExitStack() as stack:
            for run in self._runs if missing else ():
                # Rendering beside a worker is what stalls a card. One whose parent was killed may still be saving.
                stack.enter_context(run.locked("worker", ORPHAN_WAIT_S / 10))
            if missing and logged_in:
                append_event(logged_in.events_path, new_event("phase", phase="render", message="Rendering a preview"))
            rendered = self.renderer.render(missing, progress, log_whole_columns)
        log_whole_columns()
        pictures = {self.renderer.path(cell) for column in self.shown for cell in column.cells}
        cached = f" and took {len(pictures) - rendered} from disk" * (len(pictures) > rendered)
        done = f"Rendered {rendered} picture{'s' * (rendered != 1)}{cached}."
        return "\n".join([*self.renderer.refusals.values(), done])

    @property
    def shown(self) -> list[Column]:
        """The columns whose LoRA fits."""
        return [each for each in self.columns if not any(cell.lora in self.renderer.refusals for cell in each.cells)]

    def require_any_lora(self) -> None:
        if not any(column.checkpoint for column in self.shown):
            raise UserError("\n".join(list(self.renderer.refusals.values())[:8]))
