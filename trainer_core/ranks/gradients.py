"""Add up the ranks' gradients while the backward pass still runs."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge

from ..model.lora_buffers import LoRABuffers
from .link import Link

PARCEL_BYTES = 25 * 2**20


class GradientSum:
    """Each loss is divided by the pictures of the whole step, so the sum over ranks is the average.

    DistributedDataParallel would hang when one rank runs out of memory in mid-pass. Here every rank sends every
    parcel once an attempt, in one order, whatever has happened to it.
    """

    def __init__(self, buffers: LoRABuffers, link: Link) -> None:
        self._buffers = buffers
        self._link = link
        self._parcels: list[range] = []
        """Indices of consecutive tensors. The last tensors come first, as their gradients do."""
        self._sent: list[Any] = []
        stop = len(buffers.tensors)
        for start in reversed(range(stop)):
            byte_count = (buffers.offsets[stop] - buffers.offsets[start]) * buffers.gradients.element_size()
            if byte_count >= PARCEL_BYTES or start == 0:
                self._parcels.append(range(start, stop))
                stop = start

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Around an attempt's last backward pass: a parcel goes as soon as its gradients are whole."""
        pending_indices = set(range(len(self._buffers.tensors)))

        def on_gradient(index: int, *_: object) -> None:
            pending_indices.remove(index)
            while (parcel := self._next()) and pending_indices.isdisjoint(parcel):
                self._send(parcel)

        # A node's hook also runs after a fused block, which adds to `.grad` itself and gives autograd no gradient.
        nodes = [get_gradient_edge(tensor).node for tensor in self._buffers.tensors]
        hooks = [node.register_hook(functools.partial(on_gradient, index)) for index, node in enumerate(nodes)]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def send_the_rest(self) -> None:
        """Zeros, from a rank that had no picture or has failed."""
        while parcel := self._next():
            self._send(parcel)

    def wait(self) -> None:
        sent, self._sent = self._sent, []
        for work in sent:
            self._link.wait(work, in_step=True)

    def _next(self) -> range:
        return self._parcels[len(self._sent)] if len(self._sent) < len(self._parcels) else range(0)

    def _send(self, parcel: range) -> None:
        offsets = self._buffers.offsets
        gradients = self._buffers.gradients[offsets[parcel.start] : offsets[parcel.stop]]
        with self._link.reaching():
            self._sent.append(dist.all_reduce(gradients, async_op=True))
