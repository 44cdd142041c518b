"""Process-wide allocator settings, for the entry points of nodes and commands."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def configure_allocator() -> None:
    """Make glibc retain freed frame buffers, so that the next frame causes no page faults."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_ARENA_MAX, 1)  # Per-thread arenas shrink regardless of the trim threshold.
