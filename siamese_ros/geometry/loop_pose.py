"""The pose of a loop closure: by PnP on landmarks, by an essential matrix, or a rotation alone.

In all correspondences the source is the query and the target is the match.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from siamese_ros.geometry.absolute_pose import solve_pnp
from siamese_ros.geometry.covariance import (
    EPIPOLAR_NOISE_INFLATION,
    REPROJECTION_NOISE_INFLATION,
    UNKNOWN_VARIANCE,
    compute_pose_difference,
    estimate_covariance,
    invert_covariance,
)
from siamese_ros.geometry.intrinsics_error import perturb_intrinsics, refit_relative_pose
from siamese_ros.geometry.pose import Pose, PoseKind
from siamese_ros.geometry.relative_pose import (
    NormalisedCorrespondences,
    RelativePose,
    fit_rotation,
    generate_pose_hypotheses,
)
from siamese_ros.geometry.statistics import compute_median

MIN_POSE_INLIERS = 20


@dataclass(frozen=True)
class _Thresholds:
    min_inlier_fraction: float = 0.5
    min_parallax_sigmas: float = 0.5  # the median that a rotation alone leaves
    max_direction_sigma: float = 0.3
    max_rotation_chi_squared: float = 16.0  # between PnP and two views: 99.9% of three degrees
    max_unexplained_parallax: float = 0.15  # the fraction that correct depths may leave
    min_direction_sigma: float = 0.015
    min_position_sigma: float = 0.002  # relative to the median depth
    cost_temperature: float = 5.0  # by which an alternative pose is e times less likely


_THRESHOLDS = _Thresholds()
_PATCH_PARALLAX_TO_SIGMA = np.array([1.3, 1.9, 0.8])  # about x, y and z


@dataclass(frozen=True, eq=False)
class PointDepths:
    """The depths (N,) of the correspondences in one view, with 0 for unknown.

    `scale_sigma` is the relative error that they have in common.
    """

    depths_m: np.ndarray
    scale_sigma: float
    is_of_query: bool


def estimate_loop_pose(
    points: NormalisedCorrespondences,
    depth_options: Iterable[PointDepths],
    intrinsics_sigma: np.ndarray,
) -> tuple[Pose | None, np.ndarray]:
    """Return as much of `match_from_query` as is determined, and the inlier mask (N,).

    The first of `depth_options` that agrees with the two views makes the pose metric.
    """
    point_count = len(points.source)
    if point_count < MIN_POSE_INLIERS:
        return None, np.zeros(point_count, bool)
    rotation_fit = fit_rotation(points)
    has_parallax = compute_median(rotation_fit.errors) >= _THRESHOLDS.min_parallax_sigmas
    fits = generate_pose_hypotheses(points) if has_parallax else []
    best, *alternatives = fits or [rotation_fit]
    min_inliers = max(MIN_POSE_INLIERS, _THRESHOLDS.min_inlier_fraction * point_count)
    if np.count_nonzero(best.inliers) < min_inliers:
        return None, best.inliers
    covariance = _estimate_two_view_covariance(points, best, alternatives, intrinsics_sigma)
    for depths in depth_options:
        pose = _estimate_metric_pose(points, depths, best.inliers, rotation_fit, intrinsics_sigma)
        if pose is None:
            continue
        chi_squared = _compute_rotation_chi_squared(pose, best.rotation, covariance)
        if chi_squared < _THRESHOLDS.max_rotation_chi_squared:
            # Misregistered depths bias PnP but not the two views, so their difference reveals it.
            inflation = max(2 * chi_squared, 1)
            return replace(pose, covariance=inflation * pose.covariance), best.inliers
    return _make_unscaled_pose(best, covariance), best.inliers


def estimate_rotation_from_patches(
    points: NormalisedCorrespondences, matched_fraction: float, intrinsics_sigma: np.ndarray
) -> Pose | None:
    """Return an approximate rotation from patch matches, which confuse it with a translation.

    The covariance grows with their parallax, and as `matched_fraction` of the patches falls.
    """
    fit = fit_rotation(points)
    if np.trace(fit.rotation) < 1:  # overlapping views differ by less than 90°
        return None
    parallax = compute_median(fit.errors) * points.noise_sigma
    # An error of distortion deflects the outer rays by about half its value, in radians.
    sigmas = np.hypot(
        _PATCH_PARALLAX_TO_SIGMA * parallax / matched_fraction, intrinsics_sigma[1] / 2
    )
    lens_error = _scale_rotation(fit.rotation, intrinsics_sigma)
    covariance = np.diag(sigmas.clip(max=1) ** 2) + np.outer(lens_error, lens_error)
    return _make_rotation_pose(fit.rotation, covariance)


def _estimate_two_view_covariance(
    points: NormalisedCorrespondences,
    best: RelativePose,
    alternatives: list[RelativePose],
    intrinsics_sigma: np.ndarray,
) -> np.ndarray:
    """Return a covariance that spans the `alternatives`, which fit a plane almost as well."""
    errors, information = best.errors[best.inliers], best.information.copy()
    if (direction := best.direction) is None:
        changes = [np.pad(_scale_rotation(best.rotation, intrinsics_sigma), (3, 0))]
    else:

        def compute_change(fit: RelativePose) -> np.ndarray:
            assert fit.direction is not None
            return compute_pose_difference(fit.rotation, fit.direction, best.rotation, direction)

        information[:3, :3] += UNKNOWN_VARIANCE * np.outer(direction, direction)  # a unit vector
        inliers, changes = points[best.inliers], []
        for error in np.diag(intrinsics_sigma):
            changes.append(compute_change(refit_relative_pose(inliers, best, error)))
        for fit in alternatives:
            excess_cost = fit.compute_cost() - best.compute_cost()
            relative_likelihood = np.exp(-excess_cost / _THRESHOLDS.cost_temperature)
            changes.append(compute_change(fit) * np.sqrt(relative_likelihood / 2))
    # A wrong distortion also deflects the rays in ways that no refit of two parameters shows.
    changes += list(intrinsics_sigma[1] / 4 * np.eye(6))
    return estimate_covariance(
        information, errors, EPIPOLAR_NOISE_INFLATION, changes, _THRESHOLDS.min_direction_sigma
    )


def _estimate_metric_pose(
    points: NormalisedCorrespondences,
    depths: PointDepths,
    is_inlier: np.ndarray,
    rotation_fit: RelativePose,
    intrinsics_sigma: np.ndarray,
) -> Pose | None:
    """Return the PnP solution, unless `depths` fail to explain the parallax."""
    if not depths.is_of_query:
        points = NormalisedCorrespondences(points.source, points.target, points.noise_sigma)
    depths_m = depths.depths_m * is_inlier
    if (fit := solve_pnp(points, depths_m)) is None:
        return None
    parallax = compute_median(rotation_fit.errors[depths_m > 0])
    if compute_median(fit.errors) > 2 + _THRESHOLDS.max_unexplained_parallax * parallax:
        return None
    rotation, translation = fit.rotation, fit.translation
    changes = [np.pad(depths.scale_sigma * translation, (0, 3))]
    for error in np.diag(intrinsics_sigma):
        refit = solve_pnp(perturb_intrinsics(points, error), depths_m, fit) or fit
        changes.append(
            compute_pose_difference(refit.rotation, refit.translation, rotation, translation)
        )
    min_sigma_m = _THRESHOLDS.min_position_sigma * compute_median(depths_m[depths_m > 0])
    covariance = estimate_covariance(
        fit.information, fit.errors, REPROJECTION_NOISE_INFLATION, changes, min_sigma_m
    )
    if not depths.is_of_query:
        covariance = invert_covariance(covariance, rotation, translation)
        rotation, translation = rotation.T, -rotation.T @ translation
    return Pose(PoseKind.METRIC, rotation, translation, covariance)


def _compute_rotation_chi_squared(
    pose: Pose, rotation: np.ndarray, covariance: np.ndarray
) -> float:
    difference = cv2.Rodrigues(pose.rotation @ rotation.T)[0][:, 0]
    total_covariance = (covariance + pose.covariance)[3:, 3:]
    return float(difference @ np.linalg.solve(total_covariance, difference))


def _make_unscaled_pose(fit: RelativePose, covariance: np.ndarray) -> Pose:
    if fit.direction is None or np.trace(covariance[:3, :3]) > _THRESHOLDS.max_direction_sigma**2:
        return _make_rotation_pose(fit.rotation, covariance[3:, 3:])
    covariance[:3, :3] += UNKNOWN_VARIANCE * np.outer(fit.direction, fit.direction)
    return Pose(PoseKind.UP_TO_SCALE, fit.rotation, fit.direction, covariance)


def _make_rotation_pose(rotation: np.ndarray, rotation_covariance: np.ndarray) -> Pose:
    covariance = UNKNOWN_VARIANCE * np.eye(6)
    covariance[3:, 3:] = rotation_covariance
    return Pose(PoseKind.ROTATION_ONLY, rotation, None, covariance)


def _scale_rotation(rotation: np.ndarray, intrinsics_sigma: np.ndarray) -> np.ndarray:
    """Return the error (3,) of a pure `rotation`, which wrong intrinsics scale."""
    return intrinsics_sigma.sum() * cv2.Rodrigues(rotation)[0][:, 0]
