"""Rigid transforms (4, 4) and their covariances.

A covariance (6, 6) follows GTSAM's convention: rotation, then translation, in the local frame.
"""

import math

import numpy as np
from gtsam import Pose3

MAX_TRANSLATION_M = 1e8


def make_transform(rotation: np.ndarray, translation: np.ndarray) -> np.ndarray:
    """Return the transform with `rotation` (3, 3) and `translation` (3,)."""
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = rotation, translation
    return pose


def compute_relative_pose(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return `first_from_second` for two poses in a common frame."""
    return invert_transform(first) @ second


def invert_transform(pose: np.ndarray) -> np.ndarray:
    """Return the inverse of the rigid transform `pose`."""
    return make_transform(pose[:3, :3].T, -pose[:3, 3] @ pose[:3, :3])


def orthonormalise(pose: np.ndarray) -> np.ndarray:
    """Remove the rotation's rounding error, which repeated inversion and composition amplify."""
    rotation = pose[:3, :3]
    return make_transform(1.5 * rotation - rotation @ rotation.T @ rotation / 2, pose[:3, 3])


def compute_pose_magnitude(pose: np.ndarray) -> tuple[float, float]:
    """Return the translation norm of `pose` in metres, and its rotation angle in radians."""
    cosine = (pose[0, 0] + pose[1, 1] + pose[2, 2] - 1) / 2
    return math.hypot(*pose[:3, 3]), math.acos(min(max(cosine, -1), 1))


def se3_log(pose: np.ndarray) -> np.ndarray:
    """Return the twist (6,) whose exponential is `pose`."""
    return Pose3.Logmap(Pose3(pose))


def se3_exp(twist: np.ndarray) -> np.ndarray:
    """Return the exponential of `twist` (6,) as a transform."""
    return Pose3.Expmap(twist).matrix()


def propagate_covariance(covariance: np.ndarray, increment: np.ndarray) -> np.ndarray:
    """Return the covariance of `pose @ increment`, given the `covariance` of the pose."""
    adjoint = Pose3(increment).inverse().AdjointMap()
    return adjoint @ covariance @ adjoint.T


def convert_from_ros_covariance(covariance: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """Convert from ROS's convention (translation first, fixed frame), for a pose's `rotation`."""
    jacobian = np.zeros((6, 6))
    jacobian[:3, 3:] = jacobian[3:, :3] = rotation.T
    return jacobian @ covariance @ jacobian.T


def convert_to_ros_covariance(covariance: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """Invert `convert_from_ros_covariance`."""
    return convert_from_ros_covariance(covariance, rotation.T)


def compute_max_sigmas(covariance: np.ndarray) -> tuple[float, float]:
    """Return the largest per-axis σ of translation in metres, and of rotation in radians."""
    variances = covariance.diagonal().tolist()
    return math.sqrt(max(variances[3:])), math.sqrt(max(variances[:3]))


def make_diagonal_covariance(sigma_m: float, sigma_rad: float) -> np.ndarray:
    """Return an isotropic covariance with translation σ `sigma_m` and rotation σ `sigma_rad`."""
    return np.diag([sigma_rad**2] * 3 + [sigma_m**2] * 3)
