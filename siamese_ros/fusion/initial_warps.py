"""Computes initial warp fields, from a calibration and from keypoint matches."""

import cv2
import numpy as np

from siamese_ros.fusion.image_pair import ImagePair, ScaledImage
from siamese_ros.fusion.layout import Layout
from siamese_ros.geometry.stereo_calibration import RigCalibration

_MAX_KEYPOINT_PIXELS = 150_000
_MAX_PLANES = 3
_MIN_MATCHES = 5


def compute_nominal_warp(
    layout: Layout, far_size: tuple[int, int], calibration: RigCalibration | None = None
) -> np.ndarray:
    """Return the warp at infinite depth or, without `calibration`, for equal fields of view."""
    if calibration:
        pixels = calibration.project_to_far(layout.centres.reshape(-1, 2))
        return pixels.reshape(layout.centres.shape).astype(np.float32)
    if far_size == layout.size:
        return layout.centres
    return (layout.centres + 0.5) * np.divide(far_size, layout.size).astype(np.float32) - 0.5


def estimate_keypoint_warps(pair: ImagePair, initial: np.ndarray) -> list[np.ndarray]:
    """Return `initial` composed with the similarity transforms of the largest inlier sets.

    Under parallax, an inlier set corresponds to a surface at one depth.
    """
    scaled = pair.get_pyramid_level(_MAX_KEYPOINT_PIXELS)
    near_points, near_descriptors = _extract_keypoints(scaled.near)
    far_points, far_descriptors = _extract_keypoints(scaled.far)
    if min(len(near_points), len(far_points)) < _MIN_MATCHES:
        return []
    neighbours = cv2.BFMatcher().knnMatch(near_descriptors, far_descriptors, 2)
    matches = [(a.queryIdx, a.trainIdx) for a, b in neighbours if a.distance < 0.85 * b.distance]
    if len(matches) < _MIN_MATCHES:
        return []
    near_indices, far_indices = np.transpose(matches)
    predicted = pair.layout.sample_field(initial, near_points[near_indices][None])[0]
    observed = far_points[far_indices]
    warp_fields: list[np.ndarray] = []
    while len(warp_fields) < _MAX_PLANES and len(observed) >= _MIN_MATCHES:
        transform, inliers = cv2.estimateAffinePartial2D(
            predicted, observed, ransacReprojThreshold=2.5 * scaled.far.stride_px
        )
        if transform is None or inliers.sum() < _MIN_MATCHES:
            break
        warp_fields.append(cv2.transform(initial, transform))
        outliers = inliers[:, 0] == 0
        predicted, observed = predicted[outliers], observed[outliers]
    return warp_fields


def _extract_keypoints(scaled: ScaledImage) -> tuple[np.ndarray, np.ndarray]:
    """Return full-resolution pixels (N, 2) and descriptors. SIFT's coarse scales tolerate blur."""
    image = cv2.normalize(scaled.image, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    detector = cv2.SIFT_create(1000, contrastThreshold=0.02)
    keypoints, descriptors = detector.detectAndCompute(image, None)
    pixels = np.array([keypoint.pt for keypoint in keypoints], np.float32).reshape(-1, 2)
    return (pixels + 0.5) * scaled.stride_px - 0.5, descriptors
