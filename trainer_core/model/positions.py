"""Where each token is, as ComfyUI numbers them, and the sinusoids that tell the model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..weights.architecture import HEAD, TEXT_ROWS, TIME_FEATURES

THETA = 2000
REFERENCE_SPACING = 10


class Fold(NamedTuple):
    """Text that has fewer rows than positions."""

    positions: Tensor
    """[batch, rows]: where in the padded text each row is."""
    owners: Tensor
    """[batch, 512]: the row that stands for each position."""


class Places(NamedTuple):
    """The cosine and sine by which each query and each key is rotated: [batch or 1, tokens, HEAD / 2, 2]."""

    queries: Tensor
    keys: Tensor
    spread: Tensor | None
    """[batch, 512, rows]: copies folded text to its positions."""


def pad_text(rows: Tensor, length: int = TEXT_ROWS) -> Tensor:
    """Put zero rows in front of a short caption, as ComfyUI does. klein's arrive padded, and none is ever cut."""
    return F.pad(rows, (0, 0, max(0, length - rows.shape[-2]), 0))


def token_positions(text_rows: int, grids: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """(picture, row, column, text index) of the text, then of the picture, then of each reference picture.

    Text shorter than the full padding counts as its last rows.
    """
    end = max(TEXT_ROWS, text_rows)
    parts = [F.pad(torch.arange(end - text_rows, end, device=device)[:, None], (3, 0))]
    for index, (height, width) in enumerate(grids):
        cells = torch.cartesian_prod(torch.arange(height, device=device), torch.arange(width, device=device))
        parts.append(F.pad(F.pad(cells, (1, 0), value=index * REFERENCE_SPACING), (0, 1)))
    return torch.cat(parts)


def rotary_angles(positions: Tensor) -> Tensor:
    pairs = HEAD // 2 // positions.shape[-1]
    frequencies = THETA ** -(torch.arange(pairs, device=positions.device) / pairs)
    angles: Tensor = positions[None, :, :, None] * frequencies
    return angles.flatten(2)


def places_of(text: Tensor, fold: Fold | None, grids: Sequence[Sequence[int]]) -> Places:
    angles = rotary_angles(token_positions(TEXT_ROWS if fold else text.shape[1], grids, text.device))
    turns = torch.stack([angles.cos(), angles.sin()], -1)
    if not fold:
        return Places(turns, turns, None)
    queries = torch.cat([turns[0, fold.positions], turns[:, TEXT_ROWS:].expand(len(text), -1, -1, -1)], 1)
    spread = fold.owners[..., None] == torch.arange(text.shape[1], device=text.device)
    return Places(queries, turns, spread.to(text.dtype))


def time_features(t: Tensor) -> Tensor:
    half = TIME_FEATURES // 2
    angles = 1000 * t.float()[:, None] * torch.exp(torch.arange(half, device=t.device) * (-math.log(10000) / half))
    return torch.cat([angles.cos(), angles.sin()], -1)
