"""The memory that a way of training takes, from sizes alone. tests/test_plan.py holds it to the real step."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ..weights.adaptation import Adaptation
from ..weights.architecture import HEAD, TEXT_ROWS, Architecture, block_of, folded_rows, is_modulation
from ..weights.formats import FLOATS, GGUF, QINT4_GROUPS
from ..weights.stored import StoredWeight

GIB = 2**30

# What is alive beside the checkpoints, counted in copies of the residual stream.
IN_PRODUCT = 15
"""While the widest matrix is unpacked."""
IN_ATTENTION = 32
"""While a block's attention and MLP are differentiated."""
HELD_PRODUCTS = 10
"""What a single block keeps beside its input so as to repeat no product."""
HELD = 18
"""What a block keeps beside its input when nothing is recomputed."""
FUSED_IN_MATMUL = 18
FUSED_IN_ATTENTION = 25
FUSED_IN_INT32_MATMUL = 31
"""The library's int8 matmul returns int32, which is then converted."""
FUSED_HELD_PRODUCTS = 9
FUSED_HELD = 13
"""The same counts for the fused blocks. A fused double block also saves an input for its MLP."""
GRAPH_POOL_OVERHEAD = 2**27
"""In bytes, beyond the pass's own tensors: the capture stream's library workspaces, and the pool's rounding."""
PROBED = 1.5
"""The probe keeps three gradients in RAM, in bf16."""
SAVED = 1.5
"""The saver keeps a copy of the adapters in RAM, beside one of their state, and makes a LoRA in bf16."""


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    rank: int
    batch_size: int
    image_tokens: int
    """Of the largest picture, with its references."""
    captions: tuple[int, int] = (TEXT_ROWS, TEXT_ROWS)
    """The tokens of the shortest and of the longest."""
    mixed_buckets: bool = False
    stand_ins: int = 0
    eight_bit: bool = False
    adaptation: Adaptation | None = None
    """None is a LoRA on every block matrix."""
    state_copies: float = 2
    """The optimizer's state and the moving average, in copies of the adapters."""
    has_adamw: bool = True
    """Only its moments can wait in RAM."""
    ranks: int = 1
    """So many processes take `batch_size` pictures each."""
    int32_outputs: bool = False
    fused_blocks: bool = False
    cuda_graphs: bool = False
    """Passes are captured as CUDA graphs, unless the plan copies activations or blocks from RAM."""

    @property
    def adapted(self) -> Adaptation:
        return self.adaptation or Adaptation(self.architecture.block_matrices())

    @cached_property
    def adapter_bytes(self) -> int:
        return 4 * self.adapted.weights(self.rank)

    @property
    def text_rows(self) -> int:
        return folded_rows(self.captions[1], self.stand_ins)

    @property
    def mixed_shapes(self) -> bool:
        return self.mixed_buckets or folded_rows(self.captions[0], self.stand_ins) != self.text_rows


@dataclass(frozen=True)
class Room:
    """What a machine has to give, in bytes."""

    vram: int
    ram: int
    shared: bool = False
    """The device's memory is the RAM, so both draw on `ram`."""
    overlap: bool = True
    """Blocks can be copied in while others compute."""
    fused_attention: bool = True
    float_bytes: int = 2


@dataclass(frozen=True)
class Plan:
    """How to train. Only `storage` changes what is learnt."""

    storage: str
    micro_batch: int
    recompute: bool = True
    optimizer_in_ram: bool = False
    parked: int = 0
    """So many of the first blocks' inputs wait in RAM for the backward pass."""
    streamed: tuple[str, ...] = ()
    held: int = 0
    """So many of the last blocks keep enough to repeat no product."""
    unpack_once: bool = False
    """A recomputed single block keeps its larger matrix unpacked until the backward product."""
    cached_weight_block_count: int = 0
    """So many of the first blocks keep their matrices in the form that the matmuls read."""


@dataclass(frozen=True)
class Footprint:
    """What a stored model takes, whatever the plan."""

    blocks: Mapping[str, int]
    on_device: int
    modulation: int
    unpacking: int
    unpacked: int
    operand: int
    """What an 8-bit copy adds to a matrix that needs no unpacking."""
    block_element_counts: Mapping[str, int]
    dequantized_block_bytes: Mapping[str, int]
    """0 for a block that is stored in the compute dtype."""

    @classmethod
    def of(cls, architecture: Architecture, weights: Mapping[str, StoredWeight], float_bytes: int) -> "Footprint":
        matrices = architecture.block_matrices()
        blocks: Counter[str] = Counter()
        element_counts: Counter[str] = Counter()
        dequantized_bytes: Counter[str] = Counter()
        for layer, shape in matrices.items():
            blocks[block_of(layer)] += weights[layer].size
            element_counts[block_of(layer)] += math.prod(shape)
            dequantized_bytes[block_of(layer)] += _unpacked(weights[layer], float_bytes)
        return cls(
            blocks,
            sum(weight.size for layer, weight in weights.items() if not is_modulation(layer)),
            sum(2 * math.prod(weight.shape) for layer, weight in weights.items() if is_modulation(layer)),
            max(_unpacking(weights[layer], float_bytes) for layer in (*matrices, "txt_in")),
            unpacked := _unpacked(widest := weights["single_blocks.0.linear1"], float_bytes),
            0 if unpacked else math.prod(widest.shape),
            element_counts,
            dequantized_bytes,
        )

    def get_weight_cache_bytes(self, block_count: int, eight_bit: bool) -> int:
        blocks = list(self.blocks)[:block_count]
        if eight_bit:  # one layout for each direction
            return 2 * sum(self.block_element_counts[block] for block in blocks)
        return sum(self.dequantized_block_bytes[block] for block in blocks)


