"""Read caption files and tables."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from ..errors import UserError
from ..files import MAX_TEXT_BYTES

ANSI = "cp1252"
ENCODINGS = ["utf_8", "utf_16", ANSI]
LETTER = "[À-ÏÑ-ÖØ-Üß-ïñ-öø-üŒœ]"
PUNCTUATION = "[\u2018\u2019“”„\u2013—…«»\xa0]"
SYMBOL = "[°\xd7€£©®™•·½²¿¡\xb4ºª]"
NOT_WESTERN_EUROPEAN = re.compile(
    "|".join(
        [
            rf"(?!{LETTER}|{PUNCTUATION}|{SYMBOL})[^\t\n\r -~]",
            rf"{LETTER}{{3}}|\b{LETTER}{{2}}\b",
            rf"{SYMBOL}{{2}}|[ÂÃ][^\x00-\x7f]|â€|[a-z][À-ÖØ-Ü]|[À-ÖØ-Ü]{SYMBOL}",
            r"(?<![^\s,])[\u2019”•™][^\W\d]",
            r"“[^“”\n]*(?:$|\n)",
        ]
    )
)
"""Matches what Cyrillic, Greek, CJK and Mac code pages look like when they are decoded as Windows-1252."""


class DecodedText(NamedTuple):
    text: str
    is_ansi: bool


def read_text_file(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> DecodedText:
    """Decode UTF-8, UTF-16 with a byte-order mark, or Western European Windows-1252. Reject other encodings."""
    if path.stat().st_size > max_bytes:
        limit = f"{max_bytes // 2**20} MiB" if max_bytes >= 2**20 else f"{max_bytes // 2**10} KiB"
        raise UserError(f"{path} is larger than the limit of {limit}. Shorten it, or split it into several files.")
    # The library's own ranking misreads short UTF-8 captions as Windows-1252, so every valid decoding is requested.
    matches = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda candidate: candidate.encoding == ANSI, default=None)
    if match is not None:
        text = str(match)
        is_ansi = match.encoding == ANSI and not text.isascii()
        if not is_ansi or not NOT_WESTERN_EUROPEAN.search(text):
            return DecodedText(text, is_ansi)
    raise UserError(f"{path} is neither Unicode nor Western European Windows-1252 text. Save it as UTF-8.")
