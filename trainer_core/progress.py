"""How long work reports on itself. A callback cancels the work by raising."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]
"""Called with what is being done, how much of it is done, and how much there is."""


def silent(label: str, done: int, total: int) -> None:
    """Report to nobody."""


def tracked(items: Collection[T], label: str, progress: Progress) -> Iterator[T]:
    for done, item in enumerate(items):
        progress(label, done, len(items))
        yield item
    progress(label, len(items), len(items))


def in_threads(work: Callable[[T], R], items: Sequence[T], threads: int, label: str, progress: Progress) -> list[R]:
    """The results in order. `progress` is called on this thread, and cancels whatever has not started."""
    pool = ThreadPoolExecutor(threads)
    try:
        return [future.result() for future in tracked([pool.submit(work, item) for item in items], label, progress)]
    finally:
        pool.shutdown(cancel_futures=True)
