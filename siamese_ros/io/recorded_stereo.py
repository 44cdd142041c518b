"""Association of a recording's right images with its left images."""

import logging

from siamese_ros.errors import InputError
from siamese_ros.geometry.rectification import RightImage, StereoError, check_baseline
from siamese_ros.geometry.stereo_calibration import RigCalibration
from siamese_ros.io.images.depth import SYNC_TOLERANCE_NS, ImageSynchroniser, StampedImage
from siamese_ros.io.recorded_depth import MAX_QUEUE_SIZE

log = logging.getLogger(__name__)


class RecordedRightSynchroniser(ImageSynchroniser):
    """A synchroniser that logs an unusable pair once, or raises `StereoError` if `is_required`."""

    def __init__(self, source_name: str, is_required: bool = False) -> None:
        super().__init__(MAX_QUEUE_SIZE, SYNC_TOLERANCE_NS)
        self._source_name, self._is_required = source_name, is_required
        self._image_count = self._paired_count = 0
        self._has_warned = False

    def read_right_image(
        self, nearest: StampedImage | None, rig: RigCalibration | InputError
    ) -> RightImage | None:
        """Decode `nearest`, or return None if it is missing or corrupt, or `rig` is invalid."""
        self._image_count += 1
        try:
            if isinstance(rig, InputError):
                raise rig
            check_baseline(rig)
        except InputError as error:
            self._report_fault(str(error), is_fatal=self._is_required)
            return None
        try:
            right = RightImage(nearest.read(), rig, self._is_required) if nearest else None
        except InputError as error:
            log.warning("ignoring a right image from %s: %s", self._source_name, error)
            return None
        self._paired_count += right is not None
        return right

    def check_paired_count(self) -> None:
        """Report if over half of the images had no right image. Call it after the last image."""
        if self._paired_count < self._image_count / 2:
            self._report_fault(
                f"only {self._paired_count} of {self._image_count} images have a right image "
                f"within {SYNC_TOLERANCE_NS / 1e6:.0f} ms of their stamp",
                is_fatal=self._is_required and not self._paired_count,
            )

    def _report_fault(self, cause: str, is_fatal: bool) -> None:
        if is_fatal:
            raise StereoError(f"{self._source_name}: {cause}")
        if not self._has_warned:
            log.warning("%s: continuing with one camera: %s", self._source_name, cause)
        self._has_warned = True
