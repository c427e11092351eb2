"""Count a full-size step's peak memory with no GPU, beside the plan's estimate: python -m benchmarks.account

The real learner runs on tensors that have shapes but no data. That gives the uncompiled step's peak, without the
driver's context, library workspaces or the allocator's rounding.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer_core.bench import PROMPT_TOKENS
from trainer_core.memory.estimate import GIB, Plan, Room, Workload
from trainer_core.memory.parking import Parking
from trainer_core.memory.plan import Planner
from trainer_core.settings import Settings
from trainer_core.train.batches import Batch
from trainer_core.train.learner import Learner
from trainer_core.train.shortcuts import Shortcuts
from trainer_core.weights.architecture import CHANNELS, FAMILIES, PIXELS_PER_TOKEN, Architecture, is_modulation
from trainer_core.weights.formats import GGUF
from trainer_core.weights.frozen import Weight
from trainer_core.weights.random_weights import random_layer
from trainer_core.weights.stored import StoredWeight, imagined_weights
from trainer_core.weights.tensor_files import CPU

CASES = [
    # family, storage, resolution, batch size, cap in GiB, and the rows that the padding is folded into
    ("dev", "qint4", 448, 2, 21),
    ("dev", "qint4", 448, 2, 21, 32),
    ("dev", "qint4", 448, 3, 21),
    ("dev", "qint4", 1024, 1, 21),
    ("dev", "qint4", 1024, 1, 21, 32),
    ("dev", "qint4_g64", 512, 1, 21),
    ("dev", "Q4_K", 512, 1, 21),
    ("dev", "Q3_K", 512, 1, 21),
    ("dev", "qint4", 512, 1, 14),
    ("dev", "qint4", 512, 1, 10.5),
    ("klein-9b", "qint4", 512, 1, 7),
    ("klein-4b", "qint8", 512, 1, 21),
    ("dev", "qint8", 512, 1, 45),
    ("dev", "BF16", 512, 1, 110),
]


class LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.untyped_storage() not in self._seen:
                self._seen.add(storage := tensor.untyped_storage())
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _blank(stored: StoredWeight) -> Weight:
    if stored.format in GGUF:
        return Weight(stored.format, stored.shape, (torch.empty(stored.size, dtype=torch.uint8),))
    return random_layer(stored, CPU)


def planner_for(
    architecture: Architecture, storage: str, resolution: int, batch_size: int, cap: float, stand_ins: int = 0
) -> Planner:
    work = Workload(
        architecture, 16, batch_size, (resolution // PIXELS_PER_TOKEN) ** 2, (PROMPT_TOKENS,) * 2, stand_ins=stand_ins
    )
    stored_as = functools.partial(imagined_weights, architecture)
    return Planner(work, Room(int(cap * GIB), 24 * GIB), [storage], stored_as)


@contextmanager
def dataless_step(planner: Planner, plan: Plan) -> Iterator[tuple[Learner, Batch]]:
    """Use inside a `FakeTensorMode`. The CPU stands for the device, and the meta device for where inputs are parked."""
    work, stored = planner.work, planner.stored_as(plan.storage)
    side, settings = round(work.image_tokens**0.5), Settings(rank=work.rank, batch_size=work.batch_size)
    learner = Learner(
        {layer: _blank(each) for layer, each in stored.items()}, settings, planner, plan, torch.bfloat16, print
    )
    learner.shortcuts = Shortcuts(stand_ins=work.stand_ins)
    latents, noise = torch.randn(2, work.batch_size, CHANNELS, side, side)
    texts = torch.randn(work.batch_size, PROMPT_TOKENS, work.architecture.context, dtype=torch.bfloat16)
    with (
        patch.object(Parking, "_room_for", lambda parking, x: torch.empty_like(x, device="meta")),
        patch.object(Parking, "_copy", lambda parking, source, target: target),
    ):
        t = torch.rand(work.batch_size)
        yield learner, learner.prepared(Batch(latents, noise, t, list(texts), latents[:, :1], t))


def counted_peak(planner: Planner, plan: Plan) -> int:
    """The bytes that would be on the device. What the plan keeps in RAM is taken off."""
    with FakeTensorMode(), LiveBytes() as memory, dataless_step(planner, plan) as (learner, batch):
        moments, memory.peak = 2 * sum(tensor.nbytes for tensor in learner.optimizer.tensors.values()), 0
        learner.backward([batch])
    stored = planner.stored_as(plan.storage)
    streamed = tuple(f"{block}." for block in plan.streamed)
    in_ram = [w for layer, w in stored.items() if is_modulation(layer) or (layer.startswith(streamed) and w.shape[1:])]
    return memory.peak - sum(w.size for w in in_ram) - plan.optimizer_in_ram * moments


if __name__ == "__main__":
    for family, *case in CASES:
        planner = planner_for(FAMILIES[family].architecture, *case)
        plan = planner.choose()
        counted, estimated = counted_peak(planner, plan) / GIB, planner.peak(plan)[0] / GIB
        print(family, *case, f"counted {counted:.2f} estimated {estimated:.2f}.", planner.describe(plan), flush=True)
