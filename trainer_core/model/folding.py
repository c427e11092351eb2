"""dev's padding, folded: a few stand-in rows go through the linears in place of hundreds of rows of zeros.

Each stand-in asks its queries from the middle of a stretch of the padding, and lends its key and value to every
position in that stretch. So attention still sees all 512 positions and needs no mask. Only the rows' own differences
are lost, which come from asking at different positions.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..weights.architecture import TEXT_ROWS, folded_rows
from .positions import Fold, pad_text


def join_texts(texts: Sequence[Tensor], stand_ins: int) -> tuple[Tensor, Fold | None]:
    """Unpadded captions as one batch. A caption's result does not depend on the others beside it."""
    rows = folded_rows(max(map(len, texts)), stand_ins)
    joined = torch.stack([pad_text(text, rows) for text in texts])
    if not stand_ins or min(map(len, texts)) + stand_ins >= TEXT_ROWS:
        return joined, None
    folds = [_fold(len(text), stand_ins, rows, joined.device) for text in texts]
    return joined, Fold(*map(torch.stack, zip(*folds, strict=True)))


def _fold(words: int, stand_ins: int, rows: int, device: torch.device) -> Fold:
    """The rows are fillers, which no position reads, then the stand-ins, then the words."""
    pads = TEXT_ROWS - words
    stand_ins = min(stand_ins, pads)
    fillers = rows - words - stand_ins
    row, position = torch.arange(rows, device=device), torch.arange(TEXT_ROWS, device=device)
    middles = (2 * (row - fillers).clamp_min(0) + 1) * pads // max(1, 2 * stand_ins)
    stretches = (2 * position + 1) * stand_ins // max(1, 2 * pads)
    return Fold(
        torch.where(row < rows - words, middles, row + TEXT_ROWS - rows),
        torch.where(position < pads, fillers + stretches, position + rows - TEXT_ROWS),
    )
