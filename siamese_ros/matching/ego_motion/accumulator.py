"""Tests of whether the camera has moved since a reference frame."""

import cv2
import numpy as np

from siamese_ros.arrays import resize_image
from siamese_ros.mapping.features import ShallowFeatures
from siamese_ros.matching.patch_matching import PatchMatches
from siamese_ros.matching.results import Motion, TranslationDirection

_MIN_DISPLACEMENT = 0.02  # fraction of the image width
_MAX_NOISE_RMS = 12  # grey levels
# Gaussian noise has a mean magnitude of 0.8 of its RMS. Displaced edges give a much lower ratio.
_MIN_MEAN_TO_RMS = 0.73
_MIN_DISPLACED_SCORE = 0.2  # match score of the displaced patches, which noise cannot reach


class MotionAccumulator:
    """The sum of ego-motion estimates, which detects motion too slow for a single estimate."""

    def __init__(self) -> None:
        self._has_translated = False
        self._shift_x = self._shift_y = self._expansion = 0.0

    def add_motion(self, motion: Motion, image_width: int) -> None:
        """Accumulate `motion`. An unknown translation direction counts as a translation."""
        self._has_translated |= motion.travel != TranslationDirection.STILL
        x, y = motion.shift_px or (0, 0)
        self._shift_x += x / image_width
        self._shift_y += y / image_width
        self._expansion += motion.expansion or 0

    @property
    def has_translated(self) -> bool:
        """Whether the camera's position has changed."""
        return self._has_translated or abs(self._expansion) > _MIN_DISPLACEMENT

    @property
    def has_moved(self) -> bool:
        """Whether the camera has translated or rotated."""
        shift = max(abs(self._shift_x), abs(self._shift_y))
        return self.has_translated or shift > _MIN_DISPLACEMENT


def is_difference_noise(
    current: ShallowFeatures, reference: ShallowFeatures, matches: PatchMatches
) -> bool:
    """Return whether two images differ only by sensor noise.

    In darkness or behind a lens cap, noise alone can make every frame a keyframe candidate.
    """
    is_displaced = matches.displacements.any(axis=1)
    if matches.weights @ is_displaced / matches.max_margins.sum() >= _MIN_DISPLACED_SCORE:
        return False
    difference = resize_image(current.thumbnail.astype(np.float32) - reference.thumbnail, (128, 80))
    difference -= cv2.blur(difference, (15, 15))
    mean, rms = np.abs(difference).mean(), np.sqrt(np.square(difference).mean())
    return bool(rms < _MAX_NOISE_RMS and mean >= _MIN_MEAN_TO_RMS * rms)
