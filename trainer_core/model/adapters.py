"""Making LoRA and LoKr adapters, and their names in a LoRA file."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ..weights.adaptation import Adaptation, get_module_rank
from ..weights.architecture import Architecture
from ..weights.formats import FLOATS
from ..weights.frozen import Weight
from ..weights.lora_files import LoraModule
from ..weights.lora_names import DOWN, UP
from ..weights.lora_reader import read_module_tensors, validate_checksum
from ..weights.tensor_files import DTYPES
from .linear import Adapter

LORA_KEYS = "diffusion_model.{}.lora_A.weight", "diffusion_model.{}.lora_B.weight"
LOKR_KEYS = "diffusion_model.{}.lokr_w2_b", "diffusion_model.{}.lokr_w2_a", "diffusion_model.{}.lokr_w1"


def new_adapters(
    adaptation: Adaptation, rank: int, alpha: float, generator: torch.Generator, device: torch.device
) -> dict[str, Adapter]:
    """Started as peft starts them, so that learning rates carry over."""

    def drawn(rows: int, inputs: int) -> Tensor:
        return torch.empty(rows, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)

    start_paths = {entry.path for modules in adaptation.start.values() for entry in modules[0].entries.values()}
    for path in start_paths:
        validate_checksum(path)
    adapters = {}
    for layer, (outputs, inputs) in adaptation.matrices.items():
        layer_rank = adaptation.rank_of(layer, rank)
        mix_rows, mix_columns = adaptation.get_layer_mix_shape(layer)
        down = drawn(layer_rank, inputs // mix_columns)
        up = torch.zeros(outputs // mix_rows, layer_rank)
        adapter = Adapter(down, up, alpha / rank, drawn(mix_rows, mix_columns) if adaptation.factor > 1 else None)
        _start_from(adapter, adaptation.start.get(layer, ()))
        adapters[layer] = changed(adapter, lambda x: x.to(device).requires_grad_())
    return adapters


def _get_low_rank_factors(tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return `down` and `up`. A LoKr's full second factor is paired with an identity matrix."""
    if DOWN in tensors:
        return tensors[DOWN], tensors[UP]
    if "lokr_w2_b" in tensors:
        return tensors["lokr_w2_b"], tensors["lokr_w2_a"]
    full = tensors["lokr_w2"]
    row_count, column_count = full.shape
    return (torch.eye(column_count), full) if column_count <= row_count else (full, torch.eye(row_count))


def _start_from(adapter: Adapter, modules: Sequence[LoraModule]) -> None:
    """Give each module ranks of its own, at the scale that its file records. Ranks left over start as usual."""
    first_rank = 0
    for module in modules:
        ranks = slice(first_rank, first_rank + get_module_rank(module))
        first_rank = ranks.stop
        tensors = {role: tensor.float() for role, tensor in read_module_tensors(module).items()}
        down, up = _get_low_rank_factors(tensors)
        adapter.down[ranks] = down
        adapter.up[module.target.get_rows(len(adapter.up)), ranks] = up * (module.scale / adapter.scale)
        if adapter.mix is not None:
            adapter.mix.copy_(
                tensors["lokr_w1"] if "lokr_w1" in tensors else tensors["lokr_w1_a"] @ tensors["lokr_w1_b"]
            )


def build_frozen_tensors(adaptation: Adaptation) -> dict[str, Tensor]:
    """Return the untrained part of `start_lora`, with the keys and dtype of this trainer's LoRA files."""
    tensors = {}
    for module in adaptation.frozen_modules:
        for role, entry in module.entries.items():
            content = bytearray(adaptation.frozen_bytes[entry])
            tensor = torch.frombuffer(content, dtype=DTYPES[entry.kind]).view(entry.shape).float()
            if role != DOWN:
                tensor = tensor * module.scale
                if module.target.is_swapped:
                    tensor = tensor.roll(len(tensor) // 2, 0)
            tensors[f"diffusion_model.{module.target.layer}.{role}"] = tensor.bfloat16()
    return tensors


def merge_frozen_tensors(weights: Mapping[str, Weight], adaptation: Adaptation) -> dict[str, Weight]:
    """Return `weights` with the untrained part of `start_lora` added to the layers outside the block matrices."""
    for module in adaptation.frozen_modules:
        read_module_tensors(module)  # rejects NaN and infinity
    tensors = build_frozen_tensors(adaptation)
    merged = dict(weights)
    for layer, weight in weights.items():
        down, up, diff = (tensors.get(f"diffusion_model.{layer}.{role}") for role in (DOWN, UP, "diff"))
        if down is not None and up is not None:
            delta = up.float() @ down.float()
        elif diff is not None:
            delta = diff.float()
        else:
            continue
        dtype = weight.parts[0].dtype if weight.format in FLOATS else torch.bfloat16
        base = weight.unpack(dtype)
        merged[layer] = Weight.plain(delta.add_(base.cpu()).to(base.device, dtype))
    return merged


def changed(adapter: Adapter, change: Callable[[Tensor], Tensor]) -> Adapter:
    down, up, *mix = map(change, adapter.tensors)
    return Adapter(down, up, adapter.scale, *mix)


def trained_tensors(adapters: Mapping[str, Adapter]) -> dict[str, Tensor]:
    return {
        key.format(layer): tensor
        for layer, adapter in adapters.items()
        for key, tensor in zip(LORA_KEYS if adapter.mix is None else LOKR_KEYS, adapter.tensors, strict=True)
    }


def to_lora(adapters: Mapping[str, Adapter]) -> dict[str, Tensor]:
    """A LoRA file's tensors. Alpha over rank is folded into B, since not every loader reads an alpha."""
    on_cpu = {layer: changed(adapter, lambda x: x.detach().cpu()) for layer, adapter in adapters.items()}
    folded = {layer: Adapter(a.down, a.up * a.scale, 1, a.mix) for layer, a in on_cpu.items()}
    return {key: tensor.bfloat16() for key, tensor in trained_tensors(folded).items()}


def from_lora(architecture: Architecture, lora: Mapping[str, Tensor]) -> dict[str, Adapter]:
    """The adapters in one of our own files."""
    adapters = {}
    for layer in architecture.block_matrices():
        if tensors := [lora[name] for key in (*LORA_KEYS, *LOKR_KEYS) if (name := key.format(layer)) in lora]:
            adapters[layer] = Adapter(tensors[0], tensors[1], 1, *tensors[2:])
    return adapters
