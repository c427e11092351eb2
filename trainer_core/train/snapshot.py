"""A copy of the training state in RAM, which a thread can write while training goes on."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..memory.pinning import try_pin_memory

SLAB_BYTES = 2**26
"""torch rounds each pinned block up to a power of two, so tensors share blocks of such a size."""
ALIGNMENT = 64


class Snapshot:
    """Its memory is used again at each save: touching fresh RAM costs several times the copy.

    With `overlap` the GPU copies on a second stream, during the next step, whose optimizer waits for the copy's end.
    """

    def __init__(self, device: torch.device, overlap: bool) -> None:
        self._device, self._backend = device, torch.get_device_module(device)
        self._stream = self._backend.Stream() if overlap else None
        self._copies: dict[str, Tensor] = {}
        self._free = torch.empty(0, dtype=torch.uint8)
        self._sources: Mapping[str, Tensor] = {}
        """Held, so that their memory goes to nothing else while the copy runs."""
        self._keys: list[str] = []
        self._copied: Any = None
        self._hook = register_optimizer_step_pre_hook(self._hold_back_the_update)

    def _hold_back_the_update(self, *ignored: object) -> None:
        if self._copied:
            self._copied.wait()  # on the GPU: this thread goes on

    def close(self) -> None:
        self._hook.remove()

    def reserve(self, tensors: Mapping[str, Tensor]) -> None:
        """Make room for those that have none yet. Any thread may do this ahead of `take`."""
        new = {key: x for key, x in tensors.items() if key not in self._copies or self._copies[key].shape != x.shape}
        sizes = {key: x.nbytes + -x.nbytes % ALIGNMENT for key, x in new.items()}
        left = sum(sizes.values())
        for key, tensor in new.items():
            if len(self._free) < sizes[key]:
                self._free = self._slab(max(sizes[key], min(left, SLAB_BYTES)))
            self._copies[key] = self._free[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            self._free, left = self._free[sizes[key] :], left - sizes[key]

    def _slab(self, size: int) -> Tensor:
        slab = torch.empty(size, dtype=torch.uint8)
        if self._stream:
            slab = try_pin_memory(slab, self._device)
        return slab.zero_()  # maps its pages ahead of the first save

    @torch.no_grad()
    def take(self, tensors: Mapping[str, Tensor]) -> None:
        self.reserve(tensors)
        if self._stream:
            self._stream.wait_stream(self._backend.current_stream())
        with self._backend.stream(self._stream):
            for key, tensor in tensors.items():
                self._copies[key].copy_(tensor, non_blocking=bool(self._stream))
            if self._stream:
                self._copied = self._backend.Event()
                self._copied.record()
        self._sources, self._keys = tensors, list(tensors)

    def tensors(self) -> dict[str, Tensor]:
        """What was last taken. It waits for the copy."""
        if self._copied:
            self._copied.synchronize()
        self._sources = {}
        return {key: self._copies[key] for key in self._keys}
