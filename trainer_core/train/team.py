"""Who computes a step. Here it is one process; ranks/ has a team of many."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..data.samples import Sample
from ..memory.estimate import Room
from ..picture_losses import KEY_DIGITS
from ..settings import Settings
from .batches import Batch
from .learner import Learner

PictureLoss = tuple[str, float, float]
"""The start of a training picture's key, its noise level and its loss."""


@dataclass(frozen=True)
class StepFigures:
    loss: float
    grad_norm: float
    tokens: int
    pictures: list[PictureLoss]


class Team:
    rank, size = 0, 1

    def brief(self, settings: Settings, samples: Sequence[Sample]) -> None:
        """Tell the other members what is to be trained."""

    def broadcast_names(self, names: list[str]) -> list[str]:
        """Return rank 0's `names`."""
        return names

    def agree(self, room: Room, storages: Sequence[Sequence[str]]) -> tuple[Room, Sequence[Sequence[str]]]:
        """What every member plans with: the memory, and the lists of storages to try in turn."""
        return room, storages

    def step(self, learner: Learner, batches: Sequence[Batch], step: int) -> StepFigures:
        """`batches` are this member's share. If it raises, no weight has changed."""
        losses, norm = learner.step(batches, step)
        return StepFigures(sum(losses) / len(losses), norm, tokens_of(batches), by_picture(batches, losses))


ALONE = Team()


def tokens_of(batches: Sequence[Batch]) -> int:
    return sum(batch.tokens for batch in batches)


def by_picture(batches: Sequence[Batch], losses: Sequence[float]) -> list[PictureLoss]:
    seen = [
        pair for batch in batches if not batch.preserves for pair in zip(batch.samples, batch.t.tolist(), strict=True)
    ]
    return [
        (sample.latent[:KEY_DIGITS], round(t, 3), float(f"{loss:.4g}"))
        for (sample, t), loss in zip(seen, losses, strict=True)
        if math.isfinite(loss) and not sample.regularisation
    ]
