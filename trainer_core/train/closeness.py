"""How close a shortcut's gradient is to the exact one."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .shortcuts import Shortcuts

EIGHT_BIT_COSINE, FOLDING_COSINE = 0.95, 0.99
LAYER_LENIENCY = 4
"""A single matrix may fall this many times as far short of 1 as the whole gradient may."""
LARGEST_NORM_RATIO = 1.5


@dataclass(frozen=True)
class Closeness:
    """AdamW scales every weight's step alike, so a matrix with a small gradient matters as much as any other."""

    cosine: float
    least_cosine: float
    """Of any one adapter matrix."""
    norm_ratio: float
    """The most by which a matrix's gradient is too long or too short."""

    @classmethod
    def between(cls, gradients: Iterable[Tensor], exact: Iterable[Tensor]) -> "Closeness":
        pairs = (torch.stack([a, b.to(a.device).to(a.dtype)]).flatten(1) for a, b in zip(gradients, exact, strict=True))
        grams = torch.stack([pair @ pair.T for pair in pairs]).cpu().double()
        # Two gradients of zero agree. One of zero, or one that is not finite, gives NaN, which fails every bar.
        grams = torch.cat([grams.sum(0, keepdim=True), grams[grams.flatten(1).any(1)]])
        ours, theirs = grams[:, 0, 0].sqrt(), grams[:, 1, 1].sqrt()
        cosines, ratios = grams[:, 0, 1] / (ours * theirs), torch.maximum(ours / theirs, theirs / ours)
        return cls(cosines[0].item(), cosines.min().item(), ratios.max().item())

    def worst(self, other: "Closeness") -> "Closeness":
        cosines = min(self.cosine, other.cosine), min(self.least_cosine, other.least_cosine)
        return Closeness(*cosines, max(self.norm_ratio, other.norm_ratio))

    def suffices_for(self, shortcuts: Shortcuts) -> bool:
        bar = EIGHT_BIT_COSINE if shortcuts.eight_bit else FOLDING_COSINE
        layers_agree = self.least_cosine >= 1 - LAYER_LENIENCY * (1 - bar) and self.norm_ratio <= LARGEST_NORM_RATIO
        return self.cosine >= bar and layers_agree

    def __str__(self) -> str:
        return f"cosine {self.cosine:.4f}, worst matrix {self.least_cosine:.4f}, norms within {self.norm_ratio - 1:.0%}"
