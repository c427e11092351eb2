"""Choose the validation images, so that no copy of one is trained."""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..settings import Settings
from .duplicates import MAX_THUMBNAIL_DIFFERENCE
from .items import Item
from .listing import folded, stem_of
from .problems import Problem

MIN_SIMILAR_CORRELATION = 0.9
"""Thumbnails of one photo stay above it after a small crop or a change of exposure."""


class DuplicateIndex:
    """Relates the images of all datasets by their 16 x 16 thumbnails, mirrored or not. Keys are content hashes."""

    def __init__(self, thumbnails: dict[str, str]) -> None:
        self._contents = [content for content, thumbnail in thumbnails.items() if thumbnail]
        self._indexes = {content: index for index, content in enumerate(self._contents)}
        pixels = np.frombuffer(bytes.fromhex("".join(thumbnails.values())), np.uint8)
        self._pixels = pixels.reshape(-1, 16, 16, 3).astype(np.float32)
        centered = self._pixels - self._pixels.mean((1, 2), keepdims=True)
        self._normalized = centered / np.sqrt(np.square(centered).sum((1, 2, 3), keepdims=True) + 1)

    def find_cluster(self, content: str) -> set[str]:
        """Return the image with its copies at other sizes or qualities, and theirs in turn."""
        cluster = {content}
        pending = [content] if content in self._indexes else []
        while pending:
            pixels = self._pixels[self._indexes[pending.pop()]]
            for variant in (pixels, pixels[:, ::-1]):
                differences = np.abs(self._pixels - variant).max((1, 2, 3))
                copies = {self._contents[index] for index in np.flatnonzero(differences <= MAX_THUMBNAIL_DIFFERENCE)}
                pending += copies - cluster
                cluster |= copies
        return cluster

    def has_similar_image(self, content: str) -> bool:
        if content not in self._indexes:
            return False
        index = self._indexes[content]
        variants = np.stack([self._normalized[index], self._normalized[index, :, ::-1]])
        correlations = np.tensordot(variants, self._normalized, ((1, 2, 3), (1, 2, 3))).max(0)
        return bool((np.delete(correlations, index) >= MIN_SIMILAR_CORRELATION).any())


def select_validation_images(
    images: Sequence[Item], settings: Settings, duplicates: DuplicateIndex, problems: list[Problem]
) -> set[str]:
    """Return content hashes for one dataset. The choice goes by content, so renaming a file does not change it."""
    images = [image for image in images if not image.regularisation]
    if settings.held_out_names.strip():
        named = _find_named_images(images, settings, problems)
        return {copy for content in named for copy in duplicates.find_cluster(content)}
    copy_counts = Counter(image.content for image in images)
    candidates = sorted(content for content, copy_count in copy_counts.items() if copy_count == 1)
    candidates.sort(key=duplicates.has_similar_image)
    unique = (content for content in candidates if len(duplicates.find_cluster(content)) == 1)
    return set(itertools.islice(unique, min(settings.held_out, len(images) // 4)))


def _find_named_images(pictures: Sequence[Item], settings: Settings, problems: list[Problem]) -> set[str]:
    known: dict[str, set[str]] = {}
    for item in pictures:
        name = folded(item.name)
        for form in (name, name.rpartition("/")[2]):
            for key in (form, stem_of(form)):
                known.setdefault(key, set()).add(item.content)
    exact = {folded(item.name): {item.content} for item in pictures}
    chosen: set[str] = set()
    for line in folded(settings.held_out_names).replace("\\", "/").splitlines():
        for name in filter(None, map(str.strip, [line] if line.strip() in known else line.split(","))):
            if len(contents := exact.get(name) or known.get(name, set())) != 1:
                cause = "several pictures" if contents else "no picture to train on"
                message = f"held_out_names has {name}, which fits {cause} in {settings.dataset}. Give its path there."
                problems.append(Problem(Path(settings.dataset), message, is_error=True))
            chosen |= contents
    return chosen
