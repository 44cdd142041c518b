"""Ego-motion fitting from tracked corners, in pixels of the working image.

Translation is observed as parallax: the flow that no rotation explains. It is reported only if it
is significant against the tracking noise, which is the flow that no rigid motion explains.
"""

from dataclasses import dataclass

import numpy as np

from siamese_ros.geometry.camera import Camera
from siamese_ros.geometry.correspondences import Correspondences
from siamese_ros.geometry.relative_pose import (
    NormalisedCorrespondences,
    RelativePose,
    estimate_essential_ransac,
    fit_rotation,
    refine_relative_pose,
)
from siamese_ros.geometry.statistics import compute_median
from siamese_ros.matching.results import TranslationDirection

MIN_POINTS = 15

_MIN_STATIONARY_POINTS = 6
_NOISE_PX = 0.2
_MAX_STATIONARY_PX_PER_S, _MAX_STATIONARY_PX = 1.5, 0.5  # median parallax
_ZERO_FLOW_PX = 0.3
# The fraction of rotational flow that remains from a rolling shutter or an off-axis camera.
_ROTATION_RESIDUAL_FRACTION = 0.03
_MIN_PARALLAX_TO_NOISE = 4  # pure noise gives 1.7
_DEFAULT_FOCAL_LENGTH = 0.7  # in image widths: a 71° field of view, for an uncalibrated camera


@dataclass(frozen=True, eq=False)
class EgoMotionFit:
    """A fitted motion, with `inliers` from the later image to the earlier one."""

    travel: TranslationDirection
    pose: RelativePose
    inliers: Correspondences


def fit_ego_motion(
    matches: Correspondences,
    image_size: tuple[int, int],
    camera: Camera | None,
    elapsed_s: float,
    last_direction: np.ndarray,
) -> EgoMotionFit | None:
    """Fit a motion to `matches`, initialised at `last_direction`. Return None if unreliable."""
    count = len(matches)
    if count < _MIN_STATIONARY_POINTS:
        return None
    noise_px = _NOISE_PX * (1 if camera else 2)
    camera = camera or _make_default_camera(*image_size)
    normalised = camera.normalise_pixels(np.vstack([matches.points1, matches.points0]))
    points = NormalisedCorrespondences(normalised[:count], normalised[count:], noise_px / camera.fx)

    pose = fit_rotation(points)
    parallax, rotation_flow = _compute_parallax(points, pose.rotation)
    parallax_px, rotation_flow_px = camera.fx * parallax, camera.fx * rotation_flow
    median_px = compute_median(parallax_px)
    tolerance_px = min(_MAX_STATIONARY_PX_PER_S * elapsed_s, _MAX_STATIONARY_PX)
    tolerance_px += _ROTATION_RESIDUAL_FRACTION * rotation_flow_px
    is_stationary = median_px < min(tolerance_px, _MAX_STATIONARY_PX)
    travel = TranslationDirection.STILL if is_stationary else TranslationDirection.UNKNOWN
    inliers = np.less(parallax_px, 3 * noise_px)
    if not is_stationary and count >= MIN_POINTS:
        full_pose = _fit_relative_pose(points, pose.rotation, last_direction)
        residual_px = noise_px * compute_median(np.abs(full_pose.errors))
        if median_px > _MIN_PARALLAX_TO_NOISE * residual_px:
            pose, inliers = full_pose, full_pose.inliers
            if median_px > tolerance_px:
                travel = _classify_translation(points, full_pose)
    min_inliers = _MIN_STATIONARY_POINTS if is_stationary else MIN_POINTS
    if np.count_nonzero(inliers) < max(min_inliers, 0.4 * count):
        return None
    return EgoMotionFit(travel, pose, matches[inliers])


def _make_default_camera(width: int, height: int) -> Camera:
    focal_px = _DEFAULT_FOCAL_LENGTH * width
    return Camera(width, height, focal_px, focal_px, cx=(width - 1) / 2, cy=(height - 1) / 2)


