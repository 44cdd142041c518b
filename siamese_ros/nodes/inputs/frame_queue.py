"""The frame queue between the executor thread and the worker thread."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
_MAX_QUEUED_BYTES = 2 << 30
_MAX_BACKLOG_ITEMS = 3
_MAX_BUSY_S = 0.25


class FrameQueue(Generic[T]):
    """A queue of the newest item per source, served round-robin, or a FIFO queue if `lossless`.

    Up to `_MAX_BACKLOG_ITEMS` per source are kept if the consumer was idle within `_MAX_BUSY_S`,
    because it will catch up. `dropped_count` is the total of discarded items.
    """

    def __init__(self, lossless: bool) -> None:
        self.dropped_count = 0
        self._lossless = lossless
        self._last_idle_s = time.monotonic()
        self._queues: dict[str, deque[tuple[T, int]]] = {}  # non-empty, in round-robin order
        self._queued_bytes = 0
        self._not_empty = threading.Condition()

    def put(self, item: T, size_bytes: int, source: str = "") -> None:
        """Append `item` without blocking, dropping the oldest items if the queue is full."""
        with self._not_empty:
            queue = self._queues.setdefault("" if self._lossless else source, deque())
            while queue and self._is_full(queue, size_bytes):
                self._pop_oldest(queue)
                self.dropped_count += 1
                if self._lossless:
                    log.error("dropping frames: the queue exceeds 2 GiB; reduce the input rate")
            queue.append((item, size_bytes))
            self._queued_bytes += size_bytes
            self._not_empty.notify()

    def _is_full(self, queue: deque, size_bytes: int) -> bool:
        if self._lossless:
            return self._queued_bytes + size_bytes > _MAX_QUEUED_BYTES
        busy_s = time.monotonic() - self._last_idle_s
        return len(queue) >= _MAX_BACKLOG_ITEMS or busy_s > _MAX_BUSY_S

    def iter_items(self, stop_event: threading.Event) -> Iterator[T]:
        """Yield items as they arrive, until `stop_event` is set."""
        while not stop_event.is_set():
            with self._not_empty:
                if not self._queues:
                    self._not_empty.wait(timeout=0.1)
                    self._last_idle_s = time.monotonic()
                    continue
                source = next(iter(self._queues))
                queue = self._queues.pop(source)
                item = self._pop_oldest(queue)
                if queue:
                    self._queues[source] = queue
            yield item

    def _pop_oldest(self, queue: deque[tuple[T, int]]) -> T:
        item, size_bytes = queue.popleft()
        self._queued_bytes -= size_bytes
        return item
