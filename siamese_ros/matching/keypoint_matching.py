"""Matching of two images' keypoints, without a calibration."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from siamese_ros.geometry.correspondences import Correspondences
from siamese_ros.mapping.features import GRID_SIZE
from siamese_ros.mapping.landmarks import Keypoints
from siamese_ros.matching.keypoint_extractor import get_keypoint_scale


@dataclass(frozen=True)
class _Thresholds:
    """Pixels are those of the keypoint network."""

    max_distance_ratio: float = 0.9  # to the second nearest descriptor, for a distinctive match
    neighbourhood_px: float = 27
    min_coherent_neighbours: int = 2
    min_coherent_fraction: float = 0.3
    max_epipolar_error_px: float = 1.0
    min_matches: int = 12
    # A distant landmark is visible along a whole road, but has the same size only near one pose.
    max_zoom: float = 1.6


_THRESHOLDS = _Thresholds()


@dataclass(frozen=True, eq=False)
class KeypointMatches:
    """Mutual nearest neighbours that move with the matches around them.

    `query_indices` and `reference_indices` (N,) select the keypoints, whose descriptors have
    `cosines` (N,). Repeated structure, such as tiles or door frames, can match anywhere, so it is
    not marked in `is_distinctive` (N,).
    """

    query: Keypoints
    reference: Keypoints
    query_indices: np.ndarray
    reference_indices: np.ndarray
    is_distinctive: np.ndarray
    cosines: np.ndarray

    def __len__(self) -> int:
        return len(self.query_indices)

    @cached_property
    def correspondences(self) -> Correspondences:
        """The pixels of all matches, from the query to the reference."""
        return Correspondences(
            self.query.points[self.query_indices], self.reference.points[self.reference_indices]
        )

    @cached_property
    def is_inlier(self) -> np.ndarray:
        """The mask (N,) of the matches that fit one fundamental matrix, at a similar scale."""
        no_inliers = np.zeros(len(self), bool)
        if len(self) < _THRESHOLDS.min_matches:
            return no_inliers
        # Relative to the query's size, so that the threshold applies to both images.
        points0 = self.correspondences.points0
        points1 = self.correspondences.points1 * (self.query.size[0] / self.reference.size[0])
        threshold = _THRESHOLDS.max_epipolar_error_px * get_keypoint_scale(self.query.size)
        is_inlier = _find_epipolar_inliers(points0, points1, threshold)
        if np.count_nonzero(is_inlier) < _THRESHOLDS.min_matches // 2:
            return no_inliers
        extents = [points[is_inlier].std(axis=0).sum() for points in (points0, points1)]
        return is_inlier if max(extents) < _THRESHOLDS.max_zoom * min(extents) else no_inliers

    @property
    def inlier_count(self) -> int:
        """The number of set entries of `is_inlier`."""
        return int(np.count_nonzero(self.is_inlier))

    @property
    def distinctive_inliers(self) -> Correspondences:
        """The inliers that also pass the ratio test."""
        return self.correspondences[self.is_inlier & self.is_distinctive]

    def compute_inlier_similarity(self) -> float:
        """Return the median cosine of the inliers' descriptors, or 0 if there are no inliers."""
        return float(np.median(self.cosines[self.is_inlier])) if self.inlier_count else 0.0


def match_keypoints(query: Keypoints, reference: Keypoints) -> KeypointMatches:
    """Match the keypoints of two images by their descriptors."""
    if min(len(query), len(reference)) < _THRESHOLDS.min_matches:
        no_indices = np.empty(0, int)
        return KeypointMatches(
            query, reference, no_indices, no_indices, np.empty(0, bool), np.empty(0)
        )
    cosines = query.descriptors @ reference.descriptors.T
    nearest = cosines.argmax(axis=1)
    best = cosines[np.arange(len(query)), nearest]
    indices = np.flatnonzero(best >= cv2.reduce(cosines, 0, cv2.REDUCE_MAX)[0, nearest])
    indices = indices[
        _select_coherent(
            query.points[indices] / get_keypoint_scale(query.size),
            reference.points[nearest[indices]] / get_keypoint_scale(reference.size),
        )
    ]
    cosines[indices, nearest[indices]] = -1
    second_best = cosines[indices].max(axis=1)
    is_distinctive = 1 - best[indices] < _THRESHOLDS.max_distance_ratio**2 * (1 - second_best)
    return KeypointMatches(
        query, reference, indices, nearest[indices], is_distinctive, best[indices]
    )


def _select_coherent(points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
    """Return the mask (N,) of matches whose neighbours in image 0 are neighbours in image 1."""
    radius = _THRESHOLDS.neighbourhood_px
    is_near0 = _compute_squared_distances(points0) < radius**2
    is_near1 = _compute_squared_distances(points1) < (1.5 * radius) ** 2
    neighbour_counts = is_near0.sum(axis=1, dtype=np.int16) - 1
    coherent_counts = (is_near0 & is_near1).sum(axis=1, dtype=np.int16) - 1
    min_counts = _THRESHOLDS.min_coherent_fraction * neighbour_counts
    return (coherent_counts >= _THRESHOLDS.min_coherent_neighbours) & (
        coherent_counts >= min_counts
    )


def _compute_squared_distances(points: np.ndarray) -> np.ndarray:
    """Return |p|² + |q|² - 2 p·q (N, N) for all pairs of `points`, as one matrix product."""
    norms = np.square(points).sum(axis=1)
    ones = np.ones_like(norms)
    return np.column_stack([points, norms, ones]) @ np.vstack([-2 * points.T, ones, norms])


def _find_epipolar_inliers(
    points0: np.ndarray, points1: np.ndarray, threshold: float
) -> np.ndarray:
    """Return the inlier mask (N,) of a fundamental matrix or, if that is degenerate, a plane."""
    with suppress(cv2.error):  # USAC asserts on some planar scenes
        matrix, mask = cv2.findFundamentalMat(
            points0, points1, cv2.USAC_DEFAULT, threshold, 0.999, 100
        )
        if matrix is not None:
            return mask[:, 0] > 0
    return cv2.findHomography(points0, points1, cv2.RANSAC, 2 * threshold, maxIters=50)[1][:, 0] > 0


def compute_uncovered_fraction(
    keypoints: Keypoints, inliers: Correspondences, weights: np.ndarray
) -> float:
    """Return the fraction of patches with `keypoints` but no adjacent inlier, by `weights` (N,)."""
    has_keypoint, has_inlier = (
        np.bincount(_get_patch_indices(points, keypoints.size), minlength=len(weights)) > 0
        for points in (keypoints.points, inliers.points0)
    )
    is_covered = cv2.dilate(has_inlier.view(np.uint8).reshape(GRID_SIZE[::-1]), None).ravel()
    return float((weights * has_keypoint) @ (1 - is_covered) / (weights @ has_keypoint + 1e-6))


def _get_patch_indices(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    cells = (points * np.divide(GRID_SIZE, size)).astype(int).clip(0, np.subtract(GRID_SIZE, 1))
    return cells @ (1, GRID_SIZE[0])
