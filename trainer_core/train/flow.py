"""Flow matching: which noise levels to train on, the loss, and the way back from noise. t = 1 is pure noise."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

Velocity = Callable[[Tensor, Tensor], Tensor]
"""The model's prediction for noisy latents at noise levels t."""


def noise_level(normal: Tensor, tokens: int, kind: str = "shifted", low: float = 0, high: float = 1) -> Tensor:
    """The level at the same quantile as `normal`, of a distribution cut to `low` and `high`.

    The shifted ones are noisier for larger pictures: mu runs from 0.5 at 256 tokens to 1.15 at 4096.
    """
    growth = (1.15 - 0.5) * (tokens - 256) / (4096 - 256)
    if (kind, low, high) == ("shifted", 0, 1):
        return torch.sigmoid(normal + 0.5 + growth)
    mu, is_uniform = (0.5 + growth) * kind.startswith("shifted"), kind.endswith("uniform")
    share_below, inverse = (torch.sigmoid, torch.logit) if is_uniform else (torch.special.ndtr, torch.special.ndtri)
    first, last = share_below(torch.tensor([low, high], dtype=torch.float64).logit() - mu)
    return (
        torch.sigmoid(inverse(torch.lerp(first, last, torch.special.ndtr(normal.double()))) + mu)
        .float()
        .clamp(low, high)
    )


def flow_losses(
    velocity: Velocity,
    latents: Tensor,
    noise: Tensor,
    t: Tensor,
    masks: Tensor | float = 1,
    teacher: Velocity | None = None,
) -> Tensor:
    """Each picture's mean squared error of the velocity: from the true one, or from a teacher's."""
    noisy = torch.lerp(latents, noise, t.view(-1, 1, 1, 1))
    with torch.no_grad():
        target = teacher(noisy, t).float() if teacher else noise - latents
    return ((velocity(noisy, t).float() - target).square() * masks).flatten(1).mean(1)


@torch.no_grad()
def follow(velocity: Velocity, x: Tensor, levels: Tensor) -> Tensor:
    """Euler steps from each noise level to the next."""
    for t, following in pairwise(levels):
        x = x + (following - t) * velocity(x, t.expand(len(x))).float()
    return x


def denoise(velocity: Velocity, noise: Tensor, steps: int) -> Tensor:
    """From pure noise to latents."""
    return follow(velocity, noise, noise_level(torch.linspace(1, 0, steps + 1).logit(), noise[0, 0].numel()))
