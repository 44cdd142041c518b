"""Concurrent execution of one pipeline stage, if a second core is available."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TypeVar

from siamese_ros.concurrency import count_usable_cores

T = TypeVar("T")


def defer_call(stage: Callable[..., T], *arguments: object) -> Callable[[], T]:
    """Return a function that evaluates `stage(*arguments)` on its first call, and caches it."""
    return cache(partial(stage, *arguments))


class BackgroundExecutor:
    """A worker thread for stages that release the GIL. They must be pure, to be deterministic."""

    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1) if count_usable_cores() > 1 else None

    def submit_call(self, stage: Callable[..., T], *arguments: object) -> Callable[[], T]:
        """Start `stage(*arguments)` and return a getter of its result. On one core, defer it."""
        if not self._worker:
            return defer_call(stage, *arguments)
        future = self._worker.submit(stage, *arguments)
        # If all cores are busy, the worker may not have started. The caller then runs the stage.
        return cache(lambda: stage(*arguments) if future.cancel() else future.result())
