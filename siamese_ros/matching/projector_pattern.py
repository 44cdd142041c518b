"""Removal of an infrared projector's dot pattern, which would dominate keypoint detection."""

import cv2
import numpy as np

_DOT_KERNEL = np.ones((5, 5), np.uint8)
_CROP_SIDE_PX = 128
_MIN_DOT_CONTRAST = 25  # grey levels
_AVERAGING_WINDOW = 20  # samples
_MIN_SAMPLE_COUNT = 5
_MIN_DOT_FREQUENCY = 0.8  # fraction of the samples
_MIN_DOT_DENSITY = 0.005  # fraction of the pixels


class ProjectorPatternFilter:
    """A filter that is active while many bright dots stay fixed in a moving camera's images."""

    def __init__(self) -> None:
        self.is_active = False
        self._sample_count = 0
        self._dot_frequency = np.zeros((_CROP_SIDE_PX, _CROP_SIDE_PX), np.float32)

    def add_sample(self, grey: np.ndarray) -> None:
        """Update `is_active` with an image from a different viewpoint than the last sample."""
        self._sample_count += 1
        centre = [side // 2 - 0.5 for side in grey.shape[::-1]]
        crop = cv2.getRectSubPix(grey, self._dot_frequency.shape, centre)
        is_dot = cv2.morphologyEx(crop, cv2.MORPH_TOPHAT, _DOT_KERNEL) > _MIN_DOT_CONTRAST
        window = min(self._sample_count, _AVERAGING_WINDOW)
        self._dot_frequency += (is_dot - self._dot_frequency) / window
        density = float(np.mean(self._dot_frequency > _MIN_DOT_FREQUENCY))
        # In a short window, distant details ahead of the camera also appear fixed.
        min_density = _MIN_DOT_DENSITY * _AVERAGING_WINDOW / window
        self.is_active = self._sample_count >= _MIN_SAMPLE_COUNT and density > min_density

    def remove_pattern(self, grey: np.ndarray) -> np.ndarray:
        """Return `grey` without the dots if the filter is active, and unchanged otherwise."""
        return cv2.morphologyEx(grey, cv2.MORPH_OPEN, _DOT_KERNEL) if self.is_active else grey
