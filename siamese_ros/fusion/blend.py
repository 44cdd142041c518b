"""Computes F = A·M + B·(1 − M), for images whose size or dtype the model does not accept."""

import cv2
import numpy as np

from siamese_ros.inference.resampling import STRIP_PIXELS


def blend_images(
    first: np.ndarray, second: np.ndarray, weight_map: np.ndarray, in_place: bool = False
) -> np.ndarray:
    """Blend two images (H, W, C) of one dtype. `weight_map` (H, W) is `first`'s weight, 0 to 255.

    If `in_place`, the result overwrites `second`.
    """
    output = second if in_place else np.empty(first.shape, first.dtype)
    row_count = -(-STRIP_PIXELS // first.shape[1])
    for top in range(0, len(first), row_count):
        rows = slice(top, top + row_count)
        weights = cv2.merge([weight_map[rows].astype(first.dtype, copy=False)] * first.shape[2])
        added, removed = (cv2.multiply(x[rows], weights, scale=1 / 255) for x in (first, second))
        cv2.add(cv2.subtract(second[rows], removed, removed), added, output[rows])
    return output
