"""The size that a picture is trained at."""

import functools
import math

STEP = 32
MAX_ASPECT = 4

Size = tuple[int, int]
"""Width and height in pixels."""


@functools.lru_cache(maxsize=4096)
def bucket_for(size: Size, resolution: int) -> Size:
    """The size in steps of 32 px that keeps most of the picture within `resolution` squared, without enlarging it."""
    aspect = min(max(size[0] / size[1], 1 / MAX_ASPECT), MAX_ASPECT)
    width = min(resolution * math.sqrt(aspect), size[0], size[1] * aspect)

    def nearby(ideal: float, limit: int) -> set[int]:
        return {max(1, min(limit // STEP, int(ideal // STEP) + more)) * STEP for more in (-1, 0, 1)}

    def merit(bucket: Size) -> tuple[float, Size]:
        stretch = bucket[0] / bucket[1] / aspect
        kept = min(stretch, 1 / stretch)
        return kept**3 * bucket[0] * bucket[1], bucket  # a crop loses more than a slightly smaller scale does

    candidates = [(w, h) for w in nearby(width, size[0]) for h in nearby(width / aspect, size[1])]
    return max((bucket for bucket in candidates if bucket[0] * bucket[1] <= resolution**2), key=merit)


def kept_share(size: Size, bucket: Size) -> float:
    """How much of a picture is left after cropping it to the bucket's shape."""
    stretch = bucket[0] * size[1] / (bucket[1] * size[0])
    return min(stretch, 1 / stretch)


def same_shape(one: Size, other: Size) -> bool:
    """As near as a copy at another size comes, whose sides a tool may have rounded."""
    return kept_share(one, other) > 0.98


def crop_box(size: Size, bucket: Size) -> tuple[float, float, float, float]:
    """Left, top, right and bottom of what is kept."""
    width, height = min(size[0], size[1] * bucket[0] / bucket[1]), min(size[1], size[0] * bucket[1] / bucket[0])
    return (size[0] - width) / 2, (size[1] - height) / 2, (size[0] + width) / 2, (size[1] + height) / 2
