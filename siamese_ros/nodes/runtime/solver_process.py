"""A subprocess for pose graph optimisation, because GTSAM blocks all threads of its process."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from typing import Any


def _start_parent_watchdog() -> None:
    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _create_pool() -> ProcessPoolExecutor:
    """Create a spawned pool. A fork would inherit the map lock, and DDS without its threads."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, mp_context=context, initializer=_start_parent_watchdog)


class SolverProcess(Executor):
    """A one-process executor that starts lazily, on the first job, and restarts if killed."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def submit(self, job: Callable, /, *args: Any, **kwargs: Any) -> Future:
        """Schedule `job`. The subprocess inherits a blocked SIGINT, so only the node handles it."""
        self._pool = self._pool or _create_pool()
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return self._pool.submit(job, *args, **kwargs)
        except BrokenExecutor:
            self._pool = _create_pool()
            return self._pool.submit(job, *args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Stop the subprocess. Pending jobs are cancelled by default: nothing reads the results."""
        if self._pool:
            self._pool.shutdown(wait, cancel_futures=cancel_futures)
