"""Compare the fused Triton blocks with their torch implementation, on the run's device, weights and batch."""

import dataclasses
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ..model.adapters import new_adapters, trained_tensors
from ..model.by_hand import BY_HAND
from ..model.lora_buffers import LoRABuffers
from ..model.products import Product
from ..model.transformer import Method, Transformer
from ..weights.adaptation import Adaptation
from .batches import generator
from .closeness import Closeness
from .shortcuts import Shortcuts

LORA_OUTPUT_FRACTION = 0.3
"""The random adapters change each layer's output by about this much, so that a wrong LoRA update is visible."""
MAX_TIME_RATIO = 1.5
"""Triton generates very slow code for some GPUs. The margin is for the noise in a few short passes."""
MAX_TIMING_ROUND_COUNT = 5


def verify_fused_blocks(
    model: Transformer,
    rank: int,
    shortcuts: Shortcuts,
    product: Product,
    compute_loss: Callable[[Transformer, Method], Tensor],
    on_activity_change: Callable[[bool], None],
) -> None:
    """Raise if the fused blocks are wrong or much slower, on a model made of `model`'s first blocks.

    `on_activity_change` brackets the fused blocks' first pass, so that a crash can be attributed to them.
    """
    architecture = dataclasses.replace(model.architecture, doubles=1, singles=min(2, model.architecture.singles))
    matrices = architecture.block_matrices()
    if len(model.adapters) < len(model.architecture.block_matrices()):
        # Layers without an adapter use other kernels.
        matrices = {layer: shape for layer, shape in matrices.items() if not layer.startswith("single_blocks.0")}
    rng = generator("fused block check")
    adapters = new_adapters(Adaptation(matrices), rank, rank, rng, model.device)
    for adapter in adapters.values():
        adapter.up.data.copy_(LORA_OUTPUT_FRACTION * math.sqrt(3 / rank) * torch.randn(adapter.up.shape, generator=rng))
    buffers = LoRABuffers(trained_tensors(adapters).values())
    short_model = Transformer(architecture, model.weights, adapters, model.dtype)

    reference_method = Method(BY_HAND, product)
    fused_method = Method(product=product, compute_weights=buffers.cast_weights(model.dtype))

    def run_pass(method: Method) -> float:
        """Leave the gradient in `buffers`, and return the seconds that the pass took."""
        buffers.gradients.zero_()
        start_time = time.perf_counter()
        compute_loss(short_model, method).sum().backward()
        torch.get_device_module(model.device).synchronize()
        return time.perf_counter() - start_time

    run_pass(reference_method)
    expected = buffers.gradients.clone()
    on_activity_change(True)
    try:
        run_pass(fused_method)
    except Exception:
        torch.get_device_module(model.device).synchronize()  # raises if a kernel has faulted
        on_activity_change(False)
        raise
    on_activity_change(False)
    closeness = Closeness.between(buffers.split(buffers.gradients), buffers.split(expected))
    if not closeness.suffices_for(shortcuts):
        raise RuntimeError(f"The fused blocks' gradient differs from the reference's: {closeness}.")

    for _ in range(MAX_TIMING_ROUND_COUNT):
        time_ratio = run_pass(fused_method) / run_pass(reference_method)
        if time_ratio <= MAX_TIME_RATIO:
            return
    raise RuntimeError(f"The fused blocks take {time_ratio:.1f} times as long as the reference on this device.")
