"""Time a LoRA step of ai-toolkit's own FLUX.2 model and quantized layers, from a checkout, on random weights.

The loop is ours: rank 16 on every block's linear layers with float32 adapters as ai-toolkit computes them, gradient
clipping and fused AdamW. The peer loads no data and writes no log.
"""

import copy
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer_core.memory.estimate import GIB
from trainer_core.model.positions import token_positions
from trainer_core.train.clock import WARM_UP_STEPS
from trainer_core.weights.architecture import CHANNELS, PIXELS_PER_TOKEN, TEXT_ROWS

RANK = 16
MODEL_SOURCE = "extensions_built_in/diffusion_models/flux2/src"
PARAMETER_CLASSES = {"dev": "Flux2Params", "klein-4b": "Klein4BParams"}


class PeerConfig(NamedTuple):
    family: str
    quantization: str | None
    resolution: int
    batch_size: int
    uses_checkpointing: bool = True
    is_compiled: bool = True


class LoRALinear(nn.Module):
    def __init__(self, base: nn.Module, input_width: int, output_width: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(input_width, RANK, bias=False)
        self.up = nn.Linear(RANK, output_width, bias=False)
        nn.init.normal_(self.up.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        output = self.base(x)
        return output + self.up(self.down(x.float())).to(output.dtype)


def import_peer(checkout: Path) -> tuple[Any, Any]:
    """Return ai-toolkit's model and quantization modules, without the dependencies of the rest of its package."""
    package = ModuleType("toolkit")
    package.__path__ = [str(checkout / "toolkit")]
    sys.modules["toolkit"] = package
    sys.modules["toolkit.print"] = SimpleNamespace(print_acc=print)
    sys.path.insert(0, str(checkout / MODEL_SOURCE))
    return importlib.import_module("model"), importlib.import_module("toolkit.util.ostris_quant")


def replicate_block(block: nn.Module, block_count: int, quantize: Callable[[nn.Linear], None]) -> nn.ModuleList:
    for name, layer in list(block.named_modules()):
        if type(layer) is nn.Linear:
            quantize(layer)
            block.set_submodule(name, LoRALinear(layer, layer.in_features, layer.out_features))
    return nn.ModuleList(copy.deepcopy(block) for _ in range(block_count))


def build_model(checkout: Path, config: PeerConfig, block_counts: tuple[int, int] | None) -> tuple[nn.Module, int]:
    """Return the model and its text embedding width. One block of each type is initialized and then copied."""
    model_module, quantization_module = import_peer(checkout)

    def quantize(layer: nn.Linear) -> None:
        if config.quantization:
            quantizer = quantization_module.get_ostris_quantizer(config.quantization)
            if not quantization_module.convert_linear_to_ostris(layer, quantizer):
                raise RuntimeError(f"ai-toolkit did not convert {layer} to {config.quantization}.")

    parameter_class = getattr(model_module, PARAMETER_CLASSES[config.family])
    full_size = parameter_class()
    double_count, single_count = block_counts or (full_size.depth, full_size.depth_single_blocks)
    model = model_module.Flux2(parameter_class(depth=1, depth_single_blocks=1)).bfloat16().requires_grad_(False)
    model.double_blocks = replicate_block(model.double_blocks[0], double_count, quantize)
    model.single_blocks = replicate_block(model.single_blocks[0], single_count, quantize)
    if config.uses_checkpointing:
        model.enable_gradient_checkpointing()
    if config.is_compiled:
        torch._dynamo.config.cache_size_limit = 256
        for block in [*model.double_blocks, *model.single_blocks]:
            block.compile(dynamic=False)
    return model, full_size.context_in_dim


def measure_peer(
    checkout: Path, config: PeerConfig, step_count: int, block_counts: tuple[int, int] | None = None
) -> dict[str, float]:
    """Return the median seconds of a step, and the peak of allocated VRAM."""
    grid_size = config.resolution // PIXELS_PER_TOKEN
    with torch.device("cuda") as device:
        model, text_width = build_model(checkout, config, block_counts)
        latents, target = torch.randn(2, config.batch_size, grid_size**2, CHANNELS, dtype=torch.bfloat16)
        text = torch.randn(config.batch_size, TEXT_ROWS, text_width, dtype=torch.bfloat16)
        timesteps = torch.rand(config.batch_size, dtype=torch.bfloat16)
    positions = token_positions(TEXT_ROWS, [(grid_size, grid_size)], device).float().repeat(config.batch_size, 1, 1)
    text_positions, image_positions = positions.split([TEXT_ROWS, grid_size**2], 1)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=0.0, fused=True)

    durations = []
    for step in range(WARM_UP_STEPS + step_count):
        if step == WARM_UP_STEPS:
            torch.cuda.reset_peak_memory_stats()
        start_time = time.perf_counter()
        optimizer.zero_grad()
        prediction = model(latents, image_positions, timesteps, text, text_positions, torch.ones_like(timesteps))
        F.mse_loss(prediction.float(), target.float()).backward()
        grad_norm = nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        if not 0 < grad_norm.item() < torch.inf:
            raise RuntimeError(f"The peer's gradient norm is {grad_norm.item()} at step {step}.")
        durations.append(time.perf_counter() - start_time)
    peak_gib = round(torch.cuda.max_memory_allocated() / GIB, 2)
    return {"step_s": statistics.median(durations[WARM_UP_STEPS:]), "peak_gib": peak_gib}
