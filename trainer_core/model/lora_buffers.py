"""Flat storage for the adapters' weights and gradients, so that zeroing, casting and updating take a few launches."""

from collections.abc import Iterable

import torch
from torch import Tensor

ALIGNMENT = 64
"""In elements. Kernels vectorize their loads only from aligned addresses. The padding stays zero."""


class LoRABuffers:
    """Makes each of `tensors` a view of `weights`, and its `.grad` a view of `gradients`, for good."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = list(tensors)
        self.offsets = [0]
        for tensor in self.tensors:
            self.offsets.append(self.offsets[-1] + tensor.numel() + -tensor.numel() % ALIGNMENT)
        self.weights = torch.zeros(self.offsets[-1], dtype=self.tensors[0].dtype, device=self.tensors[0].device)
        for tensor, view in zip(self.tensors, self.split(self.weights), strict=True):
            tensor.data = view.copy_(tensor.detach())
        self.gradients = torch.zeros_like(self.weights)
        for tensor, view in zip(self.tensors, self.split(self.gradients), strict=True):
            tensor.grad = view

    def split(self, flat: Tensor) -> list[Tensor]:
        """Return one view for each tensor, of a buffer that is laid out as `weights` is."""
        pairs = zip(self.tensors, self.offsets, strict=False)
        return [flat[offset : offset + tensor.numel()].view(tensor.shape) for tensor, offset in pairs]

    def cast_weights(self, dtype: torch.dtype) -> dict[Tensor, Tensor]:
        """Map each tensor to a copy in `dtype`, with one launch."""
        return dict(zip(self.tensors, self.split(self.weights.to(dtype)), strict=True))
