"""Logging setup, with throttling so that a per-frame fault cannot flood the log."""

import logging
import os

_THROTTLE_INTERVAL_S = 5


class _ThrottleFilter(logging.Filter):
    """A filter that passes one warning per format string in each `_THROTTLE_INTERVAL_S`.

    Below the warning level, it drops only consecutive duplicates.
    """

    def __init__(self) -> None:
        super().__init__()
        self._last_emitted_s: dict[object, float] = {}
        self._last_info_message = ""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            message = record.getMessage()
            is_duplicate = message == self._last_info_message
            self._last_info_message = message
            return not is_duplicate
        if abs(record.created - self._last_emitted_s.get(record.msg, 0)) < _THROTTLE_INTERVAL_S:
            return False
        self._last_emitted_s[record.msg] = record.created
        return True


def set_log_handler(handler: logging.Handler) -> None:
    """Make `handler` the only handler of the `siamese_ros` logger, and throttle it."""
    # Silence FFmpeg, because this package reports the cause of video errors itself.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    handler.addFilter(_ThrottleFilter())
    logger = logging.getLogger("siamese_ros")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