def estimate(plan: Plan, work: Workload, model: Footprint, room: Room) -> tuple[int, int]:
    """Peak bytes on the device, and bytes held in RAM."""
    streamed = [model.blocks[block] for block in plan.streamed]
    slots = min(len(streamed), 1 + room.overlap) * max(streamed, default=0)
    weights = model.on_device - sum(streamed) + slots
    weights += model.get_weight_cache_bytes(plan.cached_weight_block_count, work.eight_bit)

    adapters = work.adapter_bytes
    moments_in_ram = 2 * adapters if plan.optimizer_in_ram else 0
    adapter_copies = 2 + work.state_copies  # with the gradients
    if work.fused_blocks:
        adapter_copies += room.float_bytes / 4

    text = plan.micro_batch * work.text_rows * work.architecture.context * 2
    activations, parked = _estimate_activations(plan, work, model, room)
    on_device = weights + int(adapter_copies * adapters) - moments_in_ram + text + activations
    if work.cuda_graphs and not plan.parked and not plan.streamed:
        on_device += GRAPH_POOL_OVERHEAD + text  # the pool holds the activations, and a graph has its own inputs

    copies = int((PROBED + SAVED + work.state_copies) * adapters)
    return on_device, sum(streamed) + moments_in_ram + parked + model.modulation + copies


def _estimate_activations(plan: Plan, work: Workload, model: Footprint, room: Room) -> tuple[int, int]:
    """Return a pass's peak bytes on the device, dequantized weights included, and its bytes in RAM."""
    shape = work.architecture
    tokens = work.image_tokens + work.text_rows
    keys = work.image_tokens + max(work.text_rows, TEXT_ROWS)
    row = plan.micro_batch * shape.width * room.float_bytes
    stream = tokens * row
    scores = 0 if room.fused_attention else plan.micro_batch * shape.width // HEAD * tokens * keys * 4
    kept_matrix = model.unpacked if plan.unpack_once else 0
    inputs_per_double = 1

    if work.fused_blocks:
        inputs_per_double = 2
        added_keys = (keys - tokens) * row
        matrix = 9 * shape.width**2 if work.eight_bit else model.unpacked
        in_matmul = matrix + (FUSED_IN_INT32_MATMUL if work.int32_outputs else FUSED_IN_MATMUL) * stream
        in_attention = FUSED_IN_ATTENTION * stream + 4 * added_keys + 3 * scores + kept_matrix
        whole = FUSED_HELD * stream + 2 * added_keys + scores
        held_single = held_double = FUSED_HELD_PRODUCTS * stream
    else:
        spread = (keys - tokens + (keys if work.stand_ins else 0)) * row
        in_matmul = model.unpacking + (model.operand if work.eight_bit else 0) + IN_PRODUCT * stream
        in_attention = IN_ATTENTION * stream + 2 * spread + 3 * scores + kept_matrix
        whole = held_double = HELD * stream + spread + scores
        held_single = HELD_PRODUCTS * stream

    # The last block's own share is part of `in_matmul` and `in_attention`.
    block_count = len(model.blocks)
    held = (block_count - 1) * whole
    if plan.recompute:
        held = max(0, min(plan.held, shape.singles) - 1) * held_single + max(0, plan.held - shape.singles) * held_double
    input_count = shape.singles + inputs_per_double * shape.doubles
    parked_count = plan.parked + (inputs_per_double - 1) * min(plan.parked, shape.doubles)
    inputs = (input_count - max(0, parked_count - 1)) * stream
    pinned_stream = 2 ** (stream - 1).bit_length() if room.overlap else stream  # torch rounds pinned memory up
    return inputs + held + max(in_matmul, in_attention), parked_count * pinned_stream


def _unpacked(weight: StoredWeight, float_bytes: int) -> int:
    is_ready = weight.format == ("BF16" if float_bytes == 2 else "F32")
    return 0 if is_ready else math.prod(weight.shape) * float_bytes


def _unpacking(weight: StoredWeight, float_bytes: int) -> int:
    """The unpacked matrix, and what its torch decoder holds meanwhile."""
    if weight.format in FLOATS:
        extra = 0.0
    elif group := QINT4_GROUPS.get(weight.format):
        extra = 0.5 + 8 / group
    elif layout := GGUF.get(weight.format):
        extra = 3 if layout.high else (layout.low.bits < 8) + 12 / layout.group
    else:
        extra = 1.5 if weight.format == "nvfp4" else 0.1
    return _unpacked(weight, float_bytes) + int(math.prod(weight.shape) * extra)
