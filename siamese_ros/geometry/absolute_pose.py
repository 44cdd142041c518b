"""Metric pose estimation from the depths of one view's points."""

from dataclasses import dataclass

import cv2
import numpy as np

from siamese_ros.geometry.relative_pose import NormalisedCorrespondences
from siamese_ros.geometry.statistics import compute_median

MIN_PNP_POINTS = 15

_RANSAC_THRESHOLD_SIGMAS = 10  # wide, because the depths have errors too
_INLIER_THRESHOLD_MEDIANS = 2.5
_IDENTITY, _ZERO = np.eye(3), np.zeros(3)


@dataclass(frozen=True, eq=False)
class AbsolutePose:
    """The pose p_target = rotation @ p_source + translation.

    `errors` (N,) are the reprojection errors of the points that have a depth, in σ. `information`
    (6, 6) is of translation then rotation, for errors of 1 σ.
    """

    rotation: np.ndarray
    translation: np.ndarray
    errors: np.ndarray
    information: np.ndarray


def sample_depths(depth_mm: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return the depth (N,) in metres at each of `pixels` (N, 2), or 0 where it is unknown."""
    x, y = np.clip(np.rint(pixels), 0, np.subtract(depth_mm.shape[::-1], 1)).astype(int).T
    return depth_mm[y, x] / 1000


def solve_pnp(
    points: NormalisedCorrespondences, depths_m: np.ndarray, initial: AbsolutePose | None = None
) -> AbsolutePose | None:
    """Solve for the pose, given the `depths_m` (N,) of the source points, with 0 for unknown.

    An `initial` pose replaces RANSAC. Return None if too few points have a depth or agree.
    """
    has_depth = depths_m > 0
    if np.count_nonzero(has_depth) < MIN_PNP_POINTS:
        return None
    landmarks, observations = (points.source_rays * depths_m).T[has_depth], points.target[has_depth]
    if initial:
        rotation_vector, translation = cv2.Rodrigues(initial.rotation)[0], initial.translation
    else:
        is_solved, rotation_vector, translation, _ = cv2.solvePnPRansac(
            landmarks,
            observations,
            _IDENTITY,
            None,
            iterationsCount=50,
            reprojectionError=_RANSAC_THRESHOLD_SIGMAS * points.noise_sigma,
        )
        if not (is_solved and np.isfinite(rotation_vector + translation).all()):
            return None

    def compute_errors() -> np.ndarray:
        moved = landmarks @ cv2.Rodrigues(rotation_vector)[0].T + translation.ravel()
        projections = moved[:, :2] / moved[:, 2:].clip(min=1e-3)
        return np.hypot(*(projections - observations).T) / points.noise_sigma

    for _ in range(2):
        errors = compute_errors()
        is_inlier = errors <= _INLIER_THRESHOLD_MEDIANS * compute_median(errors)
        rotation_vector, translation = cv2.solvePnPRefineLM(
            landmarks[is_inlier],
            observations[is_inlier],
            _IDENTITY,
            None,
            rotation_vector.copy(),
            translation.reshape(3, 1).copy(),
        )
    rotation = cv2.Rodrigues(rotation_vector)[0]
    # With the landmarks rotated beforehand, the Jacobian is of a rotation about the target's axes.
    rotated = landmarks[is_inlier] @ rotation.T
    jacobian = cv2.projectPoints(rotated, _ZERO, translation, _IDENTITY, None)[1]
    jacobian = jacobian[:, [3, 4, 5, 0, 1, 2]] / points.noise_sigma
    return AbsolutePose(rotation, translation.ravel(), compute_errors(), jacobian.T @ jacobian)
