"""The audit in words."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from .items import Item
from .problems import Problem, first_few


def figures(pictures: Sequence[Item], items: Sequence[Item]) -> Iterator[str]:
    held_out = [item.name for item in pictures if item.held_out]
    regularisation = sum(item.regularisation for item in pictures)
    yield (
        f"Pictures: {len(pictures) - len(held_out) - regularisation:,} to train on, {len(held_out)} held out."
        + f" {regularisation:,} for regularisation." * bool(regularisation)
    )
    if not items:
        return
    buckets = Counter(item.bucket for item in items).most_common()
    yield "Sizes: " + first_few([f"{width}x{height} ({count:,})" for (width, height), count in buckets], 12, ", ")
    worst = min(items, key=lambda item: item.kept)
    yield f"Crops: {worst.name} loses most, {1 - worst.kept:.0%}." if worst.kept < 0.995 else "Crops: none."
    if held_out:
        yield f"Held out: {first_few(held_out, 8, ', ')}"
    counts = {
        "a mask": sum(bool(item.mask) for item in pictures),
        "references": sum(bool(item.references) for item in pictures),
        "alternative captions": sum(len(item.captions) > 1 for item in pictures),
        "repeats": sum(item.repeats > 1 for item in pictures),
    }
    if any(counts.values()):
        yield ", ".join(f"{count:,} with {what}" for what, count in counts.items() if count) + "."


def by_kind(problems: Sequence[Problem], shown: int) -> Iterator[str]:
    """Errors come first."""
    kinds = defaultdict(list)
    for problem in sorted(problems, key=lambda problem: not problem.is_error):
        kinds[problem.is_error or problem.kind].append("ERROR: " * problem.is_error + problem.message)
    return (first_few(messages, shown) for messages in kinds.values())
