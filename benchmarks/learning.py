"""Whether each shortcut learns what the exact path learns: python -m benchmarks.learning [SEEDS] [STEPS]

The toy takes the demo's lesson from each seed, with no probe. A way passes if its held-out loss, averaged over the
seeds, lies between the exact path's best and worst seed. The last two ways are broken on purpose, and should not.
"""

import dataclasses
import statistics
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from trainer_core.data.cache import CachePlan
from trainer_core.data.dataset import scan_dataset
from trainer_core.demo import toy
from trainer_core.model import folding, products
from trainer_core.model.positions import Fold
from trainer_core.runs import Run
from trainer_core.train.batches import held_out_batches, training_batches
from trainer_core.train.channel import Channel
from trainer_core.train.schedule import Schedule
from trainer_core.train.setup import set_up
from trainer_core.train.shortcuts import EXACT, STAND_INS, Shortcuts
from trainer_core.weights.base import open_base

FOLDED = Shortcuts(stand_ins=STAND_INS[0])


@contextmanager
def misplaced_words() -> Iterator[None]:
    """The fold forgets the padding, and spreads the words over all positions."""

    def fold(words: int, stand_ins: int, rows: int, device: torch.device) -> Fold:
        return Fold(torch.arange(rows), rows - words + torch.arange(512) * words // 512)

    with patch.object(folding, "_fold", fold):
        yield


@contextmanager
def three_bits() -> Iterator[None]:
    """Activations and gradients keep three of their eight bits."""
    whole = products.to_eight_bits

    def coarse(values: Tensor, dtype: torch.dtype) -> Tensor:
        return whole((values / 42).round() * 42, dtype)

    with patch.object(products, "to_eight_bits", coarse):
        yield


WAYS: dict[str, tuple[Shortcuts, Callable[[], AbstractContextManager[None]]]] = {
    "exact": (EXACT, nullcontext),
    "folded": (FOLDED, nullcontext),
    "fp8": (Shortcuts("fp8"), nullcontext),
    "int8": (Shortcuts("int8"), nullcontext),
    "folded fp8": (Shortcuts("fp8", FOLDED.stand_ins), nullcontext),
    "folded int8": (Shortcuts("int8", FOLDED.stand_ins), nullcontext),
    "broken fold": (FOLDED, misplaced_words),
    "broken int8": (Shortcuts("int8", FOLDED.stand_ins), three_bits),
}


def held_out_losses(folder: Path, way: str, seeds: int, steps: int, batch_size: int) -> list[float]:
    """`folder` keeps the photos and the cache from one call to the next."""
    paths = {"dataset": str(folder / "photos"), "cache_dir": str(folder / "cache")}
    lesson, base = dataclasses.replace(toy.LESSON, **paths, batch_size=batch_size), open_base(toy.MODEL)
    toy.draw_photos(folder / "photos")
    plan = CachePlan(lesson, scan_dataset(lesson), toy.TEXT_ENCODER, toy.VAE)
    plan.fill(base)
    trained, held_out = ([sample for sample in plan.samples if sample.held_out == kind] for kind in (False, True))
    channel, (shortcuts, fault), losses = Channel(Run(folder), threading.Event(), lambda event: None), WAYS[way], []
    for seed in range(seeds):
        learner = set_up(base, dataclasses.replace(lesson, seed=seed), plan.samples, channel)
        learner.take(shortcuts)
        schedule = Schedule(trained, batch_size, seed)
        with fault():
            for step in range(1, steps + 1):
                learner.step(list(map(learner.prepared, training_batches(learner.settings, schedule, step))), step)
        if learner.shortcuts != shortcuts:
            raise RuntimeError(f"{way} failed, and training went on without it.")
        losses.append(learner.mean_loss(held_out_batches(plan.folder, held_out)))
    return losses


def learns_alike(losses: Sequence[float], exact: Sequence[float]) -> bool:
    return min(exact) <= statistics.fmean(losses) <= max(exact)


if __name__ == "__main__":
    seeds, steps = map(int, [*sys.argv[1:], *["5", "300"][len(sys.argv) - 1 :]])
    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        for name in WAYS:
            found = results[name] = held_out_losses(Path(temporary), name, seeds, steps, toy.LESSON.batch_size)
            verdict = "passes" if learns_alike(found, results["exact"]) else "fails"
            print(f"{name}: {statistics.fmean(found):.4f}, {min(found):.4f} to {max(found):.4f}, {verdict}", flush=True)
