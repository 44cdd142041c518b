"""The sensitivity of a relative pose to errors in the camera intrinsics.

An intrinsics error (2,) is relative: of the focal length, and of the radial distortion at 45° from
the optical axis.
"""

import numpy as np

from siamese_ros.geometry.relative_pose import (
    NormalisedCorrespondences,
    RelativePose,
    refine_relative_pose,
)

DEFAULT_INTRINSICS_SIGMA = np.array([0.01, 0.015])  # σ of a typical calibration


def perturb_intrinsics(
    points: NormalisedCorrespondences, error: np.ndarray
) -> NormalisedCorrespondences:
    """Return the same pixels as `points`, normalised by intrinsics that differ by `error`."""
    target, source = (
        xy * _compute_magnification(xy, error) for xy in (points.target, points.source)
    )
    return NormalisedCorrespondences(target, source, points.noise_sigma)


def refit_relative_pose(
    points: NormalisedCorrespondences,
    pose: RelativePose,
    error: np.ndarray,
    kernel_widths: tuple[int, ...] = (),
) -> RelativePose:
    """Refine `pose` for intrinsics that differ by `error`. The default widths grow with `error`."""
    assert pose.direction is not None
    if not kernel_widths:
        shift = max(int(0.1 * np.abs(error).sum() / points.noise_sigma), 1)  # typical, in σ
        kernel_widths = (*(shift >> bits for bits in range(0, shift.bit_length(), 2)), 1)
    perturbed = perturb_intrinsics(points, error)
    return refine_relative_pose(perturbed, pose.rotation, pose.direction, kernel_widths)


def compute_epipolar_errors(
    points: NormalisedCorrespondences, pose: RelativePose, error: np.ndarray
) -> np.ndarray:
    """Return the Sampson distances (N,), in σ, after refitting `pose` for an intrinsics `error`.

    They are measured in the unperturbed image; otherwise demagnification would always reduce them.
    """
    perturbed = perturb_intrinsics(points, error)
    refitted = refit_relative_pose(points, pose, error, kernel_widths=(10, 3, 1, 1))
    assert refitted.direction is not None
    essential = np.cross(np.eye(3), refitted.direction) @ refitted.rotation
    variance = 1e-12
    for xy, lines in (
        (points.target, essential @ perturbed.source_rays),
        (points.source, essential.T @ perturbed.target_rays),
    ):
        normals = lines[:2].T
        radial = 2 * error[1] * xy * (xy * normals).sum(axis=1, keepdims=True)
        variance += np.square(_compute_magnification(xy, error) * normals + radial).sum(axis=1)
    residuals = essential.ravel() @ perturbed.outer_products
    return np.abs(residuals) / (np.sqrt(variance) * points.noise_sigma)


def _compute_magnification(points: np.ndarray, error: np.ndarray) -> np.ndarray:
    return 1 + error[0] + error[1] * np.square(points).sum(axis=1, keepdims=True)
