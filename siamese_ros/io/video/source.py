"""The frame source for video files."""

from collections.abc import Iterator
from pathlib import Path

import cv2

from siamese_ros.arrays import check_size
from siamese_ros.errors import InputError
from siamese_ros.io.frames import Frame, Source, UnreadableFrame

_MAX_FAILED_READS = 100  # this many consecutive failures are treated as the end of the video


class VideoSource(Source):
    """A video file. Timestamps are its presentation times, starting at 0."""

    def __init__(self, path: Path) -> None:
        self._path = path
        capture = self._open_capture()
        self._frame_count = max(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        is_readable = capture.isOpened() and path.suffix != ".txt"  # FFmpeg renders text as video
        if is_readable:
            width = int(capture.get(cv2.CAP_PROP_FRAME_WIDTH))
            height = int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
            try:
                check_size(width, height)
            except InputError as error:
                raise InputError(f"{path}: {error}") from error
        if not (is_readable and capture.grab()):
            raise InputError(f"{path} is not a bag or a video that can be read; is it truncated?")

    def _open_capture(self) -> cv2.VideoCapture:
        return cv2.VideoCapture(str(self._path.resolve()), cv2.CAP_FFMPEG)

    def __len__(self) -> int:
        return self._frame_count

    def _generate_frames(self, grey: bool) -> Iterator[Frame | UnreadableFrame]:
        capture, failure_count, read_count = self._open_capture(), 0, 0
        while failure_count < _MAX_FAILED_READS:
            success, image = capture.read()
            if not success:
                failure_count += 1
                continue
            for index in range(read_count, read_count + failure_count):
                yield UnreadableFrame(None, f"{self._path}: frame {index} is corrupt")
            read_count, failure_count = read_count + failure_count + 1, 0
            stamp_ns = round(capture.get(cv2.CAP_PROP_POS_MSEC) * 1e6)
            yield Frame(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if grey else image, stamp_ns)
        has_exact_count = self._path.suffix.lower() in (".avi", ".mp4", ".mov")
        if has_exact_count and read_count < 0.9 * self._frame_count - 1:
            raise InputError(
                f"{self._path} is truncated: read {read_count} of {self._frame_count} frames"
            )
