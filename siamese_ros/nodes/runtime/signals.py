"""Shutdown signals. This module is imported first, so it must import only the standard library."""

import signal
from collections.abc import Callable


def set_shutdown_handler(handler: Callable[..., None] | signal.Handlers) -> None:
    """Install `handler` for SIGINT and SIGTERM."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handler)
