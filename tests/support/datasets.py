"""Small datasets, and what the trainer makes of them."""

import dataclasses
from pathlib import Path

import numpy as np
from PIL import Image

from trainer_core.data.cache import CachePlan
from trainer_core.data.dataset import scan_dataset
from trainer_core.demo import toy
from trainer_core.weights.base import open_base


def paint(path, size=(96, 64), caption=None, seed=None, **options):
    """Patches of colour that follow from the file's name."""
    rng = np.random.default_rng(list(path.stem.encode()) if seed is None else seed)
    picture = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path


def changed(settings, **changes):
    return dataclasses.replace(settings, **{k: str(v) if isinstance(v, Path) else v for k, v in changes.items()})


def scanned(settings, **changes):
    return scan_dataset(changed(settings, **changes)).require_sound()


def item_of(settings, name, **changes):
    return next(item for item in scanned(settings, **changes).items if item.name == name)


def messages(settings, **changes):
    return "\n".join(problem.message for problem in scan_dataset(changed(settings, **changes)).problems)


def planned(settings, fill=False, **changes):
    settings = changed(settings, **changes)
    plan = CachePlan(settings, scanned(settings), toy.TEXT_ENCODER, toy.VAE)
    if fill:
        plan.fill(open_base(Path(settings.model)))
    return plan


def sample_of(plan, name):
    return next(sample for sample in plan.samples if sample.name == name)
