"""The covariance of a relative pose, in ROS order: translation, then rotation."""

from collections.abc import Iterable

import cv2
import numpy as np

from siamese_ros.geometry.statistics import compute_median

UNKNOWN_VARIANCE = 1e6

# Neighbouring points have correlated errors, so the variance from their noise is multiplied.
EPIPOLAR_NOISE_INFLATION = 20.0
REPROJECTION_NOISE_INFLATION = 4.0

_MIN_ROTATION_SIGMA_RAD = np.radians(0.1)


def compute_pose_difference(
    rotation: np.ndarray,
    translation: np.ndarray,
    reference_rotation: np.ndarray,
    reference_translation: np.ndarray,
) -> np.ndarray:
    """Return the perturbation (δt, δω) of shape (6,) that takes the reference to the pose."""
    rotation_vector = cv2.Rodrigues(rotation @ reference_rotation.T)[0][:, 0]
    return np.concatenate([translation - reference_translation, rotation_vector])


def estimate_covariance(
    information: np.ndarray,
    errors: np.ndarray,
    inflation: float,
    systematic_errors: Iterable[np.ndarray],
    min_translation_sigma: float,
) -> np.ndarray:
    """Return the sum (6, 6) of the covariances from noise and systematic errors, and a floor.

    `information` (6, 6) is for points whose errors are 1 σ, and `errors` (N,) are their actual
    ones in σ. Each of `systematic_errors` (6,) is the change of the pose for 1 σ of one cause,
    such as the focal length. The floor covers what is not modelled, such as timing.
    """
    variance = inflation * max(2 * compute_median(errors**2), 0.02)
    noise = np.linalg.inv(information / variance + np.eye(6) / UNKNOWN_VARIANCE)
    floor = np.diag(np.repeat([min_translation_sigma, _MIN_ROTATION_SIGMA_RAD], 3) ** 2)
    changes = np.array(list(systematic_errors))
    return (noise + noise.T) / 2 + changes.T @ changes + floor


def invert_covariance(
    covariance: np.ndarray, rotation: np.ndarray, translation: np.ndarray
) -> np.ndarray:
    """Return the covariance of the inverse of the pose (`rotation`, `translation`)."""
    jacobian = -np.kron(np.eye(2), rotation.T)
    jacobian[:3, 3:] = -rotation.T @ np.cross(np.eye(3), translation)
    return jacobian @ covariance @ jacobian.T
