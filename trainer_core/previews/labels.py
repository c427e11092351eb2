"""Shorten column labels without losing what tells them apart."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence

MAX_LABEL_LENGTH = 30
"""Two lines of a column's heading."""
TOKEN = re.compile(r"\d{1,12}|[^\W\d_]{1,12}|.", re.DOTALL)


def _join_tokens(tokens: Sequence[str], indices: Collection[int]) -> str:
    """Replace each run of tokens that is not in `indices` by an ellipsis."""
    runs = itertools.groupby(range(len(tokens)), indices.__contains__)
    return "".join("".join(tokens[index] for index in run) if is_kept else "…" for is_kept, run in runs)


def _shorten_label(tokens: Sequence[str], all_tokens: Iterable[Sequence[str]]) -> str:
    indices = set()
    for other_tokens in all_tokens:
        pairs = enumerate(itertools.zip_longest(tokens, other_tokens))
        first_difference = next((index for index, (token, other) in pairs if token != other), None)
        if first_difference is not None:
            indices.add(min(first_difference, len(tokens) - 1))
    # Fill the remaining length: up to half from the end, where the step is, and the rest from the start.
    forward = range(len(tokens))
    for order, max_length in ((reversed(forward), MAX_LABEL_LENGTH // 2), (iter(forward), MAX_LABEL_LENGTH)):
        for index in order:
            if len(_join_tokens(tokens, indices | {index})) > max_length:
                break
            indices.add(index)
    return _join_tokens(tokens, indices)


def shorten_labels(labels: Iterable[str]) -> dict[str, str]:
    """Map each label to one of about MAX_LABEL_LENGTH characters. Different labels stay different."""
    tokens = {label: TOKEN.findall(label) for label in labels}
    shortened: dict[str, str] = {}
    used_labels = {label for label in tokens if len(label) <= MAX_LABEL_LENGTH}
    for label, label_tokens in tokens.items():
        if len(label) <= MAX_LABEL_LENGTH:
            shortened[label] = label
            continue
        short_label = _shorten_label(label_tokens, tokens.values())
        candidates = itertools.chain([short_label], (f"{short_label} ({number})" for number in itertools.count(2)))
        shortened[label] = next(candidate for candidate in candidates if candidate not in used_labels)
        used_labels.add(shortened[label])
    return shortened
