"""Pictures that are there twice, and so would count double."""

from collections.abc import Iterator, Sequence

from .buckets import same_shape
from .items import Item
from .problems import Problem

MAX_THUMBNAIL_DIFFERENCE = 4
"""The most, of 255, that a thumbnail's colour may differ. Scaling a photo or saving it as a JPEG stays below it."""


def find_duplicates(pictures: Sequence[tuple[Item, str]]) -> Iterator[Problem]:
    """Each picture comes with its thumbnail, or "" to be compared by its bytes alone."""
    firsts: dict[tuple[str, ...], Item] = {}
    thumbnails = []
    for item, thumbnail in pictures:
        first = firsts.setdefault((item.content, *(view.content for view in item.references)), item)
        if first.path != item.path:
            other = first.path if first.name == item.name else first.name
            yield Problem(item.path, f"{item.name} is a duplicate of {other}.", kind="duplicate")
        elif first.regularisation != item.regularisation:
            message = f"{item.path} is both trained and for regularisation. Keep each dataset outside the other."
            yield Problem(item.path, message, is_error=True)
        elif first is item and thumbnail and not item.references:
            thumbnails.append((sum(colours := bytes.fromhex(thumbnail)) / len(colours), colours, item))
    thumbnails.sort(key=lambda each: each[0])
    for index, (mean, colours, item) in enumerate(thumbnails):
        for other_mean, others, first in reversed(thumbnails[:index]):
            if mean - other_mean > MAX_THUMBNAIL_DIFFERENCE:
                break
            is_alike = all(abs(a - b) <= MAX_THUMBNAIL_DIFFERENCE for a, b in zip(colours, others, strict=True))
            if is_alike and same_shape(item.size, first.size):
                yield Problem(item.path, f"{item.name} looks like a duplicate of {first.name}.", kind="duplicate")
                break
