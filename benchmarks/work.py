"""Count a full-size step's arithmetic and memory traffic with no GPU: python -m benchmarks.work [--profile]

It is the step without Triton or compiling, on tensors that have shapes but no data. An operation counts as reading each
input and writing each result once, so caches are left out. Large products and attention count as arithmetic alone.
"""

import sys
from collections import Counter
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer_core.memory.estimate import Plan
from trainer_core.model.by_hand import BY_HAND
from trainer_core.model.regions import EAGER
from trainer_core.weights.architecture import FAMILIES
from trainer_core.weights.frozen import Weight

from .account import dataless_step, planner_for

LARGE = 128
"""A product whose every side is this long is bound by arithmetic, not by memory."""
FREE = ("empty", "new_empty", "_unsafe_view", "_scaled_dot_product")


class Work(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops, self.bytes, self.label = 0, Counter[str](), ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__.split(".")[0]
        if name in ("mm", "addmm", "addmm_") and min(*result.shape, args[-1].shape[0]) >= LARGE:
            self.flops += 2 * result.numel() * args[-1].shape[0]
            self.bytes[name] += (name != "mm") * result.nbytes
        elif not func.is_view and not name.startswith(FREE) and func.namespace == "aten":
            read = args[1:] if name in ("copy_", "fill_", "zero_") else args
            tensors = [x for x in tree_leaves((read, result)) if isinstance(x, Tensor)]
            self.bytes[self.label or name] += sum(map(_footprint, tensors))
        return result


def _footprint(x: Tensor) -> int:
    """An axis that is only broadcast is read once."""
    return (
        x.element_size() * torch.Size(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride).numel()
    )


def count(resolution: int, batch_size: int, stand_ins: int, plain: bool) -> Work:
    """`plain` is autograd's own backward pass, with every block recomputed and every product unpacking for itself."""
    planner = planner_for(FAMILIES["dev"].architecture, "qint4", resolution, batch_size, 21, stand_ins)
    work, unpack = Work(), Weight.unpack

    def labelled_unpack(weight: Weight, dtype: torch.dtype) -> Tensor:
        work.label = "unpacking"
        matrix, work.label = unpack(weight, dtype), ""
        return matrix

    plan = Plan("qint4", batch_size) if plain else planner.choose()
    with FakeTensorMode(), dataless_step(planner, plan) as (learner, batch):
        learner.regions = EAGER if plain else BY_HAND
        with work, patch.object(Weight, "unpack", labelled_unpack):
            learner.backward([batch])
    return work


if __name__ == "__main__":
    for case in [(448, 2, 0, True), (448, 2, 0, False), (448, 2, 32, False), (1024, 1, 32, False)]:
        work = count(*case)
        unpacking = work.bytes.pop("unpacking")
        label = "{} px, batch {}, {} stand-ins".format(*case) + ", plain" * case[3]
        print(f"{label}: {work.flops / 1e12:.0f} TFLOP in products,", end=" ")
        print(f"{unpacking / 1e9:.0f} GB unpacking, {work.bytes.total() / 1e9:.0f} GB else", flush=True)
        for name, size in work.bytes.most_common(12 * ("--profile" in sys.argv)):
            print(f"{size / 1e9:8.1f} GB {name}")
