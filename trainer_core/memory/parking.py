"""Blocks' inputs that wait in RAM between the forward and the backward pass."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .pinning import try_pin_memory


@dataclass
class _Inputs:
    earlier: "_Inputs | None"
    in_ram: list[Tensor] = field(default_factory=list)
    on_device: dict[int, Tensor] = field(default_factory=dict)


class Parking:
    """For one pass. Given a `copier`, each block's copy runs on that stream, beside another block's computing.

    All device memory belongs to the first stream, which waits for a copy before it uses or frees what that copy
    touches. So the last block to be parked keeps its inputs.
    """

    def __init__(self, device: torch.device, copier: torch.Stream | None) -> None:
        self._device, self._copier, self._streams = device, copier, torch.get_device_module(device)
        self._latest: _Inputs | None = None

    def block(self) -> saved_tensors_hooks:
        """Parks whatever is saved for the backward pass inside this context."""
        if self._latest:
            self._finish_copies()
            self._latest.on_device.clear()
        inputs = self._latest = _Inputs(self._latest)
        return saved_tensors_hooks(lambda x: self._leave(inputs, x.detach()), lambda at: self._come_back(inputs, at))

    def _leave(self, inputs: _Inputs, x: Tensor) -> int:
        index = len(inputs.in_ram)
        inputs.in_ram.append(self._copy(x, self._room_for(x)))
        inputs.on_device[index] = x
        return index

    def _room_for(self, x: Tensor) -> Tensor:
        if self._copier is not None:
            return try_pin_memory(x, self._device)
        return torch.empty_like(x, device="cpu")

    def _come_back(self, inputs: _Inputs, index: int) -> Tensor:
        if inputs.in_ram:
            self._bring(inputs)
            self._finish_copies()
            inputs.in_ram = []
            if self._copier is not None and inputs.earlier:
                self._bring(inputs.earlier)
        return inputs.on_device.pop(index)

    def _bring(self, inputs: _Inputs) -> None:
        if not inputs.on_device:
            for index, x in enumerate(inputs.in_ram):
                inputs.on_device[index] = self._copy(x, torch.empty_like(x, device=self._device))

    def _copy(self, source: Tensor, target: Tensor) -> Tensor:
        if self._copier is not None:
            self._copier.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._copier):
            return target.copy_(source, non_blocking=self._copier is not None)

    def _finish_copies(self) -> None:
        if self._copier is not None:
            self._streams.current_stream().wait_stream(self._copier)
