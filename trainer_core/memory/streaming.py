"""Frozen blocks that live in RAM, and visit the device when they are used."""

from collections.abc import Collection, Mapping
from functools import partial

import psutil
import torch
from torch import Tensor

from ..weights.architecture import Architecture, block_of
from ..weights.frozen import Weight
from .pinning import try_pin_memory

ALIGNMENT = 256
PIECE_BYTES = 2**25
"""torch rounds pinned memory up to a power of two, so a block is pinned in pieces that are one."""
PINNED_SHARE = 0.4
"""Of RAM. Windows refuses to pin more than about half."""


class Streamer:
    """A streamed block's weights are views into a slot on the device, which is filled just before they are read.

    Given a `copier` there are two slots, and the next block is copied on that stream while this one computes.
    Without it there is one slot and one stream, and a copy blocks.
    """

    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Weight],
        device: torch.device,
        copier: torch.Stream | None,
    ) -> None:
        self._device, self._overlap, self._streams = device, copier is not None, torch.get_device_module(device)
        self._copier = copier
        self._weights: dict[str, list[Weight]] = {block: [] for block in architecture.blocks()}
        for layer in architecture.block_matrices():
            self._weights[block_of(layer)].append(weights[layer])
        self._in_ram: dict[str, list[Tensor]] = {}
        self._order: list[str] = []
        self._slots: list[Tensor] = []
        self._held: dict[int, int] = {}
        self._current = -1
        self._pinnable = int(PINNED_SHARE * psutil.virtual_memory().total)

    @property
    def is_active(self) -> bool:
        return bool(self._in_ram)

    def stream(self, blocks: Collection[str]) -> None:
        """Move these blocks to RAM, beside those that are there already."""
        if not (new := set(blocks) - set(self._in_ram)):
            return
        if self._overlap:
            self._streams.synchronize()  # a copy may be under way into a slot that is about to go
        for block in new:
            self._in_ram[block] = self._pack(block)
        self._order = [block for block in self._weights if block in self._in_ram]
        self._slots, self._held, self._current = [], {}, -1
        size = max(sum(map(len, pieces)) for pieces in self._in_ram.values())
        for block in self._order:
            self._point(block, torch.empty(size, dtype=torch.uint8, device="meta"))  # frees the old slots first
        count = min(len(self._order), 1 + self._overlap)
        self._slots = [torch.empty(size, dtype=torch.uint8, device=self._device) for _ in range(count)]
        for position, block in enumerate(self._order):
            self._point(block, self._slots[position % count])
            for weight in self._weights[block]:
                weight.fetch = partial(self._enter, position)

    def _pack(self, block: str) -> list[Tensor]:
        parts = [part.flatten().view(torch.uint8) for weight in self._weights[block] for part in weight.parts]
        flat = torch.empty(sum(_aligned(len(part)) for part in parts), dtype=torch.uint8, device="cpu")
        for room, part in zip(flat.split([_aligned(len(part)) for part in parts]), parts, strict=True):
            room[: len(part)] = part
        self._point(block, flat.to("meta"))
        if self._overlap and self._device.type == "cuda" and len(flat) <= self._pinnable:
            pieces = [try_pin_memory(piece, self._device).copy_(piece) for piece in flat.split(PIECE_BYTES)]
            self._pinnable -= len(pieces) * PIECE_BYTES
            return pieces
        return [flat]

    def _point(self, block: str, flat: Tensor) -> None:
        for weight in self._weights[block]:
            views = []
            for part in weight.parts:
                views.append(flat[: part.nbytes].view(part.dtype).view(part.shape))
                flat = flat[_aligned(part.nbytes) :]
            weight.parts = tuple(views)

    def _enter(self, position: int) -> None:
        if position == self._current:
            return
        forwards = position == 0 or self._current < position < len(self._order) - 1
        self._current = position
        self._fill(position)
        if self._copier is not None:
            self._streams.current_stream().wait_stream(self._copier)
            if len(self._order) > 1:
                self._fill(position + (1 if forwards else -1))

    def _fill(self, position: int) -> None:
        index = position % len(self._slots)
        if self._held.get(index) == position:
            return
        if self._copier is not None:
            self._copier.wait_stream(self._streams.current_stream())  # the slot's last block may still be computing
        with self._streams.stream(self._copier):
            free = self._slots[index]
            for piece in self._in_ram[self._order[position]]:
                free[: len(piece)].copy_(piece, non_blocking=self._overlap)
                free = free[len(piece) :]
        self._held[index] = position


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
