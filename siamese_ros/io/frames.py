"""The frame types and the abstract base class of frame sources."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from siamese_ros.concurrency import prefetch
from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.rectification import RightImage

NOMINAL_PERIOD_NS = 100_000_000  # frame period assigned to images without timestamps


@dataclass(frozen=True, eq=False)
class Frame:
    """A greyscale or BGR image. `depth` is registered to it, in float metres or raw uint16."""

    image: np.ndarray
    stamp_ns: int
    camera: Camera | None = None
    frame_id: str = "camera"
    depth: np.ndarray | None = None
    right: RightImage | None = None


@dataclass(frozen=True)
class UnreadableFrame:
    """A placeholder for a corrupt frame, which preserves the indices of subsequent frames."""

    stamp_ns: int | None
    reason: str


class Source(ABC):
    """A recording that can be streamed repeatedly.

    `camera_info` (a `CameraInfo`) and `body_from_camera` (4, 4 extrinsics) are None if unavailable.
    """

    has_depth = False
    camera_info: Any = None
    body_from_camera: np.ndarray | None = None

    @abstractmethod
    def __len__(self) -> int:
        """Return the frame count. For a video file, it is the container's estimate."""

    def read_frames(self, grey: bool = False) -> Iterator[Frame | UnreadableFrame]:
        """Yield the frames in order, with prefetching. If `grey` is set, skip colour decoding."""
        return prefetch(self._generate_frames(grey))

    @abstractmethod
    def _generate_frames(self, grey: bool) -> Iterator[Frame | UnreadableFrame]: ...
