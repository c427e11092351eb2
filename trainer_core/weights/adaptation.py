"""The adapters that a run will have, from its settings and its `start_lora`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UserError
from .architecture import Architecture
from .header import Entry
from .lora_files import LoraModule, read_modules
from .lora_names import DOWN, UP
from .selection import chosen_matrices

if TYPE_CHECKING:
    from ..settings import Settings

UNTRAINABLE = "Only a plain LoRA or a LoKr can be trained further"


def get_mix_shape(module: LoraModule) -> tuple[int, int] | None:
    """Return the shape of a LoKr's first factor, or None for any other adapter."""
    entries = module.entries
    if "lokr_w1" in entries:
        return entries["lokr_w1"].shape[0], entries["lokr_w1"].shape[1]
    if "lokr_w1_a" in entries:
        return entries["lokr_w1_a"].shape[0], entries["lokr_w1_b"].shape[1]
    return None


def get_module_rank(module: LoraModule) -> int:
    """Return the rank that represents a LoRA or a LoKr's second factor exactly."""
    if "lokr_w2" in module.entries:
        return min(module.entries["lokr_w2"].shape)
    return module.entries["lokr_w2_b" if "lokr_w2_b" in module.entries else DOWN].shape[0]


def _validate_frozen(path: str, module: LoraModule) -> None:
    if set(module.entries) not in ({DOWN, UP}, {"diff"}):
        raise UserError(
            f"{path} has {', '.join(module.entries)} at {module.target.layer}. Outside the block matrices, start_lora "
            "supports only a plain LoRA or a diff."
        )


def _validate_trainable(path: str, modules: Sequence[LoraModule], factor: int) -> None:
    for module in modules:
        is_lokr = get_mix_shape(module) is not None
        if "dora_scale" in module.entries or not (is_lokr or DOWN in module.entries):
            raise UserError(f"{path} has {', '.join(module.entries)} at {module.target.layer}. {UNTRAINABLE}.")
        if is_lokr and module.target.count > 1:
            raise UserError(f"{path} is a LoKr that is split at {module.target.layer}. Choose another.")
    mix_shapes = {get_mix_shape(module) for module in modules}
    if None in mix_shapes and len(mix_shapes) > 1:
        raise UserError(f"{path} mixes LoRA and LoKr adapters, and a run has one kind. Choose another.")
    if not mix_shapes:
        return
    mix_shape = next(iter(mix_shapes))
    if mix_shape is None:
        fix = "lora" if factor > 1 else None
    elif mix_shapes == {(mix_shape[0], mix_shape[0])}:
        fix = f"lokr and lokr_factor to {mix_shape[0]}" if factor != mix_shape[0] else None
    else:
        fix = "lokr" if factor == 1 else None
    if fix:
        raise UserError(f"{path} is another kind of adapter than this run's. Set adapter to {fix}.")


@dataclass(frozen=True)
class Adaptation:
    matrices: Mapping[str, tuple[int, int]]
    factor: int = 1
    """The side of LoKr's small matrix. 1 is a plain LoRA."""
    start: Mapping[str, Sequence[LoraModule]] = field(default_factory=dict)
    frozen_modules: Sequence[LoraModule] = ()
    """The part of `start_lora` outside the block matrices. It is applied but not trained, and saved with each LoRA."""
    frozen_bytes: Mapping[Entry, bytes] = field(default_factory=dict, repr=False)
    """The tensors of `frozen_modules`, held so that saving does not depend on the `start_lora` file."""

    @classmethod
    def of(cls, settings: "Settings", architecture: Architecture) -> "Adaptation":
        matrices = chosen_matrices(architecture, settings.layers, settings.blocks)
        factor = settings.lokr_factor if settings.adapter == "lokr" else 1
        path = settings.start_lora
        block_matrices = architecture.block_matrices()
        start = defaultdict(list)
        frozen_modules = []
        for module in read_modules(Path(path), architecture) if path else ():
            layer = module.target.layer
            if layer in matrices:
                start[layer].append(module)
            elif layer in block_matrices:
                raise UserError(f"{path} adapts {layer}, which layers and blocks leave out. Set both to all.")
            else:
                _validate_frozen(path, module)
                frozen_modules.append(module)
        _validate_trainable(path, [module for modules in start.values() for module in modules], factor)
        frozen_bytes = {entry: entry.read() for module in frozen_modules for entry in module.entries.values()}
        return cls(matrices, factor, dict(start), frozen_modules, frozen_bytes)

    def rank_of(self, layer: str, rank: int) -> int:
        return max(rank, sum(map(get_module_rank, self.start.get(layer, ()))))

    def get_layer_mix_shape(self, layer: str) -> tuple[int, int]:
        """A layer that starts from a LoKr keeps that LoKr's factorization."""
        start_shape = get_mix_shape(self.start[layer][0]) if layer in self.start else None
        return start_shape or (self.factor, self.factor)

    def weights(self, rank: int) -> int:
        count = 0
        for layer, (outputs, inputs) in self.matrices.items():
            mix_rows, mix_columns = self.get_layer_mix_shape(layer)
            count += self.rank_of(layer, rank) * (outputs // mix_rows + inputs // mix_columns)
        return count
