"""Order-preserving iterators that read and decode frames in background threads."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

S = TypeVar("S")
T = TypeVar("T")

_DEFAULT_MAX_THREADS = 4
_END_SENTINEL: Any = object()


def count_usable_cores() -> int:
    """Return the size of this thread's CPU affinity set on Linux, and the CPU count elsewhere."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(
    function: Callable[[S], T], items: Iterable[S], max_threads: int = _DEFAULT_MAX_THREADS
) -> Iterator[T]:
    """Yield `function(item)` in order, with at most `max_threads` + 1 calls submitted in advance.

    With one usable core no work can overlap, so this is the built-in `map`.
    """
    if (core_count := count_usable_cores()) == 1:
        yield from map(function, items)
        return
    thread_count = min(max_threads, core_count)
    pool = ThreadPoolExecutor(thread_count)
    try:
        futures = (pool.submit(function, item) for item in items)
        pending = deque(itertools.islice(futures, thread_count + 1))
        while pending:
            result = pending.popleft().result()
            pending.extend(itertools.islice(futures, 1))
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def prefetch(items: Iterable[T]) -> Iterator[T]:
    """Yield `items` in order, advancing their iterator in a background thread."""
    prefetched = parallel_map(
        lambda iterator: next(iterator, _END_SENTINEL), itertools.repeat(iter(items)), max_threads=1
    )
    return itertools.takewhile(lambda item: item is not _END_SENTINEL, prefetched)
