"""Frozen weights that stay dequantized, or quantized to 8 bits, where the memory plan has room for both forms."""

from collections.abc import Mapping

import torch

from ..weights.architecture import Architecture, block_of
from ..weights.frozen import LARGEST, Weight


class WeightCache:
    def __init__(self, architecture: Architecture, weights: Mapping[str, Weight]) -> None:
        self._blocks = architecture.blocks()
        self._matrices = {layer: weights[layer] for layer in architecture.block_matrices()}
        self._contents: tuple[int, torch.dtype] | None = None

    def fill(self, block_count: int, matmul_dtype: torch.dtype) -> None:
        """Cache the first `block_count` blocks for matmuls in `matmul_dtype`. A repeated call does nothing."""
        if self._contents == (block_count, matmul_dtype):
            return
        self.clear()
        if matmul_dtype in LARGEST:
            # Computing the factors takes a whole bf16 matrix, for which a pass has no room.
            for weight in self._matrices.values():
                weight.get_row_factors(matmul_dtype)
        cached_blocks = set(self._blocks[:block_count])
        for layer, weight in self._matrices.items():
            if block_of(layer) in cached_blocks:
                weight.fill_cache(matmul_dtype)
        self._contents = block_count, matmul_dtype

    def clear(self) -> None:
        self._contents = None
        for weight in self._matrices.values():
            weight.clear_cache()
