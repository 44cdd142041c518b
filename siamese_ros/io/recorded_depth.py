"""Association of a recording's depth images with its camera images."""

import logging
from dataclasses import dataclass

import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.io.images.depth import SYNC_TOLERANCE_NS, DepthSynchroniser, StampedImage

log = logging.getLogger(__name__)

MAX_QUEUE_SIZE = 100


@dataclass(frozen=True)
class DepthOptions:
    """User options for a recording's depth. The `topic` "none" disables depth for any source.

    `unit_m` overrides the recording's unit of 16-bit depth.
    """

    topic: str = ""
    unit_m: float | None = None

    @property
    def is_enabled(self) -> bool:
        """Whether depth is read."""
        return self.topic != "none"


NO_DEPTH = DepthOptions("none")


class RecordedDepthSynchroniser(DepthSynchroniser):
    """A synchroniser that receives depth ahead of the images, and logs invalid or missing depth."""

    def __init__(
        self, source_name: str, unit_m: float | None, sync_tolerance_ns: int = SYNC_TOLERANCE_NS
    ) -> None:
        super().__init__(MAX_QUEUE_SIZE, sync_tolerance_ns)
        self._source_name, self._unit_m = source_name, unit_m
        self._image_count = self._unpaired_count = 0

    def read_scaled_depth(
        self, nearest: StampedImage | None, image: np.ndarray, stamp_ns: int
    ) -> np.ndarray | None:
        """Return the `nearest` depth if it is valid for `image`, in metres if `unit_m` is known."""
        self._image_count += 1
        try:
            depth = self.read_synchronised_depth(nearest, image, stamp_ns)
        except InputError as error:
            log.warning("ignoring depth from %s: %s", self._source_name, error)
            return None
        if depth is None:
            self._unpaired_count += 1
            return None
        if self._unit_m and depth.dtype == np.uint16:
            return depth * np.float32(self._unit_m)
        return depth

    def warn_if_unpaired(self) -> None:
        """Log a warning if over half of the images had no depth. Call it after the last image."""
        if self._unpaired_count > self._image_count / 2:
            log.warning(
                "%s has depth for only %d of %d images; for the remainder, depth is missing or the "
                "camera moved between the depth and image timestamps",
                self._source_name,
                self._image_count - self._unpaired_count,
                self._image_count,
            )