def _compute_parallax(
    points: NormalisedCorrespondences, rotation: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the residual flow (N,) of a rotation under any intrinsics, and the rotation's flow.

    A focal length or distortion error adds second-order terms to the rotational flow, whereas a
    translation adds first-order terms. Image vectors are complex numbers, x + iy.
    """
    x, y, z = rotation @ points.source_rays
    positions = (x + 1j * y) / z
    flow, rotation_flow = points.target @ (1, 1j) - positions, complex(*rotation[:2, 2])
    ones = np.ones_like(positions)
    quadratic = rotation_flow * abs(positions) ** 2, rotation_flow.conjugate() * positions**2
    basis, weights = np.array([ones, 1j * ones, 1j * positions, *quadratic]), ones.real
    for _ in range(3):
        weighted = basis.conj() * weights
        normal_matrix = (weighted @ basis.T).real + 1e-4 * np.eye(5)
        residuals = abs(flow - np.linalg.solve(normal_matrix, (weighted @ flow).real) @ basis)
        weights = 1 / (1 + (residuals / (compute_median(residuals) + 1e-9)) ** 2)
    return residuals, abs(rotation_flow)


def _fit_relative_pose(
    points: NormalisedCorrespondences, rotation: np.ndarray, direction: np.ndarray
) -> RelativePose:
    pose = refine_relative_pose(points, rotation, direction)
    if np.count_nonzero(pose.inliers) >= 0.65 * len(points.target):
        return pose
    # At low parallax, rotation and lateral translation are ambiguous. The pose initialised from
    # `direction` is therefore retained unless the RANSAC pose has a clearly lower cost.
    ransac_pose = estimate_essential_ransac(points)
    return (
        ransac_pose
        if ransac_pose and ransac_pose.compute_cost(10) < 0.8 * pose.compute_cost(10)
        else pose
    )


def _classify_translation(
    points: NormalisedCorrespondences, pose: RelativePose
) -> TranslationDirection:
    """Return UNKNOWN for lateral motion, or if the image expansion contradicts `pose.direction`."""
    previous_variance, variance = (
        xy[pose.inliers].var(axis=0).sum() for xy in (points.target, points.source)
    )
    if pose.direction is None or pose.direction[2] * np.sign(variance - previous_variance) < 0.3:
        return TranslationDirection.UNKNOWN
    is_expanding = variance > previous_variance
    return TranslationDirection.FORWARD if is_expanding else TranslationDirection.BACKWARD


def reject_dynamic_points(
    matches: Correspondences, lost_count: int, image_size: tuple[int, int], was_stationary: bool
) -> Correspondences:
    """Return the subset of `matches` that lies on the static scene.

    If zero-flow points coexist with moving or lost points, horizontal flow or `was_stationary`
    indicates a stationary camera, and the moving points are removed. Radial flow with zero-flow
    points outside the image centre indicates ego-vehicle pixels, which are removed. Radial flow
    around a zero-flow centre, such as a lead vehicle, is ambiguous: the result is empty.
    """
    flow = (matches.points0 - matches.points1) @ (1, 1j)
    small_flow_px, noise_px = abs(flow)[abs(flow) < 4 * _ZERO_FLOW_PX], _ZERO_FLOW_PX
    if len(small_flow_px) > len(flow) / 2:
        noise_px = max(2 * compute_median(small_flow_px), _ZERO_FLOW_PX)
    is_zero_flow, is_moving = abs(flow) < noise_px, abs(flow) > 4 * noise_px
    min_count = _MIN_STATIONARY_POINTS if was_stationary else MIN_POINTS
    if is_zero_flow.sum() < max(min_count, (~is_zero_flow & ~is_moving).sum()):
        return matches
    positions = matches.points0 / image_size - 0.5
    polar_flow = flow * ((positions * image_size) @ (1, -1j))  # radial + i * tangential
    is_horizontal = is_moving & (abs(flow.imag) < 0.1 * abs(flow.real))
    is_radial = is_moving & ~is_horizontal & (abs(polar_flow.imag) < 0.25 * abs(polar_flow.real))
    radial_count = abs(np.sign(polar_flow.real) @ is_radial) + (0 if was_stationary else lost_count)
    has_little_radial_flow = radial_count < max(_MIN_STATIONARY_POINTS, is_horizontal.sum() / 2)
    is_central = (abs(positions - (0, -0.15)) < (0.25, 0.2)).all(axis=1)
    is_ego_vehicle = (is_zero_flow & is_central).sum() < is_central.sum() / 2
    if has_little_radial_flow and (was_stationary or not is_ego_vehicle):
        return matches[~is_moving]
    return matches[~is_zero_flow] if is_ego_vehicle else matches[:0]
