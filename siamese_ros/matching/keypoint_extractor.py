"""Learned keypoints and descriptors of a working image."""

import math
from threading import Lock

import numpy as np

from siamese_ros.arrays import resize_image
from siamese_ros.inference import Engine
from siamese_ros.mapping.landmarks import Keypoints
from siamese_ros.matching.feature_extractor import standardise_image

KEYPOINT_INPUT_SIZE = (320, 224)  # width and height of the network input, for every aspect ratio

_MIN_LOGIT = -5.0
_KEYPOINT_SIGMA_PX = 0.35  # of the network input


def get_keypoint_scale(size: tuple[int, int]) -> float:
    """Return the mean side of one of the network's pixels, in pixels of an image of `size`."""
    return math.sqrt(math.prod(size) / math.prod(KEYPOINT_INPUT_SIZE))


def get_keypoint_sigma_px(size: tuple[int, int]) -> float:
    """Return the error of a keypoint's position in an image of `size`."""
    return _KEYPOINT_SIGMA_PX * get_keypoint_scale(size)


class KeypointExtractor:
    """The keypoint network, which any thread may call."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, Lock()

    def extract_keypoints(self, grey: np.ndarray, mask: np.ndarray | None = None) -> Keypoints:
        """Return the keypoints of `grey`, strongest first, where `mask` of any size is not 0."""
        image = standardise_image(resize_image(grey, KEYPOINT_INPUT_SIZE))
        with self._lock:
            outputs = self._engine.run({"image": image[None, None]})
        relative_points = (outputs["points"] + 0.5) / np.float32(KEYPOINT_INPUT_SIZE)
        is_kept = outputs["logits"] > _MIN_LOGIT
        if mask is not None:
            columns, rows = (relative_points * mask.shape[::-1]).astype(int).T
            is_kept &= mask[rows, columns] > 0
        size = grey.shape[1], grey.shape[0]
        points = relative_points[is_kept] * np.float32(size) - 0.5
        depths_m = np.zeros(len(points), np.float32)
        return Keypoints(size, points, outputs["descriptors"][is_kept], depths_m)
